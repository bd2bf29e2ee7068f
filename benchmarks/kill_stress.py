"""Kill training with SIGKILL again and again, and compare its weights with an undisturbed run's.

python -m benchmarks.kill_stress [--kills 20] [--devices 1] [--seed 0]
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.synthetic import random_samples, write_dataset

_STEPS_PER_KILL = 12


def _start(*arguments: str) -> "subprocess.Popen[bytes]":
    command = [sys.executable, "-m", "onav", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def kill_repeatedly(
    folder: Path, kills: int, seed: int, devices: int = 1, start: Callable[..., Any] = _start
) -> dict[str, int | bool]:
    """Every other kill waits for a checkpoint's draft to appear, and strikes then."""
    data = write_dataset(folder / "data", random_samples([9, 30, 14, 3, 21, 17, 6], 8))
    steps, dice, run = _STEPS_PER_KILL * (kills + 2), random.Random(seed), folder / "killed"
    command = ["train", "--config", "tiny-transformer", "--data", str(data)]
    command += ["--batch_size=3", "--policy.width=256", "--checkpoints.every_steps=3"]
    command += [f"--steps={steps}", f"--devices={devices}", "--out"]

    def drafts() -> set[Path]:
        return set(run.glob("checkpoints/.*"))

    def logged() -> int:
        path = run / "metrics.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    landed = during_a_write = 0
    for kill in range(kills):
        target = kill * _STEPS_PER_KILL + dice.randint(4, _STEPS_PER_KILL)
        process = start(*command, str(run))
        while process.poll() is None and logged() < target:
            time.sleep(0.01)
        while kill % 2 and process.poll() is None and not drafts():
            pass
        time.sleep(0 if kill % 2 else dice.uniform(0, 0.03))
        process.kill()
        process.communicate()  # Ends when every rank has.
        landed += process.returncode == -9
        during_a_write += bool(drafts())
    results = []
    for out in (run, folder / "calm"):
        process = start(*command, str(out))
        _, said = process.communicate()
        if process.returncode:
            raise RuntimeError(said)
        lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
        weights = (out / "policy" / "model.safetensors").read_bytes()
        results.append((weights, [(line["step"], line["loss"]) for line in lines]))
    return {
        "kills": landed,
        "during_a_write": during_a_write,
        "identical": results[0] == results[1],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("kills", 20), ("seed", 0), ("devices", 1)):
        parser.add_argument(f"--{name}", type=int, default=default)
    with tempfile.TemporaryDirectory() as scratch:
        outcome = kill_repeatedly(Path(scratch), **vars(parser.parse_args()))
    print(outcome)
    sys.exit(not outcome["identical"])
