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
_NEAREST, _NEAR_ENOUGH = 0.15, 0.35
"""A point is approached to well within the success distance, which leaves a learner room."""
_WAYPOINT_REACH = 0.4


def would_succeed(environment: Environment) -> bool:
    """Return True if a STOP here counts as a success. No demonstrator says STOP anywhere else."""
    return environment.distance() < environment.goal.success_distance


class ShortestPath(Script):
    """Takes the step that brings it closest to the goal. It gives up if no way leads there."""

    def act(self, observation: Observation) -> int | None:
        environment = self.environment
        goal, position = environment.goal, environment.poses[-1].position
        here = goal.on_foot(position)
        succeeds = would_succeed(environment)
        if math.isinf(here):
            return Action.STOP if succeeds else None
        near_enough = min(_NEAR_ENOUGH, max(_NEAREST, goal.success_distance / 3))
        if succeeds and (here < near_enough or not environment.episode.goal.is_point):
            return Action.STOP
        action, left = self._best_step(goal.on_foot, here)
        return Action.STOP if succeeds and left >= here else action

    def _best_step(self, measure: Callable[[Vector], float], here: float) -> tuple[Action, float]:
        """With the distance that is left after the move that it leads to."""
        simulator, pose = self.environment.simulator, self.environment.poses[-1]
        most_turns = round(180 / self.protocol.turn_degrees)
        best_cost, best_turns, left = math.inf, 0, math.inf
        for turns in sorted(range(1 - most_turns, most_turns + 1), key=abs):
            if here - self.protocol.forward_step + _TURN_COST * abs(turns) >= best_cost:
                break
            turned = pose.facing(pose.yaw + math.radians(turns * self.protocol.turn_degrees))
            ahead, collided = simulator.move(turned, Action.MOVE_FORWARD)
            distance = measure(ahead.position)
            cost = distance + (_TURN_COST * abs(turns) + self.protocol.forward_step * collided)
            if cost < best_cost:
                best_cost, best_turns, left = cost, turns, distance
        if best_turns == 0:
            return Action.MOVE_FORWARD, left
        return (Action.TURN_LEFT if best_turns > 0 else Action.TURN_RIGHT), left


class ReferencePath(ShortestPath):
    """Passes each point of an instruction's route in turn, and then goes to the goal."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        self._ahead, self._slot = list(environment.episode.goal.route[:-1]), -1 - environment.slot
        self._aim()

    def _aim(self) -> None:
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
