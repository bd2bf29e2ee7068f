"""The loader. One item is one rank's whole part of one optimizer step."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from onav.data.batch import Batch, collate
from onav.data.corpus import Stored
from onav.data.pipeline import Pipeline, assemble
from onav.data.plan import Plan, Window, micro_batches, rank_share
from onav.data.shard_writer import inflections
from onav.spec.actions import Action
from onav.spec.streams import Arrays
from onav.support.parallel import prefetched


class Targets(Protocol):
    """What the loader asks of a loss."""

    key: str

    def _load(self, stored: Arrays, categories: Sequence[str]) -> np.ndarray: ...

    def _draw(self, window: Arrays, random: np.random.Generator) -> Arrays: ...


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Makes a stored demonstration into arrays to learn from."""

    goals: tuple[str, ...]
    pipeline: Pipeline
    inflection_weight: float
    stop_weight: float | None = None
    losses: Sequence[Targets] = ()

    def before_transforms(self, stored: Stored, read: Arrays) -> Arrays:
        return assemble(
            {name: read[name] for name in self.pipeline.needs},
            read["gps"],
            read["compass"],
            self.goals.index(stored.entry.goal),
            np.append(-1, read["actions"][:-1]),
        )

    def make(self, stored: Stored, random: np.random.Generator) -> Arrays:
        """Arrays [T, ...]: the inputs, the labels with their weights, and the losses' targets."""
        read, steps = stored.dataset.read(stored.entry), stored.entry.steps
        categories, labels = stored.dataset.manifest.categories, read["labels"]
        arrays = self.before_transforms(stored, read) | {"labels": labels.astype(np.int64)}
        arrays |= {loss.key: loss._load(read, categories) for loss in self.losses}
        weights = np.where(inflections(read["actions"], labels), self.inflection_weight, 1.0)
        if self.stop_weight is not None:
            weights[labels == Action.STOP] = self.stop_weight
        return self.pipeline.whole(arrays, random) | {
            "weights": (weights / weights.sum()).astype(np.float32),
            "shares": np.full(steps, 1 / steps, np.float32),
        }


class RankBatch(NamedTuple):
    """One rank's part of a global batch."""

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

    def __iter__(self) -> Iterator[RankBatch]:
        return prefetched(self.load, self._steps, self.workers)

    def load(self, step: int) -> RankBatch:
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
                [self._cut(examples[w.demonstration], w, random(*w)) for w in group],
                [self.demonstrations[w.demonstration].name for w in group],
                self.examples.pipeline.inputs,
                self.pin,
            )
            for group in micro_batches(share, self.budget, self.recurrent)
        ]
        count = len({window.demonstration for window in everyone})
        return RankBatch(step, batches, count, sum(window.steps for window in everyone))

    def _cut(self, example: Arrays, window: Window, random: np.random.Generator) -> Arrays:
        """A window of an example. Previous actions and weights stay those of the whole."""
        row = {name: array[window.start : window.stop] for name, array in example.items()}
        # Step indices never reach max_steps in evaluation, so windows beyond it are renumbered.
        first = window.start if window.stop <= self.max_steps else 0
        row["index"] = first + np.arange(window.steps)
        for loss in self.examples.losses:
            row |= loss._draw(row, random)
        return row
