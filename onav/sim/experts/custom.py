"""`onav.Expert`: a demonstrator of the user's own."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.script import Script
from onav.spec.actions import Action, action_code
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, State, explained
from onav.support.components import build, code_of, with_defaults
from onav.support.errors import OnavError
from onav.tasks.task import task_of


class Expert:
    """Says what to do at each step. It demonstrates, or labels what a policy does.

    A subclass lists in `needs` the frames that it reads, and defines `act`. One is made for each
    episode. Its options are keyword-only arguments.

    Args:
        protocol: The body, the cameras and the rules.
        random: This episode's generator. With no other randomness, a recording can be repeated.
    """

    needs: tuple[str, ...] = ()

    def __init__(self, protocol: Protocol, random: np.random.Generator) -> None:
        self.protocol, self.random = protocol, random

    def act(self, state: State, previous_action: int | None) -> int | str:
        """The best action now, by its name or number.

        Args:
            state: What is known before this step.
            previous_action: What the agent last did, which need not be what this returned.
        """
        raise NotImplementedError


class CustomExpert:
    """Makes the script of each episode from an Expert's class path and options."""

    def __init__(self, component: Mapping[str, Any]) -> None:
        self.component = with_defaults(component, Expert)
        self.code = code_of([self.component])

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        needs = build(self.component, Expert, protocol, np.random.default_rng(0)).needs
        for frame in needs:
            protocol.source_of(frame)
        return frozenset(needs)

    def __call__(self, environment: Environment, random: np.random.Generator) -> Script:
        expert = build(self.component, Expert, environment.simulator.protocol, random)
        return ExpertScript(environment, random, expert)


class ExpertScript(Script):
    def __init__(
        self, environment: Environment, random: np.random.Generator, expert: Expert
    ) -> None:
        super().__init__(environment, random)
        self._expert, self._actions = expert, task_of(self.protocol).actions

    def act(self, observation: Observation) -> int:
        state, taken = self.environment.state(observation), self.environment.actions
        try:
            answer = self._expert.act(state, taken[-1] if taken else None)
            return self._checked(answer)
        except OnavError as error:
            raise OnavError(explained(type(self._expert).__name__, state, error)) from None

    def _checked(self, answer: Any) -> int:
        try:
            code = action_code(answer)
        except (ValueError, TypeError):
            code = -1
        if code not in self._actions:
            names = ", ".join(Action(action).name for action in self._actions)
            raise OnavError(f"act returned {answer!r}. Return one of {names}, or its number")
        return code
