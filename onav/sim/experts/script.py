"""Scripted agents, and playing one with or without noise."""

import math
import typing

import numpy as np

from onav.sim.environment import Environment
from onav.sim.rollout import Actor
from onav.spec.actions import BODY_ACTIONS, Action, Decision
from onav.spec.protocol import Protocol
from onav.spec.sensors import EXACT_ODOMETRY, Observation


class Script:
    """A scripted agent's state for one episode."""

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        return frozenset()

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        self.environment, self.random = environment, random
        self.protocol = environment.simulator.protocol

    def act(self, observation: Observation) -> int | None:
        raise NotImplementedError

    def overruled(self) -> None:
        """A learner did something else than `act` last returned."""


class ScriptMaker(typing.Protocol):
    """A subclass of Script is one."""

    def frames_needed(self, protocol: Protocol) -> frozenset[str]: ...

    def __call__(self, environment: Environment, random: np.random.Generator) -> Script: ...


_LINGERING = 0.65
"""With noise, how often STOP is put off. Otherwise a demonstration shows one place to stop."""
_PERSISTENCE = 0.75
"""How often a random move is repeated. Such runs end at walls, where a learner also ends up."""
_MEAN_RUN = (2 + 1 / (1 - _PERSISTENCE)) / 3


class ScriptActor(Actor):
    def __init__(self, script: ScriptMaker, noise: float = 0.0) -> None:
        """Random moves and turns replace about a share `noise` of the actions."""
        self._make_script = script
        self._chance = noise / (noise + (1 - noise) * _MEAN_RUN)  # Of starting a run.

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        self._random, self._environment = np.random.default_rng(seed), environment
        self._script = self._make_script(environment, self._random)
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
