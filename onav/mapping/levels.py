"""The heights of the ground over a map, in a house with stairs or ramps.

Each cell of a fine grid lists a height for each floor or stair that passes over it.
"""

import math
from typing import NamedTuple

import numpy as np
import trimesh

from onav.mapping.grid import CELL
from onav.support.compiling import allocating, inlined

_MOST_LEVELS = 8
SAME_LEVEL = 0.45
"""Heights within so many metres of each other are one surface, such as two steps of a stair."""
_STOREY = 2.0
"""Where nothing is known, two levels are at least so many metres apart."""
_SMALLEST_FLOOR = 2.0
"""A height is that of a floor if so many square metres of level ground lie at it."""
_BELOW_NAVMESH = 0.35
"""A navmesh floats by up to so many metres above the surface that it covers."""
_NEIGHBOURS = np.array([(-1, 0), (1, 0), (0, -1), (0, 1), (-1, -1), (-1, 1), (1, -1), (1, 1)])


class Levels(NamedTuple):
    """Heights [rows, columns, _MOST_LEVELS], with NaN in the places that a cell does not use."""

    walkable: np.ndarray
    """The body can stand on these."""
    everywhere: np.ndarray
    """These are the same, continued to walls and under furniture."""


FLAT = Levels(np.zeros((1, 1, 1)), np.zeros((1, 1, 1)))
"""This is one level at the height 0. Its only cell answers for every place."""


def levels_of(triangles: np.ndarray, size: tuple[float, float], body_radius: float) -> Levels:
    """Return the levels of a map of `size` metres. The triangles' corners are places on it."""
    rows, columns = (math.ceil(metres / CELL) for metres in size)
    walkable = np.full((rows, columns, _MOST_LEVELS), np.nan)
    _draw(walkable, triangles)
    levels = walkable.copy()
    # A navmesh ends a body's radius short of walls and edges.
    _spread(levels, ~np.isnan(levels), math.ceil(body_radius / CELL) + 2, SAME_LEVEL)
    # Furniture stands on a floor, even where a stair is nearer, so the floors go first.
    _spread(levels, _are_on_floors(levels, triangles), rows + columns, _STOREY)
    _spread(levels, ~np.isnan(levels), rows + columns, _STOREY)
    return Levels(walkable, levels)


def _are_on_floors(levels: np.ndarray, triangles: np.ndarray) -> np.ndarray:
    """Return which of `levels` are at a height that has much ground, as no stair's step has."""
    bands = np.round(triangles[..., 2].mean(axis=1) / CELL).astype(int)
    is_level = np.ptp(triangles[..., 2], axis=1) < CELL
    areas = np.bincount(bands[is_level], trimesh.triangles.area(triangles)[is_level])
    return np.isin(np.round(levels / CELL), np.flatnonzero(areas >= _SMALLEST_FLOOR))


@inlined
def _add(levels: np.ndarray, row: int, column: int, height: float, apart: float) -> bool:
    """List a height in a cell, unless it has one less than `apart` from it. Return True if so."""
    if not (0 <= row < levels.shape[0] and 0 <= column < levels.shape[1]):
        return False
    for place in range(_MOST_LEVELS):
        if math.isnan(levels[row, column, place]):
            levels[row, column, place] = height
            return True
        if abs(levels[row, column, place] - height) < apart:
            return False
    return False


@allocating
def _draw(levels: np.ndarray, triangles: np.ndarray) -> None:
    """List the height of each triangle in the cells that it covers."""
    for corners in triangles:
        first = corners[1] - corners[0]
        second = corners[2] - corners[0]
        longest = max(math.hypot(first[0], first[1]), math.hypot(second[0], second[1]))
        parts = 1 + int(longest / (CELL / 2))
        for i in range(parts + 1):
            for j in range(parts + 1 - i):
                forward = corners[0, 0] + (i * first[0] + j * second[0]) / parts
                right = corners[0, 1] + (i * first[1] + j * second[1]) / parts
                up = corners[0, 2] + (i * first[2] + j * second[2]) / parts
                _add(levels, math.floor(forward / CELL), math.floor(right / CELL), up, SAME_LEVEL)


@allocating
def _spread(levels: np.ndarray, chosen: np.ndarray, cells: int, apart: float) -> None:
    """Carry the `chosen` heights outward by up to so many cells, into those with none like them."""
    rows, columns, places = np.nonzero(chosen)
    edge = [(rows[n], columns[n], levels[rows[n], columns[n], places[n]]) for n in range(len(rows))]
    for turn in range(cells):
        reached = edge[:0]
        directions = 4 if turn % 2 else 8  # Diagonals at every other turn make the front round.
        for row, column, height in edge:
            for way in range(directions):
                next_row = row + _NEIGHBOURS[way, 0]
                next_column = column + _NEIGHBOURS[way, 1]
                if _add(levels, next_row, next_column, height, apart):
                    reached.append((next_row, next_column, height))
        edge = reached


@inlined
def _cell_at(levels: np.ndarray, forward: float, right: float) -> tuple[int, int]:
    row = min(max(int(forward / CELL), 0), levels.shape[0] - 1)
    column = min(max(int(right / CELL), 0), levels.shape[1] - 1)
    return row, column


@inlined
def level_under(levels: np.ndarray, forward: float, right: float, up: float) -> float:
    """Return the height of the ground that a point lies on or over, or -inf if there is none."""
    row, column = _cell_at(levels, forward, right)
    highest = -math.inf
    for place in range(levels.shape[2]):
        height = levels[row, column, place]
        if highest < height <= up + _BELOW_NAVMESH:
            highest = height
    return highest


@inlined
def nearest_level(levels: np.ndarray, forward: float, right: float, up: float) -> float:
    """Return the height of a place's ground that is nearest to `up`, above it or below."""
    row, column = _cell_at(levels, forward, right)
    nearest = math.inf
    for place in range(levels.shape[2]):
        height = levels[row, column, place]
        if abs(height - up) < abs(nearest - up):
            nearest = height
    return nearest
