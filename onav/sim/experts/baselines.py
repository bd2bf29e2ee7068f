"""Agents that follow rules: baselines for evaluation, and demonstrators."""

import math

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.frontier import Frontier
from onav.sim.experts.script import Script
from onav.spec.actions import Action
from onav.spec.sensors import Observation


class Random(Script):
    """Mostly walks, and stops rarely enough to get somewhere first."""

    def act(self, observation: Observation) -> int:
        return int(self.random.choice(4, p=(0.02, 0.5, 0.24, 0.24)))


class Replay(Script):
    """Plays the episode's own demonstration, skipping actions that ObjectNav does not have."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        shown = environment.episode.demonstration
        self._actions = iter([] if shown is None else shown.actions[shown.actions >= 0].tolist())

    def act(self, observation: Observation) -> int | None:
        return next(self._actions, None)


class ShortestPath(Script):
    """Asks the simulator which step would bring it closest to the goal."""

    _TURN_COST = 0.01  # In metres. It settles ties, so that the agent does not zigzag.

    def act(self, observation: Observation) -> int:
        environment = self.environment
        simulator, pose, goal = environment.simulator, environment.poses[-1], environment.goal
        here = goal.on_foot(pose.position)
        if environment.distance() < goal.success_distance or math.isinf(here):
            return Action.STOP
        most_turns = round(180 / self.protocol.turn_degrees)
        best_cost, best_turns = math.inf, 0
        for turns in sorted(range(1 - most_turns, most_turns + 1), key=abs):
            if here - self.protocol.forward_step + self._TURN_COST * abs(turns) >= best_cost:
                break
            turned = pose.facing(pose.yaw + math.radians(turns * self.protocol.turn_degrees))
            ahead, collided = simulator.move(turned, Action.MOVE_FORWARD)
            cost = goal.on_foot(ahead.position)
            cost += self._TURN_COST * abs(turns) + self.protocol.forward_step * collided
            if cost < best_cost:
                best_cost, best_turns = cost, turns
        if best_turns == 0:
            return Action.MOVE_FORWARD
        return Action.TURN_LEFT if best_turns > 0 else Action.TURN_RIGHT


DEMONSTRATORS: dict[str, type[Script]] = {"frontier": Frontier, "shortest-path": ShortestPath}
SCRIPTS: dict[str, type[Script]] = {"random": Random, "replay": Replay, **DEMONSTRATORS}
