"""A demonstrator that searches: it walks to places it has not seen until it sees the goal.

It uses depth, GPS, the compass and its own actions, and recognises the goal by its pixels.
It never asks the simulator where anything is.
"""

import math
from collections import Counter

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.script import Script
from onav.sim.experts.seen_map import SeenMap
from onav.spec.actions import BODY_ACTIONS, Action
from onav.spec.grid import Point
from onav.spec.grid_search import bearing_of
from onav.spec.pose import wrap_angle
from onav.spec.projection import Projector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, is_in_view, pixels_of
from onav.support.errors import OnavError

_STOP_RANGE = 0.85
"""View points reach 1 m from an object, so this leaves a learner room for error."""
_TURN_RELUCTANCE = 0.3
_MOST_VISITS = 4
_MOST_STEPS_BY_GOAL = 12
"""Without seeing it. After so many, a wall must be between them."""


class Explorer(Script):
    """Maps what it sees, and walks on that map."""

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return frozenset({protocol.aligned_depth})

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._own_actions = environment.actions
        self._projector = Projector(self.protocol.camera)
        self._map = SeenMap(self.protocol.body.radius)
        self._last_place: Point = (0.0, 0.0)
        self._blocked_headings: list[float] = []
        self._visits: Counter[tuple[float, float, int]] = Counter()
        turn = math.radians(self.protocol.turn_degrees)
        self._turns = turn * np.arange(1 - round(math.pi / turn), round(math.pi / turn) + 1)
        self._reluctance = _TURN_RELUCTANCE * np.abs(self._turns)

    def _map_view(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Add a frame to the map. Returns its points [h, w, 3] and its depth [h, w]."""
        depth = self._projector.thin(observation.frames[self.protocol.aligned_depth])
        looks = self._own_actions.count(Action.LOOK_UP) - self._own_actions.count(Action.LOOK_DOWN)
        tilt = wrap_angle(looks * math.radians(self.protocol.tilt_degrees))
        points = self._projector.points(depth, observation.gps, observation.compass, tilt)
        self._map.add_obstacles(points, depth, self.protocol.body.height)
        if abs(tilt) < 1e-6:  # Only then does the middle row show how far the floor is free.
            self._map.add_sight(observation.gps, points)
        return points, depth

    def _walk(self, here: Point, compass: float, knows_goal: bool) -> int:
        """To the goal on the map if a way may lead there, and else to a place it has not seen."""
        if self._is_going_in_circles(here, compass):
            return int(self.random.choice(BODY_ACTIONS))
        waypoint = self._map.next_waypoint(here, compass, to_goal=True) if knows_goal else None
        waypoint = waypoint or self._map.next_waypoint(here, compass, to_goal=False)
        if waypoint is None and self._map.take_risks():
            return self._walk(here, compass, knows_goal)
        if waypoint is None:
            self._map.forget_sight()  # The goal was overlooked, so look everywhere again.
            return Action.TURN_LEFT
        return self._steer(here, compass, bearing_of(waypoint, here, compass))

    def _is_going_in_circles(self, here: Point, compass: float) -> bool:
        """Two unseen places can each look the better one from the way to the other."""
        pose = (round(here[0], 1), round(here[1], 1), round(math.degrees(compass)) % 360)
        self._visits[pose] += 1
        return self._visits[pose] > _MOST_VISITS

    def overruled(self) -> None:
        """A learner that goes in circles against advice must still get the best advice."""
        self._visits.clear()

    def _feel(self, here: Point, compass: float) -> None:
        """A step that fell short shows an obstacle that the camera missed."""
        moved, self._last_place = math.dist(here, self._last_place), here
        if moved > 0.01:
            self._blocked_headings.clear()
        if self._own_actions[-1:] == [Action.MOVE_FORWARD] and moved < 0.01:
            self._blocked_headings.append(compass)
            if len(self._blocked_headings) > 2 or not self._map.explains_collision(here):
                self._map.add_obstacle(_ahead(here, compass, self.protocol.body.radius + 0.1))

    def _steer(self, here: Point, compass: float, bearing: float) -> int:
        regrets = np.arccos(np.cos(bearing - self._turns)) + self._reluctance
        for turn in self._turns[regrets.argsort()].tolist():
            heading = compass + turn
            tried = any(abs(wrap_angle(heading - other)) < 0.01 for other in self._blocked_headings)
            step = _ahead(here, heading, self.protocol.forward_step)
            if not tried and self._map.is_clear(here, step):
                return turn_by(turn) if turn else Action.MOVE_FORWARD
        return int(self.random.choice((Action.MOVE_FORWARD, Action.TURN_LEFT)))


class Frontier(Explorer):
    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return frozenset({protocol.aligned_depth, "semantic"})

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        episode, self._goal_ids = environment.episode, environment.goal_ids
        if not self._goal_ids:
            lack = (
                f"no {episode.goal.category} in the episodes of {episode.scene_id} has an "
                "object_id that is or ends in its instance's number."
                if environment.simulator.has_semantics
                else f"{episode.scene_id} has none. Put the scene's semantic files beside it."
            )
            raise OnavError(
                f"The frontier demonstrator recognises goals by their annotations, and {lack}"
            )
        self._nearest_goal_point: Point | None = None
        self._knows_goal, self._steps_by_goal = False, 0

    def overruled(self) -> None:
        super().overruled()
        self._steps_by_goal = 0

    def act(self, observation: Observation) -> int:
        here, compass = observation.gps, observation.compass
        self._feel(here, compass)
        if self._look(observation) < _STOP_RANGE:
            return Action.STOP
        goal = self._nearest_goal_point
        if goal is not None and math.dist(here, goal) < _STOP_RANGE - 0.1:
            bearing = bearing_of(goal, here, compass)
            if abs(bearing) >= math.radians(self.protocol.turn_degrees):
                return turn_by(bearing)
            if not self._is_walled_off(observation, bearing, math.dist(here, goal)):
                return Action.STOP  # It is straight ahead, below the frame.
            self._map.wall_off(here)
            self._nearest_goal_point = None
        self._steps_by_goal += self._map.is_by_goal(here)
        if self._steps_by_goal > _MOST_STEPS_BY_GOAL:
            self._map.wall_off(here)
            self._steps_by_goal = 0
        return self._walk(here, compass, knows_goal=self._knows_goal)

    def _is_walled_off(self, observation: Observation, bearing: float, metres: float) -> bool:
        """Whether something at the camera's height stands before a place in that direction."""
        camera, depth = self.protocol.camera, observation.frames[self.protocol.aligned_depth]
        column = int(camera.width / 2 - camera.focal_length * math.tan(bearing))
        reading = depth[camera.height // 2, min(camera.width - 1, max(0, column))]
        ahead = camera.min_depth + reading * (camera.max_depth - camera.min_depth)
        return bool(reading == 0 or ahead < metres * math.cos(bearing) - 0.05)

    def _look(self, observation: Observation) -> float:
        """Add a frame to the map. Returns the distance to the goal if it is in view, else inf."""
        here, (points, depth) = observation.gps, self._map_view(observation)
        goal_pixels = pixels_of(
            self._goal_ids, self._projector.thin(observation.frames["semantic"])
        )
        if not is_in_view(goal_pixels) or not is_in_view(goal_pixels := goal_pixels & (depth < 1)):
            return math.inf
        self._map.add_goal(points, goal_pixels)
        goal_points, self._knows_goal = points[goal_pixels], True
        gaps = np.hypot(goal_points[:, 0] - here[0], goal_points[:, 1] - here[1])
        known = self._nearest_goal_point
        if known is None or gaps.min() < math.dist(here, known):
            forward, right, _ = goal_points[gaps.argmin()]
            self._nearest_goal_point = (forward, right)
        return float(gaps.min())


def _ahead(here: Point, heading: float, metres: float) -> Point:
    return (here[0] + metres * math.cos(heading), here[1] - metres * math.sin(heading))


def turn_by(angle: float) -> Action:
    return Action.TURN_LEFT if angle > 0 else Action.TURN_RIGHT
