"""From a stored demonstration to the arrays that a policy learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from onav.data.corpus import Stored
from onav.data.pipeline import Pipeline, assemble
from onav.formats.heights import heights_of
from onav.spec.goal_names import GoalNames
from onav.spec.streams import GOAL_TEXT, HEIGHT, Arrays, as_stream
from onav.support.errors import OnavError
from onav.tasks.task import in_words


class TargetMaker(Protocol):
    """What the loader asks of a policy."""

    learns_from: tuple[str, ...]

    def make_targets(self, arrays: Arrays) -> Mapping[str, ArrayLike]: ...


class AuxiliaryLoss(Protocol):
    """What the loader asks of an auxiliary loss."""

    key: str

    @property
    def may_draw_from_frames(self) -> bool: ...

    def stored_target(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray: ...

    def draw_for_window(self, window: Arrays, random: np.random.Generator) -> Arrays: ...


class Example(NamedTuple):
    """A demonstration, or a window of one. Every array is [T, ...]."""

    inputs: Arrays
    targets: Arrays
    """Beside the policy's and the losses' own, it has `labels`, `weights` and `shares`."""


@dataclass(frozen=True, kw_only=True)
class Examples:
    """Reads demonstrations, and passes them through a pipeline that keeps their labels."""

    goals: tuple[str, ...]
    pipeline: Pipeline
    inflection_weight: float
    stop_weight: float | None = None
    policy: TargetMaker | None = None
    """Without one, the labels are the only target."""
    losses: Sequence[AuxiliaryLoss] = ()

    def make(self, stored: Stored, random: np.random.Generator) -> Example:
        read = stored.dataset.read(stored.entry)
        categories = stored.dataset.manifest.categories

        arrays = self.before_transforms(stored, read)
        for name in self.pipeline.needed_labels:
            arrays[name] = read[name].astype(self.pipeline.action_space.stream.dtype)
        for loss in self.losses:
            arrays[loss.key] = loss.stored_target(read, categories, stored.entry.goal)
        arrays = self.pipeline.whole(arrays, random)

        inputs = {name: arrays[name] for name in self.pipeline.inputs}
        if HEIGHT in read:  # A loss may draw by floor.
            inputs[HEIGHT] = read[HEIGHT]
        steps = stored.entry.steps
        targets = {
            "labels": arrays["labels"],
            **self._own_targets(arrays, steps),
            **{loss.key: arrays[loss.key] for loss in self.losses},
            "weights": self._step_weights(stored, read),
            "shares": np.full(steps, 1 / steps, np.float32),
        }
        return Example(inputs, targets)

    def before_transforms(self, stored: Stored, read: Arrays) -> Arrays:
        """Return a demonstration's streams. It may lack those of another task's goals."""
        streams = {}
        for name in self.pipeline.needs:
            if name in read:
                streams[name] = read[name]
            else:
                stream = self.pipeline.sources[name]
                step = np.zeros(stream.shape, stream.dtype)
                if name == GOAL_TEXT and stream.kind == "text":
                    step = as_stream(in_words(stored.entry.goal), stream, (), "A goal's name")
                streams[name] = np.broadcast_to(step, (stored.entry.steps, *stream.shape))
        if self.pipeline.reads_height:
            streams[HEIGHT] = heights_of(read)
        goal = self._goal_names.row(stored.entry.goal) or 0  # One that reads text may not know it.
        actions_before = np.append(-1, read["actions"][:-1])
        return assemble(streams, read["gps"], read["compass"], goal, actions_before)

    @cached_property
    def _goal_names(self) -> GoalNames:
        return GoalNames(self.goals)

    def _own_targets(self, arrays: Arrays, steps: int) -> Arrays:
        if self.policy is None:
            return {}
        given = {name: np.asarray(arrays[name]) for name in self.policy.learns_from}
        made = self.policy.make_targets(given)
        if not isinstance(made, Mapping):
            raise OnavError("make_targets must return a dictionary from names to arrays.")
        targets = {}
        for name, values in made.items():
            target = np.asarray(values)
            if name in ("weights", "shares"):
                raise OnavError(f"make_targets returned {name}, a name that onav uses. Rename it.")
            if target.shape[:1] != (steps,) or target.dtype.kind not in "buif":
                raise OnavError(
                    f"make_targets must give numbers for each of {steps} steps, but {name} is "
                    f"{target.dtype} of shape {target.shape}."
                )
            # NumPy computes in float64 by default, and a policy's weights are float32.
            targets[name] = target.astype(np.float32) if target.dtype == np.float64 else target
        return targets

    def _step_weights(self, stored: Stored, read: Arrays) -> np.ndarray:
        """Return the weight of each step's label. They sum to 1 over the demonstration."""
        action_space = self.pipeline.action_space
        is_inflection = action_space.is_inflection(read["actions"], read["labels"])
        is_stop = action_space.is_stop(read["labels"])
        weights = np.where(is_inflection, self.inflection_weight, 1.0)
        if self.stop_weight is not None:
            weights[is_stop] = self.stop_weight
        if stored.entry.unread_steps and not is_stop.all():
            weights[is_stop] = 0  # Its failed STOP may not have been its last step.
        return (weights / weights.sum()).astype(np.float32)
