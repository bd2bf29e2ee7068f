"""A demonstration that a robot recorded: its arrays, checked, and the states that they make."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from onav.formats.shards import step_arrays
from onav.ingest.recording_checks import check_depth, check_rgb
from onav.mapping.ground import ground_along
from onav.spec.actions import NO_MOTION, Action, action_code
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.pose import Pose, gps_and_compass, tilt_change, yaw_rotation
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, Odometry, State, scale_depth, was_blocked
from onav.spec.streams import VELOCITIES, Arrays, Stream, as_stream

WrittenActions = Sequence[int | str] | np.ndarray
"""Actions by name or by number."""


@dataclass(frozen=True, kw_only=True)
class RobotLog:
    """The arrays of one demonstration. Row t of each is from before action t."""

    protocol: Protocol
    actions: np.ndarray
    """If the robot logged none, they are all NO_MOTION, and are not stored."""
    labels: np.ndarray
    planar_poses: np.ndarray
    """Each row has x, y and yaw, with z up as in ROS. Without odometry, they are all NaN."""
    heights: np.ndarray
    frames: Arrays
    """The cameras' frames, with depth in metres."""
    readings: Arrays
    """The readings of the sensors that are not to be computed."""
    velocities: np.ndarray | None = None
    """Any velocity commands and the seconds of each step, as they are stored."""

    @cached_property
    def _poses(self) -> list[Pose]:
        """Return the poses in Habitat's axes, with the tilt that the actions add up to."""
        poses = []
        tilt = 0.0
        rows = np.column_stack([self.planar_poses, self.heights]).tolist()
        for (x, y, yaw, z), action in zip(rows, self.actions.tolist(), strict=True):
            poses.append(Pose((-y, z, -x), yaw_rotation(yaw), tilt))
            tilt += tilt_change(action, self.protocol.tilt_degrees)
        return poses

    @cached_property
    def _odometry(self) -> list[Odometry]:
        return [gps_and_compass(self._poses[0], pose) for pose in self._poses]

    def blocked(self, tolerance: float) -> np.ndarray:
        """Return a mask [T] of the steps that changed nothing. The last is never known to."""
        moves = zip(self.actions.tolist(), self._odometry, self._odometry[1:], strict=False)
        return np.array([*(was_blocked(*move, tolerance) for move in moves), False])

    def step_arrays(self, kept: np.ndarray) -> Arrays:
        """Return the actions, the labels and any poses of the `kept` steps, as they are stored."""
        if np.isnan(self.planar_poses).any():
            return {"actions": self.actions[kept], "labels": self.labels[kept]}
        compass = np.array([self._odometry[step][1] for step in kept])
        arrays = step_arrays(self.actions[kept], self.labels[kept], self._path(kept), compass)
        if self.actions[0] == NO_MOTION:
            del arrays["actions"], arrays["labels"]
        if self.velocities is not None:
            arrays[VELOCITIES] = self.velocities[kept].astype(np.float32)
        return arrays

    def states(self, kept: np.ndarray, crop: tuple[slice, slice]) -> Iterator[State]:
        """Give the state of each of the `kept` steps in turn."""
        memory: dict[object, object] = {}
        path = self._path(kept)
        ground = ground_along(np.array([pose.position for pose in self._poses]))
        for step, row in enumerate(kept):
            gps, compass = self._odometry[row]
            yield State(
                step=step,
                frames=self._frames_at(row),
                gps=gps,
                compass=compass,
                pose=self._poses[row],
                memory=memory,
                path=path,
                ground=ground,
                crop=crop,
            )

    def _path(self, kept: np.ndarray) -> np.ndarray:
        return np.array([self._odometry[step][0] for step in kept])

    def _frames_at(self, row: int) -> Frames:
        frames = {name: values[row] for name, values in (self.frames | self.readings).items()}
        for name in self.frames:
            _, camera, modality = self.protocol.source_of(name)
            if modality == "depth":
                frames[name] = scale_depth(np.nan_to_num(frames[name].astype(np.float32)), camera)
        return frames


def action_codes(actions: WrittenActions) -> np.ndarray:
    if np.shape(actions)[1:] == (1,):
        actions = np.asarray(actions)[:, 0]
    if np.ndim(actions) != 1:
        raise ValueError(
            "actions must be one name or number for each step, or else rows of a linear and an "
            f"angular velocity, and not of shape {np.shape(actions)}"
        )
    codes = np.array([action_code(action) for action in actions], np.int8)
    if not 0 < len(codes) <= MAX_DEMONSTRATION_STEPS:
        raise ValueError(
            f"it must have 1 to {MAX_DEMONSTRATION_STEPS:,} actions, not {len(codes):,}"
        )
    if codes.min() < 0:
        raise ValueError(f"action {codes.argmin()} is not one of ObjectNav's six")
    if Action.STOP in codes[:-1]:
        raise ValueError("STOP ends a demonstration, so only the last action can be STOP")
    return codes


def label_codes(labels: WrittenActions, steps: int) -> np.ndarray:
    """Return the codes. Any may be STOP, since the robot may have gone on where it should not."""
    codes = np.array([action_code(label) for label in np.ravel(np.array(labels, object))], np.int8)
    if len(codes) != steps:
        raise ValueError(f"it has {steps:,} actions and {len(codes):,} labels")
    if codes.min() < 0:
        raise ValueError(f"label {codes.argmin()} is not one of ObjectNav's six actions")
    return codes


def checked_frames(
    given: Mapping[str, ArrayLike], names: Collection[str], protocol: Protocol, steps: int
) -> Arrays:
    """Return the colour and depth frames that have these names."""
    frames = {}
    for name in sorted(names, reverse=True):  # Colour is checked first.
        _, camera, modality = protocol.source_of(name)
        array = np.asarray(given.get(name))
        if modality == "rgb":
            check_rgb(name, array, steps, camera)
        else:
            if array.shape[3:] == (1,):
                array = array[..., 0]
            check_depth(name, array, steps, camera)
        frames[name] = array
    return frames


def checked_streams(
    given: Mapping[str, ArrayLike], streams: Mapping[str, Stream], steps: int
) -> Arrays:
    """Return those of `streams` that are given, each with a row for every step."""
    arrays = {}
    for name, stream in streams.items():
        if name in given:
            rows = (steps,) if stream.per == "step" else ()
            array = as_stream(given[name], stream, rows, name)
            arrays[name] = np.broadcast_to(array, (steps, *stream.shape))
    return arrays
