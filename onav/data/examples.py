"""From a stored demonstration to the arrays that a policy learns from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.data import futures
from onav.data.corpus import Stored
from onav.data.hindsight import relabelled
from onav.data.pipeline import Pipeline, assemble
from onav.formats.heights import heights_of
from onav.spec.actions import Action
from onav.spec.goal_names import NO_GOAL, GoalNames
from onav.spec.recipe import Hindsight
from onav.spec.streams import (
    GOAL_TEXT,
    HEIGHT,
    POSES,
    VELOCITIES,
    Arrays,
    as_stream,
    with_text_size,
)
from onav.support.errors import OnavError
from onav.tasks.task import in_words


class TargetMaker(Protocol):
    """What the loader asks of a policy."""

    learns_from: tuple[str, ...]
    noise_shape: tuple[int, ...] | None
    look_strides: tuple[int, ...]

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
    looks: np.ndarray | None = None
    """If the policy skips steps, these are the numbers of the stored steps that the arrays hold."""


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
    hindsight: Hindsight | None = None
    varies_gaps: bool = False
    """Without this, a policy that skips steps always has its shortest stride."""

    def make(
        self, stored: Stored, random: np.random.Generator, window_starts: Sequence[int] = ()
    ) -> Example:
        """Return a whole demonstration. A policy that skips steps sees each of `window_starts`."""
        return self._made_of(stored, stored.dataset.read(stored.entry), random, window_starts)

    def _made_of(
        self,
        stored: Stored,
        read: Arrays,
        random: np.random.Generator,
        window_starts: Sequence[int],
    ) -> Example:
        is_taught = np.ones(stored.entry.steps, bool)
        if self.hindsight:
            read, is_hidden, is_taught = relabelled(
                read, self.hindsight, min(self._strides), random
            )
            if is_hidden:
                stored = stored._replace(entry=msgspec.structs.replace(stored.entry, goal=NO_GOAL))
        arrays = self.before_transforms(stored, read) | self._labels(stored, read)
        looks = self._looks(read["labels"], window_starts, random)
        if looks is None:
            arrays = of_all_steps = self.pipeline.whole(arrays, random)
        else:
            arrays, of_all_steps = self.pipeline.with_gaps(arrays, random, looks)
        seen = slice(None) if looks is None else looks

        inputs = {name: arrays[name] for name in self.pipeline.inputs}
        if HEIGHT in read:  # A loss may draw by floor.
            inputs[HEIGHT] = read[HEIGHT][seen]
        own = self._own_targets(of_all_steps, stored.entry.steps)
        weights = (self._step_weights(stored, read) * is_taught)[seen]
        steps = len(weights)
        targets = {
            "labels": arrays["labels"],
            **{name: target[seen] for name, target in own.items()},
            **{loss.key: arrays[loss.key] for loss in self.losses},
            "weights": (weights / (weights.sum() or 1)).astype(np.float32),
            "shares": np.full(steps, 1 / steps, np.float32),
        }
        if self.policy and self.policy.noise_shape:
            targets["noise"] = random.standard_normal((steps, *self.policy.noise_shape), np.float32)
        return Example(inputs, targets, looks)

    def _labels(self, stored: Stored, read: Arrays) -> Arrays:
        """Return what an acting agent lacks: labels, true poses, and the targets of losses."""
        labels = {}
        for name in self.pipeline.needed_labels:
            if name == POSES:
                labels[name] = futures.planar_poses(read["gps"], read["compass"])
            elif name == VELOCITIES:
                labels[name] = read.get(name, np.full((stored.entry.steps, 3), np.nan, np.float32))
            else:
                labels[name] = read[name].astype(self.pipeline.action_space.stream.dtype)
        if self._has_failed_stop(stored) and "actions" in labels:  # No future may lead to it.
            labels["actions"][:-1][read["labels"][1:] == Action.STOP] = Action.STOP
        categories = stored.dataset.manifest.categories
        for loss in self.losses:
            labels[loss.key] = loss.stored_target(read, categories, stored.entry.goal)
        return labels

    @property
    def _strides(self) -> tuple[int, ...]:
        return self.policy.look_strides if self.policy else (1,)

    def _looks(
        self, labels: np.ndarray, window_starts: Sequence[int], random: np.random.Generator
    ) -> np.ndarray | None:
        """Return the steps that the policy is shown, or None for all."""
        strides = self._strides
        stride = min(strides)
        if self.varies_gaps and max(strides) > 1:
            stride = int(random.choice(strides))
        if stride == 1:
            return None
        is_shown = labels == Action.STOP
        is_shown[list(window_starts)] = True
        return futures.looks(is_shown, stride, random if self.varies_gaps else None)

    def before_transforms(self, stored: Stored, read: Arrays) -> Arrays:
        """Return a demonstration's streams. It may lack those of another task's goals."""
        streams = {}
        for name in self.pipeline.needs:
            if name in read:
                streams[name] = with_text_size(read[name], self.pipeline.sources[name])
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

    def _has_failed_stop(self, stored: Stored) -> bool:
        return bool(stored.entry.unread_steps) and not self.hindsight

    def _step_weights(self, stored: Stored, read: Arrays) -> np.ndarray:
        """Return the weight of each step's label."""
        action_space = self.pipeline.action_space
        is_inflection = action_space.is_inflection(read["actions"], read["labels"])
        is_stop = action_space.is_stop(read["labels"])
        is_inflection &= stored.entry.has_actions
        weights = np.where(is_inflection, self.inflection_weight, 1.0)
        if self.stop_weight is not None:
            weights[is_stop] = self.stop_weight
        if self._has_failed_stop(stored) and not is_stop.all():
            weights[is_stop] = 0  # Its failed STOP may not have been its last step.
        return weights
