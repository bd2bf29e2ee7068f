"""What a searching demonstrator knows of a house, and where it should head next."""

import math

import numpy as np

from onav.mapping import evidence, terrain
from onav.mapping.evidence import COMFORT
from onav.mapping.frontiers import Approach, Outlook, waypoint_to_goal, waypoint_to_unseen
from onav.mapping.grid import CELL, Place, Point, ahead, cell_of, layer_of
from onav.mapping.occupancy import OccupancyMap
from onav.mapping.search import Gait, Search
from onav.mapping.storeys import Storeys
from onav.spec.protocol import Protocol

_BEST_REACH = 0.45
_LEAST_REACH = 0.72
_USUAL_MARGIN = 0.06
"""It keeps this much more than its radius from obstacles. The navmesh keeps a little more still."""
_TIGHT_MARGIN = 0.02
"""It keeps only this much more once there is no other way."""
_STOPPING_MARGIN = 0.04
_SHIPPED_NAVMESH_RADIUS = 0.1
"""Scans come with navmeshes for a body of this radius, which gets through narrower gaps."""
_CLIMB_SLACK = 0.05
_GRAZE = 0.1
"""Where the floor has been seen, a collision rules out only a circle of this radius."""
_LONGEST_WAY_TO_GOAL = 15.0
_LONGEST_DETOUR = 1.5
"""A way to the goal is tried if it is at most so many metres, or so many times a straight line."""
_HIGHEST_GOAL = 2.0
_CELLS_WALLED_OFF = 3
_CELLS_SEEN_ON_STAIRS = 6
_CELLS_SUSPECTED = 7


class SeenMap:
    """An occupancy map of every floor, with the goal and the demonstrator's own way on it.

    Call `move_to` at each step. Every other method is from that place's point of view.
    In a world that `is_flat`, the map has one layer, and nothing is taken for a stair or a hole.
    """

    def __init__(self, protocol: Protocol, is_flat: bool = False) -> None:
        self._body = protocol.body
        self._eye_height = protocol.camera.elevation
        self._reach = protocol.forward_step + self._body.radius
        self._radius = self._body.radius
        self._room_to_stop = 0.0
        if protocol.navmesh == "shipped" and self._radius > _SHIPPED_NAVMESH_RADIUS:
            self._radius = _SHIPPED_NAVMESH_RADIUS
            # View points lie where the protocol's own body fits.
            self._room_to_stop = self._body.radius + _STOPPING_MARGIN
        self._climb = self._body.max_climb + _CLIMB_SLACK
        self._gait = Gait(None if is_flat else self._climb, self._radius + _USUAL_MARGIN)
        self._map = OccupancyMap.growing(is_flat)
        self._storeys = Storeys()
        self._here: Place = (0.0, 0.0, 0.0)
        self._felt_obstacles = 0
        self._walled_off: list[Place] = []
        self._goal_box: tuple[Place, Place] | None = None
        self._make_room(self._here, self._here)

    def move_to(self, here: Place) -> None:
        before = self._here
        self._here = here
        forward, right, feet = here
        reach = self._reach
        self._make_room(
            (forward - reach, right - reach, feet), (forward + reach, right + reach, feet)
        )
        self._storeys.follow(here)
        evidence.add_footsteps(self._map.grid, before, here)
        if self._storeys.climbing:
            # The edges of a stair pass by unseen, and are not worth coming back for.
            self._map.around(here, _CELLS_SEEN_ON_STAIRS)["seen"] = True

    def add_view(self, points: np.ndarray, depth: np.ndarray, is_level: bool) -> None:
        """Add `points` [h, w, 3], which are the projection of `depth` [h, w]."""
        self._make_room(*evidence.extent(points))
        forward, right, feet = self._here
        eye = (forward, right, feet + self._eye_height)
        if self._map.grid.is_flat:
            evidence.add_level_frame(self._map.grid, points, depth, feet, self._body.height)
        else:
            evidence.add_frame(self._map.grid, points, depth, feet, eye, self._body.height)
        if is_level:
            self._map.add_sight(self._here, points, depth)

    def add_goal(self, points: np.ndarray) -> None:
        """Add `points` [N, 3], which are on the goal."""
        with_earlier = points
        if self._goal_box is not None:
            with_earlier = np.concatenate([points, self._goal_box])
        self._goal_box = evidence.extent(with_earlier[None])
        lower, upper = self._goal_box
        lowest = lower[2] - evidence.GOAL_ABOVE
        highest = upper[2] + evidence.GOAL_BELOW
        self._map.make_room((*lower[:2], lowest), (*upper[:2], highest))
        this_floor = self.heights_of_this_floor()
        evidence.add_goal(self._map.grid, points, _LEAST_REACH, self._here[2], this_floor)

    def add_collision(self, heading: float) -> None:
        """Add an obstacle that a move ran into. Its place is a guess."""
        obstacle = ahead(self._here, heading, self._body.radius + CELL)
        if self._is_solid(obstacle):
            # It has seen the floor there, so it may only have grazed the side of a narrow way.
            self._add_felt(ahead(self._here, heading, _GRAZE), leeway=self._gait.margin - _GRAZE)
            return
        self._add_felt(obstacle, leeway=0.0)
        beyond = ahead(self._here, heading, _CELLS_SUSPECTED * CELL)
        self._map.around((*beyond, self._here[2]), _CELLS_SUSPECTED)["is_suspect"] = True

    def give_up_on(self, waypoint: Point) -> None:
        """Close the way to a point that it keeps failing to reach, unless that is known floor."""
        if not self._is_solid(waypoint):
            self._add_felt(waypoint, leeway=0.0)

    def wall_off(self) -> None:
        """Note that the goal is near this place, but on the other side of a wall."""
        self._walled_off.append(self._here)

    def take_risks(self) -> bool:
        """Forget what was felt, or else keep a smaller margin. Return False if both are done."""
        if self._felt_obstacles:
            self._map.grid.voxels["felt_clearance"] = COMFORT
            self._felt_obstacles = 0
            return True
        tight = self._gait._replace(margin=self._radius + _TIGHT_MARGIN)
        was_tight = self._gait == tight
        self._gait = tight
        return not was_tight

    def forget_sight(self) -> None:
        self._map.forget_sight()

    def heights_of_this_floor(self) -> tuple[float, float]:
        """Return the heights between which a goal counts as being on the agent's floor."""
        feet = self._here[2]
        if self._storeys.climbing:
            return feet - evidence.GOAL_BELOW, feet + evidence.GOAL_ABOVE
        return feet - evidence.GOAL_BELOW, feet + _HIGHEST_GOAL

    def explains_collision(self) -> bool:
        """Return True if the map shows an obstacle near enough to have stopped the agent."""
        return self._room() < self._gait.margin + CELL

    def has_room_to_stop(self) -> bool:
        return not self._room_to_stop or self._room() >= self._room_to_stop

    def is_by_goal(self) -> bool:
        if self._goal_box is None:
            return False
        grid = self._map.grid
        row, column = cell_of(grid, *self._here[:2])
        voxel = grid.voxels[row, column, layer_of(grid, self._ground())]
        return bool(voxel["goal_distance"] < _LEAST_REACH)

    def is_clear(self, there: Point) -> bool:
        return self._map.is_clear(self._here, there, self._gait)

    def way_to_goal(self) -> Point | None:
        """Return a point in plain reach on the way to the goal, if one is known and a way is."""
        if self._goal_box is None or self._goal_direction():
            return None
        for place in self._walled_off:
            self._map.around(place, _CELLS_WALLED_OFF)["goal_distance"] = np.inf
        lower, upper = self._goal_box
        nearest = [min(max(self._here[axis], lower[axis]), upper[axis]) for axis in range(3)]
        straight = math.dist(self._here, nearest)
        metres = max(_LONGEST_WAY_TO_GOAL, _LONGEST_DETOUR * straight)
        if len(self._storeys.heights) > 1:
            metres = math.inf  # A way by the stairs may be any number of times a straight line.
        approach = Approach(_BEST_REACH, _LEAST_REACH, room=0.0, greatest_cost=100 * metres)
        if self._room_to_stop:  # The room is wanted with some to spare, and is scarce close by.
            room = self._room_to_stop + CELL / 3
            approach = approach._replace(best_reach=_LEAST_REACH, room=room)
        return waypoint_to_goal(self._search(), approach)

    def way_to_unseen(self, compass: float) -> Point | None:
        """Return a point in plain reach on the way to the best place that has not been seen."""
        outlook = Outlook(
            compass,
            self._storeys.climbing,
            self._goal_direction(),
            lowest_storey=min(self._storeys.heights),
            highest_storey=max(self._storeys.heights),
        )
        return waypoint_to_unseen(self._search(), outlook)

    def _search(self) -> Search:
        is_wary = self._felt_obstacles > 1
        return self._map.search(self._here, self._gait, self._storeys.heights, is_wary)

    def _goal_direction(self) -> int:
        """Return 1 or -1 if the goal is known only above or below all that has been walked."""
        if self._goal_box is None:
            return 0
        lower, upper = self._goal_box
        walked = [*self._storeys.heights, self._here[2]]
        if lower[2] > max(walked) + _HIGHEST_GOAL:
            return 1
        if upper[2] < min(walked) - evidence.MAPPED_BELOW:
            return -1
        return 0

    def _ground(self) -> float:
        ground, _ = terrain.standing_at(self._map.grid, self._here, self._gait.climb)
        return ground

    def _room(self) -> float:
        _, room = terrain.standing_at(self._map.grid, self._here, self._gait.climb)
        return room

    def _is_solid(self, point: Point) -> bool:
        return terrain.is_solid(self._map.grid, point, self._ground(), self._climb)

    def _add_felt(self, point: Point, leeway: float) -> None:
        """Add an obstacle that may be approached by `leeway` metres more than the margin allows."""
        grid = self._map.grid
        self._felt_obstacles += 1
        own_layer = layer_of(grid, self._ground())
        for layer in range(max(0, own_layer - 1), min(own_layer + 2, grid.voxels.shape[2])):
            felt = grid.voxels["felt_clearance"][..., layer]
            evidence.stamp(grid, felt, (*point, 0.0), COMFORT, leeway)

    def _make_room(self, lower: Place, upper: Place) -> None:
        """Make room for a box on the plan, at all the heights that are mapped from here."""
        feet = self._here[2]
        lowest = feet - evidence.MAPPED_BELOW
        highest = feet + max(evidence.MAPPED_ABOVE, self._eye_height)
        self._map.make_room((*lower[:2], lowest), (*upper[:2], highest))
