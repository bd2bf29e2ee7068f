"""Running a command while watching its memory, and naming the hardware."""

import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from onav.jobs.children import ONE_THREAD
from onav.support.hardware import usable_cores

IN_THIS_PROCESS = ("--sim=builtin", "--workers=0")
"""With these options, a command simulates in its own process, and so on its one core."""


class Measured(NamedTuple):
    output: str
    seconds: float
    peak_gib: float
    """Of the largest single process."""
    samples: list[tuple[float, float]]
    """(progress, GiB of the whole process tree), twice a second."""


def python(*arguments: object, progress: Callable[[], float] = time.monotonic) -> Measured:
    started, samples = time.perf_counter(), []
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    watched = psutil.Process(process.pid)
    while True:
        ended, status, usage = os.wait4(process.pid, os.WNOHANG)
        if ended:
            break
        with suppress(psutil.Error):
            tree = [watched, *watched.children(recursive=True)]
            samples.append((progress(), sum(p.memory_info().rss for p in tree) / 2**30))
        time.sleep(0.5)
    output, _ = process.communicate()
    if status:
        raise SystemExit(f"{' '.join(command)} failed with status {status}")
    peak = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return Measured(output, time.perf_counter() - started, peak, samples)


def onav(*arguments: object, progress: Callable[[], float] = time.monotonic) -> Measured:
    return python("-m", "onav", *arguments, progress=progress)


def on_one_core(*arguments: object) -> None:
    command = [sys.executable, "-m", "onav", *map(str, arguments)]
    variables = os.environ | ONE_THREAD | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run(command, check=True, env=variables, stdout=subprocess.DEVNULL)


def training_done(run: Path) -> str:
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    seconds, seen = (sum(line[key] for line in lines) for key in ("seconds", "demo_steps"))
    return f"{seconds / 60:.1f} minutes, {seen:,} demonstration steps"


def hardware() -> str:
    details = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    name = model[1] if model else platform.processor()
    return f"{usable_cores()} cores of {name}, Python {platform.python_version()}"
