"""Makes the shipped policy again: python -m benchmarks.furnished.policy [--out runs/furnished]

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

RECIPE, BUILTIN = "furnished", onav.Runtime(sim="builtin")
SEGMENTER_STEPS, PRACTICE_HOMES, DEMONSTRATIONS = 10_000, 120, 900


def train_segmenter(
    out: Path, homes: Path, furniture: list[Path], encoder: dict, steps: int, devices: int
) -> Path:
    """Returns the file of its weights."""
    if not (out / "scores.json").exists():
        options = {"out": out, "homes": homes, "steps": steps, "devices": devices}
        command = [
            sys.executable,
            "-m",
            "benchmarks.furnished.segmenter",
            "--furniture",
            *furniture,
        ]
        command += [f"--{name}={value}" for name, value in options.items()]
        subprocess.run([*command, "--encoder", json.dumps(encoder)], check=True)
    return out / "segmenter.safetensors"


def make_policy(out: Path, furniture: list[Path]) -> Path:
    homes, practice, cores = out / "homes", out / "practice", min(usable_cores(), 2)
    make_benchmark(homes, furniture)
    encoder = {"class_path": "onav.encoders.Segmenter"}
    weights = train_segmenter(out / "segmenter", homes, furniture, encoder, SEGMENTER_STEPS, cores)
    # Among models that the segmenter has not seen, the policy learns how far to trust it.
    onav.make_houses(practice, train=0, val=PRACTICE_HOMES, seed=1, **HOMES, furniture=furniture)
    scenes, overrides = practice / "scenes", {"encoders.rgb.weights": str(weights)}
    sample = {"limit": DEMONSTRATIONS, "spread": True, "runtime": BUILTIN}
    onav.record(
        practice / "val", scenes, out / "demos", config=RECIPE, overrides=overrides, **sample
    )
    where = (out / "demos" / "rendered", practice / "val_hm3d", scenes, out / "run")
    return onav.run_dagger(RECIPE, *where, devices=cores, runtime=BUILTIN)["policy"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--furniture", type=Path, nargs="+", default=[DEBIAN])
    given = parser.parse_args()
    print(make_policy(given.out, given.furniture))
