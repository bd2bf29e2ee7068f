"""The loader. One item is one rank's whole part of one optimizer step."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from onav.data.batch import Batch, Workspace, collate
from onav.data.corpus import Stored
from onav.data.pipeline import Pipeline, assemble
from onav.data.plan import Plan, PlanStart, Quota, Window, micro_batches, rank_share
from onav.formats.heights import heights_of
from onav.spec.actions import Action, inflections
from onav.spec.goal_names import GoalNames
from onav.spec.streams import HEIGHT, Arrays
from onav.support.parallel import in_threads, prefetched

_CONNECTIONS = 8
"""Requests at a time to a remote dataset, where each spends most of its time waiting."""


class Targets(Protocol):
    """What the loader asks of a loss."""

    key: str

    def _load(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray: ...

    def _draw(self, window: Arrays, random: np.random.Generator) -> Arrays: ...


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Makes a stored demonstration into arrays to learn from."""

    goals: tuple[str, ...]
    pipeline: Pipeline
    inflection_weight: float
    stop_weight: float | None = None
    losses: Sequence[Targets] = ()

    @cached_property
    def _names(self) -> GoalNames:
        return GoalNames(self.goals)

    def before_transforms(self, stored: Stored, read: Arrays) -> Arrays:
        """The streams of another task's goals are zeros."""

        def zeros(name: str) -> np.ndarray:
            stream = self.pipeline.sources[name]
            return np.broadcast_to(
                np.zeros(stream.shape, stream.dtype), (stored.entry.steps, *stream.shape)
            )

        streams = {n: read[n] if n in read else zeros(n) for n in self.pipeline.needs}
        if self.pipeline.reads_height:
            streams[HEIGHT] = heights_of(read)
        return assemble(
            streams,
            read["gps"],
            read["compass"],
            self._names.row(stored.entry.goal) or 0,  # A policy that reads text may not know it.
            np.append(-1, read["actions"][:-1]),
        )

    def make(self, stored: Stored, random: np.random.Generator) -> Arrays:
        """Arrays [T, ...]: the inputs, the labels with their weights, and the losses' targets."""
        read, steps = stored.dataset.read(stored.entry), stored.entry.steps
        categories, labels = stored.dataset.manifest.categories, read["labels"]
        arrays = self.before_transforms(stored, read) | {"labels": labels.astype(np.int64)}
        arrays |= {
            loss.key: loss._load(read, categories, stored.entry.goal) for loss in self.losses
        }
        weights = np.where(inflections(read["actions"], labels), self.inflection_weight, 1.0)
        if self.stop_weight is not None:
            weights[labels == Action.STOP] = self.stop_weight
        if stored.entry.unread_steps and (labels != Action.STOP).any():
            weights[labels == Action.STOP] = 0  # Its failed STOP may not have been its last step.
        example = self.pipeline.whole(arrays, random)
        if HEIGHT in read:  # A loss may draw by floor.
            example[HEIGHT] = read[HEIGHT]
        return example | {
            "weights": (weights / weights.sum()).astype(np.float32),
            "shares": np.full(steps, 1 / steps, np.float32),
        }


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
            return collate(
                [self._cut(examples[w.demonstration], w, random(*w)) for w in groups[number]],
                [chosen[w.demonstration].name for w in groups[number]],
                self.examples.pipeline.inputs,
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

    def _cut(self, example: Arrays, window: Window, random: np.random.Generator) -> Arrays:
        """A window of an example. Previous actions and weights stay those of the whole."""
        row = {name: array[window.start : window.stop] for name, array in example.items()}
        # Step indices never reach max_steps in evaluation, so windows beyond it are renumbered.
        first = window.start if window.stop <= self.max_steps else 0
        row["index"] = first + np.arange(window.steps)
        for loss in self.examples.losses:
            row |= loss._draw(row, random)
        row.pop(HEIGHT, None)
        return row
