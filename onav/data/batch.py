"""The typed micro-batch, and the collator that pads it.

A batch whose tensors disagree about rows or length cannot be built.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from onav.formats.deferred import Deferred
from onav.spec.streams import STEP_STREAMS, Arrays
from onav.support.parallel import in_threads

STEP_FIELDS = (*STEP_STREAMS, "index", "trail")
"""The streams that Steps holds as fields."""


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
    """What a policy sees of B episodes, longest first, padded to T steps.

    Args:
        streams: [B, T, ...] each: those of the cameras, sensors and transforms that it reads.
        gps: [B, T, 2], forward and right of the start.
        compass: [B, T], in radians to the left.
        goal: [B, T], a row of the policy's goals.
        previous_action: [B, T], the action plus 1, and 0 at an episode's start.
        index: [B, T], the step's number in its episode.
        lengths: The real steps of each row.
        trail: [B, T, 72], if it is an input.
        queries: Set by the view loss. A policy is free to ignore it.
        wants_cells: Set by the map loss. A policy is free to ignore it.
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
        """The streams and the fields, by name."""
        return {**self.streams, **self._small_tensors()}

    def _small_tensors(self) -> dict[str, Tensor]:
        return {name: x for name in STEP_FIELDS if (x := getattr(self, name)) is not None}

    def packed(self, name: str) -> Tensor:
        """[N, ...]: any stream at the real steps.

        Args:
            name: Of one of `streams`, or of a field such as `gps`.
        """
        return self.pack(getattr(self, name) if name in STEP_FIELDS else self.streams[name])

    def map(self, change: Callable[[Tensor], Tensor], lengths: tuple[int, ...]) -> "Steps":
        """A copy with every tensor changed alike.

        Args:
            change: From one tensor [B, T, ...] to another.
            lengths: Of the rows that result.
        """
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
        """[N, ...]: the real steps alone.

        Args:
            padded: [B, T, ...].
        """
        flat = padded.flatten(0, 1)
        return flat if self._real is None else flat.index_select(0, self._real)

    def unpack(self, packed: Tensor) -> Tensor:
        """[B, T, ...], with zeros for padding.

        Args:
            packed: [N, ...].
        """
        rows, length = len(self.lengths), self.lengths[0]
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


class Workspace:
    """The threads that read deferred streams, and memory that earlier micro-batches have left.

    Touching fresh pages takes nearly as long as decoding a JPEG into them.
    """

    def __init__(self, threads: int) -> None:
        self.threads, self._spare = threads, deque[np.ndarray](maxlen=4)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        size, memory = math.prod(shape) * dtype.itemsize, np.empty(0, np.uint8)
        with suppress(IndexError):
            memory = self._spare.pop()
        if len(memory) < size:
            memory = np.empty(size, np.uint8)
        flat = np.frombuffer(memory.data, dtype, math.prod(shape))  # Its views keep it alive.
        weakref.finalize(flat, self._spare.append, memory)
        return flat.reshape(shape)


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _pad(rows: list[np.ndarray], pin: bool, workspace: Workspace) -> Tensor:
    """The only place where padding is added."""
    length = len(rows[0])
    is_constant = (isinstance(r, np.ndarray) and (len(r) == 1 or not r.strides[0]) for r in rows)
    if length > 1 and all(is_constant):
        once = _pad([row[:1] for row in rows], pin, workspace)
        return once.expand(-1, length, *once.shape[2:])
    shape, dtype = (len(rows), *rows[0].shape), rows[0].dtype
    if isinstance(rows[0], Deferred) and not pin:  # torch reuses pinned memory by itself.
        padded = torch.from_numpy(workspace.empty(shape, dtype))
    else:
        padded = torch.empty(shape, dtype=_torch_dtype(dtype), pin_memory=pin)
    if len(rows[-1]) == length and not any(isinstance(row, Deferred) for row in rows):
        np.concatenate(rows, out=padded.numpy().reshape(len(rows) * length, *shape[2:]))
        return padded
    unread: list[Callable[[], None]] = []
    for slot, row in zip(padded.numpy(), rows, strict=True):
        if isinstance(row, Deferred):
            unread += [*row.pieces(slot[: len(row)]), partial(slot[len(row) :].fill, 0)]
        else:
            slot[: len(row)], slot[len(row) :] = row, 0
    in_threads(unread, workspace.threads)
    return padded


def collate(
    inputs: Sequence[Arrays],
    names: Sequence[str],
    targets: Sequence[Arrays] = (),
    pin: bool = False,
    workspace: Workspace | None = None,
) -> Batch:
    """Pad rows that come longest first into a batch, for training and acting alike.

    With `pin`, copies to a GPU can be asynchronous.
    """
    workspace = workspace or Workspace(0)

    def padded(rows: Sequence[Arrays]) -> dict[str, Tensor]:
        return {name: _pad([row[name] for row in rows], pin, workspace) for name in rows[0]}

    streams = padded(inputs)
    fields: dict[str, Any] = {name: streams.pop(name) for name in STEP_FIELDS if name in streams}
    steps = Steps(streams, lengths=tuple(len(row["index"]) for row in inputs), **fields)
    return Batch(steps, padded(targets) if targets else {}, tuple(names))
