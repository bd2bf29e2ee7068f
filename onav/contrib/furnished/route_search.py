"""What `Routes` asks of the map's search: which way unseen places lie, and where to stop."""

import math

import numpy as np

from onav.mapping.grid import CELL, bearing_of, cell_of
from onav.mapping.search import (
    NEAREST_FRONTIER,
    NO_STEP,
    UNREACHED,
    Search,
    begin,
    expand,
    first_turn,
    is_unseen,
    pop,
    waypoint_to,
)
from onav.mapping.terrain import OPEN
from onav.support.compiling import allocating, compiled, inlined

DIRECTIONS = 12
_MOST_QUEUED = 2**17 - 8
_NEAR_ENOUGH = 0.55
_COST_PER_METRE_FARTHER = 600
_TOO_FAR = 0.8
_COST_OF_TOO_FAR = 1500


@inlined
def direction_of(turn: float) -> int:
    """Return the number of the direction that is nearest to a turn to the left."""
    return round(turn * DIRECTIONS / math.tau) % DIRECTIONS


@allocating
def flood(search: Search, compass: float) -> np.ndarray:
    """Find the cheapest path to every place up to the edge of what has ever been seen.

    Return for each direction the cheapest unseen step whose path begins that way, or NO_STEP.
    """
    seen = search.grid.voxels["seen"]
    ever_seen = search.grid.voxels["ever_seen"]
    unseen = np.full(DIRECTIONS, NO_STEP)
    begin(search)
    while search.queue.counts.queued < _MOST_QUEUED:
        number = pop(search.queue)
        if number == NO_STEP:
            break
        step = search.queue.steps[number]
        if step.cost > NEAREST_FRONTIER and step.room >= OPEN and is_unseen(seen, step):
            direction = direction_of(first_turn(search, step, compass))
            if unseen[direction] == NO_STEP:
                unseen[direction] = number
            if is_unseen(ever_seen, step):
                continue
        expand(search, number)
    return unseen


@compiled
def approach(search: Search, targets: np.ndarray) -> tuple[int, float]:
    """Return the best step of a `flood` at which to stop, or NO_STEP, and its gap to a sighting.

    It lies along some line of sight to the sighting's targets, since the other side may be a wall.
    """
    best = NO_STEP
    best_gap = math.inf
    lowest_cost = float(UNREACHED)
    last_target = (math.inf, math.inf)
    for target in targets:
        forward, right, eye_forward, eye_right = target
        if (forward, right) == last_target:
            continue  # It is right above or below the last one.
        last_target = (forward, right)
        length = max(CELL, math.hypot(eye_forward - forward, eye_right - right))
        x = (eye_forward - forward) / length
        y = (eye_right - right) / length
        for cells in range(3, int(length / CELL) + 2):
            gap = cells * CELL
            penalty = _COST_PER_METRE_FARTHER * max(0.0, gap - _NEAR_ENOUGH)
            if gap > _TOO_FAR:
                penalty += _COST_OF_TOO_FAR
            if penalty >= lowest_cost:
                break
            for aside in (-0.2, -0.1, 0.0, 0.1, 0.2):
                place = (forward + gap * x - aside * y, right + gap * y + aside * x)
                row, column = cell_of(search.grid, place[0], place[1])
                step = search.queue.step_at[row, column, 0]
                if step.cost + penalty < lowest_cost:
                    best = step.number
                    best_gap = gap
                    lowest_cost = step.cost + penalty
    return best, best_gap


@compiled
def mark_way(marks: np.ndarray, search: Search, compass: float, end: int, strength: float) -> None:
    """Raise those of `marks` [DIRECTIONS] whose directions lead towards the step `end`."""
    turn = bearing_of(waypoint_to(search, end), search.here, compass)
    for direction in range(DIRECTIONS):
        gap = (direction - turn * DIRECTIONS / math.tau) % DIRECTIONS
        gap = min(gap, DIRECTIONS - gap)
        marks[direction] = max(marks[direction], strength * (1 - gap / 1.5))
