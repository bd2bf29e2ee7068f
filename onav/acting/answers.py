"""The waypoints or the velocity that a user's agent returns, checked."""

import math
from typing import Any

import numpy as np

from onav.spec.motions import Velocity, Waypoints
from onav.support import limits

_FARTHEST_METRES = 100.0
_FASTEST = Velocity(linear=10.0, angular=math.tau, pitch=math.tau)


def motion_among(answer: Any) -> Waypoints | Velocity | None:
    """Return None for another kind of answer. An exported agent has classes of its own."""
    fields = getattr(answer, "_fields", None)
    if fields == Waypoints._fields:
        return _checked_waypoints(answer)
    if fields == Velocity._fields:
        return _checked_velocity(answer)
    return None


def _checked_waypoints(answer: Any) -> Waypoints:
    if _flag(answer.stop):
        return Waypoints(np.zeros((1, 3)), stop=True)
    path = _numbers(answer.path)
    if path.ndim != 2 or path.shape[1] != 3 or not path.size or not np.isfinite(path).all():
        raise ValueError("its path must be finite rows of x, y and heading")
    limits.HORIZON.check(len(path), "its path")
    turns = np.diff(path[:, 2], prepend=0)
    if np.abs(path[:, :2]).max() > _FARTHEST_METRES or np.abs(turns).max() > math.tau:
        raise ValueError("waypoints must be in metres and radians")
    return Waypoints(path)


def _checked_velocity(answer: Any) -> Velocity:
    if isinstance(answer.pitch, bool):
        raise ValueError("its third field is the pitch. Give stop by its name")
    speeds = [_numbers(speed).item() for speed in answer[:3]]
    if not all(abs(speed) <= most for speed, most in zip(speeds, _FASTEST[:3], strict=True)):
        raise ValueError("speeds must be finite, in metres and radians a second")
    if answer.seconds is not None and not 0 < answer.seconds < math.inf:
        raise ValueError("seconds must be above 0")
    linear, angular, pitch = speeds
    return Velocity(linear, angular, pitch, _flag(answer.stop), answer.seconds)


def _numbers(values: Any) -> np.ndarray:
    """A tensor gives a list even if it is on a GPU, or has a gradient."""
    return np.array(values.tolist() if hasattr(values, "tolist") else values, float)


def _flag(value: Any) -> bool:
    if _numbers(value).item() not in (0, 1):
        raise ValueError("stop must be True or False")
    return bool(value)
