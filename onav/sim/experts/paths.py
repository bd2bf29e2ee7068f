"""Demonstrators that ask the simulator for the way."""

import math
from collections.abc import Callable

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.script import Script
from onav.spec.actions import Action
from onav.spec.pose import Vector
from onav.spec.sensors import Observation

_TURN_COST = 0.01  # In metres. It settles ties, so that the agent does not zigzag.
_NEAREST = 0.15
_NEAR_ENOUGH = 0.35
"""A point is approached to well within the success distance, which leaves a learner room."""
_WAYPOINT_REACH = 0.4


def would_succeed(environment: Environment) -> bool:
    """Return True if a STOP here counts as a success. No demonstrator says STOP anywhere else."""
    return environment.distance() < environment.goal.success_distance


def turn_by(angle: float) -> Action:
    """Return the turn that begins one by `angle`, which is positive to the left."""
    return Action.TURN_LEFT if angle > 0 else Action.TURN_RIGHT


class ShortestPath(Script):
    """Takes the step that brings it closest to the goal. It gives up if no way leads there."""

    def act(self, observation: Observation) -> int | None:
        environment = self.environment
        goal = environment.goal
        here = goal.on_foot(environment.poses[-1].position)
        succeeds = would_succeed(environment)
        if math.isinf(here):
            return Action.STOP if succeeds else None
        near_enough = min(_NEAR_ENOUGH, max(_NEAREST, goal.success_distance / 3))
        if succeeds and (here < near_enough or not environment.episode.goal.is_point):
            return Action.STOP
        action, left = self._best_step(goal.on_foot, here)
        if succeeds and left >= here:
            return Action.STOP
        return action

    def _best_step(self, measure: Callable[[Vector], float], here: float) -> tuple[Action, float]:
        """Return the first action towards the best move, and the distance left after that move."""
        simulator = self.environment.simulator
        pose = self.environment.poses[-1]
        most_turns = round(180 / self.protocol.turn_degrees)
        best_cost = math.inf
        best_turns = 0
        left = math.inf
        for turns in sorted(range(1 - most_turns, most_turns + 1), key=abs):
            if here - self.protocol.forward_step + _TURN_COST * abs(turns) >= best_cost:
                break
            turned = pose.facing(pose.yaw + math.radians(turns * self.protocol.turn_degrees))
            ahead, collided = simulator.move(turned, Action.MOVE_FORWARD)
            distance = measure(ahead.position)
            penalty = _TURN_COST * abs(turns)
            if collided:
                penalty += self.protocol.forward_step
            if distance + penalty < best_cost:
                best_cost = distance + penalty
                best_turns = turns
                left = distance
        if best_turns == 0:
            return Action.MOVE_FORWARD, left
        return turn_by(best_turns), left


class ReferencePath(ShortestPath):
    """Passes each point of an instruction's route in turn, and then goes to the goal."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._ahead = list(environment.episode.goal.route[:-1])
        self._slot = -1 - environment.slot  # No episode's own goal has a negative slot.
        self._aim()

    def _aim(self) -> None:
        """Have the simulator measure distances to the next point of the route."""
        if self._ahead:
            self.environment.simulator.set_goal(self._slot, np.array(self._ahead[:1], np.float32))

    def _to_waypoint(self, position: Vector) -> float:
        return self.environment.simulator.distance(self._slot, position)

    def act(self, observation: Observation) -> int | None:
        while self._ahead:
            here = self._to_waypoint(self.environment.poses[-1].position)
            if _WAYPOINT_REACH < here < math.inf:
                action, left = self._best_step(self._to_waypoint, here)
                if left < here:  # Or else it is off the navmesh, and this is as near as can be.
                    return action
            del self._ahead[0]
            self._aim()
        return super().act(observation)
