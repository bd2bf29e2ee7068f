"""What a training step spends its time on, and the most memory that a rank has taken."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from enum import Enum
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

_MAXRSS_BYTES = 1 if sys.platform == "darwin" else 1024
_NOTABLE_SHARE = 0.2
_FEWEST_STEPS_TO_ADVISE = 50


class Phase(Enum):
    """A part of a step, with the words for it."""

    WAITING = "loading"
    PREPARING = "preparing inputs on the device"
    FORWARD_BACKWARD = "forward and backward"
    EXCHANGE = "exchange"
    OPTIMIZER = "optimizer"

    @property
    def key(self) -> str:
        """Return its name in metrics.jsonl."""
        return f"{self.name.lower()}_seconds"


class StepClock:
    """Times the phases of one step. Each lasts until the next begins.

    A GPU runs behind its host, so there the times are those at which it reaches each phase.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._phases: list[Phase] = []
        self._moments: list[Any] = []

    @contextmanager
    def phase(self, phase: Phase) -> Iterator[None]:
        """Begin a phase, and name the block after it in a profiler's trace."""
        self._begin(phase)
        with torch.profiler.record_function(phase.value):
            yield

    def begin_after_backward(self, loss: Tensor, phase: Phase) -> None:
        """Begin a phase once every gradient of `loss` is computed, and before DDP waits for it."""
        engine = torch.autograd.Variable._execution_engine
        loss.register_hook(lambda _: engine.queue_callback(lambda: self._begin(phase)))

    def _begin(self, phase: Phase) -> None:
        self._phases.append(phase)
        self._moments.append(self._now())

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        return torch.cuda.current_stream(self._device).record_event(event)

    def costs(self) -> dict[str, float]:
        """End the last phase, and return the seconds of each, with the peaks of memory so far."""
        moments = [*self._moments, self._now()]
        in_process = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * _MAXRSS_BYTES
        peaks = {"peak_memory_gib": in_process / 2**30}
        if self._device.type == "cuda":
            moments[-1].synchronize()
            moments = [moments[0].elapsed_time(event) / 1000 for event in moments]
            peaks["peak_gpu_memory_gib"] = torch.cuda.max_memory_reserved(self._device) / 2**30

        seconds = {phase.key: 0.0 for phase in Phase}
        for phase, (began, ended) in zip(self._phases, pairwise(moments), strict=True):
            seconds[phase.key] += ended - began
        return seconds | peaks


class Costs:
    """The mean costs of the steps since this start. The first warms up, and is left out."""

    def __init__(self) -> None:
        self.steps = 0
        self._seconds = defaultdict[str, float](float)
        self._latest: Mapping[str, Any] = {}

    def add(self, line: Mapping[str, Any]) -> None:
        """Add a step, as its line of metrics.jsonl."""
        if self._latest:
            self.steps += 1
            for key in ("seconds", *(phase.key for phase in Phase)):
                self._seconds[key] += line[key]
        self._latest = line

    def describe(self) -> str:
        total = self._seconds["seconds"]
        shares = {phase: self._seconds[phase.key] / total for phase in Phase}
        parts = ", ".join(f"{share:.0%} {phase.value}" for phase, share in shares.items() if share)
        memory = f"{self._latest['peak_memory_gib']:.1f} GiB"
        if on_gpu := self._latest.get("peak_gpu_memory_gib"):
            memory += f", and {on_gpu:.1f} GiB on the GPU"
        text = f"A step takes {total / self.steps:.3g} s: {parts}. Peak memory is {memory}."
        if shares[Phase.WAITING] > _NOTABLE_SHARE and self.steps >= _FEWEST_STEPS_TO_ADVISE:
            text += " More loader_workers, with cores for them, would speed it up."
        return text
