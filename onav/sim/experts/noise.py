"""Random moves in place of some of an actor's, each labelled with what the actor intended."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from onav.sim.actor import Actor, ActorWrapper, Decisions, Randomness
from onav.sim.environment import Environment
from onav.spec.actions import BODY_ACTIONS, Action, Decision
from onav.spec.sensors import EXACT_ODOMETRY, Observation

_LINGERING = 0.65
"""The chance that a STOP is put off. Otherwise a demonstration would show one place to stop."""
_PERSISTENCE = 0.75
"""The chance that a random move is repeated. Such runs end at walls, as a learner's do."""
_MEAN_RUN = (2 + 1 / (1 - _PERSISTENCE)) / 3


class Noisy(ActorWrapper):
    """Any actor, with random moves and turns in place of about a `share` of its actions."""

    def __init__(self, actor: Actor, share: float) -> None:
        super().__init__(actor)
        self.settings = {**actor.as_demonstrator, "noise": share, **actor.settings}
        self._chance_of_a_run = share / (share + (1 - share) * _MEAN_RUN)
        self._noise: dict[int, _Noise] = {}

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence[Actor]]:
        with self._actor.playing():
            yield [self]

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._actor.begin(lane, environment, randomness)
        self._noise[lane] = _Noise(environment, randomness.generator, self._chance_of_a_run)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        decisions = self._actor.decide(observations)
        if not self._chance_of_a_run:
            return decisions
        for lane, intended in decisions.items():
            if intended is None:
                continue
            taken = self._noise[lane].disturb(intended.action)
            if taken != intended.action:
                self._actor.overrule(lane, taken, by_noise=True)
                decisions[lane] = Decision(taken, label=intended.action)
        return decisions

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        self._actor.overrule(lane, action, by_noise)


class _Noise:
    """The noise of one episode."""

    def __init__(
        self, environment: Environment, random: np.random.Generator, chance_of_a_run: float
    ) -> None:
        self._environment = environment
        self._random = random
        self._chance_of_a_run = chance_of_a_run
        self._is_running = False

    def disturb(self, intended: int) -> int:
        """Return the action to take, which is mostly the intended one."""
        was_running = self._is_running
        self._is_running = False
        if intended == Action.STOP:
            if self._random.random() < _LINGERING:
                return self._any_motion()
            return intended

        if was_running and self._has_moved() and self._random.random() < _PERSISTENCE:
            taken: int = Action.MOVE_FORWARD
        elif self._random.random() < self._chance_of_a_run:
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
