"""Depth pixels as points in the episode's start frame."""

import math

import numba
import numpy as np

from onav.spec.protocol import Camera

_MOST_COLUMNS = 64
_LOWEST_OBSTACLE = 0.15
HEADROOM = 0.1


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
        return np.ascontiguousarray(frame[self._kept, self._kept])

    def points(
        self, thinned_depth: np.ndarray, gps: tuple[float, float], compass: float, tilt: float
    ) -> np.ndarray:
        """[h, w, 3]: forward, right, and height above the agent's feet."""
        camera = self._camera
        return _project(
            thinned_depth,
            self._right,
            self._up,
            (camera.min_depth, camera.max_depth),
            (gps[0], gps[1], camera.elevation),
            compass + math.radians(camera.yaw_degrees),
            tilt + math.radians(camera.pitch_degrees),
        )


@numba.njit(cache=True, nogil=True)
def _project(
    depth: np.ndarray,
    right: np.ndarray,
    up: np.ndarray,
    depth_range: tuple[float, float],
    eye: tuple[float, float, float],
    compass: float,
    tilt: float,
) -> np.ndarray:
    points = np.empty((len(up), len(right), 3))
    cos, sin = math.cos(compass), math.sin(compass)
    for row in range(len(up)):
        ahead = math.cos(tilt) - up[row] * math.sin(tilt)
        rise = math.sin(tilt) + up[row] * math.cos(tilt)
        for column in range(len(right)):
            metres = depth_range[0] + depth[row, column] * (depth_range[1] - depth_range[0])
            points[row, column, 0] = eye[0] + metres * (ahead * cos + right[column] * sin)
            points[row, column, 1] = eye[1] + metres * (right[column] * cos - ahead * sin)
            points[row, column, 2] = eye[2] + metres * rise
    return points


@numba.njit(cache=True, nogil=True)
def obstacles_among(points: np.ndarray, depth: np.ndarray, body_height: float) -> np.ndarray:
    """bool [h, w]: the points that are within the depth range and that a body would run into."""
    solid = np.empty(depth.shape, np.bool_)
    for row in range(depth.shape[0]):
        for column in range(depth.shape[1]):
            in_the_way = _LOWEST_OBSTACLE < points[row, column, 2] < body_height + HEADROOM
            solid[row, column] = in_the_way and 0 < depth[row, column] < 1
    return solid
