"""Streams: the named arrays of a demonstration, each with a declared kind."""

import math
import re
from collections.abc import Mapping, Sized
from typing import Literal, get_args

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.spec.actions import Action
from onav.support import limits
from onav.support.errors import OnavError, reason_of
from onav.support.settings import PositiveInt

Kind = Literal["color", "depth", "mask", "vector", "tokens", "category", "text"]
DType = Literal["uint8", "int32", "int64", "float16", "float32"]
Modality = Literal["rgb", "depth", "semantic"]
GoalForm = Literal["point", "image", "text"]

Arrays = dict[str, np.ndarray]
"""These are streams by name, each [T, ...]."""


class Stream(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one step of a named array holds.

    Args:
        dtype: The type of its values: uint8, int32, int64, float16 or float32.
        shape: The shape of one step.
        kind: `color`, `depth` and `mask` are images, uint8 [h, w, C]. `vector` is [F], `tokens` is
            [K, F] or [rows, columns, F], `category` is one integer, and `text` is UTF-8, uint8
            [N] with zeros after it. The target of a loss needs no kind.
        per: A stream that never changes, as a goal's, is per `episode`. It is read and stored once.
        classes: The number of values that a category has.
        goal: How a task's stream shows the goal: as a `point` (distance and angle), an `image` or a
            `text`. The input `goal` then brings the stream in, and it steers the visual inputs.
    """

    dtype: DType
    shape: tuple[PositiveInt, ...]
    kind: Kind | None = None
    per: Literal["step", "episode"] = "step"
    classes: PositiveInt | None = None
    goal: GoalForm | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple) or not all(isinstance(n, int) for n in self.shape):
            return  # `declared_stream` explains what is wrong with it.
        if self.is_image and len(self.shape) == 3:
            height, width, _ = self.shape
            limits.check_frame(width, height, f"a {self.kind} image")
        limits.STREAM_STEP.check(math.prod(self.shape), f"A step of shape {self.shape}")

    @property
    def is_image(self) -> bool:
        """Return True if its kind is color, depth or mask."""
        return self.kind in ("color", "depth", "mask")


POSE_STREAMS = ("gps", "compass")
STEP_STREAMS = {
    "gps": Stream("float32", (2,), "vector"),
    "compass": Stream("float32", (), "vector"),
    "goal": Stream("int64", (), "category", "episode"),
    "previous_action": Stream("int64", (), "category", classes=len(Action) + 1),
}
"""Every demonstration has these streams, whatever its cameras and sensors."""

LABEL_STREAMS = ("labels", "actions")
"""These hold what should have been done at each step of a demonstration, and what was done."""

POSES = "labels.pose"
"""The true poses [T, 3], with the axes of waypoints. Like labels, they are never an input."""
VELOCITIES = "labels.velocity"
"""The commanded speeds ahead and to the left, and the step's seconds, [T, 3]. Unknown is NaN."""
NOISE = "acting.noise"
"""This stream holds the random numbers of a policy that acts on some."""

HEIGHT = "gps.height"
"""This stream holds the metres above the start. No stream of a user's has a dot in its name."""
FLOOR_GAP = 1.125
"""Places whose heights differ by more metres than this are on different floors.

A navmesh's heights come in steps of 0.05 or 0.2 m. This is none of them, so rounding never decides.
"""

GOAL_TEXT = "goal_text"
"""This stream shows any goal as text: an instruction, or else the goal's name."""

KNOWN_GOALS: dict[str, GoalForm] = {
    "pointgoal_with_gps_compass": "point",
    "imagegoal": "image",
    "instance_imagegoal": "image",
    GOAL_TEXT: "text",
}
"""A stream with one of these names shows the goal without saying so. Three are habitat-lab's."""

MANY_GOALS = 32
"""A vocabulary of this size is too large to store or compute anything for each of its goals."""

_RESERVED = {
    *STEP_STREAMS,
    *LABEL_STREAMS,
    *("weights", "shares", "index", "names", "trail", "context"),
}


def is_frame_name(name: str) -> bool:
    """Return True for `rgb` of the main camera, `back_depth` of the one named back, and so on."""
    return name.rpartition("_")[2] in get_args(Modality)


def goal_streams(streams: Mapping[str, Stream], form: GoalForm | None = None) -> list[str]:
    """Return the names of the streams that show the goal: points, then images, then text."""
    names = []
    for each in get_args(GoalForm):
        if form in (None, each):
            names += sorted(name for name, stream in streams.items() if stream.goal == each)
    return names


def has_few_categories(categories: Sized, streams: Mapping[str, Stream]) -> bool:
    """Return True if goals are only names, and so few that each step can afford one value each."""
    return len(categories) < MANY_GOALS and not goal_streams(streams)


def implied_kind(name: str, stream: Stream) -> Kind:
    """Return the kind of a stream that declares none. With three axes, it holds frames."""
    if len(stream.shape) != 3:
        return "vector"
    if name.endswith("depth"):
        return "depth"
    return "color"


def with_kinds(streams: Mapping[str, Stream]) -> dict[str, Stream]:
    """Spell out the kind of each stream, and the form of a goal that its name implies."""
    return {
        name: msgspec.structs.replace(
            stream,
            kind=stream.kind or implied_kind(name, stream),
            goal=stream.goal or KNOWN_GOALS.get(name),
        )
        for name, stream in streams.items()
    }


def without_implied(name: str, stream: Stream) -> Stream:
    """Return a stream as it is stored, without what its name says already."""
    if name in ("rgb", "depth") and stream.kind == implied_kind(name, stream):
        stream = msgspec.structs.replace(stream, kind=None)
    if stream.goal == KNOWN_GOALS.get(name):
        stream = msgspec.structs.replace(stream, goal=None)
    return stream


def check_stream_name(name: str, owner: str) -> None:
    """Refuse a name that onav uses, or that cannot be part of a file's or a weight's name."""
    if not re.fullmatch(r"[a-z][a-z0-9_]*", name):
        raise OnavError(f"{owner}: name it with small letters, digits and _, unlike {name!r}.")
    if name in _RESERVED or name.startswith("target_") or is_frame_name(name):
        raise OnavError(f"{owner}: onav uses the name {name} itself. Choose another.")


def declared_stream(stream: object, owner: str, needs_kind: bool = True) -> Stream:
    """Check the stream that a user's class declares, and return it."""
    if not isinstance(stream, Stream):
        raise OnavError(f"{owner} must declare its stream, as onav.Stream(dtype, shape, kind).")
    try:
        stream = msgspec.convert(msgspec.structs.asdict(stream), Stream)
    except msgspec.ValidationError as error:
        raise OnavError(f"{owner} declares a stream that cannot be: {reason_of(error)}.") from None
    if needs_kind and stream.kind is None:
        raise OnavError(f"{owner} must declare a kind: {', '.join(get_args(Kind))}.")
    if stream.is_image and (stream.dtype != "uint8" or len(stream.shape) != 3):
        raise OnavError(f"{owner}: a {stream.kind} stream is uint8 of shape (h, w, channels).")
    is_integer = stream.shape == () and "int" in stream.dtype
    if stream.kind == "category" and not (is_integer and stream.classes):
        raise OnavError(f"{owner}: a category is an integer of shape (), and has `classes`.")
    return stream


def as_stream(
    values: ArrayLike, stream: Stream, steps: tuple[int, ...], owner: str, allow_nan: bool = False
) -> np.ndarray:
    """Return `values` as [*steps, *stream.shape] of its type, unless that would spoil them."""
    if stream.kind == "text" and isinstance(values, str):
        values = _as_bytes(values, stream.shape[0], owner)
    given = np.asarray(values)
    shape = (*steps, *stream.shape)
    if (*given.shape, 1) == shape:
        given = given[..., None]
    if given.shape != shape or given.dtype.kind not in "buif":
        raise OnavError(f"{owner} must be numbers of shape {shape}, not {given.shape}.")
    with np.errstate(over="ignore", invalid="ignore"):
        array = given.astype(stream.dtype, copy=False)
    if array.dtype.kind == "f":
        is_sound = np.isfinite(array)
        if allow_nan:
            is_sound |= np.isnan(array)
        if not is_sound.all():
            raise OnavError(f"{owner} holds values that are not finite as {stream.dtype}.")
    elif array is not given and not np.array_equal(array, given):
        raise OnavError(f"{owner} holds values that {stream.dtype} cannot. Scale and round them.")
    if stream.classes and not 0 <= array.min() <= array.max() < stream.classes:
        raise OnavError(f"{owner} must be from 0 to {stream.classes - 1}.")
    return array


def _as_bytes(text: str, size: int, owner: str) -> np.ndarray:
    data = text.encode(errors="replace")
    if len(data) > size or not text.strip():
        raise OnavError(f"{owner} must be text of 1 to {size:,} bytes, not {len(data.strip()):,}.")
    return np.frombuffer(data.ljust(size, b"\0"), np.uint8)


def as_text(step: np.ndarray) -> str:
    """Decode one step of a text stream."""
    return step.tobytes().rstrip(b"\0").decode(errors="replace")


def with_text_size(steps: np.ndarray, stream: Stream) -> np.ndarray:
    """Return text [..., N] at the size of `stream`. Any other kind is returned as it is."""
    if stream.kind != "text" or steps.shape[-1:] == stream.shape:
        return steps
    (size,) = stream.shape
    if steps[..., size:].any():
        raise OnavError(f"A goal's text is over the {size:,} bytes that were read in training.")
    resized = np.zeros((*steps.shape[:-1], size), np.uint8)
    resized[..., : steps.shape[-1]] = steps[..., :size]
    return resized


def flipped(images: np.ndarray) -> np.ndarray:
    """Reverse the columns of [T, h, w, C]. One gather for each row beats a strided copy."""
    *_, width, channels = images.shape
    order = np.arange(width * channels).reshape(width, channels)[::-1].ravel()
    return images.reshape(-1, width * channels).take(order, axis=1).reshape(images.shape)
