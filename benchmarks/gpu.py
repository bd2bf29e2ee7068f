"""Proves and times this machine's GPUs, and writes a report: python -m benchmarks.gpu [FILE]

It needs no network, and tries Habitat only if that is there. Each stage is stopped when its share
of 10 minutes is over.
"""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.measure import hardware

_TESTS = [
    "tests/training/test_gpu.py",
    "tests/policies/test_replayed_acting.py",
    "tests/frames/test_on_device.py",
    "tests/sim/test_conformance.py",
]
_STAGES = {
    "Checks": (90, ["onav", "doctor", "--sim=builtin", "--gradients"]),
    "Tests": (300, ["pytest", "-m", "gpu", "-n", "4", "-v", "--tb=short", *_TESTS]),
    "Speed": (595, ["benchmarks.gpu_speed"]),
}
"""The second by which each must end, and the module that it runs."""
_MOST_LINES = 150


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
    if not torch.cuda.is_available():
        sys.exit("torch sees no GPU, so there is nothing to report. `onav doctor` says why.")
    else:
        report = Path(sys.argv[1] if sys.argv[1:] else "runs/gpu-report.md")
        report.parent.mkdir(parents=True, exist_ok=True)
        has_passed = write_report(report)
        print(report)
        sys.exit(not has_passed)
