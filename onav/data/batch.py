"""The typed micro-batch. Its tensors cannot disagree about rows or length, or it is not built."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Queries(NamedTuple):
    """At each step, a pose whose view the auxiliary task asks for."""

    tokens: Tensor  # [B, T, D]
    gps: Tensor  # [B, T, 2]
    compass: Tensor  # [B, T]


def _require_aligned(lengths: tuple[int, ...], tensors: dict[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.shape[:2] != (len(lengths), lengths[0]):
            raise ValueError(
                f"{name} is {list(tensor.shape)} in a batch of {len(lengths)} by {lengths[0]} steps"
            )


@dataclass(frozen=True)
class Steps:
    """What a policy sees of B episodes, longest first, padded with zeros to T steps."""

    streams: dict[str, Tensor]
    """float16 features [B, T, F] or uint8 frames [B, T, h, w, C]."""
    gps: Tensor  # [B, T, 2]
    compass: Tensor  # [B, T]
    goal: Tensor  # [B, T]: a row of the policy's goals
    previous_action: Tensor  # [B, T]: the action plus 1, and 0 at an episode's start
    index: Tensor  # [B, T]: the step's number in its episode
    lengths: tuple[int, ...]
    trail: Tensor | None = field(default=None, kw_only=True)  # [B, T, 72], if it is an input
    queries: Queries | None = field(default=None, kw_only=True)
    wants_cells: bool = field(default=False, kw_only=True)
    """Both are set only for the auxiliary tasks, which a policy is free to ignore."""

    def __post_init__(self) -> None:
        if list(self.lengths) != sorted(self.lengths, reverse=True):
            raise ValueError(f"lengths must be longest first, unlike {self.lengths}")
        _require_aligned(self.lengths, {**self.streams, **self._small_tensors()})

    def _small_tensors(self) -> dict[str, Tensor]:
        names = ("gps", "compass", "goal", "previous_action", "index", "trail")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}

    def map(self, change: Callable[[Tensor], Tensor], lengths: tuple[int, ...]) -> "Steps":
        streams = {name: change(stream) for name, stream in self.streams.items()}
        small: dict[str, Any] = {name: change(x) for name, x in self._small_tensors().items()}
        return Steps(streams, lengths=lengths, **small)

    @cached_property
    def _real(self) -> Tensor | None:
        """Built from the lengths on the host, so that a GPU is never waited for."""
        if self.lengths[0] == self.lengths[-1]:
            return None
        real = np.flatnonzero(np.arange(self.lengths[0]) < np.array(self.lengths)[:, None])
        return torch.from_numpy(real).to(self.gps.device, non_blocking=True)

    def pack(self, padded: Tensor) -> Tensor:
        """[B, T, ...] to [N, ...], the real steps alone."""
        flat = padded.flatten(0, 1)
        return flat if self._real is None else flat.index_select(0, self._real)

    def unpack(self, packed: Tensor) -> Tensor:
        """[N, ...] to [B, T, ...], with zeros for padding."""
        rows, length = len(self.lengths), self.lengths[0]
        if self._real is not None:
            zeros = packed.new_zeros(rows * length, *packed.shape[1:])
            packed = zeros.index_copy_(0, self._real, packed)
        return packed.unflatten(0, (rows, length))


@dataclass(frozen=True)
class Batch:
    steps: Steps
    targets: dict[str, Tensor]
    """[B, T, ...] each. `labels`; `weights` and `shares`, which sum to 1 over a demonstration,
    with and without inflection weighting; and what the auxiliary tasks need."""
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        _require_aligned(self.steps.lengths, self.targets)
        if len(self.names) != len(self.steps.lengths):
            raise ValueError(f"{len(self.names)} names for {len(self.steps.lengths)} rows")

    def _map(self, change: Callable[[Tensor], Tensor], lengths: tuple[int, ...]) -> "Batch":
        return replace(
            self,
            steps=self.steps.map(change, lengths),
            targets={name: change(tensor) for name, tensor in self.targets.items()},
            names=self.names[: len(lengths)],
        )

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True), self.steps.lengths)

    def chunk(self, rows: int, start: int, stop: int) -> "Batch":
        lengths = tuple(min(length, stop) - start for length in self.steps.lengths[:rows])
        return self._map(lambda tensor: tensor[:rows, start:stop], lengths)

    def row(self, row: int) -> "Batch":
        length = self.steps.lengths[row]
        alone = self._map(lambda tensor: tensor[row : row + 1, :length], (length,))
        return replace(alone, names=(self.names[row],))
