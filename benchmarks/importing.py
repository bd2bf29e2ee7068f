"""Importing's speed and memory: python -m benchmarks.importing [--out runs/importing]

Speed is that of the whole command against copying the same files into one tar, with GNU tar and
with Python's tarfile. Each ends with its output on the disk. It needs about 15 GB.
"""

import argparse
import io
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import measure
from benchmarks.sources.bags import Messages, Received
from benchmarks.sources.drives import Drive, made_up, poses_of
from benchmarks.sources.loose_frames import write_gnm, write_streamvln

_STEPS = 60
"""R2R's episodes have about so many."""
_TIMED_EPISODES = 2000
_REPEATS = 3
_ACTIONS = [*([1, 1, 1, 2, 1, 1, 3] * _STEPS)[: _STEPS - 1], 0]
_WITH_PEAK = """
import re, sys
from onav.cli.main import main
assert main(sys.argv[1:]) == 0
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
_WITH_TARFILE = (
    "import sys, tarfile; t = tarfile.open(sys.argv[1], 'w'); t.add(sys.argv[2]); t.close()"
)


def _jpegs(width: int, height: int, count: int) -> list[bytes]:
    """Return blurred noise, which at 640 by 480 takes as many bytes as a photograph of a room."""
    random = np.random.default_rng(0)
    jpegs = []
    for _ in range(count):
        coarse = random.integers(0, 256, (height // 16, width // 16, 3), np.uint8)
        buffer = io.BytesIO()
        Image.fromarray(coarse).resize((width, height), Image.BILINEAR).save(buffer, "JPEG")
        jpegs.append(buffer.getvalue())
    return jpegs


def _drives(count: int, width: int, height: int) -> list[Drive]:
    drive = made_up(poses_of(_ACTIONS, 15)[:-1], _ACTIONS)
    return [replace(drive, jpegs=_jpegs(width, height, _STEPS))] * count


def _seconds(command: list[object], out: Path, source: Path, is_cold: bool) -> float:
    shutil.rmtree(out, ignore_errors=True)
    out.mkdir()
    os.sync()
    for folder, _, names in os.walk(source):
        for name in names:
            with open(Path(folder, name), "rb") as file:
                if is_cold:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                else:
                    file.read()
    started = time.perf_counter()
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    os.sync()
    return time.perf_counter() - started


def speed(work: Path) -> None:
    print(
        "| Source | Files | GNU tar | tarfile | `onav import` | With `--workers 0` |\n"
        + "|---" * 6
        + "|"
    )
    for kind, write, size in (
        ("streamvln", write_streamvln, (640, 480)),
        ("gnm", write_gnm, (160, 120)),
    ):
        source = write(work / kind, _drives(_TIMED_EPISODES, *size))
        out = work / "out"
        importing = [sys.executable, "-m", "onav", "import", kind, source, "--out", out]
        commands = [
            ["tar", "cf", out / "all.tar", source],
            [sys.executable, "-c", _WITH_TARFILE, out / "all.tar", source],
            importing,
            [*importing, "--workers", 0],
        ]
        kilobytes = np.mean([len(jpeg) for jpeg in _jpegs(*size, _STEPS)]) / 1000
        for is_cold in (True, False):
            rounds = [
                [_seconds(each, out, source, is_cold) for each in commands] for _ in range(_REPEATS)
            ]
            rates = [
                _TIMED_EPISODES * _STEPS / statistics.median(each)
                for each in zip(*rounds, strict=True)
            ]
            place = "on disk" if is_cold else "in memory"
            cells = [
                f"`{kind}`, {kilobytes:.0f} kB a frame",
                place,
                *(f"{rate:,.0f}" for rate in rates),
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
        shutil.rmtree(source)
        shutil.rmtree(out)


def _circling(messages: Messages, minutes: int) -> Iterator[Received]:
    """Give odometry at 50 Hz, commands at 10 Hz and frames of 640 by 480 at 10 Hz."""
    jpegs = _jpegs(640, 480, _STEPS)
    for tick in range(minutes * 60 * 50):
        seconds = tick / 50
        yaw = 0.1 * seconds
        pose = (5 * np.sin(yaw), 5 - 5 * np.cos(yaw), yaw)
        yield Received(seconds, "/odom", messages.odometry(seconds, pose))
        if tick % 5 == 0:
            yield Received(seconds, "/cmd_vel", messages.twist(0.5, 0.1))
            frame = messages.compressed(seconds, jpegs[tick // 5 % len(jpegs)])
            yield Received(seconds, "/camera/compressed", frame)


def _with_linked_frames(root: Path, count: int) -> Path:
    """Write StreamVLN's layout with one real folder of frames, which spares the disk."""
    (drive,) = _drives(1, 160, 120)
    write_streamvln(root, [drive, *[replace(drive, jpegs=[])] * (count - 1)])
    (first,) = (root / "images").iterdir()
    for number in range(1, count):
        first.with_name(f"{drive.scene}_r2r_{number:06d}").symlink_to(first.name)
    return root


def memory(work: Path) -> None:
    def report(name: str, kind: str, source: Path) -> None:
        arguments = ("import", kind, source, "--out", work / "out", "--workers", 0)
        kibibytes = int(measure.python("-c", _WITH_PEAK, *arguments).output.split()[-1])
        print(f"| {name} | {kibibytes / 1024:.0f} MiB |", flush=True)
        shutil.rmtree(work / "out")
        shutil.rmtree(work / "source")

    print("| In one process | Peak memory |\n|---|---|")
    for count in (1000, 10_000):
        source = _with_linked_frames(work / "source", count)
        report(f"`streamvln`, {count:,} episodes", "streamvln", source)
    for storage in ("mcap", "sqlite3", "ros1"):
        messages = Messages(storage)
        for minutes in (6, 60):
            bag = messages.write(work / "source" / "bag", _circling(messages, minutes))
            report(f"`rosbag`, {storage}, {minutes} minutes", "rosbag", bag)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/importing"))
    parser.add_argument("--only", choices=("speed", "memory"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    print(measure.hardware())
    for part in (speed, memory):
        if options.only in (None, part.__name__):
            part(options.out)


if __name__ == "__main__":
    main()
