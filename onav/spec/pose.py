"""Where the agent is, in Habitat's frame: Y is up, and the unrotated agent faces -Z."""

import math
from typing import NamedTuple

from onav.spec.actions import Action

Vector = tuple[float, float, float]
Quaternion = tuple[float, float, float, float]
"""The order is x, y, z, w."""

_FORWARD = (0.0, 0.0, -1.0)


class Pose(NamedTuple):
    """Where the body stands, which way it faces, and how far its cameras are tilted."""

    position: Vector
    rotation: Quaternion
    tilt: float = 0.0
    """This is the cameras' pitch in radians. Up is positive."""

    @property
    def is_level(self) -> bool:
        return abs(wrap_angle(self.tilt)) < 1e-6

    @property
    def yaw(self) -> float:
        """Return the heading, in radians to the left of -Z."""
        return _yaw_of(rotate(self.rotation, _FORWARD))

    def facing(self, yaw: float) -> "Pose":
        return Pose(self.position, yaw_rotation(yaw), self.tilt)


def _yaw_of(direction: Vector) -> float:
    return math.atan2(-direction[0], -direction[2])


def yaw_rotation(yaw: float) -> Quaternion:
    return (0.0, math.sin(yaw / 2), 0.0, math.cos(yaw / 2))


def rotate(rotation: Quaternion, vector: Vector) -> Vector:
    x, y, z, w = rotation
    a, b, c = vector
    scale = 2 / (x * x + y * y + z * z + w * w)
    u = y * c - z * b
    v = z * a - x * c
    t = x * b - y * a
    return (
        a + scale * (w * u + y * t - z * v),
        b + scale * (w * v + z * u - x * t),
        c + scale * (w * t + x * v - y * u),
    )


def gps_and_compass(start: Pose, pose: Pose) -> tuple[tuple[float, float], float]:
    """Return the metres forward and right of `start`, and the radians to the left of it."""
    x, y, z, w = start.rotation
    undo = (-x, -y, -z, w)
    here = pose.position
    origin = start.position
    offset = rotate(undo, (here[0] - origin[0], here[1] - origin[1], here[2] - origin[2]))
    ahead = rotate(undo, rotate(pose.rotation, _FORWARD))
    return (-offset[2], offset[0]), _yaw_of(ahead)


def tilt_change(action: int, tilt_degrees: float) -> float:
    """Return the radians by which an action tilts the cameras up."""
    if action == Action.LOOK_UP:
        return math.radians(tilt_degrees)
    if action == Action.LOOK_DOWN:
        return -math.radians(tilt_degrees)
    return 0.0


def wrap_angle(angle: float) -> float:
    return (angle + math.pi) % math.tau - math.pi
