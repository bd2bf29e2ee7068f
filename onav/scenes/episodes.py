"""A house's goals, their view points, and episodes that start well away from them."""

import math
from typing import Any

import numpy as np
import shapely

from onav.scenes.house import Thing
from onav.scenes.layout import Layout, Rectangle, across
from onav.sim.builtin.navigation import Navigation
from onav.sim.builtin.walkable import Walkable
from onav.spec.pose import yaw_rotation

GOAL_TABLE = {"chair": 0, "bed": 1, "plant": 2, "toilet": 3, "tv_monitor": 4, "sofa": 5}
"""HM3D's categories and task ids."""

VIEW_RANGE = 1.0
_VIEW_SPACING = 0.1
_NEAREST_START = 2.5
_FEWEST_STARTS = 10
_START_THINNING = 17


class Floor:
    """The part of a house that an agent can reach."""

    def __init__(self, walkable: Walkable, play: float) -> None:
        """A passage counts if it leaves the body `play` metres to either side."""
        area = max(shapely.get_parts(walkable.area), key=lambda part: part.area)
        self.height = round(walkable.height, 4)
        self._navigation = Navigation(area)
        left, top, right, bottom = area.bounds
        axes = np.arange(left, right, _VIEW_SPACING), np.arange(top, bottom, _VIEW_SPACING)
        grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, 2).round(3)
        # The margin keeps these points on Habitat's navmesh, whose outline differs slightly.
        self._inner = area.buffer(-0.03)
        self.standing = grid[shapely.contains_xy(self._inner, grid)]
        # A passage that only just admits the body may be closed in Habitat.
        self.roomy = max(shapely.get_parts(area.buffer(-play)), key=lambda part: part.area)
        self.places = grid[shapely.contains_xy(self.roomy, grid)]
        """[N, 2]: where the agent has room all round."""
        self.starts = np.insert(self.places[::_START_THINNING], 1, self.height, axis=1)
        """[N, 3]: where episodes may start."""

    def rim(self) -> np.ndarray:
        """[N, 2]: points along its edge, which may be too far from any of the grid's to succeed."""
        edge = self._inner.boundary.simplify(0.01).segmentize(_VIEW_SPACING)
        return np.asarray(np.unique(shapely.get_coordinates(edge).round(3), axis=0))

    def entry_for(
        self, object_id: int, category: str, centre: np.ndarray, points: np.ndarray
    ) -> dict[str, Any]:
        """A goal as episode files have it, with the view points [N, 2]."""
        centre = centre.round(3)
        half_yaws = np.arctan2(*(points - centre[::2]).T) / 2
        rotations = np.column_stack([np.sin(half_yaws), np.cos(half_yaws)]).round(5)
        views = [
            {
                "agent_state": {"position": (x, self.height, z), "rotation": (0, y, 0, w)},
                "iou": None,
            }
            for x, z, y, w in np.hstack([points, rotations]).tolist()
        ]
        return {
            "position": centre.tolist(),
            "object_id": object_id,
            "object_name": f"{category}_{object_id}",
            "object_category": category,
            "view_points": views,
        }

    def distances(self, targets: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return how far each of `points` [N, 2] is on foot from the nearest of `targets`."""
        return self._navigation.distances(self._navigation.waypoints(targets), points)

    def starts_far_from(self, targets: np.ndarray) -> np.ndarray:
        """Return the starts on this floor that are well away from `targets` [M, 2]."""
        return far_enough(self.starts, self.distances(targets, self.starts[:, ::2]))


class BoxFloor(Floor):
    """That of a house whose rooms and things are rectangles on the plan."""

    def __init__(self, walkable: Walkable, layout: Layout, first_room: int = 0) -> None:
        """Rooms are numbered through the house, and this floor's begin at `first_room`."""
        super().__init__(walkable, play=0.1)
        self.layout = layout
        rooms = [room for _, room in layout.rooms]
        self._rooms = dict(enumerate(rooms, start=first_room))
        outlines = shapely.union_all([shapely.box(*room).exterior for room in rooms])
        openings = [across(d.axis, (d.wall - 0.1, d.wall + 0.1), d.span) for d in layout.doors]
        self._walls = outlines - shapely.union_all([shapely.box(*opening) for opening in openings])
        shapely.prepare(self._walls)
        self.reaches_every_room = all(
            self.roomy.intersection(shapely.box(*room)).area > 1 for room in rooms
        )

    def holds(self, thing: Thing) -> bool:
        return thing.room in self._rooms

    def has_room_at(self, points: np.ndarray) -> bool:
        return bool(shapely.contains_xy(self.roomy, points).all())

    def view_points(self, thing: Thing) -> np.ndarray:
        """[N, 2]: where the agent is within range of the thing, with no wall between them."""
        footprint = thing.footprint
        near = self.standing[_gaps(self.standing, footprint) <= VIEW_RANGE]
        sees = _gaps(near, self._rooms[thing.room]) == 0
        corners = shapely.get_coordinates(shapely.box(*footprint))[:4]
        for target in (*corners, corners.mean(axis=0)):
            eyes = near[~sees]
            sights = shapely.linestrings(np.stack([eyes, np.broadcast_to(target, eyes.shape)], 1))
            sees[~sees] = ~shapely.intersects(self._walls, sights)
        return near[sees]

    def goal_entry(self, object_id: int, thing: Thing) -> dict[str, Any]:
        centre = thing.bounds.mean(axis=0)
        return self.entry_for(object_id, thing.category, centre, self.view_points(thing))

    def places_by(self, thing: Thing, nearest: float, farthest: float) -> np.ndarray:
        """[N, 2]: in the thing's room, and so many metres from it."""
        gaps, room = _gaps(self.places, thing.footprint), self._rooms[thing.room]
        return self.places[(nearest <= gaps) & (gaps <= farthest) & (_gaps(self.places, room) == 0)]


def far_enough(starts: np.ndarray, distances: np.ndarray) -> np.ndarray:
    """Return those of `starts` [N, 3] that are not near their goal, each with its distance."""
    return np.column_stack([starts, distances])[distances >= _NEAREST_START]


def has_enough_starts(starts: np.ndarray) -> bool:
    return len(starts) >= _FEWEST_STARTS


def draw_start(random: np.random.Generator, starts: np.ndarray) -> dict[str, Any]:
    """Begin an episode at one of `starts` [N, 4], which are positions with their distances."""
    x, y, z, distance = random.choice(starts).tolist()
    return {
        "start_position": (x, y, z),
        "start_rotation": yaw_rotation(random.uniform(-math.pi, math.pi)),
        "info": {"geodesic_distance": round(distance, 4)},
    }


def draw_episodes(
    random: np.random.Generator, starts: dict[str, np.ndarray], count: int
) -> list[dict[str, Any]]:
    """Draw episodes without their ids, taking the categories in turn."""
    order = random.permutation(list(GOAL_TABLE)).tolist()
    return [
        draw_start(random, starts[category]) | {"goals": [], "object_category": category}
        for category in (order[number % len(order)] for number in range(count))
    ]


def _gaps(points: np.ndarray, rectangle: Rectangle) -> np.ndarray:
    outside = np.maximum(np.maximum(rectangle[:2] - points, points - rectangle[2:]), 0)
    return np.asarray(np.linalg.norm(outside, axis=1))
