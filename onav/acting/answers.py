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
    path = np.array(answer.path, float)
    if answer.stop and not path.size:
        path = np.zeros((1, 3))
    if path.ndim != 2 or path.shape[1] != 3 or not path.size or not np.isfinite(path).all():
        raise ValueError("its path must be finite rows of x, y and heading")
    limits.HORIZON.check(len(path), "its path")
    turns = np.diff(path[:, 2], prepend=0)
    if np.abs(path[:, :2]).max() > _FARTHEST_METRES or np.abs(turns).max() > math.tau:
        raise ValueError("waypoints must be in metres and radians")
    return Waypoints(path, bool(answer.stop))


def _checked_velocity(answer: Any) -> Velocity:
    speeds = [float(np.asarray(speed).item()) for speed in answer[:3]]
    if not all(abs(speed) <= most for speed, most in zip(speeds, _FASTEST[:3], strict=True)):
        raise ValueError("speeds must be finite, in metres and radians a second")
    if answer.seconds is not None and not 0 < answer.seconds < math.inf:
        raise ValueError("seconds must be above 0")
    linear, angular, pitch = speeds
    return Velocity(linear, angular, pitch, bool(answer.stop), answer.seconds)
