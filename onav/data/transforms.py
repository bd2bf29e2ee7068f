"""Transforms, from streams to streams, and the two that `augmentation` turns on."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from onav.formats.deferred import mapped
from onav.spec.data_spec import DataSpec
from onav.spec.streams import (
    GOAL_IMAGES,
    GOAL_TEXT,
    HEIGHT,
    LABEL_STREAMS,
    POSE_STREAMS,
    STEP_STREAMS,
    Arrays,
    Stream,
    flipped,
)
from onav.support.errors import OnavError

if TYPE_CHECKING:
    from onav.data.traced_transforms import TracedTransform

Stepper = Callable[[Arrays], Mapping[str, ArrayLike]]

_STEP_MIRRORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "gps": lambda gps: gps * np.array([1, -1], np.float32),
    "compass": np.negative,
    HEIGHT: np.asarray,
    "goal": np.asarray,
}


class Transform:
    """Changes streams or derives new ones, in the loader and in the acting agent alike.

    A subclass lists in `reads` the streams that it needs, and defines `apply`. If it adds or
    reshapes any, it declares in `writes` all that it returns. An augmentation sets `training_only`,
    and one whose result depends on earlier steps sets `remembers`. Its options are keyword-only
    arguments. What it makes of `labels` or `actions` is a target for a head, and never an input.

    Args:
        spec: The streams so far, and the protocol.
    """

    reads: tuple[str, ...] = ()
    writes: Mapping[str, Stream] = {}
    training_only: ClassVar[bool] = False
    remembers: ClassVar[bool] = False
    goals_in_sight: tuple[str, ...] | None = None
    """The only goals that it can lead to, if it cannot lead to all. Others are then refused."""
    _defers: ClassVar[bool] = False
    """Whether `apply` takes `Deferred` streams as they are, and puts its own work off too."""

    def __init__(self, spec: DataSpec) -> None:
        self.spec = spec

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """The streams that it changes or adds, [T, ...] each.

        Args:
            arrays: Those in `reads`, or all if that is empty. They are [T, ...] and read-only.
                With compressed frames among them, T may be one window of the demonstration.
            random: Follows from the seed, the epoch and the demonstration. For augmentations only.
        """
        raise NotImplementedError

    def latest(self, arrays: Arrays, random: np.random.Generator) -> Mapping[str, ArrayLike]:
        """In acting, the last step of what `apply` gives, [1, ...]. Override it only for speed.

        Args:
            arrays: The episode so far if it `remembers`, and otherwise this step alone.
            random: As for `apply`.
        """
        return {name: np.asarray(x)[-1:] for name, x in self.apply(arrays, random).items()}

    def check_for_training(self) -> None:
        """Raise an OnavError if no new policy should be trained with it on this data."""

    def _stepper(self, random: np.random.Generator) -> Stepper:
        """For one that `remembers`: a function that is given each step of one episode in turn."""
        past: Arrays = {}

        def step(arrays: Arrays) -> Mapping[str, ArrayLike]:
            past.update({n: np.concatenate([past.get(n, x[:0]), x]) for n, x in arrays.items()})
            return self.latest(dict(past), random)

        return step

    def _traced(self) -> "TracedTransform":
        """One step of it in tensor operations, for export."""
        raise OnavError(f"its transform {type(self).__name__} works in NumPy")


class Mirror(Transform):
    """Half of the time, the same demonstration in a house with left and right exchanged."""

    training_only = _defers = True

    def __init__(self, spec: DataSpec) -> None:
        super().__init__(spec)
        self._sources = spec.protocol.frame_sources
        images = {name: flipped for name, stream in spec.streams.items() if stream.is_image}
        self._mirrored_actions = spec.protocol.action_space.mirrored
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
        if isinstance(array, np.ndarray) and not array.strides[0]:  # It is stored per episode.
            return np.broadcast_to(self._mirrors[name](array[:1]), array.shape)
        return mapped(array, lambda steps, _: self._mirrors[name](steps))

    def _require_mirrorable(self, name: str) -> None:
        source = self._sources.get(name)
        if source and source.camera.yaw_degrees % 180:
            problem = f"The camera of {name} faces sideways, so its frames cannot be mirrored."
        elif name in self._mirrors:
            return
        elif source or name in GOAL_IMAGES:
            problem = f"Frozen features cannot be mirrored, and {name} has them."
        elif name == GOAL_TEXT:
            problem = "An instruction cannot be mirrored, since it may say left or right."
        else:
            problem = f"{name} cannot be mirrored, unless its class defines mirrored(values)."
        raise OnavError(f"{problem} Set augmentation.mirror to false.")


class PoseNoise(Transform):
    """Gaussian noise on GPS and compass. The trail tells collisions from the exact GPS."""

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
    """Gaussian noise on the goal's text vector, so that nearby words come to mean the same."""

    training_only = True
    reads = (GOAL_TEXT,)

    def __init__(self, spec: DataSpec, *, longest: float) -> None:
        """The noise is up to `longest` times as long as the vector."""
        super().__init__(spec)
        self._longest = longest

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        steps = arrays[GOAL_TEXT]
        vector = steps[0].astype(np.float32)
        noisy = random.normal(
            vector, random.uniform(0, self._longest) * np.sqrt(np.mean(vector**2))
        )
        return {GOAL_TEXT: np.broadcast_to(noisy.astype(steps.dtype), steps.shape)}
