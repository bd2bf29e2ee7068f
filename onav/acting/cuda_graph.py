"""A policy's acting step, replayed as a CUDA graph."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from onav.acting.proposals import PolicyStep
from onav.data.batch import Steps
from onav.policies.base import BasePolicy
from onav.policies.kernels.capture import graph_of
from onav.support.errors import OnavError, log, reason_of

_STEPS_COMPARED = 8
_TOLERANCE = 1e-3


class ReplayedPolicyStep(PolicyStep):
    """A step that torch captures as a graph, which keeps its memory in the same tensors.

    A plain step, with a memory of its own, also takes the first few. If the graph fails or differs
    from it, the plain step takes all the rest.
    """

    def __init__(self, policy: BasePolicy, lanes: int, options: Mapping[str, Any]) -> None:
        super().__init__(policy, lanes, options)
        self._plain = PolicyStep(policy, lanes, options)
        self._graph: Callable[..., Tensor] | None = None
        self._compared = 0
        self._has_failed = False

    def clear(self, lane: int) -> None:
        super().clear(lane)
        self._plain.clear(lane)

    def __call__(self, steps: Steps, waiting: Collection[int] = ()) -> Tensor:
        if self._compared == _STEPS_COMPARED:
            return self._replay(steps, waiting)
        plain = self._plain(steps, waiting)
        self.kind = self._plain.kind
        if not self._has_failed:
            try:
                self._compare(steps, waiting, plain)
            except (OnavError, RuntimeError) as error:
                log.warning(f"Acting goes on without cuda_graphs: {reason_of(error)}.")
                self._graph = None
                self._has_failed = True
        return plain

    def _compare(self, steps: Steps, waiting: Collection[int], plain: Tensor) -> None:
        if self._graph is None:
            self._graph = self._capture(steps)
        moving = [lane for lane in range(self._lanes) if lane not in waiting]
        replayed = self._replay(steps, waiting)[moving]
        if not torch.allclose(replayed, plain[moving], _TOLERANCE, _TOLERANCE, equal_nan=True):
            raise OnavError("its logits differ from the plain ones")
        self._compared += 1

    def _capture(self, example: Steps) -> Callable[..., Tensor]:
        """Return the step as a function of its tensors. Warming up moves no lane's memory."""
        self._protect(range(self._lanes))
        steps = example.map(Tensor.clone, example.lengths)
        # torch makes these the graph's inputs, and copies each call's tensors into them.
        buffers = tuple(steps.tensors().values())
        with torch.cuda.device(self.device):
            return graph_of(lambda *_: self._advance(steps), buffers)

    def _replay(self, steps: Steps, waiting: Collection[int]) -> Tensor:
        assert self._graph is not None
        self._protect(waiting)
        with torch.cuda.device(self.device):
            return self._graph(*steps.tensors().values()).clone()
