"""Telling which places on a navmesh are on a floor indoors.

A navmesh covers all that is level and wide enough: roofs, gardens, tables, beds, and the insides of
closed solids. Each place is judged from what a wide depth camera sees there, so every kind of scene
that a simulator can draw is judged alike.
"""

import math
from functools import cached_property

import numpy as np

from onav.jobs.children import still_working
from onav.scenes.navmesh import Navmesh
from onav.sim.simulator import Simulator
from onav.spec.pose import Pose, Vector, yaw_rotation
from onav.spec.protocol import Camera

SURVEY_CAMERAS = {
    "survey": Camera(
        width=64, height=64, hfov_degrees=140, elevation=0.1, min_depth=0, max_depth=200
    )
}
"""The simulator's protocol must have these cameras."""
SURVEY_DEPTH = "survey_depth"
_CAMERA = SURVEY_CAMERAS["survey"]
_MIDDLE = slice(_CAMERA.width // 2 - 1, _CAMERA.width // 2 + 1)
_QUARTER = slice(_CAMERA.width // 2 - 12, _CAMERA.width // 2 + 12)
"""These columns are within 45 degrees of the axis."""
_HORIZON = slice(_CAMERA.height // 2 - 3, _CAMERA.height // 2)
"""These rows are up to 15 degrees above it."""
_YAWS = (0.0, math.pi / 2, math.pi, -math.pi / 2)
_UP = math.pi / 2

_KNEE = 0.3
_EYE = 1.6
"""These are metres above the navmesh. A parapet or a fence is lower."""
_WALLED_UNDER_A_CEILING = 0.6
_WALLED_UNDER_THE_SKY = 0.8
"""The outer corner between two wings has walls on three quarters of its sides."""
_SKIN = 0.04
_FARTHEST_LOOK = 10.0

_LEAST_DROP = 0.15
_STOREY = 1.9
_REACH = 3.5
"""No piece of furniture goes on for so many metres in most directions."""
_FLAT = 0.03
_FEW_SIDES = 0.1
_MOST_SIDES = 0.6

_SMALLEST_ISLAND = 3.0
_SURVEYED_TRIANGLES = 200
_ENOUGH_AREA = 10.0
_ENOUGH_SHARE = 0.2
_THICKEST_GROUND = 1.0
_FAR_BELOW = 30.0


class Indoors:
    """Judges places in the scene that the simulator has loaded.

    Attributes:
        candidates: A mask [N] of the navmesh's triangles that belong to more than a scrap of it.
    """

    def __init__(self, simulator: Simulator, navmesh: Navmesh) -> None:
        self._simulator = simulator
        self._navmesh = navmesh
        islands = navmesh.island_areas
        self.candidates = islands >= min(_SMALLEST_ISLAND, islands.max())

    def has(self, place: Vector, triangle: int) -> bool:
        """Return True if `place`, in that triangle of the navmesh, is on a floor indoors.

        In a scene with no rooms, such as an arena with low walls, the ground counts instead.
        """
        if not self.candidates[triangle]:
            return False
        if self._has_rooms:
            return self._is_in_a_room(place, triangle)
        return self._is_on_the_ground(place, triangle)

    @cached_property
    def _has_rooms(self) -> bool:
        """Survey some triangles. Large ones are no likelier, so a wide garden hides no house."""
        navmesh = self._navmesh
        triangles = np.random.default_rng(0).permutation(np.flatnonzero(self.candidates))
        weight = max(1.0, len(triangles) / _SURVEYED_TRIANGLES)
        enough = min(_ENOUGH_AREA, _ENOUGH_SHARE * navmesh.areas[triangles].sum())
        area = 0.0
        for triangle in triangles[:_SURVEYED_TRIANGLES].tolist():
            x, y, z = navmesh.triangles[triangle].mean(axis=0).tolist()
            if self._is_in_a_room((x, y, z), triangle):
                area += weight * navmesh.areas[triangle]
            if area >= enough:
                return True
        return False

    def _is_in_a_room(self, place: Vector, triangle: int) -> bool:
        headroom = self._headroom(place)
        eye = min(_EYE, headroom - _SKIN)
        around = [self._look(place, eye, yaw, 0.0) for yaw in _YAWS]
        walled = np.mean([np.isfinite(view[_HORIZON, _QUARTER]).any(axis=0) for view in around])
        enough = _WALLED_UNDER_A_CEILING if headroom < math.inf else _WALLED_UNDER_THE_SKY
        return bool(walled >= enough) and self._is_open_floor(place, triangle, eye, around)

    def _is_on_the_ground(self, place: Vector, triangle: int) -> bool:
        if self._navmesh.has_floor_beneath(place):
            return False
        underside = self._look(place, -_FAR_BELOW, 0.0, _UP)[_MIDDLE, _MIDDLE].min()
        if underside < _FAR_BELOW - _THICKEST_GROUND:
            return False  # This is the top of something closed.
        eye = min(_EYE, self._headroom(place) - _SKIN)
        around = [self._look(place, eye, yaw, 0.0) for yaw in _YAWS]
        return self._is_open_floor(place, triangle, eye, around)

    def _is_open_floor(
        self, place: Vector, triangle: int, eye: float, around: list[np.ndarray]
    ) -> bool:
        heights = eye - self._look(place, eye, 0.0, -_UP)
        underfoot = heights[_MIDDLE, _MIDDLE].min()
        if underfoot > _KNEE:
            return False  # The top of a solid is in between, and cannot be seen from inside it.
        if np.isfinite(underfoot) and _is_raised(heights - underfoot, eye - underfoot):
            return False
        # A scan has stray faces, so the main floor is given the benefit of the doubt.
        allowed = 2 if self._navmesh.is_main_floor(triangle) else 0
        return self._sides_shut(place, eye, around) <= allowed

    def _sides_shut(self, place: Vector, eye: float, around: list[np.ndarray]) -> int:
        """Count the sides from which the place is hidden, although it can see out.

        Faces are drawn only from the front, so that is how a closed solid looks from inside.
        """
        x, y, z = place
        shut = 0
        for yaw, view in zip(_YAWS, around, strict=True):
            distance = min(float(view[_MIDDLE, _MIDDLE].min()) - _SKIN, _FARTHEST_LOOK)
            far_end = (x - distance * math.sin(yaw), y, z - distance * math.cos(yaw))
            back = self._look(far_end, eye, yaw + math.pi, 0.0)[_MIDDLE, _MIDDLE].max()
            shut += back < distance - _SKIN
        return shut

    def _headroom(self, place: Vector) -> float:
        return _KNEE + float(self._look(place, _KNEE, 0.0, _UP)[_MIDDLE, _MIDDLE].min())

    def _look(self, place: Vector, height: float, yaw: float, tilt: float) -> np.ndarray:
        """Return the metres [H, W] along the axis, from `height` above. A void is infinite."""
        still_working()
        x, y, z = place
        pose = Pose((x, y + height - _CAMERA.elevation, z), yaw_rotation(yaw), tilt)
        depth = self._simulator.observe(pose, [SURVEY_DEPTH])[SURVEY_DEPTH]
        return np.where(depth > 0, depth * _CAMERA.max_depth, np.inf)


def _is_raised(heights: np.ndarray, eye: float) -> bool:
    """Return True for the top of a piece of furniture, which ends soon above a lower floor.

    `heights` [H, W] is a view straight down from `eye` metres above the surface, which is at 0.
    """
    centre = _CAMERA.width / 2
    radii = np.arange(1, min(centre, _REACH * _CAMERA.focal_length / eye))
    angles = np.linspace(0, math.tau, 48, endpoint=False)[:, None]
    rows = (centre + radii * np.sin(angles)).astype(int)
    columns = (centre + radii * np.cos(angles)).astype(int)
    rays = heights[rows, columns]  # [directions, outwards]
    is_seen = np.isfinite(rays)
    rays = np.where(is_seen, rays, 0.0)
    is_past_a_wall = np.logical_or.accumulate(rays > _EYE / 2, axis=1)
    is_lower = (rays < -_LEAST_DROP) & ~is_past_a_wall
    is_flat = abs(rays[:, 2:] - rays[:, :-2]) < _FLAT
    is_floor_below = is_lower[:, 2:] & is_flat & (rays[:, 2:] > -_STOREY)
    steps_down = is_floor_below.any(axis=1).mean()
    goes_on = (is_seen[:, -1] & (abs(rays) < _LEAST_DROP).all(axis=1)).mean()
    return bool(steps_down >= max(_FEW_SIDES, goes_on) or is_lower.any(axis=1).mean() > _MOST_SIDES)
