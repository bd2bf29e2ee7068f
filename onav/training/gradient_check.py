"""Comparing a device's gradients with the CPU's plain ones, by every way of training.

Each way is tried by real runs in a new process, since torch and Lightning keep state that would
hide one way's fault behind another's start.
"""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from onav.jobs.pool import Worker, run_tasks
from onav.support.errors import OnavError
from onav.support.hardware import usable_cores
from onav.training.optimizer import has_bf16
from onav.training.trials import LENGTHS, Trial, run_trial, write_trial_data

_POLICIES = ("gru", "transformer", "rim")
_MOST_PROCESSES = 8
_PATIENCE_SECONDS = 600


class Way(NamedTuple):
    """Settings to train with, and how far their results may be off."""

    name: str
    settings: Mapping[str, Any]
    gradient_limit: float = 2e-3
    slope_limit: float = 0.03
    on_cpu: bool = False


_PLAIN = {"kernels": "plain", "cuda_graphs": False}
_REFERENCE = Way("the CPU's plain kernels", _PLAIN, on_cpu=True)


def ways_on(device: torch.device) -> list[Way]:
    # The trials' own callback would otherwise keep RIM off its graphs.
    usual = {"cuda_graphs": True}
    ways = [
        Way("float32", usual),
        Way("chunks", usual | {"step_budget": max(LENGTHS)}),
    ]
    if has_bf16(device):
        bf16 = Way("bf16", usual | {"precision": "bf16"}, 0.15, 0.1)
        ways.append(bf16)
        if device.type == "cuda":
            packed = {**bf16.settings, "packed_attention": True}
            ways.append(bf16._replace(name="packed_attention", settings=packed))
    if device.type == "cuda":
        ways += [Way("tf32", usual | {"tf32": True}, 0.05), Way("plain kernels", _PLAIN)]
    return ways


class _TrialWorker:
    """Tries one way on each policy."""

    def __init__(self, data: Path, number: int) -> None:
        self._data = data

    def run(self, way: Way) -> dict[str, Trial]:
        return {
            policy: run_trial(f"tiny-{policy}", way.settings, self._data, way.on_cpu)
            for policy in _POLICIES
        }

    def close(self) -> None:
        pass


def _attempt(worker: Worker, way: Way) -> dict[str, Trial] | Exception:
    try:
        trials: dict[str, Trial] = worker.run(way)
    except (OnavError, RuntimeError) as error:
        return error
    return trials


def _try_all(ways: list[Way]) -> dict[str, dict[str, Trial] | Exception]:
    with tempfile.TemporaryDirectory() as folder:
        write_trial_data(Path(folder))
        outcomes = run_tasks(
            [_REFERENCE, *ways],
            partial(_TrialWorker, Path(folder)),
            min(usable_cores(), _MOST_PROCESSES),
            _PATIENCE_SECONDS,
            attempt=_attempt,
            tasks_per_process=1,
        )
        return {way.name: outcome for way, outcome in outcomes}


def _judge(way: Way, tried: Callable[[], Mapping[str, dict[str, Trial] | Exception]]) -> str:
    """Describe how near a way came to the reference, or refuse it."""

    def trials_of(name: str) -> dict[str, Trial]:
        outcome = tried()[name]
        if isinstance(outcome, Exception):
            # A child's traceback has its cause at the end.
            reason = str(outcome).strip().rpartition("\n")[2].rstrip(".")
            raise OnavError(f"Training with {name} fails: {reason}. Report this.")
        return outcome

    references = trials_of(_REFERENCE.name)
    found = []
    for policy, trial in trials_of(way.name).items():
        expected = references[policy].gradient
        error = float(np.linalg.norm(trial.gradient - expected) / np.linalg.norm(expected))
        if not error <= way.gradient_limit:
            raise OnavError(
                f"The {policy}'s gradients differ from the CPU's plain ones by {error:.1%}. "
                "Train in another way, and report this."
            )
        if not trial.slope_error <= way.slope_limit:
            raise OnavError(
                f"With dropout, the {policy}'s gradients miss the slope of its loss by "
                f"{trial.slope_error:.0%}. Train in another way, and report this."
            )
        found.append(f"{policy} {error:.0e} and {trial.slope_error:.0e}")
    return f"off the CPU's plain ones, and with dropout off the loss's slope: {', '.join(found)}"


def gradient_checks(
    device: torch.device, ways: list[Way] | None = None
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each check with its name. A check describes what it found, or raises an OnavError."""
    ways = ways or ways_on(device)
    tried = cache(partial(_try_all, ways))
    for way in ways:
        yield f"gradients on {device}, {way.name}", partial(_judge, way, tried)
