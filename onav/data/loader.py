"""The loader. One item is one rank's whole part of one optimizer step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from onav.data.batch import Batch
from onav.data.collator import Workspace, collate
from onav.data.corpus import Stored
from onav.data.examples import Example, Examples
from onav.data.plan import Plan, PlanStart, Quota, Window, micro_batches, rank_share
from onav.spec.streams import HEIGHT
from onav.support.parallel import in_threads, prefetched

_CONNECTIONS = 8
"""A remote dataset gets so many requests at a time, since each mostly waits."""
_CPU = torch.device("cpu")


class RankBatch(NamedTuple):
    """One rank's part of a global batch."""

    step: int
    """It counts from 0."""
    micro_batches: Sequence[Batch]
    """Each still needs `finish`. There are none if there are more ranks than windows."""
    demonstrations: int
    """The number of demonstrations in the whole global batch."""
    demo_steps: int
    """The number of their steps."""
    finish: Callable[[Batch], Batch]
    """This puts a micro-batch on the model's device, and there augments and resizes its frames."""
    fillers: int = 0
    """So many of the last micro-batches count for nothing. They only keep the ranks in step."""

    @property
    def counted(self) -> int:
        """Return the number of micro-batches that are no fillers."""
        return len(self.micro_batches) - self.fillers


class _MadeInTurn(Sequence[Batch]):
    """Micro-batches that are too large to hold all at once. The first is made ahead."""

    def __init__(self, make: Callable[[int], Batch], count: int, ahead: int) -> None:
        self._make = make
        self._count = count
        self._ahead = ahead
        self._ready = {0: make(0)} if count else {}

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, number: Any) -> Any:
        return self._ready.pop(number, None) or self._make(range(self._count)[number])

    def __iter__(self) -> Iterator[Batch]:
        return prefetched(self.__getitem__, range(self._count), self._ahead)


@dataclass(kw_only=True)
class Loader:
    """Reads and collates what the plan gives one rank.

    Its workers are threads, since reading, checksums, decoding and copies all release the GIL.
    """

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
    in_step: bool = False
    """With this, every rank gets equally many micro-batches."""
    workers: int = 0
    device: torch.device = _CPU
    steps: range | None = None
    """The optimizer steps to load. By default they are one epoch."""

    def __post_init__(self) -> None:
        lengths = [stored.entry.steps for stored in self.demonstrations]
        self.plan = Plan(lengths, self.batch_size, self.seed, self.window, self.quotas, self.start)
        self._steps = range(self.plan.steps_per_epoch) if self.steps is None else self.steps

        pipeline = self.examples.pipeline
        if not any(loss.may_draw_from_frames for loss in self.examples.losses):
            pipeline = pipeline.leaving_frames_to_device()
        self._examples = replace(self.examples, pipeline=pipeline)
        self._device_work = pipeline.device_work
        self._copying = None
        if self.device.type == "cuda":
            self._copying = torch.cuda.Stream(self.device)
            self._computing = torch.cuda.current_stream(self.device)

        datasets = {stored.dataset for stored in self.demonstrations}
        is_remote = any(dataset.is_remote for dataset in datasets)
        self._connections = _CONNECTIONS if is_remote else 0
        self._workspace = Workspace(max(self.workers, self._connections))
        self._is_large = any(dataset.manifest.inputs.has_files_of_steps for dataset in datasets)
        self.ahead = min(self.workers, 1) if self._is_large else self.workers
        """How many steps are loaded ahead. With frames or tokens, workers share one micro-batch."""

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[RankBatch]:
        return prefetched(self.load, self._steps, self.ahead)

    def load(self, step: int) -> RankBatch:
        global_batch = self.plan.global_batch(step)
        groups = self._groups_of(global_batch, self.rank)
        fillers = 0
        if self.in_step:
            most = max(len(self._groups_of(global_batch, rank)) for rank in range(self.ranks))
            fillers = most - len(groups)
            window = groups[-1][-1] if groups else global_batch[0]
            groups += [[window._replace(stop=window.start + 1)]] * fillers
        demonstrations = len({window.demonstration for window in global_batch})
        demo_steps = sum(window.steps for window in global_batch)
        batches = self._micro_batches(step, groups)
        return RankBatch(step, batches, demonstrations, demo_steps, self._finish, fillers)

    def sample(self, step: int, most_steps: int) -> Batch:
        """Return the start of a step's longest window, finished. It is the same on every rank."""
        window = max(self.plan.global_batch(step), key=lambda each: each.steps)
        start = window._replace(stop=min(window.stop, window.start + most_steps))
        return self._finish(self._micro_batches(step, [[start]])[0])

    def _groups_of(self, global_batch: Sequence[Window], rank: int) -> list[list[Window]]:
        share = rank_share(global_batch, rank, self.ranks)
        return micro_batches(share, self.budget, self.recurrent and not self._is_large)

    def _micro_batches(self, step: int, groups: Sequence[Sequence[Window]]) -> Sequence[Batch]:
        def random(*parts: int) -> np.random.Generator:
            return np.random.default_rng((self.seed, self.plan.epoch_of(step), *parts))

        members = self.plan.members(step)
        places = sorted({window.demonstration for group in groups for window in group})
        stored = {place: self.demonstrations[members[place]] for place in places}
        starts = defaultdict(list)
        for window in self.plan.global_batch(step):
            starts[window.demonstration].append(window.start)
        making = [
            partial(self._examples.make, stored[place], random(place), starts[place])
            for place in places
        ]
        examples = dict(zip(places, in_threads(making, self._connections), strict=True))

        def micro_batch(number: int) -> Batch:
            windows = groups[number]
            rows = [
                self._cut(examples[each.demonstration], each, random(*each)) for each in windows
            ]
            # Rows with gaps are shorter than their windows, and the longest must come first.
            order = np.argsort([-len(row.inputs["index"]) for row in rows], kind="stable")
            rows = [rows[place] for place in order]
            return collate(
                [row.inputs for row in rows],
                [stored[windows[place].demonstration].name for place in order],
                [row.targets for row in rows],
                self.device.type == "cuda",
                self._workspace,
            )

        if self._is_large:
            return _MadeInTurn(lambda n: self._sent_ahead(micro_batch(n)), len(groups), self.ahead)
        return [micro_batch(number) for number in range(len(groups))]

    def _sent_ahead(self, batch: Batch) -> Batch:
        """Copy a micro-batch to a GPU while that computes. Only the loader's thread waits."""
        if self._copying is None:
            return batch
        torch.cuda.set_device(self.device)  # A new thread would start a context on the first GPU.
        with torch.cuda.stream(self._copying):
            batch = batch.to(self.device)
        self._copying.synchronize()
        # Without this, the next copy could reuse their memory while the model still reads them.
        for tensor in (*batch.steps.tensors().values(), *batch.targets.values()):
            tensor.record_stream(self._computing)
        return batch

    def _finish(self, batch: Batch) -> Batch:
        return self._device_work(batch.to(self.device))

    def _cut(self, example: Example, window: Window, random: np.random.Generator) -> Example:
        """Return a window of an example. Previous actions and weights stay those of the whole."""
        start = window.start
        stop = window.stop
        if example.looks is not None:
            start, stop = np.searchsorted(example.looks, [start, stop]).tolist()
        inputs = {name: array[start:stop] for name, array in example.inputs.items()}
        targets = {name: array[start:stop] for name, array in example.targets.items()}
        # Step indices never reach max_steps in evaluation, so windows beyond it are renumbered.
        first = start if stop <= self.max_steps else 0
        inputs["index"] = first + np.arange(stop - start)
        for loss in self.examples.losses:
            targets |= loss.draw_for_window(targets | inputs, random)
        inputs.pop(HEIGHT, None)
        return Example(inputs, targets)
