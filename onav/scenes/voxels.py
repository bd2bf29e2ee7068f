"""A mesh as a grid of small cubes, in which rooms and furniture can be measured."""

import math
from typing import NamedTuple

import numba
import numpy as np

_FINEST_CELL = 0.1
_MOST_CELLS = 12_000_000
_LEVEL = math.cos(math.radians(30))
_SURFACE = 1
_MARGIN = 1.37
"""The margin is no whole number of cells, since walls often lie at round coordinates."""


class Direction(NamedTuple):
    """One of the six directions along a mesh's axes."""

    axis: int
    sign: int

    @property
    def opposite(self) -> "Direction":
        return Direction(self.axis, -self.sign)

    @property
    def vector(self) -> list[int]:
        vector = [0, 0, 0]
        vector[self.axis] = self.sign
        return vector

    @property
    def name(self) -> str:
        letter = "XYZ"[self.axis]
        return f"-{letter}" if self.sign < 0 else letter


class View(NamedTuple):
    """The grid with some direction as up. Each array is bool [height, rows, columns]."""

    occupied: np.ndarray
    faces_up: np.ndarray
    faces_down: np.ndarray


class Voxels:
    """The cubes that triangles [N, 3 corners, 3] pass through. A cube's side is `cell` metres."""

    def __init__(self, triangles: np.ndarray) -> None:
        lower = triangles.min(axis=(0, 1))
        size = triangles.max(axis=(0, 1)) - lower
        self.cell = _FINEST_CELL
        while np.prod(size / self.cell + 2 * _MARGIN) > _MOST_CELLS:
            self.cell *= 1.1
        self._marks = np.zeros(np.ceil(size / self.cell + 2 * _MARGIN).astype(int), np.uint8)
        corners = np.ascontiguousarray((triangles - lower) / self.cell + _MARGIN, np.float64)
        _mark_surfaces(corners, self._marks)

    def cells(self, metres: float) -> int:
        return max(1, round(metres / self.cell))

    def view(self, up: Direction) -> View:
        marks = np.ascontiguousarray(np.moveaxis(self._marks, up.axis, 0)[:: up.sign])
        return View(
            occupied=marks != 0,
            faces_up=marks & _facing(up.axis, up.sign > 0) != 0,
            faces_down=marks & _facing(up.axis, up.sign < 0) != 0,
        )


@numba.njit(cache=True)
def _facing(axis: int, is_positive: bool) -> int:
    """Return the mark of a surface that faces along an axis."""
    return 2 << (2 * axis + int(is_positive))


@numba.njit(cache=True)
def _mark_surfaces(triangles: np.ndarray, marks: np.ndarray) -> None:
    """Mark where each triangle crosses the lines through the cells' centres, along every axis."""
    normal = np.empty(3)
    cell = np.empty(3, np.int64)
    for index in range(len(triangles)):
        a = triangles[index, 0]
        b = triangles[index, 1]
        c = triangles[index, 2]
        for axis in range(3):
            u = (axis + 1) % 3
            v = (axis + 2) % 3
            normal[axis] = (b[u] - a[u]) * (c[v] - a[v]) - (b[v] - a[v]) * (c[u] - a[u])
        length = math.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2)
        for axis in range(3):
            area = normal[axis]
            if abs(area) <= 1e-6 * length:
                continue
            mark = _SURFACE
            if abs(area) > _LEVEL * length:
                mark |= _facing(axis, area > 0)
            u = (axis + 1) % 3
            v = (axis + 2) % 3
            for row in range(int(min(a[u], b[u], c[u]) + 0.5), int(max(a[u], b[u], c[u]) + 0.5)):
                first = int(min(a[v], b[v], c[v]) + 0.5)
                for column in range(first, int(max(a[v], b[v], c[v]) + 0.5)):
                    along_u = row + 0.5 - a[u]
                    along_v = column + 0.5 - a[v]
                    to_b = (along_u * (c[v] - a[v]) - along_v * (c[u] - a[u])) / area
                    to_c = (along_v * (b[u] - a[u]) - along_u * (b[v] - a[v])) / area
                    if min(to_b, to_c, 1 - to_b - to_c) < -1e-9:
                        continue
                    cell[axis] = a[axis] + to_b * (b[axis] - a[axis]) + to_c * (c[axis] - a[axis])
                    cell[u] = row
                    cell[v] = column
                    marks[cell[0], cell[1], cell[2]] |= mark
