"""Who trains on what, decided before any tensor exists.

The global batch of a step is a pure function of the seed, the step, the recipe and the lengths.
Ranks and micro-batches only partition it.
"""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from onav.support.fingerprints import stable_seed
from onav.support.parallel import balance

_FEWEST_RECURRENT_ROWS = 32
"""A recurrence reads all its weights at each time step, however few its rows. So it is faster to
keep this many rows together and use activation checkpointing over time."""


class Window(NamedTuple):
    """A span of steps of one demonstration."""

    demonstration: int
    """This is its place among the epoch's `members`."""
    start: int
    stop: int

    @property
    def steps(self) -> int:
        return self.stop - self.start


class Quota(NamedTuple):
    """A dataset's size, and its draws in an epoch. Its demonstrations follow the last one's."""

    demonstrations: int
    draws: int


def favouring_newest(
    of_data: Sequence[Quota], earlier: int, newest: int, weight: float
) -> list[Quota]:
    """Return the quotas of the data, of so many `earlier` demonstrations, and of the `newest`.

    Each of the newest is drawn `weight` times as often as it would be. An epoch keeps its length.
    """
    quotas = [*of_data, Quota(earlier, earlier), Quota(newest, newest)]
    shares: list[float] = [quota.draws for quota in quotas]
    length = sum(shares)
    shares[-1] *= weight
    ends = [round(length * so_far / sum(shares)) for so_far in accumulate(shares, initial=0)]
    spans = zip(quotas, pairwise(ends), strict=True)
    return [quota._replace(draws=stop - start) for quota, (start, stop) in spans]


class PlanStart(NamedTuple):
    """Each round has other data, and so a plan of its own that begins a new epoch."""

    step: int = 0
    epoch: int = 0


class _Epoch(NamedTuple):
    number: int
    members: Sequence[int]
    order: list[int]
    offsets: list[int]
    """A member that is longer than a window is first cut after so many steps."""


def _hashes(count: int, *parts: object) -> np.ndarray:
    """Draw from SplitMix64, since NumPy's generators may change and the order must not."""
    state = np.arange(1, count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(stable_seed(*parts))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        state = (state ^ (state >> np.uint64(shift))) * np.uint64(factor)
    return state ^ (state >> np.uint64(31))


def _permutation(count: int, *parts: object) -> np.ndarray:
    return np.argsort(_hashes(count, *parts), kind="stable")


class Plan:
    """The global batch of every step.

    Without `quotas`, an epoch has each demonstration once. With them it is just as long.
    """

    def __init__(
        self,
        lengths: Sequence[int],
        batch_size: int,
        seed: int,
        window: int | None = None,
        quotas: Sequence[Quota] = (),
        start: PlanStart = PlanStart(),
    ) -> None:
        self._lengths = lengths
        self._batch_size = batch_size
        self._seed = seed
        self._window = window
        self._quotas = quotas
        self._start = start
        self.steps_per_epoch = math.ceil(len(lengths) / batch_size)
        self._drawn: _Epoch | None = None

    def locate(self, step: int) -> tuple[int, int]:
        """Return the step's epoch, and its place in that. All count from 0."""
        epochs, place = divmod(step - self._start.step, self.steps_per_epoch)
        return self._start.epoch + epochs, place

    def epoch_of(self, step: int) -> int:
        return self.locate(step)[0]

    def members(self, step: int) -> Sequence[int]:
        """Return the demonstrations of this step's epoch. With quotas, one may come twice."""
        return self._epoch(self.epoch_of(step)).members

    def _draw_members(self, epoch: int) -> Sequence[int]:
        """Read each dataset on across epochs, and shuffle it anew whenever it is used up."""
        if not self._quotas:
            return range(len(self._lengths))
        members = []
        firsts = accumulate((quota.demonstrations for quota in self._quotas), initial=0)
        for number, ((size, draws), first) in enumerate(zip(self._quotas, firsts, strict=False)):
            if not draws:
                continue
            first_pass, skipped = divmod(epoch * draws, size)
            passes = range(first_pass, first_pass + math.ceil((skipped + draws) / size))
            orders = [_permutation(size, "pass", self._seed, number, each) for each in passes]
            drawn = np.concatenate(orders)[skipped : skipped + draws]
            members += (first + drawn).tolist()
        return members

    def _epoch(self, epoch: int) -> _Epoch:
        drawn = self._drawn  # It is read once, since loader threads may be in different epochs.
        if drawn is None or drawn.number != epoch:
            count = len(self._lengths)
            order = _permutation(count, "order", self._seed, epoch)
            offsets = _hashes(count, "offset", self._seed, epoch) % np.uint64(self._window or 1) + 1
            drawn = _Epoch(epoch, self._draw_members(epoch), order.tolist(), offsets.tolist())
            self._drawn = drawn
        return drawn

    def global_batch(self, step: int) -> list[Window]:
        """Return all the windows of this step's demonstrations."""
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
    """Return one rank's windows, longest first and balanced by steps. There may be none."""
    shares = balance([window.steps for window in windows], ranks)
    return [windows[index] for index in shares[rank]]


def micro_batches(share: Sequence[Window], budget: int, recurrent: bool) -> list[list[Window]]:
    """Cut windows, sorted longest first, into groups of at most `budget` padded steps.

    A recurrent policy's groups may be larger, since it can be run in chunks of time.
    """
    fewest = 1
    if recurrent:
        fewest = min(budget, _FEWEST_RECURRENT_ROWS)
    groups = []
    start = 0
    while start < len(share):
        rows = max(fewest, budget // share[start].steps)
        groups.append(list(share[start : start + rows]))
        start += rows
    return groups


def time_chunks(lengths: Sequence[int], budget: int) -> list[tuple[int, int, int]]:
    """Return (rows, start, stop) for each piece of a micro-batch whose activations fit the budget.

    They are cut from the end, since the last is the only one that need not be computed twice.
    """
    live = (np.arange(lengths[0])[:, None] < np.array(lengths)).sum(axis=1)  # [T]
    chunks = []
    stop = lengths[0]
    while stop:
        size_by_start = live[:stop] * np.arange(stop, 0, -1)  # It falls as the start moves on.
        first_that_fits = int((size_by_start > budget).sum())
        start = min(first_that_fits, stop - 1)
        chunks.append((int(live[start]), start, stop))
        stop = start
    return chunks[::-1]
