"""Transforms, from streams to streams, and the plainer ones that `augmentation` turns on."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from onav.formats.deferred import mapped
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
    flipped,
    goal_streams,
)
from onav.support.errors import OnavError

Stepper = Callable[[Arrays], Mapping[str, ArrayLike]]
"""A function that is given each step of one episode in turn."""

_STEP_MIRRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gps": lambda gps: gps * np.array([1, -1], np.float32),
    "compass": np.negative,
    POSES: lambda poses: poses * np.array([1, -1, -1], np.float32),
    VELOCITIES: lambda rows: rows * np.array([1, -1, 1], np.float32),
    HEIGHT: np.asarray,
    "goal": np.asarray,
}


class Transform:
    """Changes streams or derives new ones, in the loader and in the acting agent alike.

    A subclass lists in `reads` the streams that it needs, and defines `apply`. If it adds or
    reshapes any, it declares in `writes` all that it returns. An augmentation sets `training_only`,
    and one whose result depends on earlier steps sets `remembers`. Its options are keyword-only
    arguments. What it makes of `labels` or `actions` is a target for a head, and never an input.

    One that can lead only to some goals lists them in `goals_in_sight`, and others are then
    refused. To be exported, a transform must be a `TorchTransform`.

    Args:
        spec: The streams so far, and the protocol.
    """

    reads: tuple[str, ...] = ()
    writes: Mapping[str, Stream] = {}
    training_only: ClassVar[bool] = False
    remembers: ClassVar[bool] = False
    reads_lazily: ClassVar[bool] = False
    goals_in_sight: tuple[str, ...] | None = None

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """Return the streams that it changes or adds, [T, ...] each.

        Args:
            arrays: The streams in `reads`, or all if that is empty. They are [T, ...] and
                read-only. With compressed frames among them, T may be one window.
            random: A generator that follows from the seed, the epoch and the demonstration. Only
                augmentations may use it.
        """
        raise NotImplementedError

    def latest(self, arrays: Arrays, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """Return the last step of what `apply` gives, [1, ...]. Override it only to act faster.

        Args:
            arrays: The episode so far if it `remembers`, and otherwise this step alone.
            random: The generator for `apply`.
        """
        results = self.apply(arrays, random)
        return {name: np.asarray(values)[-1:] for name, values in results.items()}

    def stepper_for_episode(self, random: np.random.Generator) -> Stepper:
        """Return a function that is given each step of one episode in turn, as [1, ...] arrays.

        An agent asks for one if the transform `remembers`. By default it keeps the episode so far,
        and calls `latest`. Override it to keep something cheaper, such as a map.

        Args:
            random: The generator for `apply`.
        """
        past: Arrays = {}

        def step(arrays: Arrays) -> Mapping[str, ArrayLike]:
            for name, array in arrays.items():
                past[name] = np.concatenate([past.get(name, array[:0]), array])
            return self.latest(dict(past), random)

        return step

    def map_lazily(
        self,
        array: Any,
        change: Callable[[np.ndarray, int], np.ndarray],
        into: Stream | None = None,
    ) -> Any:
        """Return a stream with each step changed, without decoding frames that no window needs.

        A transform that sets `reads_lazily` is given whole demonstrations even if their frames are
        compressed. It then reads those only through this method.

        Args:
            array: One of the arrays that `apply` was given.
            change: A function of some steps [n, ...] and the number of the first. Each step of its
                result may depend on that step alone.
            into: The result's stream, if it has another shape or type.
        """
        return mapped(array, change, into)

    def check_for_training(self) -> None:
        """Raise an OnavError if no new policy should be trained with it on this data."""


class Mirror(Transform):
    """Exchanges left and right in half of the demonstrations."""

    training_only = True
    reads_lazily = True

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self._sources = spec.protocol.frame_sources
        images = {name: flipped for name, stream in spec.streams.items() if stream.is_image}
        self._mirrored_actions = DiscreteActions().mirrored
        self._mirrors = {
            **images,
            **(spec.mirrors or {}),
            **_STEP_MIRRORS,
            **dict.fromkeys(LABEL_STREAMS, self._mirrored_actions),
            "previous_action": self._mirrored_previous_actions,
        }

    def _mirrored_previous_actions(self, previous: np.ndarray) -> np.ndarray:
        """The stream holds each action plus 1, and 0 at the start."""
        return np.where(previous > 0, self._mirrored_actions(previous - 1) + 1, 0)

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        for name in arrays:
            self._require_mirrorable(name)
        if random.random() >= 0.5:
            return {}
        return {name: self._mirrored(name, array) for name, array in arrays.items()}

    def _mirrored(self, name: str, array: np.ndarray) -> Any:
        mirror = self._mirrors[name]
        is_stored_once = isinstance(array, np.ndarray) and array.strides[0] == 0
        if is_stored_once:
            return np.broadcast_to(mirror(array[:1]), array.shape)
        return self.map_lazily(array, lambda steps, _: mirror(steps))

    def _require_mirrorable(self, name: str) -> None:
        source = self._sources.get(name)
        if source and source.camera.yaw_degrees % 180:
            problem = f"The camera of {name} faces sideways, so its frames cannot be mirrored."
        elif name in self._mirrors:
            return
        elif source or name in goal_streams(self.spec.streams, "image"):
            problem = f"Frozen features cannot be mirrored, and {name} has them."
        elif name in goal_streams(self.spec.streams, "text"):
            problem = "An instruction cannot be mirrored, since it may say left or right."
        else:
            problem = f"{name} cannot be mirrored, unless its class defines mirrored(values)."
        raise OnavError(f"{problem} Set augmentation.mirror to false.")


class PoseNoise(Transform):
    """Adds Gaussian noise to GPS and compass. The trail tells collisions from the exact GPS."""

    training_only = True
    reads = POSE_STREAMS
    writes: Mapping[str, Stream] = {
        "gps": STEP_STREAMS["gps"],
        "compass": STEP_STREAMS["compass"],
        "exact_gps": STEP_STREAMS["gps"],
    }

    def __init__(self, spec: DataSpec, *, deviation: float) -> None:
        super().__init__(spec)
        self._deviation = deviation

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        noisy = {name: random.normal(arrays[name], self._deviation) for name in POSE_STREAMS}
        return noisy | {"exact_gps": arrays["gps"]}


class TextNoise(Transform):
    """Adds Gaussian noise to the goal's text vector, so that nearby words come to mean the same.

    The noise is up to `longest` times as long as the vector.
    """

    training_only = True

    def __init__(self, spec: DataSpec, *, longest: float) -> None:
        super().__init__(spec)
        self.reads = tuple(goal_streams(spec.streams, "text"))
        self._longest = longest

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return {name: self._noisy(arrays[name], random) for name in self.reads}

    def _noisy(self, steps: np.ndarray, random: np.random.Generator) -> np.ndarray:
        vector = steps[0].astype(np.float32)
        deviation = random.uniform(0, self._longest) * np.sqrt(np.mean(vector**2))
        noisy = random.normal(vector, deviation)
        return np.broadcast_to(noisy.astype(steps.dtype), steps.shape)
