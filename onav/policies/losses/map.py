"""The map target: what has been seen so far, around the agent and turned to its heading."""

import math

import numba
import numpy as np

from onav.data.targets import MAP_CELL, MAP_SIZE
from onav.spec.projection import HEADROOM, Projector, obstacles_among
from onav.spec.protocol import Protocol


class LocalMapper:
    def __init__(self, protocol: Protocol, gps: np.ndarray) -> None:
        """`gps` [T, 2] is the whole path, which says how large the map must be."""
        self._projector = Projector(protocol.camera)
        self._body_height = protocol.body.height
        self._corner = gps.min(axis=0) - MAP_SIZE * MAP_CELL
        rows, columns = np.ceil(np.ptp(gps, axis=0) / MAP_CELL).astype(int) + 2 * MAP_SIZE
        self._world = np.zeros((2, rows, columns), np.bool_)

    def step(self, depth: np.ndarray, gps: np.ndarray, compass: float, tilt: float) -> np.ndarray:
        """Add a frame, and return the local map as packed bits."""
        depth = self._projector.thin(depth)
        forward, right = (gps - self._corner).tolist()
        points = self._projector.points(depth, (forward, right), compass, tilt)
        solid = obstacles_among(points, depth, self._body_height)
        passed = (depth > 0) & (points[..., 2] < self._body_height + HEADROOM)
        _mark(self._world, points, solid, passed, (forward, right))
        return np.packbits(_crop(self._world, (forward, right), compass), axis=-1)


@numba.njit(cache=True, nogil=True)
def _mark(
    world: np.ndarray,
    points: np.ndarray,
    solid: np.ndarray,
    passed: np.ndarray,
    eye: tuple[float, float],
) -> None:
    """Mark `solid` points as obstacles, and the ground under the `passed` rays as explored."""
    for column in range(points.shape[1]):
        farthest, end = 0.0, points[0, column]
        for row in range(points.shape[0]):
            point = points[row, column]
            if not passed[row, column]:
                continue
            if solid[row, column]:
                _set(world[0], point[0], point[1])
                _set(world[1], point[0], point[1])
            reach = math.hypot(point[0] - eye[0], point[1] - eye[1])
            if reach > farthest:
                farthest, end = reach, point
        for metres in np.arange(0.0, farthest, MAP_CELL / 2):
            share = metres / farthest
            _set(world[1], eye[0] + share * (end[0] - eye[0]), eye[1] + share * (end[1] - eye[1]))


@numba.njit(cache=True, inline="always")
def _set(layer: np.ndarray, forward: float, right: float) -> None:
    row, column = math.floor(forward / MAP_CELL), math.floor(right / MAP_CELL)
    if 0 <= row < layer.shape[0] and 0 <= column < layer.shape[1]:
        layer[row, column] = True


@numba.njit(cache=True, nogil=True)
def _crop(world: np.ndarray, eye: tuple[float, float], compass: float) -> np.ndarray:
    local = np.empty((2, MAP_SIZE, MAP_SIZE), np.bool_)
    cos, sin = math.cos(compass), math.sin(compass)
    for row in range(MAP_SIZE):
        for column in range(MAP_SIZE):
            ahead, aside = MAP_SIZE / 2 - row - 0.5, column + 0.5 - MAP_SIZE / 2
            r = int(eye[0] / MAP_CELL + ahead * cos + aside * sin)
            c = int(eye[1] / MAP_CELL + aside * cos - ahead * sin)
            local[0, row, column], local[1, row, column] = world[0, r, c], world[1, r, c]
    return local
