"""How memory and time grow with the work.

python -m benchmarks.scaling pack | eval [--sim habitat] | open SPLIT
"""

import argparse
import gzip
import json
import tempfile
from pathlib import Path

import onav
from benchmarks import measure


def pack(scratch: Path) -> None:
    onav.make_houses(scratch, train=100, val=0, episodes_per_house=100)
    options = {"demonstrator": "shortest-path", "runtime": onav.Runtime(sim="builtin")}
    onav.record(scratch / "train", scratch / "scenes", scratch / "demos", **options)  # type: ignore[arg-type]
    small = [f"--encoders.{s}.{side}=16" for s in ("rgb", "depth") for side in ("width", "height")]
    for count in (1_000, 3_000, 10_000):
        paths = ["--demos", scratch / "demos", "--scenes", scratch / "scenes"]
        paths += ["--limit", count, "--out", scratch / str(count)]
        run = measure.onav("pack", *paths, "--sim=builtin", "--workers=2", *small)
        steps, peak = (
            onav.inspect(scratch / str(count))["steps"],
            max(gib for _, gib in run.samples),
        )
        print(
            f"{count:,} demonstrations, {steps:,} steps: {run.seconds:.0f} s, {peak:.2f} GiB in all"
        )


def evaluation(scratch: Path, sim: str, policy: str) -> None:
    onav.make_houses(scratch, train=0, val=101, episodes_per_house=20)
    out = scratch / "eval"
    paths = ["--episodes", scratch / "val", "--scenes", scratch / "scenes", "--out", out]
    run = measure.onav(
        *("eval", "--policy", policy, *paths, "--sim", sim, "--workers=1"),
        progress=lambda: len(list(out.glob(".work/*.json"))),
    )
    print(f"{onav.inspect(scratch / 'val')['episodes']:,} episodes, {run.seconds:.0f} s")
    for first in range(1, 101, 20):
        peak = max(gib for scenes, gib in run.samples if first <= scenes < first + 20)
        print(f"scene changes {first} to {first + 19}: {peak:.3f} GiB in all")


def open_split(path: Path) -> None:
    run = measure.onav("inspect", path, "--json")
    size = sum(len(gzip.decompress(file.read_bytes())) for file in path.rglob("*.json.gz"))
    episodes = json.loads(run.output)["episodes"]
    print(
        f"{episodes:,} episodes, {size / 1e6:.0f} MB: {run.seconds:.1f} s, {run.peak_gib:.2f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("pack", "eval", "open"))
    parser.add_argument("split", nargs="?", type=Path)
    parser.add_argument("--sim", default="builtin")
    parser.add_argument("--policy", default="random")
    given = parser.parse_args()
    print(measure.hardware())
    with tempfile.TemporaryDirectory() as folder:
        if given.what == "pack":
            pack(Path(folder))
        elif given.what == "eval":
            evaluation(Path(folder), given.sim, given.policy)
        else:
            open_split(given.split)
