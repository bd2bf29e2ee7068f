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
    """Its place among the epoch's `members`."""
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start


class Quota(NamedTuple):
    """Of one dataset, whose demonstrations follow those of the dataset before it."""

    demonstrations: int
    draws: int
    """In each epoch."""


class PlanStart(NamedTuple):
    """Each round of DAgger has more data, and so a plan of its own that begins a new epoch."""

    step: int = 0
    epoch: int = 0


class _Epoch(NamedTuple):
    number: int
    members: Sequence[int]
    order: list[int]
    offsets: list[int]


def _hashes(count: int, *parts: object) -> np.ndarray:
    """SplitMix64. NumPy's generators may change between releases, and the order must not."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(stable_seed(*parts))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ state >> np.uint64(shift)) * np.uint64(factor)
    return state ^ state >> np.uint64(31)


class Plan:
    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        seed: int,
        window: int | None = None,
        quotas: Sequence[Quota] = (),
        start: PlanStart = PlanStart(),
    ) -> None:
        """Without `quotas`, an epoch has each demonstration once. With them it is as long."""
        self._lengths, self._batch_size, self._start = lengths, batch_size, start
        self._seed, self._window, self._quotas = seed, window, quotas
        self.steps_per_epoch = math.ceil(len(lengths) / batch_size)
        self._drawn: _Epoch | None = None

    def locate(self, step: int) -> tuple[int, int]:
        """The step's epoch, and its place in that. All count from 0."""
        epochs, place = divmod(step - self._start.step, self.steps_per_epoch)
        return self._start.epoch + epochs, place

    def epoch_of(self, step: int) -> int:
        return self.locate(step)[0]

    def members(self, step: int) -> Sequence[int]:
        """The demonstrations of this step's epoch. One of a weighted dataset can come again."""
        return self._epoch(self.epoch_of(step)).members

    def _draw_members(self, epoch: int) -> Sequence[int]:
        """Each dataset is read on across epochs, and shuffled anew whenever it has been used up."""
        members, first = list[int](), 0
        for number, (size, draws) in enumerate(self._quotas):
            first_pass, skipped = divmod(epoch * draws, size)
            passes = [
                np.argsort(_hashes(size, "pass", self._seed, number, each), kind="stable")
                for each in range(first_pass, first_pass + math.ceil((skipped + draws) / size))
            ]
            members += (first + np.concatenate(passes)[skipped : skipped + draws]).tolist()
            first += size
        return members or range(len(self._lengths))

    def _epoch(self, epoch: int) -> _Epoch:
        drawn = self._drawn  # Read once, since loader threads may be in different epochs.
        if drawn is None or drawn.number != epoch:
            count = len(self._lengths)
            order = np.argsort(_hashes(count, "order", self._seed, epoch), kind="stable")
            offsets = _hashes(count, "offset", self._seed, epoch) % np.uint64(self._window or 1) + 1
            members = self._draw_members(epoch)
            drawn = self._drawn = _Epoch(epoch, members, order.tolist(), offsets.tolist())
        return drawn

    def global_batch(self, step: int) -> list[Window]:
        """All the windows of this step's demonstrations."""
        epoch, place = self.locate(step)
        _, members, order, offsets = self._epoch(epoch)
        windows = []
        for chosen in order[place * self._batch_size : (place + 1) * self._batch_size]:
            length = self._lengths[members[chosen]]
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
