"""What an agent observes, and what can be told from that alone."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from onav.spec.actions import BODY_ACTIONS
from onav.spec.pose import wrap_angle
from onav.spec.protocol import Camera

Sensor = Literal["rgb", "depth", "semantic"]

Frames = dict[Sensor, np.ndarray]
"""rgb: uint8 [H, W, 3]. depth: float32 [H, W]. semantic: int32 instance ids [H, W]."""

Odometry = tuple[tuple[float, float], float]
"""GPS and compass."""

EXACT_ODOMETRY = 1e-4
"""Metres and radians: above float32's rounding in a large scene, and below any real motion."""

_VISIBLE_SHARE = 0.002


@dataclass(frozen=True, slots=True)
class Observation:
    frames: Frames
    """Depth is scaled to 0..1, as in habitat-lab."""
    gps: tuple[float, float]
    compass: float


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
