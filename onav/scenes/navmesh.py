"""The shape of a navmesh: its islands, its floors, and grids of places on it."""

import numpy as np
from trimesh.triangles import closest_point

from onav.mapping.ground import islands_of
from onav.spec.pose import Vector

SAME_FLOOR = 0.5
"""Places whose heights differ by fewer metres are on one floor."""


class Navmesh:
    """A navmesh's triangles [N, 3 corners, 3], with the area of each and that of its island."""

    def __init__(self, triangles: np.ndarray) -> None:
        self.triangles = triangles
        edges = triangles[:, 1:] - triangles[:, :1]
        self.areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1) / 2
        islands = islands_of(triangles)
        self.island_areas = np.bincount(islands, self.areas)[islands]
        self._heights = triangles[..., 1].mean(axis=1)

    def is_main_floor(self, triangle: int) -> bool:
        """Return True if no larger island has a part at this triangle's height."""
        is_level = abs(self._heights - self._heights[triangle]) < SAME_FLOOR
        return bool(self.island_areas[triangle] == self.island_areas[is_level].max())

    def has_floor_beneath(self, place: Vector) -> bool:
        spot = np.array(place[::2])
        places, _ = self._places_over(spot[None], spot, spot)
        return bool((places[:, 1] < place[1] - SAME_FLOOR).any())

    def triangle_at(self, place: Vector) -> int:
        """Return the triangle that is nearest to `place`."""
        places = np.tile(place, (len(self.triangles), 1))
        gaps = np.linalg.norm(closest_point(self.triangles, places) - places, axis=1)
        return int(np.nanargmin(gaps))

    def grid(
        self, lower: np.ndarray, upper: np.ndarray, spacing: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the places [M, 3] on every floor at a grid in (x, z), and their triangles [M]."""
        axes = (np.arange(a, b, spacing) for a, b in zip(lower, upper, strict=True))
        return self._places_over(np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2), lower, upper)

    def _places_over(
        self, spots: np.ndarray, lower: np.ndarray, upper: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the places over or under `spots` [M, 2], which lie from `lower` to `upper`."""
        places = [np.empty((0, 3))]
        owners: list[int] = []
        flat = self.triangles[..., ::2]
        overlaps = ((flat.max(1) >= lower) & (flat.min(1) <= upper)).all(1)
        for triangle in np.flatnonzero(overlaps).tolist():
            corners = self.triangles[triangle]
            edges = corners[1:] - corners[0]  # [2, 3]
            if abs(np.linalg.det(edges[:, ::2])) > 1e-9:
                weights = (spots - corners[0, ::2]) @ np.linalg.inv(edges[:, ::2])  # [M, 2]
                inside = (weights >= 0).all(1) & (weights.sum(1) < 1)
                places.append(corners[0] + weights[inside] @ edges)
                owners += [triangle] * int(inside.sum())
        return np.concatenate(places), np.array(owners, int)
