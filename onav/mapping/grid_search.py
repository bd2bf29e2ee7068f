"""What searches by Dijkstra's method on the grid share. They go outward from the agent.

Costs are whole centimetres, stretched near obstacles, so that buckets can order them. Each row of
`queue` is a cell, the next entry of its bucket, and its lead: the cell through which its path
leaves the agent's surroundings.
"""

import math

import numba
import numpy as np

from onav.mapping.grid import COMFORT, SIZE, Point, cell_of, centre_of

UNREACHED = 2**30
_BUCKETS = 256  # More than the dearest single step.
_SURROUNDINGS = 100
_TIGHT, _FELT = 40, 120
"""What a cell costs more if it leaves less than the margin, or is by an obstacle that was felt."""


@numba.njit(cache=True, nogil=True)
def bearing_of(there: Point, here: Point, compass: float) -> float:
    """Leftward from straight ahead, from -pi to pi."""
    angle = math.atan2(here[1] - there[1], there[0] - here[0]) - compass
    return (angle + math.pi) % math.tau - math.pi


@numba.njit(cache=True, inline="always")
def first_turn(lead: int, here: Point, compass: float) -> float:
    return bearing_of((centre_of(lead // SIZE), centre_of(lead % SIZE)), here, compass)


@numba.njit(cache=True, inline="always")
def begin(cost: np.ndarray, parent: np.ndarray, queue: np.ndarray, here: Point) -> np.ndarray:
    """Queues the agent's cell, and returns the buckets. `cost` must be all UNREACHED."""
    buckets = np.full(_BUCKETS, -1, np.int32)
    start = cell_of(here[0]) * SIZE + cell_of(here[1])
    cost[start // SIZE, start % SIZE], parent[start] = 0, -1
    queue[0, 0], queue[0, 1], queue[0, 2], buckets[0] = start, -1, start, 0
    return buckets


@numba.njit(cache=True, inline="always")
def pop(buckets: np.ndarray, queue: np.ndarray, so_far: int) -> int:
    """An entry of that cost, or -1."""
    entry = buckets[so_far % _BUCKETS]
    if entry >= 0:
        buckets[so_far % _BUCKETS] = queue[entry, 1]
    return int(entry)


@numba.njit(cache=True, nogil=True, forceinline=True)
def expand(
    clearance: np.ndarray,
    cost: np.ndarray,
    parent: np.ndarray,
    queue: np.ndarray,
    buckets: np.ndarray,
    queued: int,
    entry: int,
    least: float,
    margin: float,
    felt: np.ndarray,
) -> int:
    """Queues the neighbours that have `least` clearance or lose none. Returns the new `queued`."""
    at, lead = queue[entry, 0], queue[entry, 2]
    row, column = at // SIZE, at % SIZE
    so_far, needed = cost[row, column], min(least, clearance[row, column])
    for r in range(max(7, row - 1), min(SIZE - 7, row + 2)):
        for c in range(max(7, column - 1), min(SIZE - 7, column + 2)):
            if cost[r, c] <= so_far or clearance[r, c] < needed:
                continue
            length = 14 if r != row and c != column else 10
            further = so_far + int(length * (1 + 6 * (COMFORT - clearance[r, c])))
            further += _TIGHT * (clearance[r, c] < margin) + _FELT * felt[r, c]
            if further < cost[r, c]:
                cell, bucket = r * SIZE + c, further % _BUCKETS
                cost[r, c], parent[cell] = further, at
                queue[queued, 0], queue[queued, 1] = cell, buckets[bucket]
                queue[queued, 2] = cell if so_far < _SURROUNDINGS else lead
                buckets[bucket], queued = queued, queued + 1
    return queued
