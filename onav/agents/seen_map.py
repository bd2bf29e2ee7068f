"""The frontier demonstrator's map, built from its own depth frames, and planning on it.

Everything is in the episode's start frame: (forward, right), with the start in the middle.
"""

import heapq
import math

import numba
import numpy as np

CELL = 0.1
_SIZE = 640
_HALF = _SIZE // 2
_COMFORT = 0.5
"""Metres from an obstacle beyond which a cell costs nothing extra."""
_GOAL_REACH = 0.45
_LOOK_AHEAD = 1.5
_METRES_PER_RADIAN = 0.6
"""How much farther an unseen place ahead may be, and still win over one to the side."""

Point = tuple[float, float]


@numba.njit(cache=True, inline="always")
def _cell(metres: float) -> int:
    return min(_SIZE - 8, max(7, math.floor(metres / CELL) + _HALF))


@numba.njit(cache=True, inline="always")
def _centre(cell: int) -> float:
    return (cell - _HALF + 0.5) * CELL


class SeenMap:
    def __init__(self, body_radius: float) -> None:
        self._margin = body_radius + 0.06  # The navmesh keeps a little more than the radius.
        self._clearance = np.full((_SIZE, _SIZE), _COMFORT, np.float32)
        self._seen = np.zeros((_SIZE, _SIZE), np.bool_)
        self._goal_distance = np.full((_SIZE, _SIZE), _COMFORT, np.float32)
        self._cost = np.full((_SIZE, _SIZE), np.inf, np.float32)
        self._parent = np.empty((_SIZE, _SIZE), np.int32)

    def add_obstacles(self, points: np.ndarray) -> None:
        _stamp(self._clearance, points)

    def add_goal(self, points: np.ndarray) -> None:
        _stamp(self._goal_distance, points)

    def add_sight(self, eye: Point, horizon: np.ndarray) -> None:
        _sweep(self._seen, eye, horizon)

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
            here,
            compass,
            to_goal,
            self._margin,
        )
        return None if math.isnan(forward) else (forward, right)

    def is_clear(self, here: Point, there: Point) -> bool:
        return bool(_is_clear(self._clearance, here, there, self._margin))


@numba.njit(cache=True, nogil=True)
def _stamp(distances: np.ndarray, points: np.ndarray) -> None:
    """Lower each cell to its distance from the nearest of `points` [N, 2 or more]."""
    reach = math.ceil(_COMFORT / CELL)
    for point in points:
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
    for index in range(2 * len(horizon) - 1):
        a, b = horizon[index // 2], horizon[(index + 1) // 2]
        ax, ay, bx, by = a[0] - eye[0], a[1] - eye[1], b[0] - eye[0], b[1] - eye[1]
        length_a, length_b = math.hypot(ax, ay), math.hypot(bx, by)
        x, y = (ax / length_a + bx / length_b) / 2, (ay / length_a + by / length_b) / 2
        for metres in np.arange(0.0, min(length_a, length_b), CELL / 2):
            seen[_cell(eye[0] + x * metres), _cell(eye[1] + y * metres)] = True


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
    here: Point,
    compass: float,
    to_goal: bool,
    margin: float,
) -> Point:
    """Dijkstra outward from the agent. `cost` is all inf before and after."""
    start = _cell(here[0]) * _SIZE + _cell(here[1])
    cost.flat[start], parent.flat[start] = 0, -1
    touched, queue = [start], [(0.0, start)]
    best_total, best = (12.0 if to_goal else np.inf), (np.nan, np.nan)
    while queue and queue[0][0] < best_total:
        so_far, at = heapq.heappop(queue)
        row, column = at // _SIZE, at % _SIZE
        if so_far > cost[row, column] + 1e-4:
            continue
        if to_goal and goal_distance[row, column] < _GOAL_REACH:
            best = _waypoint(clearance, parent, at, here, margin)
            break
        if not to_goal and so_far > 0.3 and _is_open_and_unseen(clearance, seen, row, column):
            x, y = _waypoint(clearance, parent, at, here, margin)
            bearing = math.atan2(here[1] - y, x - here[0]) - compass
            total = so_far + _METRES_PER_RADIAN * abs((bearing + math.pi) % math.tau - math.pi)
            if total < best_total:
                best_total, best = total, (x, y)
            continue
        needed = min(margin, clearance[row, column])
        for r in range(max(7, row - 1), min(_SIZE - 7, row + 2)):
            for c in range(max(7, column - 1), min(_SIZE - 7, column + 2)):
                if clearance[r, c] < needed:
                    continue
                length = CELL * (1.4142 if r != row and c != column else 1.0)
                further = so_far + length * (1 + 6 * (_COMFORT - clearance[r, c]))
                if further < cost[r, c] - 1e-4:
                    touched.append(r * _SIZE + c)
                    cost[r, c], parent[r, c] = further, at
                    heapq.heappush(queue, (further, r * _SIZE + c))
    for at in touched:
        cost.flat[at] = np.inf
    return best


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
        if parent.flat[at] < 0:
            return point
        at = parent.flat[at]
