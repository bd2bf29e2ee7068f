"""Steps and exact shortest paths inside a polygon, in (x, z)."""

import math

import numpy as np
import shapely
from scipy.sparse.csgraph import shortest_path

from onav.support.compiling import allocating, compiled, inlined

Point = tuple[float, float]

_SLACK = 1e-7
_INSET = 1e-4
_SNAP_RANGE = 2.0


class Navigation:
    """The floor that a body can stand on, with its walls and the corners that paths bend at."""

    def __init__(self, area: shapely.Geometry) -> None:
        self._area = area
        self._inner = area.buffer(-_INSET, join_style="mitre")
        shapely.prepare(self._area)
        # The walls are [E, 4], and each has the floor on its left.
        self._walls = np.concatenate([np.hstack([loop[:-1], loop[1:]]) for loop in _loops(area)])
        # Shortest paths bend only at corners that jut into the floor.
        self._corners = np.concatenate([_jutting(loop[:-1]) for loop in _loops(self._inner)])
        self._between_corners: np.ndarray | None = None

    def contains(self, points: np.ndarray) -> np.ndarray:
        return np.asarray(shapely.contains_xy(self._area, points[..., 0], points[..., 1]))

    def snap(self, point: Point) -> Point | None:
        """Return the nearest point on the floor, if there is one within Habitat's search range."""
        if shapely.contains_xy(self._area, *point):
            return point
        line = shapely.shortest_line(self._inner, shapely.Point(point))
        if not line.length < _SNAP_RANGE:
            return None
        x, z = shapely.get_coordinates(line)[0]
        return float(x), float(z)

    def step(self, start: Point, end: Point, sliding: bool) -> Point:
        """Return where a body gets to that heads from `start` for `end`."""
        snapped = self.snap(start)
        if snapped is None:
            return start
        share = _free_share(self._walls, *snapped, *end)
        if share >= 1:
            return end
        if sliding:
            nearest = self.snap(end)
            if nearest and _sees(self._walls, *snapped, *nearest):
                return nearest
        share = max(0.0, share - 1e-6 / math.dist(snapped, end))  # Stay strictly inside.
        x, z = snapped
        return (x + share * (end[0] - x), z + share * (end[1] - z))

    def waypoints(self, targets: np.ndarray) -> np.ndarray:
        """Return x, z and the distance left [N, 3] for each point that a path can head for."""
        inside = self.contains(targets)
        nudged = [self.snap((x, z)) for x, z in targets[~inside]]
        ends = np.vstack([targets[inside], *(point for point in nudged if point)])
        ends = np.column_stack([ends, np.zeros(len(ends))])
        if self._between_corners is None:
            self._between_corners = shortest_path(_sight_lines(self._walls, self._corners))
        direct = self.distances(ends, self._corners)
        left = (self._between_corners + direct).min(axis=1, initial=np.inf)
        corners = np.column_stack([self._corners, left])
        return np.vstack([ends, corners[np.isfinite(left)]])

    def distances(self, waypoints: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the length of a shortest path from each of `points` [N, 2] on the floor."""
        return np.array([_distance(self._walls, waypoints, x, z) for x, z in points.tolist()])

    def distance(self, waypoints: np.ndarray, point: Point) -> float:
        snapped = self.snap(point)
        if snapped is None:
            return math.inf
        return float(_distance(self._walls, waypoints, *snapped))

    def path(self, waypoints: np.ndarray, point: Point) -> list[Point]:
        """Return the corners of a shortest path with both its ends, or none if there is no path."""
        here = self.snap(point)
        if here is None:
            return []
        corners = [here]
        while len(waypoints):
            totals = np.hypot(*(waypoints[:, :2] - here).T) + waypoints[:, 2]
            ordered = waypoints[totals.argsort()]
            seen = (each for each in ordered if _sees(self._walls, *here, each[0], each[1]))
            best = next(seen, None)
            if best is None:
                return []
            here = (float(best[0]), float(best[1]))
            corners.append(here)
            waypoints = waypoints[waypoints[:, 2] < best[2]]
        return corners


def _loops(area: shapely.Geometry) -> list[np.ndarray]:
    """Return each closed outline [N, 2] of an area, running so that the area is on its left."""
    rings = shapely.get_rings(shapely.get_parts(shapely.orient_polygons(area)))
    return [shapely.get_coordinates(ring) for ring in rings]


def _jutting(loop: np.ndarray) -> np.ndarray:
    """Return the corners at which an outline turns right."""
    before = loop - np.roll(loop, 1, axis=0)
    after = np.roll(loop, -1, axis=0) - loop
    return np.asarray(loop[before[:, 0] * after[:, 1] < before[:, 1] * after[:, 0]])


@inlined
def _exit_share(wall: np.ndarray, x0: float, z0: float, x1: float, z1: float) -> float:
    """Return how far along a segment it leaves the floor through `wall`, or 1 if it does not."""
    along_x = wall[2] - wall[0]
    along_z = wall[3] - wall[1]
    side0 = along_x * (z0 - wall[1]) - along_z * (x0 - wall[0])
    side1 = along_x * (z1 - wall[1]) - along_z * (x1 - wall[0])
    if side0 < -_SLACK or side1 >= -_SLACK:
        return 1.0
    share = side0 / (side0 - side1)
    x = x0 + share * (x1 - x0) - wall[0]
    z = z0 + share * (z1 - z0) - wall[1]
    reach = along_x * x + along_z * z
    if -_SLACK <= reach <= along_x**2 + along_z**2 + _SLACK:
        return float(share)
    return 1.0


@compiled
def _free_share(walls: np.ndarray, x0: float, z0: float, x1: float, z1: float) -> float:
    share = 1.0
    for wall in walls:
        share = min(share, _exit_share(wall, x0, z0, x1, z1))
    return share


@compiled
def _blocker(walls: np.ndarray, x0: float, z0: float, x1: float, z1: float, likely: int) -> int:
    """Return a wall between two points, or -1. The `likely` one is tried first."""
    if _exit_share(walls[likely], x0, z0, x1, z1) < 1:
        return likely
    for index in range(len(walls)):
        if _exit_share(walls[index], x0, z0, x1, z1) < 1:
            return index
    return -1


@compiled
def _sees(walls: np.ndarray, x0: float, z0: float, x1: float, z1: float) -> bool:
    return _blocker(walls, x0, z0, x1, z1, 0) < 0


@allocating
def _sight_lines(walls: np.ndarray, corners: np.ndarray) -> np.ndarray:
    """Return [C, C], with the distance between corners that see each other, and else 0."""
    lengths = np.zeros((len(corners), len(corners)))
    for i, (x0, z0) in enumerate(corners):
        for j, (x1, z1) in enumerate(corners[:i]):
            if _sees(walls, x0, z0, x1, z1):
                lengths[i, j] = lengths[j, i] = math.hypot(x1 - x0, z1 - z0)
    return lengths


@compiled
def _distance(walls: np.ndarray, waypoints: np.ndarray, x: float, z: float) -> float:
    """Return the length of the shortest way through any waypoint that is in sight."""
    best = np.inf
    likely = 0
    for index in range(len(waypoints)):
        to_x = waypoints[index, 0]
        to_z = waypoints[index, 1]
        total = math.sqrt((to_x - x) ** 2 + (to_z - z) ** 2) + waypoints[index, 2]
        if total < best:
            wall = _blocker(walls, x, z, to_x, to_z, likely)
            if wall < 0:
                best = total
            else:
                likely = wall
    return best
