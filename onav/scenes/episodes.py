"""The floor of a generated house: its goals' view points, and starts well away from them."""

import math
from collections.abc import Iterable
from itertools import cycle, islice
from typing import Any

import numpy as np
import shapely

from onav.scenes.house import Thing
from onav.scenes.layout import Layout, Rectangle
from onav.sim.builtin.navigation import Navigation
from onav.sim.builtin.walkable import Walkable
from onav.spec.pose import Vector, yaw_rotation

GOAL_TABLE = {"chair": 0, "bed": 1, "plant": 2, "toilet": 3, "tv_monitor": 4, "sofa": 5}
"""These are HM3D's categories and task ids."""

VIEW_RANGE = 1.0
VIEW_SPACING = 0.1
FEWEST_STARTS = 10
_NEAREST_START = 2.5
_START_THINNING = 17

Entry = dict[str, Any]
"""An entry is an episode, a goal or a part of one, as episode files have it."""


def goal_entry(
    object_id: int,
    label: str,
    category: str,
    centre: np.ndarray,
    views: Iterable[tuple[Vector, tuple[float, ...]]],
) -> Entry:
    """Describe an object. Each of its `views` is a position with a rotation."""
    states = ({"position": position, "rotation": rotation} for position, rotation in views)
    return {
        "position": centre.tolist(),
        "object_id": object_id,
        "object_name": f"{label}_{object_id}",
        "object_category": category,
        "view_points": [{"agent_state": state, "iou": None} for state in states],
    }


def start_entry(random: np.random.Generator, position: Vector, distance: float) -> Entry:
    """Begin an episode at `position`, facing any way, `distance` metres from its goal."""
    return {
        "start_position": position,
        "start_rotation": yaw_rotation(random.uniform(-math.pi, math.pi)),
        "info": {"geodesic_distance": round(distance, 4)},
    }


class Floor:
    """The part of a floor that an agent can reach.

    Attributes:
        inner: The area that is on Habitat's navmesh too, whose outline differs slightly.
        roomy: The area in which the body has `play` metres to either side. A passage that only
            just admits the body may be closed in Habitat.
        standing: The points [N, 2] in `inner` that may be view points.
        places: The points [N, 2] of a grid in `roomy`.
        starts: The positions [N, 3] at which episodes may start.
    """

    def __init__(self, walkable: Walkable, walls: shapely.Geometry, play: float) -> None:
        area = _largest_part(walkable.area)
        self._navigation = Navigation(area)
        self._walls = walls
        shapely.prepare(walls)
        self.height = round(walkable.height, 4)
        self.inner = area.buffer(-0.03)
        self.roomy = _largest_part(area.buffer(-play))
        left, top, right, bottom = area.bounds
        axes = [np.arange(left, right, VIEW_SPACING), np.arange(top, bottom, VIEW_SPACING)]
        grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2).round(3)
        self.standing = grid[shapely.contains_xy(self.inner, grid)]
        self.places = grid[shapely.contains_xy(self.roomy, grid)]
        self.starts = np.insert(self.places[::_START_THINNING], 1, self.height, axis=1)

    def sees_any(self, points: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """Return True for each of `points` [N, 2] that has no wall before one of `targets`."""
        sees = np.zeros(len(points), bool)
        for target in targets:
            eyes = points[~sees]
            sights = shapely.linestrings(np.stack([eyes, np.broadcast_to(target, eyes.shape)], 1))
            sees[~sees] = ~shapely.intersects(self._walls, sights)
        return sees

    def goal_seen_from(
        self, points: np.ndarray, object_id: int, category: str, centre: np.ndarray
    ) -> Entry:
        """Describe an object, with a view point that faces it at each of `points` [N, 2]."""
        centre = centre.round(3)
        half_yaws = np.arctan2(*(points - centre[::2]).T) / 2
        rotations = np.column_stack([np.sin(half_yaws), np.cos(half_yaws)]).round(5)
        rows = np.hstack([points, rotations]).tolist()
        views = [((x, self.height, z), (0, sin, 0, cos)) for x, z, sin, cos in rows]
        return goal_entry(object_id, category, category, centre, views)

    def distances(self, targets: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return how far each of `points` [N, 2] is on foot from the nearest of `targets`."""
        return self._navigation.distances(self._navigation.waypoints(targets), points)

    def starts_far_from(self, targets: np.ndarray) -> np.ndarray:
        """Return the starts on this floor that are well away from `targets` [M, 2]."""
        return far_enough(self.starts, self.distances(targets, self.starts[:, ::2]))


class BoxFloor(Floor):
    """A floor whose rooms and things are rectangles. Its rooms' numbers begin at `first_room`."""

    def __init__(self, walkable: Walkable, layout: Layout, first_room: int) -> None:
        rooms = [room for _, room in layout.rooms]
        outlines = shapely.union_all([shapely.box(*room).exterior for room in rooms])
        doors = shapely.union_all([shapely.box(*door.surroundings(0.1)) for door in layout.doors])
        super().__init__(walkable, outlines - doors, play=0.1)
        self.layout = layout
        self.rooms = dict(enumerate(rooms, start=first_room))

    def reaches_every_room(self) -> bool:
        return all((self.roomy & shapely.box(*room)).area > 1 for room in self.rooms.values())

    def view_points(self, thing: Thing) -> np.ndarray:
        """Return the points [N, 2] that are within range of the thing, with no wall in between."""
        footprint = thing.footprint
        near = self.standing[_gaps(self.standing, footprint) <= VIEW_RANGE]
        corners = shapely.get_coordinates(shapely.box(*footprint))[:4]
        sees = _gaps(near, self.rooms[thing.room]) == 0
        sees[~sees] = self.sees_any(near[~sees], np.vstack([corners, corners.mean(axis=0)]))
        return near[sees]

    def goal_of(self, object_id: int, thing: Thing) -> Entry:
        return self.goal_seen_from(self.view_points(thing), object_id, thing.category, thing.centre)

    def places_by(self, thing: Thing, nearest: float, farthest: float) -> np.ndarray:
        """Return the places [N, 2] in the thing's room that are so many metres from it."""
        gaps = _gaps(self.places, thing.footprint)
        is_in_room = _gaps(self.places, self.rooms[thing.room]) == 0
        return self.places[is_in_room & (nearest <= gaps) & (gaps <= farthest)]


def far_enough(starts: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return those of `starts` [N, 3] that are not near their goal, each with its distance."""
    return np.column_stack([starts, distances])[distances >= _NEAREST_START]


def draw_start(random: np.random.Generator, starts: np.ndarray) -> Entry:
    """Begin an episode at one of `starts` [N, 4], which are positions with their distances."""
    x, y, z, distance = random.choice(starts).tolist()
    return start_entry(random, (x, y, z), distance)


def draw_object_episodes(
    random: np.random.Generator, starts: dict[str, np.ndarray], count: int
) -> list[Entry]:
    """Draw ObjectNav episodes without their ids. The categories of `starts` take turns."""
    return [
        draw_start(random, starts[category]) | {"goals": [], "object_category": category}
        for category in islice(cycle(starts), count)
    ]


def _largest_part(area: shapely.Geometry) -> shapely.Polygon:
    return max(shapely.get_parts(area), key=shapely.area)


def _gaps(points: np.ndarray, rectangle: Rectangle) -> np.ndarray:
    outside = np.maximum(np.maximum(rectangle[:2] - points, points - rectangle[2:]), 0)
    return np.asarray(np.linalg.norm(outside, axis=1))
