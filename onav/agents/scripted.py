"""Agents that follow rules: baselines for evaluation, and demonstrators."""

import math

import numpy as np

from onav.agents.environment import Environment
from onav.agents.frontier import Frontier
from onav.agents.interface import Actor, Decision, Script
from onav.task.actions import BODY_ACTIONS, Action
from onav.task.sensors import EXACT_ODOMETRY, Observation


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
        simulator, pose, here = environment.simulator, environment.poses[-1], environment.distance()
        if here < self.protocol.success_distance or math.isinf(here):
            return Action.STOP
        most_turns = round(180 / self.protocol.turn_degrees)
        best_cost, best_turns = math.inf, 0
        for turns in sorted(range(1 - most_turns, most_turns + 1), key=abs):
            if here - self.protocol.forward_step + self._TURN_COST * abs(turns) >= best_cost:
                break
            turned = pose.facing(pose.yaw + math.radians(turns * self.protocol.turn_degrees))
            ahead, collided = simulator.move(turned, Action.MOVE_FORWARD)
            cost = simulator.distance(environment.slot, ahead.position)
            cost += self._TURN_COST * abs(turns) + self.protocol.forward_step * collided
            if cost < best_cost:
                best_cost, best_turns = cost, turns
        if best_turns == 0:
            return Action.MOVE_FORWARD
        return Action.TURN_LEFT if best_turns > 0 else Action.TURN_RIGHT


DEMONSTRATORS: dict[str, type[Script]] = {"frontier": Frontier, "shortest-path": ShortestPath}
SCRIPTS: dict[str, type[Script]] = {"random": Random, "replay": Replay, **DEMONSTRATORS}

_LINGERING = 0.65
"""With noise, how often STOP is put off. Otherwise a demonstration shows one place to stop."""
_PERSISTENCE = 0.75
"""How often a random move is repeated. Such runs end at walls, where a learner also ends up."""
_MEAN_RUN = (2 + 1 / (1 - _PERSISTENCE)) / 3


class ScriptedActor(Actor):
    def __init__(self, script: type[Script], noise: float = 0.0) -> None:
        """Random moves and turns replace about a share `noise` of the actions."""
        self._script_type = script
        self._chance = noise / (noise + (1 - noise) * _MEAN_RUN)  # Of starting a run.

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        self._random, self._environment = np.random.default_rng(seed), environment
        self._script = self._script_type(environment, self._random)
        self._is_running = False

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        intended = self._script.act(observations[0])
        if intended is None:
            return {0: None}
        taken = self._disturbed(intended) if self._chance else intended
        return {0: Decision(taken, label=None if taken == intended else intended)}

    def _disturbed(self, intended: int) -> int:
        was_running, self._is_running = self._is_running, False
        draw = self._random.random
        if intended == Action.STOP:
            return self._any_motion() if draw() < _LINGERING else intended
        if was_running and self._has_moved() and draw() < _PERSISTENCE:
            taken: int = Action.MOVE_FORWARD
        elif draw() < self._chance:
            taken = self._any_motion()
        else:
            return intended
        self._is_running = taken == Action.MOVE_FORWARD
        return taken

    def _any_motion(self) -> int:
        return BODY_ACTIONS[self._random.integers(len(BODY_ACTIONS))]

    def _has_moved(self) -> bool:
        before, now = self._environment.poses[-2:]
        return math.dist(before.position, now.position) > EXACT_ODOMETRY
