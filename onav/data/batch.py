"""The typed micro-batch. One whose tensors disagree about rows or length cannot be built."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onav.spec.streams import STEP_STREAMS

STEP_FIELDS = (*STEP_STREAMS, "index", "trail")
"""The streams that Steps holds as fields."""


class Queries(NamedTuple):
    """The view loss asks at each step what would be seen from one of these poses."""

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
    """What a policy sees of B episodes, longest first, padded to T steps.

    Args:
        streams: The cameras', sensors' and transforms' streams that it reads, [B, T, ...] each.
        gps: [B, T, 2], forward and right of the start.
        compass: [B, T], in radians to the left.
        goal: [B, T], a row of the policy's goals.
        previous_action: [B, T], the action plus 1, and 0 at an episode's start.
        index: [B, T], the step's number in its episode.
        lengths: The number of real steps in each row.
        trail: [B, T, 72], if it is an input.
        queries: The view loss sets it. A policy is free to ignore it.
        wants_cells: The map loss sets it. A policy is free to ignore it.
    """

    streams: dict[str, Tensor]
    gps: Tensor
    compass: Tensor
    goal: Tensor
    previous_action: Tensor
    index: Tensor
    lengths: tuple[int, ...]
    trail: Tensor | None = field(default=None, kw_only=True)
    queries: Queries | None = field(default=None, kw_only=True)
    wants_cells: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if list(self.lengths) != sorted(self.lengths, reverse=True):
            raise ValueError(f"lengths must be longest first, unlike {self.lengths}")
        _require_aligned(self.lengths, self.tensors())

    def tensors(self) -> dict[str, Tensor]:
        """Return the streams and the fields, by name."""
        return {**self.streams, **self._small_tensors()}

    def _small_tensors(self) -> dict[str, Tensor]:
        fields = {name: getattr(self, name) for name in STEP_FIELDS}
        return {name: tensor for name, tensor in fields.items() if tensor is not None}

    def packed(self, name: str) -> Tensor:
        """Return any stream at the real steps, [N, ...].

        Args:
            name: The name of one of `streams`, or of a field such as `gps`.
        """
        if name in STEP_FIELDS:
            return self.pack(getattr(self, name))
        return self.pack(self.streams[name])

    def map(self, change: Callable[[Tensor], Tensor], lengths: tuple[int, ...]) -> "Steps":
        """Return a copy with every tensor changed alike.

        Args:
            change: A function from one tensor [B, T, ...] to another.
            lengths: The lengths of the rows that result.
        """
        streams = {name: change(stream) for name, stream in self.streams.items()}
        small: dict[str, Any] = {name: change(x) for name, x in self._small_tensors().items()}
        return Steps(streams, lengths=lengths, **small)

    @cached_property
    def _real(self) -> Tensor | None:
        """Return the places of the real steps. The host finds them, so no GPU is waited for."""
        if self.lengths[0] == self.lengths[-1]:
            return None
        real = np.flatnonzero(np.arange(self.lengths[0]) < np.array(self.lengths)[:, None])
        return torch.from_numpy(real).to(self.gps.device, non_blocking=True)

    def pack(self, padded: Tensor) -> Tensor:
        """Return the real steps alone, [N, ...].

        Args:
            padded: [B, T, ...].
        """
        flat = padded.flatten(0, 1)
        if self._real is None:
            return flat
        return flat.index_select(0, self._real)

    def unpack(self, packed: Tensor) -> Tensor:
        """Return [B, T, ...], with zeros for padding.

        Args:
            packed: [N, ...].
        """
        rows = len(self.lengths)
        length = self.lengths[0]
        if self._real is not None:
            zeros = packed.new_zeros(rows * length, *packed.shape[1:])
            packed = zeros.index_copy_(0, self._real, packed)
        return packed.unflatten(0, (rows, length))


class _PackedTargets(Mapping[str, Tensor]):
    """A batch's targets at its real steps. Only those that are asked for are copied."""

    def __init__(self, batch: "Batch") -> None:
        self._batch = batch

    def __getitem__(self, name: str) -> Tensor:
        return self._batch.steps.pack(self._batch.targets[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._batch.targets)

    def __len__(self) -> int:
        return len(self._batch.targets)


@dataclass(frozen=True)
class Batch:
    """The inputs and the targets of B windows of demonstrations.

    Args:
        steps: The inputs.
        targets: [B, T, ...] each, with zeros for padding. They are what `make_targets` gave, the
            `labels`, the auxiliary losses' targets, and each step's `weights` and `shares`. Those
            two sum to 1 over a demonstration, with and without inflection weighting.
        names: The name of each row's demonstration.
    """

    steps: Steps
    targets: dict[str, Tensor]
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        _require_aligned(self.steps.lengths, self.targets)
        if len(self.names) != len(self.steps.lengths):
            raise ValueError(f"{len(self.names)} names for {len(self.steps.lengths)} rows")

    @property
    def packed_targets(self) -> Mapping[str, Tensor]:
        """Return the targets at the N real steps, [N, ...] each."""
        return _PackedTargets(self)

    def _map(self, change: Callable[[Tensor], Tensor], lengths: tuple[int, ...]) -> "Batch":
        return replace(
            self,
            steps=self.steps.map(change, lengths),
            targets={name: change(tensor) for name, tensor in self.targets.items()},
            names=self.names[: len(lengths)],
        )

    def to(self, device: torch.device) -> "Batch":
        """Return the batch on a device.

        Args:
            device: Where its tensors go.
        """
        if device == self.steps.gps.device:
            return self
        return self._map(lambda tensor: _moved(tensor, device), self.steps.lengths)

    def chunk(self, rows: int, start: int, stop: int) -> "Batch":
        """Return a span of time of the first rows.

        Args:
            rows: How many rows reach into the span.
            start: The span's first step.
            stop: The step after its last.
        """
        lengths = tuple(min(length, stop) - start for length in self.steps.lengths[:rows])
        return self._map(lambda tensor: tensor[:rows, start:stop], lengths)

    def row(self, row: int) -> "Batch":
        """Return one row as a batch of its own.

        Args:
            row: Its number.
        """
        length = self.steps.lengths[row]
        alone = self._map(lambda tensor: tensor[row : row + 1, :length], (length,))
        return replace(alone, names=(self.names[row],))


def _moved(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.stride(1) == 0:  # A stream that is per episode travels once.
        return tensor[:, :1].to(device, non_blocking=True).expand_as(tensor)
    return tensor.to(device, non_blocking=True)
