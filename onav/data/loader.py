"""The loader. One item is one rank's whole part of one optimizer step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onav.data.batch import Batch, Workspace, collate
from onav.data.corpus import Stored
from onav.data.examples import Example, Examples
from onav.data.plan import Plan, PlanStart, Quota, Window, micro_batches, rank_share
from onav.spec.streams import HEIGHT
from onav.support.parallel import in_threads, prefetched

_CONNECTIONS = 8
"""Requests at a time to a remote dataset, where each spends most of its time waiting."""


class RankBatch(NamedTuple):
    """One rank's part of a global batch."""

    step: int
    """Counting from 0."""
    micro_batches: Sequence[Batch]
    """None at all, if there are more ranks than windows."""
    demonstrations: int
    demo_steps: int
    """Both of the global batch."""


class _MadeInTurn(Sequence[Batch]):
    """Micro-batches that are too large to hold all at once. The first is ready."""

    def __init__(self, make: Callable[[int], Batch], count: int, ahead: int) -> None:
        self._make, self._count, self._ahead = make, count, ahead
        self._ready = {0: make(0)} if count else {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        return self._ready.pop(number, None) or self._make(range(self._count)[number])

    def __iter__(self) -> Iterator[Batch]:
        return prefetched(self.__getitem__, range(self._count), self._ahead)


@dataclass(kw_only=True)
class Loader:
    """Workers are threads: reading, checksums, decoding and copies all release the GIL."""

    demonstrations: Sequence[Stored]
    examples: Examples
    batch_size: int
    seed: int
    window: int | None
    max_steps: int
    budget: int
    recurrent: bool
    quotas: Sequence[Quota] = ()
    start: PlanStart = PlanStart()
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin: bool = False
    steps: range | None = None
    """By default, one epoch."""

    def __post_init__(self) -> None:
        lengths = [stored.entry.steps for stored in self.demonstrations]
        self.plan = Plan(lengths, self.batch_size, self.seed, self.window, self.quotas, self.start)
        self._steps = range(self.plan.steps_per_epoch) if self.steps is None else self.steps
        datasets = {stored.dataset for stored in self.demonstrations}
        self._connections = _CONNECTIONS * any(dataset.is_remote for dataset in datasets)
        self._workspace = Workspace(max(self.workers, self._connections))
        self._is_large = any(dataset.manifest.inputs.has_files_of_steps for dataset in datasets)
        self.ahead = min(self.workers, 1) if self._is_large else self.workers
        """Steps to load ahead. With frames or tokens, workers share one micro-batch instead."""

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[RankBatch]:
        return prefetched(self.load, self._steps, self.ahead)

    def load(self, step: int) -> RankBatch:
        everyone = self.plan.global_batch(step)
        share = rank_share(everyone, self.rank, self.ranks)

        def random(*parts: int) -> np.random.Generator:
            return np.random.default_rng((self.seed, self.plan.epoch_of(step), *parts))

        members, places = self.plan.members(step), sorted({w.demonstration for w in share})
        chosen = {place: self.demonstrations[members[place]] for place in places}
        making = [partial(self.examples.make, stored, random(n)) for n, stored in chosen.items()]
        examples = dict(zip(chosen, in_threads(making, self._connections), strict=True))
        groups = micro_batches(share, self.budget, self.recurrent and not self._is_large)

        def micro_batch(number: int) -> Batch:
            windows = groups[number]
            rows = [self._cut(examples[w.demonstration], w, random(*w)) for w in windows]
            return collate(
                [row.inputs for row in rows],
                [chosen[window.demonstration].name for window in windows],
                [row.targets for row in rows],
                self.pin,
                self._workspace,
            )

        batches: Sequence[Batch]
        if self._is_large:
            batches = _MadeInTurn(micro_batch, len(groups), self.ahead)
        else:
            batches = list(map(micro_batch, range(len(groups))))
        count = len({window.demonstration for window in everyone})
        return RankBatch(step, batches, count, sum(window.steps for window in everyone))

    def _cut(self, example: Example, window: Window, random: np.random.Generator) -> Example:
        """Return a window of an example. Previous actions and weights stay those of the whole."""
        span = slice(window.start, window.stop)
        inputs = {name: array[span] for name, array in example.inputs.items()}
        targets = {name: array[span] for name, array in example.targets.items()}
        # Step indices never reach max_steps in evaluation, so windows beyond it are renumbered.
        first = window.start if window.stop <= self.max_steps else 0
        inputs["index"] = first + np.arange(window.steps)
        for loss in self.examples.losses:
            targets |= loss.draw_for_window(targets | inputs, random)
        inputs.pop(HEIGHT, None)
        return Example(inputs, targets)
