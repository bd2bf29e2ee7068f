"""A stored demonstration as arrays to learn from, before it is cut into windows."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from onav.data.batch import Batch, Steps
from onav.data.corpus import Stored
from onav.data.plan import Plan, Window, micro_batches, rank_share
from onav.data.shard_writer import inflections
from onav.data.targets import array_of
from onav.data.trail import short_moves, trail
from onav.spec.actions import Action
from onav.spec.recipe import Augmentation
from onav.support.parallel import prefetched

Arrays = dict[str, np.ndarray]

_MIRRORED_ACTION = np.array([0, 1, Action.TURN_RIGHT, Action.TURN_LEFT, 4, 5], np.int8)


@dataclass(frozen=True, kw_only=True)
class Examples:
    goals: tuple[str, ...]
    streams: tuple[str, ...]
    inflection_weight: float
    stop_weight: float | None = None
    trail: bool = False
    tasks: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()
    augmentation: Augmentation = Augmentation()

    def make(self, stored: Stored, random: np.random.Generator) -> Arrays:
        """Arrays [T, ...]: the streams, the other inputs, and the targets."""
        read, manifest = stored.dataset.read(stored.entry), stored.dataset.manifest
        arrays = {
            name: read[name] for name in ("actions", "labels", "gps", "compass", *self.streams)
        }
        arrays |= {task: read[array_of(task, manifest.inputs)] for task in self.tasks}
        for task, names in (("categories", self.categories), ("segmentation", self.goals)):
            if task in arrays:
                arrays[task] = _by_name(arrays[task], manifest.categories, names)
        if self.augmentation.mirror and random.random() < 0.5:
            arrays = self._mirrored(arrays)
        if noise := self.augmentation.pose_noise:
            for name in ("gps", "compass"):
                arrays[name] = random.normal(arrays[name], noise).astype(np.float32)
        if self.trail:
            # From the exact poses, or pose noise would look like collisions.
            collided = short_moves(
                read["gps"], read["actions"], manifest.inputs.protocol.forward_step
            )
            arrays["trail"] = trail(arrays["gps"], arrays["compass"], collided)

        actions, labels, steps = arrays.pop("actions"), arrays["labels"], stored.entry.steps
        weights = np.where(inflections(actions, labels), self.inflection_weight, 1.0)
        if self.stop_weight is not None:
            weights[labels == Action.STOP] = self.stop_weight
        return arrays | {
            "goal": np.full(steps, self.goals.index(stored.entry.goal)),
            "previous_action": np.concatenate([[0], actions[:-1] + 1], dtype=np.int64),
            "labels": labels.astype(np.int64),
            "weights": (weights / weights.sum()).astype(np.float32),
            "shares": np.full(steps, 1 / steps, np.float32),
        }

    def _mirrored(self, arrays: Arrays) -> Arrays:
        """The same demonstration in a house with left and right exchanged."""
        mirrored = arrays | {
            "actions": _MIRRORED_ACTION[arrays["actions"]],
            "labels": _MIRRORED_ACTION[arrays["labels"]],
            "gps": arrays["gps"] * np.array([1, -1], np.float32),
            "compass": -arrays["compass"],
        }
        for name in arrays.keys() & {*self.streams, "view", "segmentation"}:
            mirrored[name] = _flipped(arrays[name])
        if "map" in arrays:
            mirrored["map"] = np.packbits(np.unpackbits(arrays["map"], axis=-1)[..., ::-1], axis=-1)
        return mirrored


def _by_name(shares: np.ndarray, stored: Sequence[str], wanted: Sequence[str]) -> np.ndarray:
    """[..., stored] to [..., wanted], with -1 for a category that the dataset does not know."""
    if tuple(stored) == tuple(wanted):
        return shares
    chosen = shares.take([stored.index(name) if name in stored else 0 for name in wanted], axis=-1)
    chosen[..., [name not in stored for name in wanted]] = -1
    return chosen


def _flipped(frames: np.ndarray) -> np.ndarray:
    """[T, h, w, C] with its columns reversed. One gather for each row beats a strided copy."""
    *_, width, channels = frames.shape
    order = np.arange(width * channels).reshape(width, channels)[::-1].ravel()
    return frames.reshape(-1, width * channels).take(order, axis=1).reshape(frames.shape)


_QUERY_HORIZON = 20


def cut(example: Arrays, window: Window, max_steps: int, random: np.random.Generator) -> Arrays:
    """A window of an example. Previous actions and weights stay those of the whole."""
    row = {name: array[window.start : window.stop] for name, array in example.items()}
    # Acting never counts to the step limit, so a window that would starts again from 0.
    row["index"] = np.arange(window.steps) + (window.start if window.stop <= max_steps else 0)
    if "view" in row:
        reachable = np.minimum(np.arange(window.steps) + _QUERY_HORIZON, window.steps)
        asked = random.integers(reachable)
        row |= {
            "query": asked,
            "query_gps": row["gps"][asked],
            "query_compass": row["compass"][asked],
        }
    return row


def _pad(rows: list[np.ndarray], pin: bool) -> Tensor:
    dtype = getattr(torch, rows[0].dtype.name)
    padded = torch.empty((len(rows), *rows[0].shape), dtype=dtype, pin_memory=pin)
    for slot, row in zip(padded.numpy(), rows, strict=True):
        slot[: len(row)], slot[len(row) :] = row, 0
    return padded


def collate(
    rows: Sequence[Arrays], names: Sequence[str], streams: Collection[str], pin: bool = False
) -> Batch:
    """`rows` come longest first. With `pin`, copies to a GPU can be asynchronous."""
    tensors = {name: _pad([row[name] for row in rows], pin) for name in rows[0]}
    steps = Steps(
        streams={name: tensors.pop(name) for name in streams},
        lengths=tuple(len(row["index"]) for row in rows),
        gps=tensors.pop("gps"),
        compass=tensors.pop("compass"),
        goal=tensors.pop("goal"),
        previous_action=tensors.pop("previous_action"),
        index=tensors.pop("index"),
        trail=tensors.pop("trail", None),
    )
    return Batch(steps, tensors, tuple(names))


class RankBatch(NamedTuple):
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
                [cut(examples[w.demonstration], w, self.max_steps, random(*w)) for w in group],
                [self.demonstrations[w.demonstration].name for w in group],
                self.examples.streams,
                self.pin,
            )
            for group in micro_batches(share, self.budget, self.recurrent)
        ]
        count = len({window.demonstration for window in everyone})
        return RankBatch(step, batches, count, sum(window.steps for window in everyone))
