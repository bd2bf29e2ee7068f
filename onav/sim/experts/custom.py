"""`onav.Expert`, which is a demonstrator of the user's own, and the actor that asks one."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from onav.jobs.outputs import code_sources
from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.spec.actions import Action, Decision, action_code
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, State, explained
from onav.support.components import build, code_of, with_defaults
from onav.support.errors import OnavError
from onav.tasks.task import task_of


class Expert:
    """An expert says what to do at each step. It demonstrates, or labels what a policy does.

    A subclass lists in `needs` the frames that it reads, and defines `act`. One is made for each
    episode. Its options are keyword-only arguments.

    Args:
        protocol: The body, the cameras and the rules.
        random: This episode's generator. With no other randomness, a recording can be repeated.
    """

    needs: tuple[str, ...] = ()

    def __init__(self, protocol: Protocol, random: np.random.Generator) -> None:
        self.protocol = protocol
        self.random = random

    def act(self, state: State, previous_action: int | None) -> int | str:
        """Return the best action now, by its name or its number.

        Args:
            state: What is known before this step.
            previous_action: The action that was last taken, which need not be the expert's.
        """
        raise NotImplementedError


class ExpertActor(Actor):
    """An actor that makes an `Expert` for each episode, from its class path and options."""

    takes_any_lanes = True

    def __init__(self, component: Mapping[str, Any], protocol: Protocol) -> None:
        self.identity = with_defaults(component, Expert)
        self.sources = code_sources(code_of([self.identity]))
        self._actions = task_of(protocol).actions
        self._episodes: dict[int, tuple[Expert, Environment]] = {}
        self._frames = build(self.identity, Expert, protocol, np.random.default_rng(0)).needs
        for frame in self._frames:
            protocol.source_of(frame)  # It refuses a frame that no camera gives.

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return frozenset(self._frames)

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        protocol = environment.simulator.protocol
        expert = build(self.identity, Expert, protocol, randomness.generator)
        self._episodes[lane] = (expert, environment)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        return {lane: Decision(self._ask(lane, seen)) for lane, seen in observations.items()}

    def _ask(self, lane: int, observation: Observation) -> int:
        expert, environment = self._episodes[lane]
        state = environment.state(observation)
        previous_action = environment.actions[-1] if environment.actions else None
        try:
            answer = expert.act(state, previous_action)
            action = action_among(self._actions, answer)
            if action is None:
                names = ", ".join(Action(each).name for each in self._actions)
                raise OnavError(f"act returned {answer!r}. Return one of {names}, or its number")
        except OnavError as error:
            raise OnavError(explained(type(expert).__name__, state, error)) from None
        return action


def action_among(actions: Collection[Action], answer: Any) -> int | None:
    """Return the one of `actions` that a user's code means by `answer`, or else None."""
    try:
        code = action_code(answer)
    except (ValueError, TypeError):
        return None
    return code if code in actions else None
