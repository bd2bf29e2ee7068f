"""What an agent observes: its cameras' frames, its odometry, and the readings of any sensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from onav.spec.actions import BODY_ACTIONS
from onav.spec.episode import Episode, GoalView
from onav.spec.pose import Pose, Vector, wrap_angle
from onav.spec.protocol import Camera, Protocol
from onav.spec.streams import Stream, as_stream, check_stream_name, declared_stream, with_kinds
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt

Frames = dict[str, np.ndarray]
"""By name. rgb: uint8 [H, W, 3]. depth: float32 [H, W]. semantic: int32 instance ids [H, W]."""

Odometry = tuple[tuple[float, float], float]
"""GPS and compass."""

WHOLE_FRAME = (slice(None), slice(None))

EXACT_ODOMETRY = 1e-4
"""Metres and radians: above float32's rounding in a large scene, and below any real motion."""

_VISIBLE_SHARE = 0.002


@dataclass(frozen=True, slots=True)
class Observation:
    frames: Frames
    """Depth is scaled to 0..1, as in habitat-lab. Sensors' readings are among them."""
    gps: tuple[float, float]
    compass: float
    height: float = 0.0
    """Metres above the start."""


def scale_depth(metres: np.ndarray, camera: Camera) -> np.ndarray:
    scaled = metres.clip(camera.min_depth, camera.max_depth)
    scaled -= camera.min_depth
    scaled /= camera.max_depth - camera.min_depth
    return scaled


def was_blocked(
    action: int, before: Odometry, after: Odometry, tolerance: float = EXACT_ODOMETRY
) -> bool:
    """Whether a move or turn changed nothing. A collision that moved a little is not blocked."""
    return (
        action in BODY_ACTIONS
        and math.dist(before[0], after[0]) <= tolerance
        and abs(wrap_angle(after[1] - before[1])) <= tolerance
    )


def pixels_of(object_ids: tuple[int, ...], semantic: np.ndarray) -> np.ndarray:
    """bool [H, W]. For a handful of ids this is several times faster than np.isin."""
    mask = np.zeros(semantic.shape, bool)
    for object_id in object_ids:
        mask |= semantic == object_id
    return mask


def is_in_view(pixels: np.ndarray) -> bool:
    """Whether an object fills enough of the frame to count as seen."""
    return bool(np.count_nonzero(pixels) >= _VISIBLE_SHARE * pixels.size)


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """What is known before one step. Sensors and the targets of losses are computed from it.

    Args:
        step: Counting from 0.
        frames: Those that are in `needs`, at the camera's size. `rgb` is uint8 [H, W, 3], `depth`
            is float32 [H, W] from 0 to 1, and `semantic` is instance ids [H, W].
        gps: Metres forward and right of the start.
        compass: Radians to the left of the start.
        pose: `position`, `rotation` and `tilt` in the scene.
        memory: A dictionary that lasts for the episode.
        episode: With its `goal`, `start` and `scene`. None in a robot's recording.
        goal_ids: The goal's instance ids. Empty if they are not known.
        category_ids: In packing, the instance ids of each category, or None where not known.
        path: In packing, the GPS of every step of the demonstration, [T, 2].
        ground: In packing, the triangles [N, 3, 3] of the scene on which the body can walk. None
            if they are all on one level.
        crop: The rows and columns of the main camera's frame that its rgb encoder sees.
        measure: From a position to its distance from the goal. None in a robot's recording.
        photograph: From a goal's `view` to its image. None without a simulator.
    """

    step: int
    frames: Frames
    gps: tuple[float, float]
    compass: float
    pose: Pose
    memory: dict[Any, Any]
    episode: Episode | None = None
    goal_ids: tuple[int, ...] = ()
    category_ids: Sequence[tuple[int, ...] | None] = ()
    path: np.ndarray | None = None
    ground: np.ndarray | None = None
    crop: tuple[slice, slice] = WHOLE_FRAME
    measure: Callable[[Vector], float] | None = None
    photograph: Callable[[GoalView], np.ndarray] | None = None

    @property
    def distance_to_goal(self) -> float:
        """In metres, as the task scores it. It is inf where no path leads to the goal."""
        if self.measure is None:
            raise OnavError("the distance to the goal is not known here")
        return self.measure(self.pose.position)


class Sensor:
    """Gives a stream of its own, in packing and in evaluation alike.

    A subclass sets `stream`, lists in `needs` the frames that it reads, and defines `read`. To
    allow mirroring, one whose stream is no image also defines `mirrored(values)`, for [T, ...].
    Its options are keyword-only arguments.

    Args:
        protocol: The body, the cameras and the rules.
    """

    stream: Stream
    needs: tuple[str, ...] = ()

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol

    def read(self, state: State) -> ArrayLike:
        """One step of the stream.

        Args:
            state: What is known before this step.
        """
        raise NotImplementedError


class GoalMask(Sensor):
    """How much of each pixel the goal fills, from 0 to 255, by the scene's annotations.

    Args:
        protocol: The body, the cameras and the rules.
        camera: The name of one of the protocol's `cameras`. By default, the main one.
        width: In pixels.
        height: In pixels.
    """

    def __init__(
        self,
        protocol: Protocol,
        *,
        camera: str | None = None,
        width: PositiveInt = 64,
        height: PositiveInt = 48,
    ) -> None:
        super().__init__(protocol)
        self.needs = (f"{camera}_semantic" if camera else "semantic",)
        self.stream = Stream("uint8", (height, width, 1), "mask")

    def read(self, state: State) -> ArrayLike:
        if not state.goal_ids:
            raise OnavError("the goal's instances are not annotated, so its mask is not known")
        mask = pixels_of(state.goal_ids, state.frames[self.needs[0]]) * np.uint8(255)
        height, width, _ = self.stream.shape
        return np.asarray(Image.fromarray(mask).resize((width, height), Image.Resampling.BOX))


class SensorSuite:
    """Named sensors, whose readings are checked against their streams."""

    def __init__(self, sensors: Mapping[str, Sensor]) -> None:
        self.sensors = dict(sensors)
        self.streams: dict[str, Stream] = {}
        for name, sensor in sensors.items():
            owner = f"The sensor {name}"
            check_stream_name(name, owner)
            self.streams[name] = declared_stream(getattr(sensor, "stream", None), owner)
            for frame in sensor.needs:
                sensor.protocol.source_of(frame)
        self.streams = with_kinds(self.streams)
        self.needs = frozenset(frame for sensor in sensors.values() for frame in sensor.needs)

    def read(self, state: State) -> Frames:
        readings = {}
        for name, sensor in self.sensors.items():
            stream, key = self.streams[name], (SensorSuite, name)
            if stream.per == "step" or key not in state.memory:
                try:
                    state.memory[key] = as_stream(sensor.read(state), stream, (), "its reading")
                except OnavError as error:
                    raise OnavError(explained(f"The sensor {name}", state, error)) from None
            readings[name] = state.memory[key]
        return readings


def explained(owner: str, state: State, error: OnavError) -> str:
    """A message for a fault in what `owner` computed from a state."""
    episode = state.episode
    place = f" in episode {episode.episode_id} of {episode.scene}" if episode else ""
    return f"{owner}{place}: {str(error).rstrip('.')}."
