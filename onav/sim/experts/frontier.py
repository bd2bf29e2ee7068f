"""A demonstrator that searches: it walks to places it has not seen until it sees the goal.

The search uses depth, its own odometry and its own actions, and recognises the goal by its pixels.
Only where it would stop is the simulator asked, since view points cannot be seen.
"""

import math

import numpy as np

from onav.mapping.grid import Place, bearing_of
from onav.sim.environment import Environment
from onav.sim.experts.explorer import Explorer
from onav.sim.experts.paths import ShortestPath, turn_by, would_succeed
from onav.sim.experts.script import Script
from onav.spec.actions import Action
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, is_in_view, pixels_of
from onav.support.errors import OnavError

_STOP_RANGE = 0.85
"""View points reach 1 m from an object, so this leaves a learner room for error."""
_MOST_STEPS_FOR_ROOM = 40
"""After so many steps by the goal with too little room to stop, it stops all the same."""
_MOST_STEPS_BY_GOAL = 12
"""After so many steps by the goal without seeing it, a wall must be between them."""


class ObjectSearch(Explorer):
    """Stops where the goal looks near enough. It never asks the simulator where anything is."""

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return frozenset({protocol.aligned_depth, "semantic"})

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._goal_ids = environment.goal_ids
        if not self._goal_ids:
            raise _without_annotations(environment)
        self._nearest_goal_point: Place | None = None
        self._steps_by_goal = 0
        self._steps_for_room = 0

    def overruled(self) -> None:
        super().overruled()
        self._steps_by_goal = 0
        self._steps_for_room = 0

    def act(self, observation: Observation) -> int:
        is_in_range = self._look(observation) < _STOP_RANGE
        is_hemmed_in = not self._map.has_room_to_stop() and (is_in_range or self._map.is_by_goal())
        if is_hemmed_in and self._steps_for_room < _MOST_STEPS_FOR_ROOM:
            self._steps_for_room += 1
            return self._walk()
        if is_in_range:
            return Action.STOP
        goal = self._nearest_goal_point
        if goal is not None and self._gap_to(goal) < _STOP_RANGE - 0.1:
            bearing = bearing_of((goal[0], goal[1]), self._here, self._compass)
            if abs(bearing) >= math.radians(self.protocol.turn_degrees):
                return turn_by(bearing)
            if not self._is_walled_off(observation, bearing, self._gap_to(goal)):
                return Action.STOP  # It is straight ahead, below the frame.
            self._map.wall_off()
            self._nearest_goal_point = None
        if self._map.is_by_goal():
            self._steps_by_goal += 1
        if self._steps_by_goal > _MOST_STEPS_BY_GOAL:
            self._map.wall_off()
            self._steps_by_goal = 0
        return self._walk()

    def _is_walled_off(self, observation: Observation, bearing: float, metres: float) -> bool:
        """Return True if something at the camera's height hides a place in that direction."""
        camera = self.protocol.camera
        depth = observation.frames[self.protocol.aligned_depth]
        column = int(camera.width / 2 - camera.focal_length * math.tan(bearing))
        reading = depth[camera.height // 2, min(camera.width - 1, max(0, column))]
        ahead = camera.min_depth + reading * (camera.max_depth - camera.min_depth)
        return bool(reading == 0 or ahead < metres * math.cos(bearing) - 0.05)

    def _look(self, observation: Observation) -> float:
        """Add a frame to the map. Return the distance to the goal if it is in view, else inf."""
        points, depth = self._take_in(observation)
        instances = self._projector.thin(observation.frames["semantic"])
        goal_pixels = pixels_of(self._goal_ids, instances) & (depth < 1)
        if not is_in_view(goal_pixels):
            return math.inf
        goal_points = points[goal_pixels]
        self._map.add_goal(goal_points)
        nearest = self._nearest_of(goal_points)
        gap = self._gap_to(nearest)
        known = self._nearest_goal_point
        if known is None or gap < self._gap_to(known):
            self._nearest_goal_point = nearest
        return gap

    def _nearest_of(self, points: np.ndarray) -> Place:
        """Return the nearest of `points` [N, 3] on the plan. Those of this floor come first."""
        forward, right, height = points.T
        lowest, highest = self._map.heights_of_this_floor()
        gaps = np.hypot(forward - self._here[0], right - self._here[1])
        gaps[(height <= lowest) | (height >= highest)] = math.inf
        return tuple(points[gaps.argmin()].tolist())

    def _gap_to(self, point: Place) -> float:
        """Return how far a point is on the plan, or inf if it is on another floor."""
        lowest, highest = self._map.heights_of_this_floor()
        if not lowest < point[2] < highest:
            return math.inf
        return math.dist(point[:2], self._here)


def _without_annotations(environment: Environment) -> OnavError:
    episode = environment.episode
    if environment.simulator.has_semantics:
        lack = (
            f"no {episode.goal.category} in the episodes of {episode.scene_id} has an "
            "object_id that is or ends in its instance's number."
        )
    else:
        lack = f"{episode.scene_id} has none. Put the scene's semantic files beside it."
    return OnavError(f"The frontier demonstrator recognises goals by their annotations, and {lack}")


class Frontier(Script):
    """Searches, and takes the shortest path from any place where the search would stop in vain.

    A goal can be in plain reach from a place that is no view point, such as a doorway.
    """

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return ObjectSearch.frames_needed(protocol)

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._script: Script = ObjectSearch(environment, random)

    def act(self, observation: Observation) -> int | None:
        action = self._script.act(observation)
        if action == Action.STOP and not would_succeed(self.environment):
            self._script = ShortestPath(self.environment, self.random)
            return self._script.act(observation)
        return action

    def overruled(self) -> None:
        self._script.overruled()
