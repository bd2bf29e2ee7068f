"""What the searching demonstrators share: they map what they see, and walk on that map."""

import math
from collections import Counter

import numpy as np

from onav.mapping.grid import Place, Point, ahead, bearing_of
from onav.mapping.projection import Projector
from onav.mapping.seen_map import SeenMap
from onav.sim.environment import Environment
from onav.sim.experts.paths import turn_by
from onav.sim.experts.script import Script
from onav.spec.actions import BODY_ACTIONS, Action
from onav.spec.pose import wrap_angle
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation

_TURN_RELUCTANCE = 0.3
_MOST_VISITS = 4
_SPOT = 0.5
"""An agent that stays within so many metres of one place is on the same spot."""
_MOST_STEPS_ON_A_SPOT = 16
_STEPS_BETWEEN_TRIES = 5


class Explorer(Script):
    """A demonstrator that knows only its depth frames, its odometry and its own actions.

    A subclass calls `_take_in` at each step, and `_walk` for as long as it has to search.
    """

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return frozenset({protocol.aligned_depth})

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._own_actions = environment.discrete_actions
        self._actions_followed = 0
        self._looks = 0
        self._projector = Projector(self.protocol.camera)
        self._map = SeenMap(self.protocol, environment.simulator.is_flat)
        self._here: Point = (0.0, 0.0)
        self._feet = 0.0
        self._compass = 0.0
        self._blocked_headings: list[float] = []
        self._visits: Counter[tuple[Place, int]] = Counter()
        self._spot: Point = (0.0, 0.0)
        self._steps_on_spot = 0
        turn = math.radians(self.protocol.turn_degrees)
        most_turns = round(math.pi / turn)
        self._turns = [turn * count for count in range(1 - most_turns, most_turns + 1)]

    def overruled(self) -> None:
        """Forget having gone in circles, so that a learner that did still gets the best advice."""
        self._visits.clear()
        self._steps_on_spot = 0

    def _take_in(self, observation: Observation) -> tuple[np.ndarray, np.ndarray]:
        """Add a step to the map. Return the frame's points [h, w, 3] and its depth [h, w]."""
        moved = math.dist(observation.gps, self._here)
        self._here = observation.gps
        self._compass = observation.compass
        depth = self._projector.thin(observation.frames[self.protocol.aligned_depth])
        tilt = self._follow_tilt()
        self._feet = observation.height
        points = self._projector.points(depth, self._here, self._compass, tilt, self._feet)
        self._map.move_to((*self._here, self._feet))
        self._feel(moved)
        self._map.add_view(points, depth, is_level=abs(tilt) < 1e-6)
        return points, depth

    def _follow_tilt(self) -> float:
        """Return the cameras' tilt, after the actions that were taken since the last call."""
        new_actions = self._own_actions[self._actions_followed :]
        self._actions_followed = len(self._own_actions)
        self._looks += new_actions.count(Action.LOOK_UP) - new_actions.count(Action.LOOK_DOWN)
        return wrap_angle(self._looks * math.radians(self.protocol.tilt_degrees))

    def _feel(self, moved: float) -> None:
        """Map an obstacle that the camera missed, if a step forward was blocked."""
        if moved > 0.01:
            self._blocked_headings.clear()
        if self._own_actions[-1:] == [Action.MOVE_FORWARD] and moved < 0.01:
            self._blocked_headings.append(self._compass)
            if len(self._blocked_headings) > 2 or not self._map.explains_collision():
                self._map.add_collision(self._compass)

    def _walk(self) -> int:
        """Head for the goal on the map if a way may lead there, and else for an unseen place."""
        if self._is_going_in_circles():
            return int(self.random.choice(BODY_ACTIONS))
        waypoint = self._map.way_to_goal()
        if waypoint is None:
            waypoint = self._map.way_to_unseen(self._compass)
        if waypoint is None and self._map.take_risks():
            return self._walk()
        if waypoint is None:
            self._map.forget_sight()  # The goal was overlooked, so look everywhere again.
            return Action.TURN_LEFT
        if self._is_stuck() and math.dist(self._here, waypoint) < _SPOT:
            self._map.give_up_on(waypoint)
        return self._steer(bearing_of(waypoint, self._here, self._compass))

    def _is_stuck(self) -> bool:
        """Count a step, and return True now and then once too many were on one spot.

        Walls that are too near for the depth camera leave gaps on the map that do not exist.
        """
        if math.dist(self._here, self._spot) > _SPOT:
            self._spot = self._here
            self._steps_on_spot = 0
        self._steps_on_spot += 1
        if self._steps_on_spot < _MOST_STEPS_ON_A_SPOT:
            return False
        self._steps_on_spot -= _STEPS_BETWEEN_TRIES
        return True

    def _is_going_in_circles(self) -> bool:
        """Count a visit to this pose, and return True if there were too many.

        Two unseen places can each look the better one from the way to the other.
        """
        place = (round(self._here[0], 1), round(self._here[1], 1), round(self._feet, 0))
        heading = round(math.degrees(self._compass)) % 360
        self._visits[place, heading] += 1
        return self._visits[place, heading] > _MOST_VISITS

    def _steer(self, bearing: float) -> int:
        """Return the first action towards the clear heading that is nearest to `bearing`."""

        def regret(turn: float) -> float:
            return abs(math.remainder(bearing - turn, math.tau)) + _TURN_RELUCTANCE * abs(turn)

        for turn in sorted(self._turns, key=regret):
            heading = self._compass + turn
            tried = any(abs(wrap_angle(heading - other)) < 0.01 for other in self._blocked_headings)
            step = ahead(self._here, heading, self.protocol.forward_step)
            if tried or not self._map.is_clear(step):
                continue
            if turn == 0:
                return Action.MOVE_FORWARD
            return turn_by(turn)
        return int(self.random.choice((Action.MOVE_FORWARD, Action.TURN_LEFT)))
