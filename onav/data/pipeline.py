"""From stored or observed streams to a policy's inputs. The loader and the agent both use it."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.data.batched import BatchedTransform, DeviceWork
from onav.data.trail import Trail
from onav.data.transform_calls import apply_to_demonstration, changed_by, checked_results, name_of
from onav.data.transforms import Stepper, Transform
from onav.formats.deferred import at_steps
from onav.spec.action_space import DiscreteActions
from onav.spec.data_spec import DataSpec
from onav.spec.streams import (
    HEIGHT,
    LABEL_STREAMS,
    POSE_STREAMS,
    POSES,
    STEP_STREAMS,
    VELOCITIES,
    Arrays,
    Stream,
    check_stream_name,
    declared_stream,
)
from onav.support.components import Component, build, resolve, with_defaults
from onav.support.errors import OnavError, did_you_mean

History = dict[int, Stepper]
"""An acting agent keeps this for each episode. It has the transforms that remember, by position."""

_STEPS_COMPARED = 64


def assemble(
    streams: Arrays, gps: ArrayLike, compass: ArrayLike, goal: int, actions_before: ArrayLike
) -> Arrays:
    """Return T steps before any transform. `actions_before` [T] is -1 at an episode's start."""
    previous_action = np.asarray(actions_before, np.int64) + 1
    return {
        **streams,
        "gps": np.asarray(gps, np.float32),
        "compass": np.asarray(compass, np.float32),
        "goal": np.full(len(previous_action), goal, np.int64),
        "previous_action": previous_action,
    }


def acting_transforms(transforms: Sequence[Component]) -> list[Component]:
    """Return the transforms that are no augmentations, with their defaults spelt out."""
    acting = (each for each in transforms if not resolve(each, Transform)[0].training_only)
    return [with_defaults(each, Transform) for each in acting]


class Pipeline:
    """A chain of transforms, and the streams that go into it and come out.

    A new pipeline makes all that its transforms can make of the streams in `spec`, and last the
    trail. `towards` prunes it to what one policy reads. The loader then calls `whole` on each
    demonstration, and an agent calls `step` on each observation.

    Attributes:
        sources: The stored streams.
        streams: All streams that can be inputs, whether they are stored or made.
        label_streams: The labels and actions, which an agent lacks, and what is made of them.
        needs: The names of the stored streams that it starts from.
        needed_labels: The names of the stored labels that it starts from.
        inputs: The names of the streams that it gives a policy to read.
        targets: The names of the streams that it gives a policy to learn from.
        device_work: What `whole` leaves undone, after `leaving_frames_to_device`.
    """

    def __init__(
        self, spec: DataSpec, transforms: Sequence[Component] = (), trail_by_floor: bool = False
    ) -> None:
        self.action_space = DiscreteActions()
        self.protocol = spec.protocol
        self.sources = spec.streams
        self.streams = {**STEP_STREAMS, **spec.streams}
        self.label_streams = dict.fromkeys(LABEL_STREAMS, self.action_space.stream)
        self.label_streams[POSES] = Stream("float32", (3,))
        self.label_streams[VELOCITIES] = Stream("float32", (3,))

        self._transforms: list[Transform] = []
        for component in transforms:
            self._append(build(component, Transform, replace(spec, streams=dict(self.streams))))
        trail = Trail(replace(spec, streams=dict(self.streams)), by_floor=trail_by_floor)
        self._transforms.append(trail)
        self.streams.update(trail.writes)

        self.needs = tuple(spec.streams)
        self.needed_labels: tuple[str, ...] = ()
        self.inputs = tuple(self.streams)
        self.targets: tuple[str, ...] = ()
        self.device_work = DeviceWork()
        self._random = np.random.default_rng(0)

    def _append(self, transform: Transform) -> None:
        """Add a transform and its streams, unless what it declares cannot be."""
        owner = name_of(transform)
        if isinstance(transform.reads, str) or not isinstance(transform.writes, Mapping):
            raise OnavError(f"{owner} needs a tuple as `reads`, and a dictionary as `writes`.")
        known = self.streams | self.label_streams
        for name in transform.reads:
            if name not in known:
                hint = did_you_mean(name, known)
                raise OnavError(f"{owner} reads {name}, which the data does not have. {hint}")
        if not (transform.reads or transform.training_only):
            raise OnavError(f"{owner} must list the streams that it reads in `reads`.")
        if self.label_streams.keys() & transform.reads and not transform.training_only:
            self._declare_labels(transform, owner)
        else:
            self._declare_streams(transform, owner)
        self._transforms.append(transform)

    def _declare_streams(self, transform: Transform, owner: str) -> None:
        for name, written in transform.writes.items():
            stream = declared_stream(written, owner)
            if name not in self.streams:
                check_stream_name(name, owner)
            elif not stream.goal:  # A goal's stream that is rewritten still shows the goal.
                stream = msgspec.structs.replace(stream, goal=self.streams[name].goal)
            is_fixed = transform.training_only or name in STEP_STREAMS
            if is_fixed and self.streams.get(name, stream) != stream:
                raise OnavError(f"{owner} cannot change the shape or type of {name}.")
            self.streams[name] = stream

    def _declare_labels(self, transform: Transform, owner: str) -> None:
        """An agent has no labels, so what is made of them can be a target and never an input."""
        if not transform.writes or transform.writes.keys() & self.streams.keys():
            raise OnavError(
                f"{owner} reads labels, which an acting agent does not have. Declare in `writes` "
                "the new streams that it makes of them, or set `training_only = True`."
            )
        for name, written in transform.writes.items():
            check_stream_name(name, owner)
            self.label_streams[name] = declared_stream(written, owner, needs_kind=False)

    def then(self, transforms: Sequence[Transform]) -> "Pipeline":
        """Return a copy with further transforms at its end."""
        longer = copy.copy(self)
        longer.streams = dict(self.streams)
        longer.label_streams = dict(self.label_streams)
        longer._transforms = list(self._transforms)
        for transform in transforms:
            longer._append(transform)
        return longer

    def towards(self, inputs: Collection[str], targets: Collection[str] = ()) -> "Pipeline":
        """Return only what it takes to make a policy's `inputs`, and in training its `targets`."""
        known = self.streams | self.label_streams
        for name in targets:
            if name not in known:
                hint = did_you_mean(name, known)
                raise OnavError(f"The policy learns from {name}, which the data lacks. {hint}")
        wanted = {*inputs, *targets, *STEP_STREAMS}
        pruned = copy.copy(self)
        pruned._transforms = []
        for transform in reversed(self._transforms):
            if not transform.reads or wanted & changed_by(transform):
                pruned._transforms.insert(0, transform)
                wanted |= set(transform.reads)
        pruned.inputs = tuple(dict.fromkeys((*STEP_STREAMS, *inputs)))
        pruned.targets = tuple(targets)
        pruned.needs = tuple(name for name in self.needs if name in wanted)
        stored_labels = (*LABEL_STREAMS, POSES, VELOCITIES)
        pruned.needed_labels = tuple(name for name in stored_labels if name in wanted)
        return pruned

    def leaving_frames_to_device(self) -> "Pipeline":
        """Return a copy for the loader, whose batched transforms only draw their random numbers.

        A batched transform stays on the host if a target, or a later transform there, needs one of
        its streams.
        """
        on_host = set(self.targets)
        waiting: list[BatchedTransform] = []
        for transform in reversed(self._transforms):
            touched = {*(transform.reads or self.streams), *transform.writes}
            is_free = touched.isdisjoint(on_host)
            if isinstance(transform, BatchedTransform) and transform.can_wait and is_free:
                waiting.insert(0, transform)
            else:
                on_host |= touched

        made = {name for each in waiting for name in each.writes}
        given = [name for each in waiting for name in (*each.reads, *each.draws)]
        copied = copy.copy(self)
        copied.device_work = DeviceWork(waiting, kept=self.inputs)
        copied.inputs = tuple(
            name for name in dict.fromkeys((*self.inputs, *given)) if name not in made
        )
        return copied

    @property
    def transforms(self) -> Sequence[Transform]:
        return self._transforms

    def applies(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self._transforms)

    @property
    def reads_pose(self) -> bool:
        read = set(self.targets)
        for transform in self._transforms:
            if not transform.training_only:
                read.update(transform.reads)
        return not read.isdisjoint((*POSE_STREAMS, POSES))

    @property
    def reads_height(self) -> bool:
        """Return True if its arrays must hold HEIGHT too, which only the trail reads."""
        return any(HEIGHT in each.reads for each in self._transforms)

    def whole(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        """Return a demonstration's inputs and targets. Arrays that are no streams pass through."""
        return self._without_unread(self._through(self._transforms, arrays, random))

    def with_gaps(
        self, arrays: Arrays, random: np.random.Generator, looks: np.ndarray
    ) -> tuple[Arrays, Arrays]:
        """Return what `whole` does for the steps in `looks` alone, and the targets of all steps.

        A transform that remembers is given only those steps, as it is when the policy acts.
        """
        early = list(takewhile(lambda each: not self._remembers_inputs(each), self._transforms))
        late = self._transforms[len(early) :]
        for transform in late:
            if not transform.reads or not changed_by(transform).isdisjoint(self.targets):
                raise OnavError(
                    f"{name_of(transform)} may change targets, and this policy skips steps. List "
                    "it before any transform that remembers."
                )
        arrays = self._through(early, arrays, random)
        seen = {name: at_steps(array, looks) for name, array in arrays.items()}
        targets = {name: arrays[name] for name in self.targets}
        return self._without_unread(self._through(late, seen, random)), targets

    def _remembers_inputs(self, transform: Transform) -> bool:
        return transform.remembers and self.label_streams.keys().isdisjoint(transform.reads)

    def _through(
        self, transforms: Sequence[Transform], arrays: Arrays, random: np.random.Generator
    ) -> Arrays:
        for transform in transforms:
            if isinstance(transform, BatchedTransform) and transform in self.device_work.transforms:
                arrays = arrays | transform.draw(len(arrays["goal"]), random)
            else:
                arrays = apply_to_demonstration(transform, arrays, random)
        return arrays

    def step(self, arrays: Arrays, history: History) -> Arrays:
        """Return an acting agent's inputs for one step, [1, ...] each."""
        for position, transform in enumerate(self._transforms):
            given = {name: arrays[name] for name in transform.reads}
            if transform.remembers:
                if position not in history:
                    history[position] = transform.stepper_for_episode(self._random)
                results = history[position](given)
            else:
                results = transform.latest(given, self._random)
            arrays = arrays | checked_results(transform, results, arrays)
        return self._without_unread(arrays)

    def _without_unread(self, arrays: Arrays) -> Arrays:
        unread = {*self.streams, *self.label_streams, HEIGHT}.difference(self.inputs, self.targets)
        return {name: array for name, array in arrays.items() if name not in unread}

    def require_same_when_acting(self, arrays: Arrays) -> None:
        """Refuse transforms that give a demonstration other inputs than an agent would get."""
        history: History = {}
        arrays = {name: np.asarray(array[:_STEPS_COMPARED]) for name, array in arrays.items()}
        whole = self.whole(arrays, np.random.default_rng(1))
        for t in range(len(arrays["goal"])):
            stepped = self.step({name: x[t : t + 1] for name, x in arrays.items()}, history)
            for name in self.inputs:
                if not np.allclose(stepped[name][0], whole[name][t], 1e-2, 1e-3, equal_nan=True):
                    raise OnavError(
                        f"The transforms would give an acting agent another {name} than training "
                        "sees. One that reads earlier steps needs `remembers = True`, or in torch "
                        "an `initial_memory`. A random one needs `training_only = True`, and none "
                        "may read later steps."
                    )
