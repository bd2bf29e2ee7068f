"""Who trains on what, decided before any tensor exists.

The global batch of a step is a pure function of the seed, the step, the recipe and the lengths.
Ranks and micro-batches only partition it.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onav.support.fingerprints import stable_seed
from onav.support.parallel import balance

_FEWEST_RECURRENT_ROWS = 32
"""A recurrence reads all its weights at each time step, however few its rows. So it is faster to
keep this many rows together and use activation checkpointing over time."""


class Window(NamedTuple):
    demonstration: int
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start


def _hashes(count: int, *parts: object) -> np.ndarray:
    """SplitMix64. NumPy's generators may change between releases, and the order must not."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(stable_seed(*parts))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(31)


class Plan:
    def __init__(
        self, lengths: Sequence[int], batch_size: int, seed: int, window: int | None = None
    ) -> None:
        self._lengths, self._batch_size = lengths, batch_size
        self._seed, self._window = seed, window
        self.steps_per_epoch = math.ceil(len(lengths) / batch_size)
        self._drawn: tuple[int, list[int], list[int]] | None = None

    def epoch_of(self, step: int) -> int:
        """Steps and epochs count from 0."""
        return step // self.steps_per_epoch

    def _order_and_offsets(self, epoch: int) -> tuple[list[int], list[int]]:
        drawn = self._drawn  # Read once, since loader threads may be in different epochs.
        if drawn is None or drawn[0] != epoch:
            count = len(self._lengths)
            order = np.argsort(_hashes(count, "order", self._seed, epoch), kind="stable")
            offsets = _hashes(count, "offset", self._seed, epoch) % np.uint64(self._window or 1) + 1
            drawn = self._drawn = (epoch, order.tolist(), offsets.tolist())
        return drawn[1], drawn[2]

    def global_batch(self, step: int) -> list[Window]:
        """All the windows of this step's demonstrations."""
        epoch, place = divmod(step, self.steps_per_epoch)
        order, offsets = self._order_and_offsets(epoch)
        windows = []
        for chosen in order[place * self._batch_size : (place + 1) * self._batch_size]:
            length = self._lengths[chosen]
            if self._window is None or length <= self._window:
                windows.append(Window(chosen, 0, length))
            else:
                cuts = [0, *range(offsets[chosen], length, self._window), length]
                windows += [Window(chosen, *span) for span in pairwise(cuts)]
        return windows


def rank_share(windows: Sequence[Window], rank: int, ranks: int) -> list[Window]:
    """One rank's windows, longest first, balanced by steps. It may be none."""
    return [windows[i] for i in balance([window.steps for window in windows], ranks)[rank]]


def micro_batches(share: Sequence[Window], budget: int, recurrent: bool) -> list[list[Window]]:
    """Cut windows, sorted longest first, into groups of at most `budget` padded steps.

    A recurrent policy's groups may be larger, since it can be run in chunks of time.
    """
    fewest = min(budget, _FEWEST_RECURRENT_ROWS) if recurrent else 1
    groups, start = [], 0
    while start < len(share):
        rows = max(fewest, budget // share[start].steps)
        groups.append(list(share[start : start + rows]))
        start += rows
    return groups


def time_chunks(lengths: Sequence[int], budget: int) -> list[tuple[int, int, int]]:
    """(rows, start, stop) for each piece of a micro-batch whose activations fit the budget.

    They are cut from the end, since the last is the only one that need not be computed twice.
    """
    live = (np.arange(lengths[0])[:, None] < np.array(lengths)).sum(axis=1)  # [T]
    chunks, stop = [], lengths[0]
    while stop:
        too_large = int((live[:stop] * np.arange(stop, 0, -1) > budget).sum())
        start = min(too_large, stop - 1)
        chunks.append((int(live[start]), start, stop))
        stop = start
    return chunks[::-1]
