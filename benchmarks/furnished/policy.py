"""Makes `furnished` and its segmenter: python -m benchmarks.furnished.policy [--out runs/furnished]

Run it again to continue. OUT/run/policy is what ships as configs/policies/furnished.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import onav
from benchmarks.furnished.homes import DEBIAN, HOMES, make_benchmark
from onav.support.hardware import usable_cores

RECIPE = "furnished"
BUILTIN = onav.Runtime(sim="builtin")
SEGMENTER_STEPS = 8000
PRACTICE_HOMES = 60


def train_segmenter(
    out: Path, homes: Path, furniture: list[Path], encoder: dict, steps: int, devices: int
) -> Path:
    """Return the file of its weights."""
    if not (out / "scores.json").exists():
        options = {"out": out, "homes": homes, "steps": steps, "devices": devices}
        command = [sys.executable, "-m", "benchmarks.furnished.segmenter"]
        command += [f"--{name}={value}" for name, value in options.items()]
        command += ["--encoder", json.dumps(encoder), "--furniture", *map(str, furniture)]
        subprocess.run(command, check=True)
    return out / "segmenter.safetensors"


def make_policy(out: Path, furniture: list[Path]) -> Path:
    homes = out / "homes"
    practice = out / "practice"
    cores = min(usable_cores(), 2)
    make_benchmark(homes, furniture)
    encoder = {"class_path": "onav.encoders.Segmenter"}
    weights = train_segmenter(out / "segmenter", homes, furniture, encoder, SEGMENTER_STEPS, cores)
    # Among models that the segmenter has not seen, the policy learns how far to trust it.
    onav.make_houses(practice, train=0, val=PRACTICE_HOMES, seed=1, **HOMES, furniture=furniture)
    where = (practice / "val", practice / "scenes", out / "demos")
    overrides = {"encoders.rgb.weights": str(weights)}
    onav.record(*where, config=RECIPE, overrides=overrides, runtime=BUILTIN)
    return onav.train(RECIPE, out / "demos" / "rendered", out / "run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--furniture", type=Path, nargs="+", default=[DEBIAN])
    given = parser.parse_args()
    print(make_policy(given.out, given.furniture))
