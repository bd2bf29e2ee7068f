"""The ground that a body can reach, as triangles [N, 3 corners, 3] in the scene, with Y up."""

from collections.abc import Collection

import numpy as np
import shapely
import trimesh

from onav.mapping.walked_ground import DECIMALS, ground_along
from onav.spec.pose import Vector

_LEVEL = 0.05
"""Ground within so many metres of one height is level."""
_LARGEST_BUMPS = 1.0
"""So many square metres of a flat floor may be higher or lower, as a navmesh is at thresholds."""
_STRIDE = 0.25


def islands_of(triangles: np.ndarray) -> np.ndarray:
    """Return each triangle's island [N]. A chain of common corners joins those of one island."""
    points = triangles.reshape(-1, 3).round(DECIMALS)
    vertices, numbers = np.unique(points, axis=0, return_inverse=True)
    corners = numbers.reshape(-1, 3)
    edges = np.concatenate([corners[:, :2], corners[:, 1:]])
    return np.asarray(trimesh.graph.connected_component_labels(edges, len(vertices))[corners[:, 0]])


class Navmesh:
    """A navmesh by its islands. No walk leads from one to another, as from floor to table top."""

    def __init__(self, triangles: np.ndarray) -> None:
        self.triangles = triangles.round(DECIMALS)
        has_area = trimesh.triangles.area(self.triangles) > 0
        self._islands = islands_of(self.triangles)[has_area]
        self.triangles = self.triangles[has_area]

    def island_under(self, position: np.ndarray) -> int:
        """Return the number of the island that is nearest to a position."""
        number, _ = _nearest(self.triangles, position)
        return int(self._islands[number])

    def triangles_of(self, islands: Collection[int]) -> np.ndarray:
        return np.asarray(self.triangles[np.isin(self._islands, list(islands))])

    def ground_under(self, positions: np.ndarray) -> np.ndarray | None:
        """Return all that a walk through `positions` [T, 3] could reach, or None if that is level.

        Recorded poses may climb stairs that this body's navmesh lacks, and those are ground too.
        """
        heights = positions[:, 1]
        extremes = np.unique(positions[[heights.argmin(), heights.argmax()]], axis=0)
        islands = set(map(self.island_under, extremes))
        reachable = self.triangles_of(islands)
        if is_level(reachable):
            return ground_along(positions)
        walked = ground_along(positions)
        if len(islands) > 1 and walked is not None:
            return np.concatenate([reachable, walked])
        return reachable


def _nearest(triangles: np.ndarray, position: np.ndarray) -> tuple[int, np.ndarray]:
    """Return the number of the nearest triangle, and the nearest point on it."""
    points = trimesh.triangles.closest_point(triangles, np.tile(position, (len(triangles), 1)))
    number = int(np.linalg.norm(points - position, axis=1).argmin())
    return number, points[number]


def straight_walk(ground: np.ndarray, start: Vector, end: Vector) -> list[Vector]:
    """Return the places on the ground between the ends of a walk that is straight from above."""
    line = shapely.LineString([start[::2], end[::2]])
    crossed = ground[shapely.dwithin(shapely.polygons(ground[..., ::2]), line, _STRIDE)]
    places = [start]
    for x, z in line.segmentize(_STRIDE).coords[1:-1]:
        _, on_ground = _nearest(crossed, np.array([x, places[-1][1], z]))
        places.append((x, float(on_ground[1]), z))
    return places[1:]


def commonest_height(triangles: np.ndarray) -> float:
    """Return the height at which the most area lies."""
    heights = triangles[..., 1].mean(axis=1)
    areas = trimesh.triangles.area(triangles)
    levels = np.round((heights - heights.min()) / _LEVEL).astype(int)
    return float(np.median(heights[levels == np.bincount(levels, areas).argmax()]))


def is_level(triangles: np.ndarray) -> bool:
    """Return True if all of the ground but a few bumps is at one height."""
    heights = triangles[..., 1].mean(axis=1)
    is_bump = abs(heights - commonest_height(triangles)) > _LEVEL
    return bool(trimesh.triangles.area(triangles)[is_bump].sum() < _LARGEST_BUMPS)
