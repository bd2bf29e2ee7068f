"""The collator, which is the only place where padding is added."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onav.data.batch import STEP_FIELDS, Batch, Steps
from onav.formats.deferred import Deferred
from onav.spec.streams import Arrays


class Workspace:
    """The threads that read deferred streams, and memory that earlier micro-batches have left.

    Touching fresh pages takes nearly as long as decoding a JPEG into them.
    """

    def __init__(self, threads: int) -> None:
        # Micro-batches that are made at the same time share these, so no more decode than asked.
        self._pool = ThreadPoolExecutor(threads) if threads > 1 else None
        self._spare = deque[np.ndarray](maxlen=4)

    def run(self, calls: Sequence[Callable[[], None]]) -> None:
        """Make the calls, and return once all are over."""
        each_of = map if self._pool is None else self._pool.map
        for _ in each_of(lambda call: call(), calls):
            pass

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> np.ndarray:
        """Return an array whose memory comes back here once nothing refers to it."""
        count = math.prod(shape)
        memory = np.empty(0, np.uint8)
        with suppress(IndexError):
            memory = self._spare.pop()
        if len(memory) < count * dtype.itemsize:
            # Pages cost nothing until they are touched, and the room may fit a later micro-batch.
            memory = np.empty(2 * count * dtype.itemsize, np.uint8)
        flat = np.frombuffer(memory.data, dtype, count)  # Its views keep it alive.
        weakref.finalize(flat, self._spare.append, memory)
        return flat.reshape(shape)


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


@cache
def _torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    return torch.from_numpy(np.empty(0, dtype)).dtype


def _is_constant(row: np.ndarray) -> bool:
    """Return True for a stream that is stored once an episode."""
    return isinstance(row, np.ndarray) and (len(row) == 1 or not row.strides[0])


def _pad(rows: list[np.ndarray], pin: bool, workspace: Workspace) -> Tensor:
    """Return one stream's rows as [B, T, ...], with zeros after the shorter ones."""
    length = len(rows[0])
    if length > 1 and all(map(_is_constant, rows)):
        once = _pad([row[:1] for row in rows], pin, workspace)
        return once.expand(-1, length, *once.shape[2:])

    shape = (len(rows), *rows[0].shape)
    if isinstance(rows[0], Deferred) and not pin:  # torch reuses pinned memory by itself.
        padded = torch.from_numpy(workspace.empty(shape, rows[0].dtype))
    else:
        padded = torch.empty(shape, dtype=_torch_dtype(rows[0].dtype), pin_memory=pin)
    if len(rows[-1]) == length and not any(isinstance(row, Deferred) for row in rows):
        np.concatenate(rows, out=padded.numpy().reshape(len(rows) * length, *shape[2:]))
        return padded

    unread: list[Callable[[], None]] = []
    for slot, row in zip(padded.numpy(), rows, strict=True):
        if isinstance(row, Deferred):
            unread += row.pieces(slot[: len(row)])
            unread.append(partial(slot[len(row) :].fill, 0))
        else:
            slot[: len(row)] = row
            slot[len(row) :] = 0
    workspace.run(unread)
    return padded
