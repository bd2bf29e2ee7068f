"""From stored or observed streams to a policy's inputs. The loader and the agent both use it."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from onav.data.traced_transforms import TracedTransform
from onav.data.transforms import Stepper, Transform
from onav.formats.deferred import Deferred
from onav.spec.data_spec import DataSpec
from onav.spec.streams import (
    HEIGHT,
    LABEL_STREAMS,
    POSE_STREAMS,
    STEP_STREAMS,
    Arrays,
    Stream,
    as_stream,
    check_stream_name,
    declared_stream,
)
from onav.support.components import Component, build, resolve, with_defaults
from onav.support.errors import OnavError, did_you_mean

History = dict[int, Stepper]
"""In acting: what each transform that remembers has made of this episode."""

_STEPS_COMPARED, _STEPS_READ = 8, 64


def assemble(
    streams: Arrays, gps: ArrayLike, compass: ArrayLike, goal: int, actions_before: ArrayLike
) -> Arrays:
    """T steps before any transform. `actions_before` [T] is -1 at an episode's start."""
    previous_action = np.asarray(actions_before, np.int64) + 1
    return {
        **streams,
        "gps": np.asarray(gps, np.float32),
        "compass": np.asarray(compass, np.float32),
        "goal": np.full(len(previous_action), goal, np.int64),
        "previous_action": previous_action,
    }


def acting_transforms(transforms: Sequence[Component]) -> list[Component]:
    """Those that are no augmentations, with their defaults spelt out."""
    acting = (each for each in transforms if not resolve(each, Transform)[0].training_only)
    return [with_defaults(each, Transform) for each in acting]


def _changed_by(transform: Transform) -> set[str]:
    """One that declares what it `writes` changes nothing else."""
    return set(transform.writes or transform.reads)


def _stream_of(array: np.ndarray) -> Stream:
    return Stream(array.dtype.name, array.shape[1:])  # type: ignore[arg-type]


class Pipeline:
    def __init__(
        self, spec: DataSpec, transforms: Sequence[Component] = (), trail_by_floor: bool = False
    ) -> None:
        """Everything that can be made of the streams in `spec`. The trail comes last."""
        trail = {"class_path": "onav.data.trail.Trail", "by_floor": trail_by_floor}
        self.sources, self.streams = spec.streams, {**STEP_STREAMS, **spec.streams}
        self.action_space = spec.protocol.action_space
        self.label_streams = dict.fromkeys(LABEL_STREAMS, self.action_space.stream)
        """What only demonstrations have: their labels and actions, and what is made of those."""
        self._transforms: list[Transform] = []
        for component in (*transforms, trail):
            transform = build(component, Transform, replace(spec, streams=dict(self.streams)))
            self._declare(transform, is_trail=component is trail)
            self._transforms.append(transform)
        self.inputs, self.needs = tuple(self.streams), tuple(spec.streams)
        self.targets: tuple[str, ...] = ()
        self.needed_labels: tuple[str, ...] = ()
        self._random = np.random.default_rng(0)

    def _declare(self, transform: Transform, is_trail: bool) -> None:
        owner = f"The transform {type(transform).__name__}"
        for name in transform.reads:
            if name not in self.streams | self.label_streams and not is_trail:
                hint = did_you_mean(name, self.streams | self.label_streams)
                raise OnavError(f"{owner} reads {name}, which the data does not have. {hint}")
        if not (transform.reads or transform.training_only):
            raise OnavError(f"{owner} must list the streams that it reads in `reads`.")
        if self.label_streams.keys() & transform.reads and not transform.training_only:
            self._declare_labels(transform, owner)
            return
        for name, written in transform.writes.items():
            stream = declared_stream(written, owner)
            if name not in self.streams and not is_trail:
                check_stream_name(name, owner)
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
        longer = copy.copy(self)
        longer.streams, longer._transforms = dict(self.streams), [*self._transforms, *transforms]
        for transform in transforms:
            longer._declare(transform, is_trail=False)
        return longer

    def towards(self, inputs: Collection[str], targets: Collection[str] = ()) -> "Pipeline":
        """Return only what it takes to make a policy's `inputs`, and in training its `targets`.

        The result's `needs` and `needed_labels` are the streams that it starts from.
        """
        known = self.streams | self.label_streams
        for name in targets:
            if name not in known:
                hint = did_you_mean(name, known)
                raise OnavError(f"The policy learns from {name}, which the data lacks. {hint}")
        wanted = {*inputs, *targets, *STEP_STREAMS}
        pruned = copy.copy(self)
        pruned._transforms = []
        for transform in reversed(self._transforms):
            if not transform.reads or wanted & _changed_by(transform):
                pruned._transforms.insert(0, transform)
                wanted |= set(transform.reads)
        pruned.inputs = tuple(dict.fromkeys((*STEP_STREAMS, *inputs)))
        pruned.targets = tuple(targets)
        pruned.needs = tuple(name for name in self.needs if name in wanted)
        pruned.needed_labels = tuple(name for name in LABEL_STREAMS if name in wanted)
        return pruned

    @property
    def transforms(self) -> Sequence[Transform]:
        return self._transforms

    def applies(self, kind: type) -> bool:
        return any(isinstance(each, kind) for each in self._transforms)

    @property
    def reads_pose(self) -> bool:
        read = [name for each in self._transforms if not each.training_only for name in each.reads]
        return any(name in POSE_STREAMS for name in (*read, *self.targets))

    @property
    def reads_height(self) -> bool:
        """Whether its arrays must hold HEIGHT too. Only the trail reads that, and no policy."""
        return any(HEIGHT in each.reads for each in self._transforms)

    def whole(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        """Return a demonstration's inputs and targets. Arrays that are no streams pass through."""
        for transform in self._transforms:
            given = {name: arrays[name] for name in transform.reads} or dict(arrays)
            has_deferred = any(isinstance(array, Deferred) for array in given.values())
            if has_deferred and transform._defers:
                arrays = arrays | cast(Arrays, transform.apply(given, random))
            elif has_deferred and transform.reads and not transform.remembers:
                arrays = arrays | self._put_off(transform, given, int(random.integers(1 << 62)))
            else:
                arrays = arrays | (read := {name: np.asarray(x) for name, x in given.items()})
                arrays |= self._checked(transform, transform.apply(read, random), arrays)
        return self._without_unread(arrays)

    def _put_off(self, transform: Transform, given: Arrays, seed: int) -> Arrays:
        """It runs on each window as that is read, and draws the same in all of them."""

        def fill(name: str, first: int, out: np.ndarray) -> None:
            read = {n: np.asarray(x[first : first + len(out)]) for n, x in given.items()}
            results = transform.apply(dict(read), np.random.default_rng(seed))
            out[...] = (read | self._checked(transform, results, read))[name]

        steps = len(next(iter(given.values())))
        streams = transform.writes or {name: _stream_of(x) for name, x in given.items()}
        return {n: Deferred.of(partial(fill, n), steps, s, False) for n, s in streams.items()}

    def step(self, arrays: Arrays, history: History) -> Arrays:
        """One step's inputs in acting, [1, ...] each."""
        for number, transform in enumerate(self._transforms):
            given = {name: arrays[name] for name in transform.reads}
            if transform.remembers and number not in history:
                history[number] = transform._stepper(self._random)
            stepper = history.get(number)
            latest = stepper(given) if stepper else transform.latest(given, self._random)
            arrays = arrays | self._checked(transform, latest, arrays)
        return self._without_unread(arrays)

    def traced(self) -> list[TracedTransform]:
        """`step` in tensor operations, for export."""
        return [transform._traced() for transform in self._transforms]

    def _without_unread(self, arrays: Arrays) -> Arrays:
        unread = {*self.streams, *self.label_streams, HEIGHT}.difference(self.inputs, self.targets)
        return {name: array for name, array in arrays.items() if name not in unread}

    def _checked(
        self, transform: Transform, results: Mapping[str, ArrayLike], before: Arrays
    ) -> Arrays:
        owner, steps = (
            f"The transform {type(transform).__name__}",
            (len(next(iter(before.values()))),),
        )
        if missing := transform.writes.keys() - results.keys():
            raise OnavError(f"{owner} did not return {min(missing)}, which it `writes`.")
        checked = {}
        for name, values in results.items():
            if name in transform.writes:
                stream = transform.writes[name]
            elif name in (transform.reads or before) and not transform.writes:
                stream = _stream_of(before[name])
            else:
                raise OnavError(f"{owner} returned {name}, which it must declare in `writes`.")
            # A missing pose is NaN, and so is whatever is made of it.
            checked[name] = as_stream(values, stream, steps, f"{owner}: {name}", allow_nan=True)
        return checked

    def require_same_when_acting(self, arrays: Arrays) -> None:
        """Refuses transforms that give a demonstration other inputs than an agent would get."""
        history: History = {}
        arrays = {name: np.asarray(array[:_STEPS_READ]) for name, array in arrays.items()}
        whole = self.whole(arrays, np.random.default_rng(1))
        for t in range(min(_STEPS_COMPARED, len(arrays["goal"]))):
            stepped = self.step({name: x[t : t + 1] for name, x in arrays.items()}, history)
            for name in self.inputs:
                if not np.allclose(stepped[name][0], whole[name][t], 1e-2, 1e-3, equal_nan=True):
                    raise OnavError(
                        f"The transforms would give an acting agent another {name} than training "
                        "sees. One that reads earlier steps needs `remembers = True`, a random one "
                        "needs `training_only = True`, and none may read later steps."
                    )
