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
"""rgb is uint8 [H, W, 3], depth is float32 [H, W], and semantic is int32 instance ids [H, W]."""

Odometry = tuple[tuple[float, float], float]
"""This is the GPS and the compass."""

WHOLE_FRAME = (slice(None), slice(None))

EXACT_ODOMETRY = 1e-4
"""In metres or radians, this is above float32's rounding in a scene, and below any real motion."""

_VISIBLE_SHARE = 0.002


@dataclass(frozen=True, slots=True)
class Observation:
    """What an agent is given at one step."""

    frames: Frames
    """Depth is scaled to 0..1, as in habitat-lab. Sensors' readings are among them."""
    gps: tuple[float, float]
    compass: float
    height: float = 0.0
    """The agent is this many metres above the start."""


def scale_depth(metres: np.ndarray, camera: Camera) -> np.ndarray:
    scaled = metres.clip(camera.min_depth, camera.max_depth)
    scaled -= camera.min_depth
    scaled /= camera.max_depth - camera.min_depth
    return scaled


def was_blocked(
    action: int, before: Odometry, after: Odometry, tolerance: float = EXACT_ODOMETRY
) -> bool:
    """Return True if a move or a turn changed nothing. A collision may still move a little."""
    return (
        action in BODY_ACTIONS
        and math.dist(before[0], after[0]) <= tolerance
        and abs(wrap_angle(after[1] - before[1])) <= tolerance
    )


def pixels_of(object_ids: tuple[int, ...], semantic: np.ndarray) -> np.ndarray:
    """Return the objects' mask [H, W]. For a few ids this is several times faster than np.isin."""
    if not object_ids:
        return np.zeros(semantic.shape, bool)
    mask: np.ndarray = semantic == object_ids[0]
    for object_id in object_ids[1:]:
        mask |= semantic == object_id
    return mask


def is_in_view(pixels: np.ndarray) -> bool:
    """Return True if an object's mask fills enough of the frame for it to count as seen."""
    return bool(np.count_nonzero(pixels) >= _VISIBLE_SHARE * pixels.size)


@dataclass(frozen=True, slots=True, kw_only=True)
class State:
    """What is known before one step. Sensors and the targets of losses are computed from it.

    Args:
        step: The step's number, counting from 0.
        frames: The frames that are in `needs`, at the camera's size. `rgb` is uint8 [H, W, 3],
            `depth` is float32 [H, W] from 0 to 1, and `semantic` is instance ids [H, W].
        gps: The metres forward and right of the start.
        compass: The radians to the left of the start.
        pose: The agent's `position`, `rotation` and `tilt` in the scene.
        memory: A dictionary that lasts for the episode.
        episode: The episode, with its `goal`, `start` and `scene`. A robot's recording has none.
        goal_ids: The goal's instance ids. They are empty if they are not known.
        category_ids: In packing, the instance ids of each category, or None where not known.
        path: In packing, the GPS of every step of the demonstration, [T, 2].
        ground: In packing, the triangles [N, 3, 3] of the scene on which the body can walk. It is
            None if they are all on one level.
        crop: The rows and columns of the main camera's frame that its rgb encoder sees.
        measure: A function from a position to its distance from the goal. A robot's recording has
            none.
        photograph: A function from a goal's `view` to its image. It is None without a simulator.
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
        """Return the metres to the goal as the task scores them, or inf if no path leads to it."""
        if self.measure is None:
            raise OnavError("the distance to the goal is not known here")
        return self.measure(self.pose.position)


class Sensor:
    """A source of one stream, which is read in packing and in evaluation alike.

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
        """Return one step of the stream.

        Args:
            state: All that is known before this step.
        """
        raise NotImplementedError


class GoalMask(Sensor):
    """A sensor of how much of each pixel the goal fills, from 0 to 255, by the annotations.

    Args:
        protocol: The body, the cameras and the rules.
        camera: The name of one of the protocol's `cameras`. The default is the main one.
        width: The mask's width in pixels.
        height: The mask's height in pixels.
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
            stream = self.streams[name]
            key = (SensorSuite, name)
            if stream.per == "step" or key not in state.memory:
                try:
                    state.memory[key] = as_stream(sensor.read(state), stream, (), "its reading")
                except OnavError as error:
                    raise OnavError(explained(f"The sensor {name}", state, error)) from None
            readings[name] = state.memory[key]
        return readings


def explained(owner: str, state: State, error: OnavError) -> str:
    """Return the message for a fault in what `owner` computed from a state."""
    if state.episode:
        owner += f" in episode {state.episode.episode_id} of {state.episode.scene}"
    return f"{owner}: {str(error).rstrip('.')}."
