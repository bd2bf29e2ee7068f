"""Drawing starts, goals and view points in any scene, from its navmesh and annotations."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from onav.sim.jobs.workers import still_working
from onav.sim.simulator import Simulator
from onav.spec.pose import Pose, Vector, yaw_rotation
from onav.spec.projection import Projector
from onav.spec.sensors import is_in_view

_VIEW_RANGE, _VIEW_SPACING = 1.0, 0.1
_SURVEY_SPACING, _STRAY_SHARE = 0.5, 0.002
_HIGHEST_OBJECT = 2.0
_SAME_FLOOR = 0.5
_STRAIGHT, _STRAIGHT_KEPT = 1.1, 0.2
"""A way that is nearly a straight line is mostly drawn again, as in Habitat's datasets."""
_TRIES = 100


class Sampler:
    def __init__(
        self, simulator: Simulator, random: np.random.Generator, distances: tuple[float, float]
    ) -> None:
        """For the loaded scene. Starts are within the range `distances` of their goals."""
        self._simulator, self._random, self._distances = simulator, random, distances
        self._triangles = simulator.navmesh_triangles()  # [N, 3, 3]
        edges = self._triangles[:, 1:] - self._triangles[:, :1]
        areas = np.linalg.norm(np.cross(edges[:, 0], edges[:, 1]), axis=1)
        self._shares = areas / areas.sum()

    def point(self) -> Vector:
        """Anywhere on the navmesh."""
        corners = self._random.choice(self._triangles, p=self._shares)
        x, y, z = (self._random.dirichlet([1, 1, 1]) @ corners).round(5).tolist()
        return x, y, z

    def start_for(self, targets: np.ndarray) -> dict[str, Any] | None:
        """An episode's start, on the floor of one of `targets` [N, 3]. None if none is found."""
        self._simulator.set_goal(0, targets.astype(np.float32))
        still_working()
        for start in (self.point() for _ in range(_TRIES)):
            on_floor = targets[abs(targets[:, 1] - start[1]) < _SAME_FLOOR]
            distance = self._simulator.distance(0, start) if len(on_floor) else math.inf
            if not self._distances[0] <= distance <= self._distances[1]:
                continue
            is_straight = distance < _STRAIGHT * np.linalg.norm(on_floor - start, axis=1).min()
            if not is_straight or self._random.random() < _STRAIGHT_KEPT:
                return {
                    "start_position": start,
                    "start_rotation": yaw_rotation(self._random.uniform(-math.pi, math.pi)),
                    "info": {"geodesic_distance": round(distance, 4)},
                }
        return None

    def boxes(self, instance_ids: Collection[int]) -> dict[int, np.ndarray]:
        """The corners [2, 3] around all that can be seen of each object from the navmesh.

        Habitat's own boxes are empty where ids are in textures, as HM3D v0.2's are.
        """
        protocol, flat = self._simulator.protocol, self._triangles[..., ::2]
        projector, seen = Projector(protocol.camera), defaultdict(list)
        turns = math.ceil(360 / protocol.camera.hfov_degrees)
        for x, y, z in self._grid(flat.min((0, 1)), flat.max((0, 1)), _SURVEY_SPACING).tolist():
            for yaw in (math.tau * turn / turns for turn in range(turns)):
                pose, names = (
                    Pose((x, y, z), yaw_rotation(yaw)),
                    (protocol.aligned_depth, "semantic"),
                )
                frames = self._simulator.observe(pose, names)
                depth, ids = (projector.thin(frames[name]) for name in names)
                forward, right, up = np.moveaxis(projector.points(depth, (-z, x), yaw, 0.0), -1, 0)
                points, in_range = np.dstack([right, y + up, -forward]), (depth > 0) & (depth < 1)
                for number in np.intersect1d(ids[in_range], list(instance_ids)).tolist():
                    seen[number].append(points[in_range & (ids == number)])
            still_working()
        shares = (_STRAY_SHARE, 1 - _STRAY_SHARE)
        return {n: np.quantile(np.concatenate(seen[n]), shares, axis=0) for n in sorted(seen)}

    def view_points(self, instance_id: int, box: np.ndarray) -> list[Pose]:
        """On a grid within range of the object's box, where the camera can be turned to see it."""
        lower, upper = box
        centre, protocol, found = (lower + upper) / 2, self._simulator.protocol, []
        places = self._grid(lower[::2] - _VIEW_RANGE, upper[::2] + _VIEW_RANGE, _VIEW_SPACING)
        gaps = np.linalg.norm((places - places.clip(lower, upper))[:, ::2], axis=1)
        is_below = (lower[1] - _HIGHEST_OBJECT < places[:, 1]) & (places[:, 1] < upper[1] + 0.2)
        step = math.radians(protocol.tilt_degrees)
        for x, y, z in places[(gaps <= _VIEW_RANGE) & is_below].round(5).tolist():
            rise = centre[1] - y - protocol.camera.elevation
            tilt = step * round(math.atan2(rise, math.dist((x, z), centre[::2])) / step)
            pose = Pose((x, y, z), yaw_rotation(math.atan2(x - centre[0], z - centre[2])), tilt)
            seen = self._simulator.observe(pose, ["semantic"])["semantic"]
            found += [pose] * is_in_view(seen == instance_id)
            still_working()
        return found

    def _grid(self, lower: np.ndarray, upper: np.ndarray, spacing: float) -> np.ndarray:
        """[N, 3]: the navmesh's points, on every floor, at a grid over a box in (x, z)."""
        axes = (np.arange(a, b, spacing) for a, b in zip(lower, upper, strict=True))
        grid, found = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2), [np.empty((0, 3))]
        flat = self._triangles[..., ::2]
        overlaps = ((flat.max(1) >= lower) & (flat.min(1) <= upper)).all(1)
        for corners in self._triangles[overlaps]:
            edges = corners[1:] - corners[0]  # [2, 3]
            if abs(np.linalg.det(edges[:, ::2])) > 1e-9:
                weights = (grid - corners[0, ::2]) @ np.linalg.inv(edges[:, ::2])  # [N, 2]
                inside = (weights >= 0).all(1) & (weights.sum(1) < 1)
                found.append(corners[0] + weights[inside] @ edges)
        return np.concatenate(found)
