"""One step of a policy in several lanes, with their memory: plainly, or as a CUDA graph."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from onav.acting.proposals import propose, proposed
from onav.data.batch import Steps
from onav.policies.base import BasePolicy
from onav.policies.kernels.replay import captured
from onav.support.errors import OnavError, log, reason_of

_STEPS_COMPARED, _TOLERANCE = 8, 1e-3


class PolicyStep:
    def __init__(self, policy: BasePolicy, lanes: int, options: Mapping[str, Any]) -> None:
        self._policy, self._lanes, self.device = policy, lanes, next(policy.parameters()).device
        self._options = options
        with torch.no_grad():
            self._fresh = policy.initial_memory(1)
            self.memory = tuple(part.repeat_interleave(lanes, dim=0) for part in self._fresh)

    def clear(self, lane: int) -> None:
        for part, fresh in zip(self.memory, self._fresh, strict=True):
            part[lane] = fresh[0]

    def __call__(self, steps: Steps, moving: Collection[int]) -> Tensor:
        """Return logits [lanes, K, 6] or actions [lanes, K]. Only `moving` lanes change memory."""
        return self._advance(steps, None if len(moving) == self._lanes else self._mask(moving))

    def _mask(self, moving: Collection[int]) -> Tensor:
        return torch.tensor([lane in moving for lane in range(self._lanes)], device=self.device)

    def _advance(self, steps: Steps, moves: Tensor | None) -> Tensor:
        proposal = propose(self._policy, steps, self.memory, self._options)
        for part, updated in zip(self.memory, proposal.memory, strict=True):
            if updated is part:  # A cache is written in place, at a slot not yet in use.
                continue
            if moves is not None:
                updated = torch.where(moves.view(-1, *[1] * (part.dim() - 1)), updated, part)
            part.copy_(updated)
        return proposed(proposal)


class _Graph(PolicyStep):
    """Reads and writes the same tensors at every step."""

    def __init__(
        self, policy: BasePolicy, lanes: int, options: Mapping[str, Any], example: Steps
    ) -> None:
        super().__init__(policy, lanes, options)
        self._steps, self._moves = example.map(Tensor.clone, example.lengths), self._mask(())
        self._proposed = self._advance(self._steps, self._moves).clone()
        self._replay: Callable[[], None] = captured(self._work, self.device, None)

    def _work(self) -> None:
        self._proposed.copy_(self._advance(self._steps, self._moves))

    def __call__(self, steps: Steps, moving: Collection[int]) -> Tensor:
        given = steps.tensors()
        for name, buffer in self._steps.tensors().items():
            buffer.copy_(given[name])
        self._moves.copy_(self._mask(moving))
        self._replay()
        return self._proposed.clone()


class ReplayedPolicyStep(PolicyStep):
    """Its first steps are also taken plainly. If the graph fails or differs, it is dropped."""

    _graph: _Graph | None = None
    _compared = 0

    def __call__(self, steps: Steps, moving: Collection[int]) -> Tensor:
        if self._compared >= _STEPS_COMPARED:
            return (self._graph or super().__call__)(steps, moving)
        plain = super().__call__(steps, moving)
        try:
            self._graph = self._graph or _Graph(self._policy, self._lanes, self._options, steps)
            rows = list(moving)
            found, expected = self._graph(steps, moving)[rows], plain[rows]
            if not torch.allclose(found, expected, _TOLERANCE, _TOLERANCE, equal_nan=True):
                raise OnavError("its logits differ from the plain ones")
            self._compared += 1
        except (OnavError, RuntimeError) as error:
            log.warning(f"Acting goes on without cuda_graphs: {reason_of(error)}.")
            self._graph, self._compared = None, _STEPS_COMPARED
        return plain

    def clear(self, lane: int) -> None:
        super().clear(lane)
        if self._graph:
            self._graph.clear(lane)
