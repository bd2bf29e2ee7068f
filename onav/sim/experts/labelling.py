"""A learner acts, and an expert says at each step what it would have done."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.experts.takeover import Takeover
from onav.sim.jobs.runtime import Devices
from onav.spec.actions import Action, Decision
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation


class Labelled(Actor):
    """Any actor as the learner, with any other as the expert that labels its steps.

    At each step, the expert acts in the learner's place with the chance `expert_probability`. With
    a `takeover`, it also acts once the learner has come to no new place for over so many steps,
    and in place of a wrong STOP. A STOP that is right is then the label too.
    """

    def __init__(
        self, learner: Actor, expert: Actor, expert_probability: float, takeover: int | None = None
    ) -> None:
        self.lanes = learner.lanes
        if not expert.takes_any_lanes:
            self.lanes = min(learner.lanes, expert.lanes)
        self.sources = {**expert.sources, **learner.sources}
        self.settings = {
            **expert.as_demonstrator,
            "noise": 0.0,
            "policy": learner.identity,
            "expert_probability": expert_probability,
            **learner.settings,
        }
        if takeover:
            self.settings = {**self.settings, "takeover": takeover}
        self._learner = learner
        self._expert = expert
        self._expert_probability = expert_probability
        self._patience = takeover
        self._takeovers: dict[int, Takeover] = {}
        self._coins: dict[int, np.random.Generator] = {}
        self._experts_sensing: dict[int, tuple[Environment, dict[Any, Any]]] = {}

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return self._learner.frames_needed(protocol) | self._expert.frames_needed(protocol)

    def prepare(self, devices: Devices) -> None:
        self._expert.prepare(devices)
        self._learner.prepare(devices)
        self.suite = self._learner.suite

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence[Actor]]:
        # Experts use the simulator while they decide, so it cannot step other lanes meanwhile.
        with self._learner.playing(), self._expert.playing():
            yield [self]

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._learner.begin(lane, environment, randomness.apart("learner"))
        self._expert.begin(lane, environment, randomness)
        self._experts_sensing[lane] = (environment, {})
        self._coins[lane] = randomness.apart("who acts").generator
        if self._patience:
            self._takeovers[lane] = Takeover(environment, self._patience)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        proposals = self._learner.decide(observations)
        shown = {lane: self._shown_to_expert(lane, observations[lane]) for lane in proposals}
        advice: Decisions = {}
        while unadvised := {lane: seen for lane, seen in shown.items() if lane not in advice}:
            advice |= self._expert.decide(unadvised)  # A policy may answer for only some lanes.
        return {lane: self._settle(lane, proposals[lane], advice[lane]) for lane in proposals}

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        self._learner.overrule(lane, action, by_noise)
        self._expert.overrule(lane, action, by_noise)

    def _shown_to_expert(self, lane: int, seen: Observation) -> Observation:
        """Add the readings of its own sensors, which may have the names of the learner's."""
        suite = self._expert.suite
        if suite is None or not suite.sensors:
            return seen
        environment, memory = self._experts_sensing[lane]
        state = replace(environment.state(seen), memory=memory)
        return replace(seen, frames=seen.frames | suite.read(state))

    def _settle(
        self, lane: int, proposal: Decision | None, advice: Decision | None
    ) -> Decision | None:
        """Choose whose action is taken, and tell the other."""
        if proposal is None or advice is None:  # An expert gives up if no action is right.
            return None
        is_experts_turn = self._coins[lane].random() < self._expert_probability
        if takeover := self._takeovers.get(lane):
            takeover.note_step()
            would_stop = proposal.action == Action.STOP
            if would_stop and takeover.may_stop:
                return Decision(Action.STOP)
            is_experts_turn |= would_stop or takeover.is_lost
        if np.array_equal(proposal.action, advice.action):
            return Decision(advice.action)
        if is_experts_turn:
            self._learner.overrule(lane, advice.action)
            return Decision(advice.action)
        self._expert.overrule(lane, proposal.action)
        return Decision(proposal.action, label=advice.action)
