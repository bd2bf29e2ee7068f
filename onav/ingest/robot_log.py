"""A demonstration that a robot recorded: its arrays, checked, and the states that they make."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from onav.formats.shards import step_arrays
from onav.ingest.motion_checks import Moves
from onav.ingest.recording_checks import check_depth, check_rgb
from onav.mapping.walked_ground import ground_along
from onav.spec.actions import BODY_ACTIONS, NO_MOTION, Action, action_code
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.motions import seen_from
from onav.spec.pose import Pose
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, State, scale_depth
from onav.spec.streams import VELOCITIES, Arrays, Stream, as_stream

_BODY_ACTIONS = np.array(BODY_ACTIONS)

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
    def _poses(self) -> np.ndarray:
        """Return each position, rotation and tilt [T, 8] in Habitat's axes."""
        x, y, yaw = self.planar_poses.T
        looks = np.subtract(
            self.actions == Action.LOOK_UP, self.actions == Action.LOOK_DOWN, dtype=int
        )
        tilt = np.append(0, np.cumsum(looks[:-1] * math.radians(self.protocol.tilt_degrees)))
        zeros = np.zeros(len(x))
        rotation = (zeros, np.sin(yaw / 2), zeros, np.cos(yaw / 2))
        return np.column_stack([-y, self.heights, -x, *rotation, tilt])

    @cached_property
    def _odometry(self) -> np.ndarray:
        """Return each GPS and compass [T, 3]."""
        ahead, left, turned = seen_from(self.planar_poses[0], self.planar_poses).T
        return np.column_stack([ahead, -left, np.arctan2(np.sin(turned), np.cos(turned))])

    @cached_property
    def ground(self) -> np.ndarray | None:
        return ground_along(self._poses[:, :3])

    def blocked(self, tolerance: float) -> np.ndarray:
        """Return a mask [T] of the steps that changed nothing. The last is never known to."""
        moves = Moves.of(self.planar_poses)
        is_still = np.maximum(moves.metres, abs(moves.leftward)) <= tolerance
        is_body_action = (self.actions[:-1, None] == _BODY_ACTIONS).any(axis=1)
        return np.append(is_body_action & is_still, False)

    def context_rows(self) -> np.ndarray:
        """Return the `step_row` of each of its states, without making those."""
        return np.column_stack([self._poses, self._odometry, np.full(len(self.actions), np.nan)])

    def step_arrays(self, kept: np.ndarray) -> Arrays:
        """Return the actions, the labels and any poses of the `kept` steps, as they are stored."""
        if np.isnan(self.planar_poses).any():
            return {"actions": self.actions[kept], "labels": self.labels[kept]}
        gps = self._odometry[kept, :2]
        arrays = step_arrays(self.actions[kept], self.labels[kept], gps, self._odometry[kept, 2])
        if self.actions[0] == NO_MOTION:
            del arrays["actions"], arrays["labels"]
        if self.velocities is not None:
            arrays[VELOCITIES] = self.velocities[kept].astype(np.float32)
        return arrays

    def states(self, kept: np.ndarray, crop: tuple[slice, slice]) -> Iterator[State]:
        """Give the state of each of the `kept` steps in turn."""
        memory: dict[object, object] = {}
        path = self._odometry[kept, :2]
        for step, row in enumerate(kept):
            forward, right, compass = self._odometry[row].tolist()
            pose = self._poses[row].tolist()
            yield State(
                step=step,
                frames=self._frames_at(row),
                gps=(forward, right),
                compass=compass,
                pose=Pose(tuple(pose[:3]), tuple(pose[3:7]), pose[7]),
                memory=memory,
                path=path,
                ground=self.ground,
                crop=crop,
            )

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
