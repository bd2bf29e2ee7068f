"""Proves and times this machine's GPUs, and writes a report: python -m benchmarks.gpu [FILE]

It needs no network and no Habitat. Each stage is stopped when its share of 8 minutes is over.
"""

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

import onav
from benchmarks.measure import hardware
from benchmarks.synthetic import log_normal_lengths, random_samples, write_dataset
from onav.spec.recipe import load_recipe

_STAGES = {
    "Checks": (90, ["onav", "doctor", "--sim=builtin", "--gradients"]),
    "Training speed": (210, ["benchmarks.gpu", "--speed"]),
    "Tests": (470, ["pytest", "-m", "gpu", "-v", "--tb=short", "tests/training/test_gpu.py"]),
}
"""The second by which each must end, and the module that it runs."""
_WAYS = {
    "gru": [{}],
    "transformer": [{}, {"packed_attention": True}],
    "rim": [{}, {"cuda_graphs": True}],
}
_STEPS, _WARM_UPS, _WIDTH, _MOST_LINES = 6, 2, 2048, 150


def print_speeds(scratch: Path) -> None:
    """At the published sizes, on the data of benchmarks.training."""
    for kind, ways in _WAYS.items():
        recipe = load_recipe(f"mp3d-{kind}")
        lengths = log_normal_lengths(recipe.batch_size, recipe.window)
        data = write_dataset(scratch / kind, random_samples(lengths, _WIDTH))
        for number, way in enumerate(ways):
            out, settings = scratch / f"{kind}-{number}", {"schedule.steps": 9999} | way
            onav.train(f"mp3d-{kind}", data, out, steps=_STEPS, overrides=settings, devices=1)
            lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))
            done, seconds = (
                sum(x[k] for x in lines[_WARM_UPS:]) for k in ("demo_steps", "seconds")
            )
            memory = ""
            if torch.cuda.is_available():
                memory = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB"
                torch.cuda.reset_peak_memory_stats()
            print(
                f"{' with '.join([kind, *way])}: {done / seconds:,.0f} steps/s{memory}", flush=True
            )


def run_stage(module: list[str], seconds: float) -> tuple[str, str]:
    """How it ended, and the last of what it printed."""
    process = subprocess.Popen(
        [sys.executable, "-u", "-m", *module],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
        verdict = "failed" if process.returncode else "passed"
    except subprocess.TimeoutExpired:
        verdict = "ran out of time"
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            output, _ = process.communicate()
    return verdict, "\n".join(output.strip().splitlines()[-_MOST_LINES:])


def write_report(path: Path) -> bool:
    """Returns whether all passed."""
    began, verdicts = time.monotonic(), set()
    text = f"# onav on GPUs\n\n{hardware()}, torch {torch.__version__}\n"
    for title, (deadline, module) in _STAGES.items():
        verdict, output = run_stage(module, deadline - (time.monotonic() - began))
        print(f"{title}: {verdict}", flush=True)
        text += f"\n## {title}: {verdict}\n\n````text\n{output}\n````\n"
        path.write_text(text.replace(str(Path.home()), "~"))
        verdicts.add(verdict)
    return verdicts == {"passed"}


if __name__ == "__main__":
    if sys.argv[1:] == ["--speed"]:
        with tempfile.TemporaryDirectory() as folder:
            print_speeds(Path(folder))
    elif not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so there is nothing to report. `onav doctor` says why.")
    else:
        report = Path(sys.argv[1] if sys.argv[1:] else "runs/gpu-report.md")
        report.parent.mkdir(parents=True, exist_ok=True)
        has_passed = write_report(report)
        print(report)
        sys.exit(not has_passed)
