"""Waypoints and velocities. Their units and axes are stated here, for every agent and simulator."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np


class Waypoints(NamedTuple):
    """Where an agent wants to go next, as seen from where it stands.

    Args:
        path: [K, 3], from the nearest waypoint on. Each has x in metres ahead, y in metres to the
            left, and a heading in radians to the left. These are the axes of ROS's `base_link`.
        stop: Whether the episode ends here, in place of any motion.
    """

    path: np.ndarray
    stop: bool = False


class Velocity(NamedTuple):
    """How fast an agent wants to move. Speeds beyond the protocol's ranges are clipped.

    Args:
        linear: Metres a second, ahead.
        angular: Radians a second, to the left.
        pitch: Radians a second by which the cameras tilt up.
        stop: Whether the episode ends after this motion.
        seconds: How long it is to be held. By default that is one step of the protocol.
    """

    linear: float
    angular: float
    pitch: float = 0.0
    stop: bool = False
    seconds: float | None = None


def seen_from(origin: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Return `poses` in the frame of `origin`. Both are [..., 3], with the axes of `Waypoints`."""
    x, y, heading = np.moveaxis(poses - origin, -1, 0)
    cos = np.cos(origin[..., 2])
    sin = np.sin(origin[..., 2])
    return np.stack([x * cos + y * sin, y * cos - x * sin, heading], axis=-1)


def first_target(path: np.ndarray, step: float, turn: float) -> np.ndarray:
    """Return the first waypoint that is half a step away, or turned by half a turn.

    If none is, the path is rounded up to a step or a turn, since an agent has to do something.
    """
    for waypoint in path:
        x, y, heading = waypoint
        if math.hypot(x, y) >= step / 2 or abs(heading) >= turn / 2:
            return np.array(waypoint, float)
    x, _, heading = path[-1]
    if x / step > abs(heading) / turn:
        return np.array([step, 0, 0])
    return np.array([0, 0, math.copysign(turn, heading)])


def motion_in(kind: str, proposal: np.ndarray) -> Waypoints | Velocity:
    """Return what a policy's `waypoints` or `velocities` [K, 4] mean. The last column stops."""
    stop = bool(proposal[0, 3])
    if kind == "waypoints":
        return Waypoints(proposal[:, :3].copy(), stop)
    linear, angular, seconds, _ = proposal[0].tolist()
    if stop:
        return Velocity(0.0, 0.0, stop=True)
    return Velocity(linear, angular, seconds=seconds)


def as_previous_action(motion: Waypoints | Velocity, step: float, turn: float) -> int:
    """Return the discrete action with which a motion would end, for a policy that reads that."""
    stop, move_forward, turn_left, turn_right = range(4)
    if motion.stop:
        return stop
    if isinstance(motion, Waypoints):
        path = motion.path
    else:
        path = np.array([[motion.linear, 0, motion.angular]]) * (motion.seconds or 1)
    x, y, heading = first_target(path, step, turn)
    if math.hypot(x, y) >= step / 2:
        heading -= math.atan2(y, x)
    if abs(heading) < turn / 2:
        return move_forward
    return turn_left if heading > 0 else turn_right
