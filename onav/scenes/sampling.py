"""Drawing starts, goals and view points in any scene, from its navmesh and annotations."""

import math
from collections import defaultdict
from collections.abc import Collection

import numpy as np

from onav.jobs.children import still_working
from onav.mapping.projection import Projector
from onav.scenes.episodes import VIEW_RANGE, VIEW_SPACING, Entry, start_entry
from onav.scenes.indoors import Indoors
from onav.scenes.navmesh import SAME_FLOOR, Navmesh
from onav.sim.simulator import Simulator
from onav.spec.pose import Pose, Vector, yaw_rotation
from onav.spec.sensors import is_in_view

_SURVEY_SPACING = 0.5
_STRAY_SHARE = 0.002
_HIGHEST_OBJECT = 2.0
_STRAIGHT = 1.1
_STRAIGHT_KEPT = 0.2
"""A way that is nearly a straight line is mostly drawn again, as in Habitat's datasets."""
_TRIES = 100
_TRIES_FOR_A_FLOOR = 1000
_LEAST_WEIGHT = 1e-4
_JUDGED_CELL = np.array([0.3, 0.1, 0.3])
"""View points are many, so those in a cell of this size are indoors or not together."""


class Sampler:
    """Draws places in the loaded scene. Starts are within the range `distances` of their goals.

    All its methods but `boxes` need a simulator that draws `indoors.SURVEY_DEPTH`.
    """

    def __init__(
        self, simulator: Simulator, random: np.random.Generator, distances: tuple[float, float]
    ) -> None:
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
        """Judge a place. A triangle that has only failed, as on a roof, is drawn less often."""
        is_indoors = self._indoors.has(place, triangle)
        area = self._navmesh.areas[triangle]
        if is_indoors:
            self._has_floor[triangle] = True
            self._weights[triangle] = area
        elif not self._has_floor[triangle]:
            self._weights[triangle] = max(self._weights[triangle] / 2, _LEAST_WEIGHT * area)
        return is_indoors

    def start_for(self, targets: np.ndarray) -> Entry | None:
        """Draw a start on the floor of one of `targets` [N, 3], or return None if none is found."""
        self._simulator.set_goal(0, targets.astype(np.float32))
        still_working()
        for _ in range(_TRIES):
            start, triangle = self._draw()
            on_floor = targets[abs(targets[:, 1] - start[1]) < SAME_FLOOR]
            if not len(on_floor):
                continue
            distance = self._simulator.distance(0, start)
            if not self._distances[0] <= distance <= self._distances[1]:
                continue
            is_straight = distance < _STRAIGHT * np.linalg.norm(on_floor - start, axis=1).min()
            if is_straight and self._random.random() >= _STRAIGHT_KEPT:
                continue
            if self._accepts(start, triangle):
                return start_entry(self._random, start, distance)
        return None

    def boxes(self, instance_ids: Collection[int]) -> dict[int, np.ndarray]:
        """Return the corners [2, 3] around all that can be seen of each object from the navmesh.

        Habitat's own boxes are empty where ids are in textures, as HM3D v0.2's are.
        """
        if not instance_ids:
            return {}
        protocol = self._simulator.protocol
        projector = Projector(protocol.camera)
        turns = math.ceil(360 / protocol.camera.hfov_degrees)
        yaws = [math.tau * turn / turns for turn in range(turns)]
        flat = self._navmesh.triangles[..., ::2]
        places, _ = self._navmesh.grid(flat.min((0, 1)), flat.max((0, 1)), _SURVEY_SPACING)
        seen = defaultdict(list)
        for x, y, z in places.tolist():
            for yaw in yaws:
                pose = Pose((x, y, z), yaw_rotation(yaw))
                frames = self._simulator.observe(pose, (protocol.aligned_depth, "semantic"))
                depth = projector.thin(frames[protocol.aligned_depth])
                ids = projector.thin(frames["semantic"])
                forward, right, up = np.moveaxis(projector.points(depth, (-z, x), yaw, 0.0), -1, 0)
                points = np.dstack([right, y + up, -forward])
                in_range = (depth > 0) & (depth < 1)
                for number in np.intersect1d(ids[in_range], list(instance_ids)).tolist():
                    seen[number].append(points[in_range & (ids == number)])
            still_working()
        shares = (_STRAY_SHARE, 1 - _STRAY_SHARE)
        return {n: np.quantile(np.concatenate(seen[n]), shares, axis=0) for n in sorted(seen)}

    def view_points(self, instance_id: int, box: np.ndarray) -> list[Pose]:
        """Return the poses on a floor, within range of the object's box, that have it in view."""
        lower, upper = box
        centre = (lower + upper) / 2
        protocol = self._simulator.protocol
        places, triangles = self._navmesh.grid(
            lower[::2] - VIEW_RANGE, upper[::2] + VIEW_RANGE, VIEW_SPACING
        )
        gaps = np.linalg.norm((places - places.clip(lower, upper))[:, ::2], axis=1)
        is_below = (lower[1] - _HIGHEST_OBJECT < places[:, 1]) & (places[:, 1] < upper[1] + 0.2)
        step = math.radians(protocol.tilt_degrees)
        found = []
        for index in np.flatnonzero((gaps <= VIEW_RANGE) & is_below):
            x, y, z = places[index].round(5).tolist()
            rise = centre[1] - y - protocol.camera.elevation
            tilt = step * round(math.atan2(rise, math.dist((x, z), centre[::2])) / step)
            yaw = math.atan2(x - centre[0], z - centre[2])
            pose = Pose((x, y, z), yaw_rotation(yaw), tilt)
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
