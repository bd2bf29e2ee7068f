"""The loader. One item is one rank's whole share of one optimizer step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onav.batching.batch import Batch
from onav.batching.collate import collate, cut
from onav.batching.corpus import Stored
from onav.batching.examples import Examples
from onav.batching.plan import Plan, micro_batches, rank_share
from onav.support.prefetch import prefetched


class Share(NamedTuple):
    step: int
    """Counting from 0."""
    micro_batches: list[Batch]
    """None at all, if there are more ranks than windows."""
    demonstrations: int
    demo_steps: int
    """Both of the global batch."""


@dataclass(kw_only=True)
class Loader:
    """Workers are threads: reading, checksums and copies all release the GIL."""

    demonstrations: Sequence[Stored]
    examples: Examples
    batch_size: int
    seed: int
    window: int | None
    max_steps: int
    budget: int
    recurrent: bool
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin: bool = False
    steps: range | None = None
    """By default, one epoch."""

    def __post_init__(self) -> None:
        lengths = [stored.entry.steps for stored in self.demonstrations]
        self.plan = Plan(lengths, self.batch_size, self.seed, self.window)
        self._steps = range(self.plan.steps_per_epoch) if self.steps is None else self.steps

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[Share]:
        return prefetched(self.load, self._steps, self.workers)

    def load(self, step: int) -> Share:
        everyone = self.plan.global_batch(step)
        share = rank_share(everyone, self.rank, self.ranks)

        def random(*parts: int) -> np.random.Generator:
            return np.random.default_rng((self.seed, self.plan.epoch_of(step), *parts))

        examples = {
            chosen: self.examples.make(self.demonstrations[chosen], random(chosen))
            for chosen in {window.demonstration for window in share}
        }
        batches = [
            collate(
                [cut(examples[w.demonstration], w, self.max_steps, random(*w)) for w in group],
                [self.demonstrations[w.demonstration].name for w in group],
                self.examples.streams,
                self.pin,
            )
            for group in micro_batches(share, self.budget, self.recurrent)
        ]
        count = len({window.demonstration for window in everyone})
        return Share(step, batches, count, sum(window.steps for window in everyone))
