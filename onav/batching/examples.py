"""A stored demonstration as arrays to learn from, before it is cut into windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onav.batching.corpus import Stored
from onav.recipe import Augmentation
from onav.shards.sample import inflections
from onav.shards.targets import array_of
from onav.task.actions import Action
from onav.task.trail import short_moves, trail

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
