"""A grid over the floor, for maps that are built from depth frames.

Everything is in the episode's start frame: (forward, right), with the start in the middle.
"""

import math

import numba
import numpy as np

CELL = 0.1
SIZE = 640
_HALF = SIZE // 2
COMFORT = 0.5
"""Metres from an obstacle beyond which a cell costs nothing extra."""
_LOOK_AHEAD = 1.5

Point = tuple[float, float]


@numba.njit(cache=True, inline="always")
def cell_of(metres: float) -> int:
    return min(SIZE - 9, max(8, int(metres * (1 / CELL) + _HALF)))


@numba.njit(cache=True, inline="always")
def centre_of(cell: int) -> float:
    return (cell - _HALF + 0.5) * CELL


@numba.njit(cache=True, nogil=True)
def stamp(distances: np.ndarray, points: np.ndarray, chosen: np.ndarray, metres: float) -> None:
    """Lower each cell to its distance from the nearest `chosen` [h, w] of `points` [h, w, 3]."""
    reach = math.ceil(metres / CELL)
    for i, j in np.ndindex(chosen.shape):
        if not chosen[i, j]:
            continue
        point = (points[i, j, 0], points[i, j, 1])
        row, column = cell_of(point[0]), cell_of(point[1])
        if distances[row, column] < 0.71 * CELL:  # An earlier point lies in this cell.
            continue
        for r in range(row - reach, row + reach + 1):
            for c in range(column - reach, column + reach + 1):
                gap = math.sqrt((centre_of(r) - point[0]) ** 2 + (centre_of(c) - point[1]) ** 2)
                distances[r, c] = min(distances[r, c], gap)


@numba.njit(cache=True, nogil=True)
def sweep(seen: np.ndarray, eye: Point, horizon: np.ndarray) -> None:
    """Mark the fan between `eye` and the points of `horizon` [N, 2 or more]."""
    for index in range(len(horizon)):
        x, y = horizon[index, 0] - eye[0], horizon[index, 1] - eye[1]
        samples = 1 + int(math.sqrt(x * x + y * y) / (0.7 * CELL))
        x, y = x / samples, y / samples
        for sample in range(samples):
            seen[cell_of(eye[0] + x * sample), cell_of(eye[1] + y * sample)] = True


@numba.njit(cache=True, nogil=True)
def is_clear(clearance: np.ndarray, here: Point, there: Point, margin: float) -> bool:
    """Whether a straight walk keeps the margin, or at least loses no clearance."""
    needed = min(margin, clearance[cell_of(here[0]), cell_of(here[1])])
    samples = int(math.hypot(there[0] - here[0], there[1] - here[1]) / (CELL / 2)) + 1
    for sample in range(1, samples + 1):
        share = sample / samples
        x, y = here[0] + share * (there[0] - here[0]), here[1] + share * (there[1] - here[1])
        if clearance[cell_of(x), cell_of(y)] < needed:
            return False
    return True


@numba.njit(cache=True, inline="always")
def is_open_and_unseen(clearance: np.ndarray, seen: np.ndarray, row: int, column: int) -> bool:
    """Slivers between two glances, and along walls, are not worth a walk."""
    return (
        not seen[row, column]
        and clearance[row, column] >= 0.35
        and not (seen[row - 2, column] or seen[row + 2, column])
        and not (seen[row, column - 2] or seen[row, column + 2])
    )


@numba.njit(cache=True, nogil=True)
def waypoint_to(
    clearance: np.ndarray, parent: np.ndarray, end: int, here: Point, margin: float
) -> Point:
    """The farthest point of the path to `end` that a comfortable straight walk reaches."""
    at = end
    while True:
        point = (centre_of(at // SIZE), centre_of(at % SIZE))
        gap = math.hypot(point[0] - here[0], point[1] - here[1])
        if gap < 0.35 or (gap < _LOOK_AHEAD and is_clear(clearance, here, point, margin + 0.08)):
            return point
        if parent[at] < 0:
            return point
        at = parent[at]
