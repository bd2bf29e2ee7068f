"""The frontier demonstrator's map, built from its own depth frames, and planning on it.

Everything is in the episode's start frame: (forward, right), with the start in the middle.
"""

import math

import numba
import numpy as np

from onav.spec.projection import obstacles_among

CELL = 0.1
_SIZE = 640
_HALF = _SIZE // 2
_COMFORT = 0.5
"""Metres from an obstacle beyond which a cell costs nothing extra."""
_GOAL_REACH = 0.45
_LOOK_AHEAD = 1.5

# Path costs are centimetres, stretched near obstacles.
_UNREACHED = 2**30
_BUCKETS = 64  # More than the dearest single step.
_FARTHEST_GOAL = 1500.0
_SURROUNDINGS = 100
_COST_PER_RADIAN = 60
"""How much farther an unseen place ahead may be, and still win over one to the side."""

Point = tuple[float, float]


@numba.njit(cache=True, inline="always")
def _cell(metres: float) -> int:
    return min(_SIZE - 8, max(7, int(metres * (1 / CELL) + _HALF)))


@numba.njit(cache=True, inline="always")
def _centre(cell: int) -> float:
    return (cell - _HALF + 0.5) * CELL


class SeenMap:
    def __init__(self, body_radius: float) -> None:
        self._margin = body_radius + 0.06  # The navmesh keeps a little more than the radius.
        self._clearance = np.full((_SIZE, _SIZE), _COMFORT, np.float32)
        self._seen = np.zeros((_SIZE, _SIZE), np.bool_)
        self._goal_distance = np.full((_SIZE, _SIZE), _COMFORT, np.float32)
        self._cost = np.full((_SIZE, _SIZE), _UNREACHED, np.int32)
        self._parent = np.empty(_SIZE * _SIZE, np.int32)
        self._queue = np.empty((_SIZE * _SIZE, 3), np.int32)

    def add_obstacles(self, points: np.ndarray, depth: np.ndarray, body: float) -> None:
        """`points` [h, w, 3] are the projection of `depth` [h, w]."""
        _stamp(self._clearance, points, obstacles_among(points, depth, body))

    def add_sight(self, eye: Point, points: np.ndarray) -> None:
        """`points` [h, w, 3] are from a level camera."""
        _sweep(self._seen, eye, points[len(points) // 2 - 1])

    def add_obstacle(self, place: Point) -> None:
        _stamp(self._clearance, np.array([[[*place, 0.0]]]), np.ones((1, 1), bool))

    def add_goal(self, points: np.ndarray, chosen: np.ndarray) -> None:
        _stamp(self._goal_distance, points, chosen)

    def forget_sight(self) -> None:
        self._seen[:] = False

    def next_waypoint(self, here: Point, compass: float, to_goal: bool) -> Point | None:
        """A point in plain reach on the way to the goal, or else to the best unseen place."""
        forward, right = _plan(
            self._clearance,
            self._seen,
            self._goal_distance,
            self._cost,
            self._parent,
            self._queue,
            here,
            compass,
            to_goal,
            self._margin,
        )
        return None if math.isnan(forward) else (forward, right)

    def is_clear(self, here: Point, there: Point) -> bool:
        return bool(_is_clear(self._clearance, here, there, self._margin))


@numba.njit(cache=True, nogil=True)
def _stamp(distances: np.ndarray, points: np.ndarray, chosen: np.ndarray) -> None:
    """Lower each cell to its distance from the nearest `chosen` [h, w] of `points` [h, w, 3]."""
    reach = math.ceil(_COMFORT / CELL)
    for i, j in np.ndindex(chosen.shape):
        if not chosen[i, j]:
            continue
        point = (points[i, j, 0], points[i, j, 1])
        row, column = _cell(point[0]), _cell(point[1])
        if distances[row, column] < 0.71 * CELL:  # An earlier point lies in this cell.
            continue
        for r in range(row - reach, row + reach + 1):
            for c in range(column - reach, column + reach + 1):
                gap = math.sqrt((_centre(r) - point[0]) ** 2 + (_centre(c) - point[1]) ** 2)
                distances[r, c] = min(distances[r, c], gap)


@numba.njit(cache=True, nogil=True)
def _sweep(seen: np.ndarray, eye: Point, horizon: np.ndarray) -> None:
    """Mark the fan between `eye` and the points of `horizon` [N, 2 or more]."""
    for index in range(len(horizon)):
        x, y = horizon[index, 0] - eye[0], horizon[index, 1] - eye[1]
        samples = 1 + int(math.sqrt(x * x + y * y) / (0.7 * CELL))
        x, y = x / samples, y / samples
        for sample in range(samples):
            seen[_cell(eye[0] + x * sample), _cell(eye[1] + y * sample)] = True


@numba.njit(cache=True, nogil=True)
def _is_clear(clearance: np.ndarray, here: Point, there: Point, margin: float) -> bool:
    """Whether a straight walk keeps the margin, or at least loses no clearance."""
    needed = min(margin, clearance[_cell(here[0]), _cell(here[1])])
    samples = int(math.hypot(there[0] - here[0], there[1] - here[1]) / (CELL / 2)) + 1
    for sample in range(1, samples + 1):
        share = sample / samples
        x, y = here[0] + share * (there[0] - here[0]), here[1] + share * (there[1] - here[1])
        if clearance[_cell(x), _cell(y)] < needed:
            return False
    return True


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
    to_goal: bool,
    margin: float,
) -> Point:
    """Dijkstra outward from the agent, in whole centimetres so that buckets can order it.

    `cost` is all _UNREACHED before and after. Each row of `queue` is a cell, the next entry of its
    bucket, and the cell through which its path leaves the agent's surroundings.
    """
    buckets = np.full(_BUCKETS, -1, np.int32)
    start = _cell(here[0]) * _SIZE + _cell(here[1])
    cost[start // _SIZE, start % _SIZE], parent[start] = 0, -1
    queue[0, 0], queue[0, 1], queue[0, 2], buckets[0] = start, -1, start, 0
    queued, popped, so_far = 1, 0, 0
    best_total, best = (_FARTHEST_GOAL if to_goal else math.inf), -1
    while popped < queued < len(queue) - 8 and so_far < best_total:
        entry = buckets[so_far % _BUCKETS]
        if entry < 0:
            so_far += 1
            continue
        buckets[so_far % _BUCKETS], popped = queue[entry, 1], popped + 1
        at, lead = queue[entry, 0], queue[entry, 2]
        row, column = at // _SIZE, at % _SIZE
        if so_far > cost[row, column]:
            continue
        if to_goal and goal_distance[row, column] < _GOAL_REACH:
            best = at
            break
        if not to_goal and so_far > 30 and _is_open_and_unseen(clearance, seen, row, column):
            bearing = math.atan2(here[1] - _centre(lead % _SIZE), _centre(lead // _SIZE) - here[0])
            turn = abs((bearing - compass + math.pi) % math.tau - math.pi)
            total = so_far + _COST_PER_RADIAN * turn
            if total < best_total:
                best_total, best = total, at
            continue
        needed = min(margin, clearance[row, column])
        for r in range(max(7, row - 1), min(_SIZE - 7, row + 2)):
            for c in range(max(7, column - 1), min(_SIZE - 7, column + 2)):
                if cost[r, c] <= so_far or clearance[r, c] < needed:
                    continue
                length = 14 if r != row and c != column else 10
                further = so_far + int(length * (1 + 6 * (_COMFORT - clearance[r, c])))
                if further < cost[r, c]:
                    cell, bucket = r * _SIZE + c, further % _BUCKETS
                    cost[r, c], parent[cell] = further, at
                    queue[queued, 0], queue[queued, 1] = cell, buckets[bucket]
                    queue[queued, 2] = cell if so_far < _SURROUNDINGS else lead
                    buckets[bucket], queued = queued, queued + 1
    for entry in range(queued):
        cost[queue[entry, 0] // _SIZE, queue[entry, 0] % _SIZE] = _UNREACHED
    return (np.nan, np.nan) if best < 0 else _waypoint(clearance, parent, best, here, margin)


@numba.njit(cache=True, inline="always")
def _is_open_and_unseen(clearance: np.ndarray, seen: np.ndarray, row: int, column: int) -> bool:
    """Slivers between two glances, and along walls, are not worth a walk."""
    return (
        not seen[row, column]
        and clearance[row, column] >= 0.35
        and not (seen[row - 2, column] or seen[row + 2, column])
        and not (seen[row, column - 2] or seen[row, column + 2])
    )


@numba.njit(cache=True, nogil=True)
def _waypoint(
    clearance: np.ndarray, parent: np.ndarray, end: int, here: Point, margin: float
) -> Point:
    """The farthest point of the path to `end` that a comfortable straight walk reaches."""
    at = end
    while True:
        point = (_centre(at // _SIZE), _centre(at % _SIZE))
        gap = math.hypot(point[0] - here[0], point[1] - here[1])
        if gap < 0.35 or (gap < _LOOK_AHEAD and _is_clear(clearance, here, point, margin + 0.08)):
            return point
        if parent[at] < 0:
            return point
        at = parent[at]
