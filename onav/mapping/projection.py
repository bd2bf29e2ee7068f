"""Depth pixels as points in the episode's start frame."""

import math

import numpy as np

from onav.mapping.grid import STEP_OVER, Place, Point
from onav.spec.protocol import Camera
from onav.support.compiling import allocating

HEADROOM = 0.1
"""A body passes under whatever is more than this above its top."""
_MOST_COLUMNS = 64


class Projector:
    """Projects an evenly thinned grid of a camera's pixels."""

    def __init__(self, camera: Camera) -> None:
        self._camera = camera
        stride = math.ceil(camera.width / _MOST_COLUMNS)
        self._kept = slice(stride // 2, None, stride)
        columns = np.arange(camera.width)[self._kept] + 0.5
        rows = np.arange(camera.height)[self._kept] + 0.5
        self._right = (columns - camera.width / 2) / camera.focal_length
        self._up = (camera.height / 2 - rows) / camera.focal_length

    def thin(self, frame: np.ndarray) -> np.ndarray:
        """Return the pixels [h, w] of a frame that are projected."""
        return np.ascontiguousarray(frame[self._kept, self._kept])

    def points(
        self, thinned_depth: np.ndarray, gps: Point, compass: float, tilt: float, feet: float = 0.0
    ) -> np.ndarray:
        """Return each pixel's forward, right, and height, [h, w, 3]. The feet are at `feet`."""
        camera = self._camera
        return _project(
            thinned_depth,
            self._right,
            self._up,
            (camera.min_depth, camera.max_depth),
            (gps[0], gps[1], feet + camera.elevation),
            compass + math.radians(camera.yaw_degrees),
            tilt + math.radians(camera.pitch_degrees),
        )


@allocating
def _project(
    depth: np.ndarray,
    right: np.ndarray,
    up: np.ndarray,
    depth_range: tuple[float, float],
    eye: Place,
    compass: float,
    tilt: float,
) -> np.ndarray:
    points = np.empty((len(up), len(right), 3))
    cos = math.cos(compass)
    sin = math.sin(compass)
    for row in range(len(up)):
        ahead = math.cos(tilt) - up[row] * math.sin(tilt)
        rise = math.sin(tilt) + up[row] * math.cos(tilt)
        for column in range(len(right)):
            metres = depth_range[0] + depth[row, column] * (depth_range[1] - depth_range[0])
            points[row, column, 0] = eye[0] + metres * (ahead * cos + right[column] * sin)
            points[row, column, 1] = eye[1] + metres * (right[column] * cos - ahead * sin)
            points[row, column, 2] = eye[2] + metres * rise
    return points


@allocating
def obstacles_among(heights: np.ndarray, depth: np.ndarray, body_height: float) -> np.ndarray:
    """Return which pixels a body would run into, given their heights above known ground."""
    is_in_the_way = (heights > STEP_OVER) & (heights < body_height + HEADROOM)
    return is_in_the_way & (depth > 0) & (depth < 1)
