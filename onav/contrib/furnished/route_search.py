"""The cost of walking to every place that has been seen, and the first turn on the way there."""

import math

import numba
import numpy as np

from onav.mapping.grid import (
    CELL,
    SIZE,
    Point,
    cell_of,
    is_open_and_unseen,
    waypoint_to,
)
from onav.mapping.grid_search import (
    UNREACHED,
    bearing_of,
    begin,
    expand,
    first_turn,
    pop,
)

DIRECTIONS = 12
_NEAR_ENOUGH, _TOO_FAR = 0.55, 0.8

Search = tuple[np.ndarray, np.ndarray, np.ndarray, Point, float]
"""Each cell's clearance, cost and parent on the way from the agent, and its place and compass."""


@numba.njit(cache=True, nogil=True)
def flood(
    maps: tuple[np.ndarray, np.ndarray, np.ndarray],
    search: Search,
    queue: np.ndarray,
    least: float,
    margin: float,
) -> tuple[np.ndarray, int]:
    """Dijkstra from the agent, to the edge of what it has ever seen.

    No path has under `least` clearance, if it can help it. Returns for each direction the nearest
    unseen cell whose path begins that way, or -1, and how many rows of `queue` were used.
    """
    (felt, seen, ever_seen), (clearance, cost, parent, here, compass) = maps, search
    buckets, unseen = begin(cost, parent, queue, here), np.full(DIRECTIONS, -1, np.int32)
    queued, popped, so_far = 1, 0, 0
    while popped < queued < len(queue) - 8:
        entry = pop(buckets, queue, so_far)
        if entry < 0:
            so_far += 1
            continue
        at, lead, popped = queue[entry, 0], queue[entry, 2], popped + 1
        row, column = at // SIZE, at % SIZE
        if so_far > cost[row, column]:
            continue
        if so_far > 30 and is_open_and_unseen(clearance, seen, row, column):
            turn = first_turn(lead, here, compass)
            direction = round(turn * DIRECTIONS / math.tau) % DIRECTIONS
            unseen[direction] = at if unseen[direction] < 0 else unseen[direction]
            if is_open_and_unseen(clearance, ever_seen, row, column):
                continue
        queued = expand(clearance, cost, parent, queue, buckets, queued, entry, least, margin, felt)
    return unseen, queued


@numba.njit(cache=True, nogil=True)
def approach(cost: np.ndarray, targets: np.ndarray) -> tuple[int, float]:
    """The best cell from which to stop at a sighting, or -1, and how far it is from that.

    It lies along some line of sight to the targets [N, 4], since the other side may be a wall.
    """
    best, best_gap, lowest = -1, math.inf, float(UNREACHED)
    for n in range(len(targets)):
        forward, right = targets[n, 0], targets[n, 1]
        if n and forward == targets[n - 1, 0] and right == targets[n - 1, 1]:
            continue
        length = max(CELL, math.hypot(targets[n, 2] - forward, targets[n, 3] - right))
        x, y = (targets[n, 2] - forward) / length, (targets[n, 3] - right) / length
        for cells in range(3, int(length / CELL) + 2):
            along = cells * CELL
            penalty = 600 * max(0, along - _NEAR_ENOUGH) + 1500 * (along > _TOO_FAR)
            if penalty >= lowest:
                break
            for aside in (-0.2, -0.1, 0.0, 0.1, 0.2):
                row = cell_of(forward + along * x - aside * y)
                column = cell_of(right + along * y + aside * x)
                if cost[row, column] + penalty < lowest:
                    best, best_gap, lowest = row * SIZE + column, along, cost[row, column] + penalty
    return best, best_gap


@numba.njit(cache=True, nogil=True)
def mark_way(out: np.ndarray, search: Search, end: int, margin: float, strength: float) -> None:
    """Raises those of `out` [DIRECTIONS], leftward from straight ahead, that lead to cell `end`."""
    clearance, _, parent, here, compass = search
    turn = bearing_of(waypoint_to(clearance, parent, end, here, margin), here, compass)
    for direction in range(DIRECTIONS):
        gap = (direction - turn * DIRECTIONS / math.tau) % DIRECTIONS
        out[direction] = max(out[direction], strength * (1 - min(gap, DIRECTIONS - gap) / 1.5))
