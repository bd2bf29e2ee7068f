"""The frontier demonstrator's map, built from its own depth frames, and planning on it."""

import math

import numba
import numpy as np

from onav.spec.grid import (
    CELL,
    COMFORT,
    SIZE,
    Point,
    cell_of,
    is_clear,
    is_open_and_unseen,
    stamp,
    sweep,
    waypoint_to,
)
from onav.spec.grid_search import (
    UNREACHED,
    begin,
    expand,
    first_turn,
    pop,
)
from onav.spec.projection import obstacles_among

_GOAL_REACHES = (0.45, 0.72)
"""How near it goes to the goal, and how near will do if furniture stands before that."""
_TIGHT = 0.02
"""With the body's radius, the margin that is kept once there is no other way."""

_FARTHEST_GOAL = 1500.0
_COST_PER_RADIAN = 60
"""How much farther an unseen place ahead may be, and still win over one to the side."""


class SeenMap:
    def __init__(self, body_radius: float) -> None:
        self._radius = body_radius
        self._margin = body_radius + 0.06  # The navmesh keeps a little more than the radius.
        self._clearance = np.full((SIZE, SIZE), COMFORT, np.float32)
        self._clearance_as_seen: np.ndarray | None = None
        """Without the obstacles that were only felt, once there are some."""
        self._seen = np.zeros((SIZE, SIZE), np.bool_)
        self._goal_distance = np.full((SIZE, SIZE), _GOAL_REACHES[-1] + CELL, np.float32)
        self._walled_off: list[tuple[slice, slice]] = []
        self._cost = np.full((SIZE, SIZE), UNREACHED, np.int32)
        self._parent = np.empty(SIZE * SIZE, np.int32)
        self._queue = np.empty((SIZE * SIZE, 3), np.int32)

    def add_obstacles(self, points: np.ndarray, depth: np.ndarray, body: float) -> None:
        """`points` [h, w, 3] are the projection of `depth` [h, w]."""
        solid = obstacles_among(points, depth, body)
        stamp(self._clearance, points, solid, COMFORT)
        if self._clearance_as_seen is not None:
            stamp(self._clearance_as_seen, points, solid, COMFORT)

    def add_sight(self, eye: Point, points: np.ndarray) -> None:
        """`points` [h, w, 3] are from a level camera."""
        sweep(self._seen, eye, points[len(points) // 2 - 1])

    def add_obstacle(self, place: Point) -> None:
        """One that was felt. Its place is a guess, which may close a narrow gap."""
        if self._clearance_as_seen is None:
            self._clearance_as_seen = self._clearance.copy()
        stamp(self._clearance, np.array([[[*place, 0.0]]]), np.ones((1, 1), bool), COMFORT)

    def explains_collision(self, here: Point) -> bool:
        return bool(self._clearance[cell_of(here[0]), cell_of(here[1])] < self._margin + CELL)

    def take_risks(self) -> bool:
        """Forget what was only felt, or else keep a smaller margin. False if both are done."""
        if self._clearance_as_seen is not None:
            self._clearance, self._clearance_as_seen = self._clearance_as_seen, None
            return True
        was, self._margin = self._margin, self._radius + _TIGHT
        return was != self._margin

    def add_goal(self, points: np.ndarray, chosen: np.ndarray) -> None:
        stamp(self._goal_distance, points, chosen, _GOAL_REACHES[-1])

    def is_by_goal(self, here: Point) -> bool:
        return bool(self._goal_distance[cell_of(here[0]), cell_of(here[1])] < _GOAL_REACHES[-1])

    def wall_off(self, here: Point) -> None:
        """The goal is near this place, but on the other side of a wall."""
        row, column = cell_of(here[0]), cell_of(here[1])
        self._walled_off.append((slice(row - 3, row + 4), slice(column - 3, column + 4)))

    def forget_sight(self) -> None:
        self._seen[:] = False

    def next_waypoint(self, here: Point, compass: float, to_goal: bool) -> Point | None:
        """A point in plain reach on the way to the goal, or else to the best unseen place."""
        for cells in self._walled_off:
            self._goal_distance[cells] = np.inf
        maps = (self._clearance, self._seen, self._goal_distance)
        scratch = (self._cost, self._parent, self._queue)
        for reach in _GOAL_REACHES if to_goal else (0.0,):
            forward, right = _plan(*maps, *scratch, here, compass, reach, self._margin)
            if not math.isnan(forward):
                return forward, right
        return None

    def is_clear(self, here: Point, there: Point) -> bool:
        return bool(is_clear(self._clearance, here, there, self._margin))


@numba.njit(cache=True, nogil=True)
def _plan(
    clearance: np.ndarray,
    seen: np.ndarray,
    goal_distance: np.ndarray,
    cost: np.ndarray,
    parent: np.ndarray,
    queue: np.ndarray,
    here: Point,
    compass: float,
    goal_reach: float,
    margin: float,
) -> Point:
    """The way to the goal, or to the best unseen place. It leaves `cost` all UNREACHED."""
    to_goal, buckets = goal_reach > 0, begin(cost, parent, queue, here)
    queued, popped, so_far = 1, 0, 0
    best_total, best = (_FARTHEST_GOAL if to_goal else math.inf), -1
    while popped < queued < len(queue) - 8 and so_far < best_total:
        entry = pop(buckets, queue, so_far)
        if entry < 0:
            so_far += 1
            continue
        at, lead, popped = queue[entry, 0], queue[entry, 2], popped + 1
        row, column = at // SIZE, at % SIZE
        if so_far > cost[row, column]:
            continue
        if to_goal and goal_distance[row, column] < goal_reach:
            best = at
            break
        if not to_goal and so_far > 30 and is_open_and_unseen(clearance, seen, row, column):
            total = so_far + _COST_PER_RADIAN * abs(first_turn(lead, here, compass))
            if total < best_total:
                best_total, best = total, at
            continue
        queued = expand(clearance, cost, parent, queue, buckets, queued, entry, margin, 0.0, None)
    for entry in range(queued):
        cost[queue[entry, 0] // SIZE, queue[entry, 0] % SIZE] = UNREACHED
    return (np.nan, np.nan) if best < 0 else waypoint_to(clearance, parent, best, here, margin)
