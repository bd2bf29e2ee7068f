"""Drawing starts, goals and view points in any scene, from its navmesh and annotations."""

import math
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from onav.mapping.projection import Projector
from onav.scenes.indoors import Indoors
from onav.scenes.navmesh import Navmesh
from onav.sim.jobs.workers import still_working
from onav.sim.simulator import Simulator
from onav.spec.pose import Pose, Vector, yaw_rotation
from onav.spec.sensors import is_in_view

_VIEW_RANGE, _VIEW_SPACING = 1.0, 0.1
_SURVEY_SPACING, _STRAY_SHARE = 0.5, 0.002
_HIGHEST_OBJECT = 2.0
_SAME_FLOOR = 0.5
_STRAIGHT, _STRAIGHT_KEPT = 1.1, 0.2
"""A way that is nearly a straight line is mostly drawn again, as in Habitat's datasets."""
_TRIES = 100
_TRIES_FOR_A_FLOOR = 1000
_LEAST_WEIGHT = 1e-4
_JUDGED_CELL = np.array([0.3, 0.1, 0.3])
"""View points are many, so those in a cell of this size are indoors or not together."""


class Sampler:
    def __init__(
        self, simulator: Simulator, random: np.random.Generator, distances: tuple[float, float]
    ) -> None:
        """For the loaded scene. Starts are within the range `distances` of their goals.

        All but `boxes` need a simulator that draws `indoors.SURVEY_DEPTH`.
        """
        self._simulator = simulator
        self._random = random
        self._distances = distances
        self._navmesh = Navmesh(simulator.navmesh_triangles())
        self._indoors = Indoors(simulator, self._navmesh)
        self._weights = self._navmesh.areas * self._indoors.candidates
        self._has_floor = np.zeros(len(self._weights), bool)
        self._judged_cells: dict[tuple[int, ...], bool] = {}

    def point(self) -> Vector | None:
        """Return a place on a floor indoors, or None if none is found."""
        for _ in range(_TRIES_FOR_A_FLOOR):
            place, triangle = self._draw()
            if self._accepts(place, triangle):
                return place
        return None

    def is_on_a_floor(self, place: Vector) -> bool:
        return self._indoors.has(place, self._navmesh.triangle_at(place))

    def _draw(self) -> tuple[Vector, int]:
        shares = self._weights / self._weights.sum()
        triangle = int(self._random.choice(len(shares), p=shares))
        corners = self._navmesh.triangles[triangle]
        x, y, z = (self._random.dirichlet([1, 1, 1]) @ corners).round(5).tolist()
        return (x, y, z), triangle

    def _accepts(self, place: Vector, triangle: int) -> bool:
        """A triangle is drawn less often while it has only failed, as a roof's or a lawn's do."""
        is_indoors = self._indoors.has(place, triangle)
        area = self._navmesh.areas[triangle]
        if is_indoors:
            self._has_floor[triangle] = True
            self._weights[triangle] = area
        elif not self._has_floor[triangle]:
            self._weights[triangle] = max(self._weights[triangle] / 2, _LEAST_WEIGHT * area)
        return is_indoors

    def start_for(self, targets: np.ndarray) -> dict[str, Any] | None:
        """An episode's start, on the floor of one of `targets` [N, 3]. None if none is found."""
        self._simulator.set_goal(0, targets.astype(np.float32))
        still_working()
        for start, triangle in (self._draw() for _ in range(_TRIES)):
            on_floor = targets[abs(targets[:, 1] - start[1]) < _SAME_FLOOR]
            distance = self._simulator.distance(0, start) if len(on_floor) else math.inf
            if not self._distances[0] <= distance <= self._distances[1]:
                continue
            is_straight = distance < _STRAIGHT * np.linalg.norm(on_floor - start, axis=1).min()
            if is_straight and self._random.random() >= _STRAIGHT_KEPT:
                continue
            if self._accepts(start, triangle):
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
        protocol = self._simulator.protocol
        flat = self._navmesh.triangles[..., ::2]
        projector = Projector(protocol.camera)
        seen = defaultdict(list)
        turns = math.ceil(360 / protocol.camera.hfov_degrees)
        places, _ = self._navmesh.grid(flat.min((0, 1)), flat.max((0, 1)), _SURVEY_SPACING)
        for x, y, z in places.tolist():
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
        """On a floor within range of the object's box, where the camera can be turned to see it."""
        lower, upper = box
        centre, protocol, found = (lower + upper) / 2, self._simulator.protocol, []
        places, triangles = self._navmesh.grid(
            lower[::2] - _VIEW_RANGE, upper[::2] + _VIEW_RANGE, _VIEW_SPACING
        )
        gaps = np.linalg.norm((places - places.clip(lower, upper))[:, ::2], axis=1)
        is_below = (lower[1] - _HIGHEST_OBJECT < places[:, 1]) & (places[:, 1] < upper[1] + 0.2)
        step = math.radians(protocol.tilt_degrees)
        for index in np.flatnonzero((gaps <= _VIEW_RANGE) & is_below):
            x, y, z = places[index].round(5).tolist()
            rise = centre[1] - y - protocol.camera.elevation
            tilt = step * round(math.atan2(rise, math.dist((x, z), centre[::2])) / step)
            pose = Pose((x, y, z), yaw_rotation(math.atan2(x - centre[0], z - centre[2])), tilt)
            seen = self._simulator.observe(pose, ["semantic"])["semantic"]
            if is_in_view(seen == instance_id) and self._is_indoors((x, y, z), triangles[index]):
                found.append(pose)
            still_working()
        return found

    def _is_indoors(self, place: Vector, triangle: int) -> bool:
        cell = tuple(np.floor(place / _JUDGED_CELL).astype(int).tolist())
        if cell not in self._judged_cells:
            self._judged_cells[cell] = self._accepts(place, triangle)
        return self._judged_cells[cell]
