"""A learner acts, and an expert says at each step what it would have done."""

from abc import abstractmethod

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.custom import ExpertScript
from onav.sim.experts.script import Script, ScriptMaker
from onav.sim.rollout import Actor
from onav.spec.actions import Action, Decision
from onav.spec.pose import wrap_angle
from onav.spec.sensors import Observation
from onav.support.fingerprints import stable_seed


class Learner(Actor):
    @abstractmethod
    def overrule(self, lane: int, action: int) -> None:
        """This action is taken in place of the one that it last decided on."""


class Recovering(Script):
    """One of onav's demonstrators, in states that it would never have got into alone."""

    def __init__(self, script: Script) -> None:
        super().__init__(script.environment, script.random)
        self._script = script

    def act(self, observation: Observation) -> int | None:
        action = self._script.act(observation)
        pose = self.environment.poses[-1]
        if action is None or action == Action.STOP or pose.is_level:
            return action
        self._script.overruled()
        return Action.LOOK_DOWN if wrap_angle(pose.tilt) > 0 else Action.LOOK_UP

    def overruled(self) -> None:
        self._script.overruled()


class LabellingActor(Actor):
    def __init__(self, learner: Learner, expert: ScriptMaker, expert_probability: float) -> None:
        """At each step, the expert acts in the learner's place with `expert_probability`."""
        self._learner, self._make_expert, self._probability = learner, expert, expert_probability
        self.lanes, self.suite = learner.lanes, learner.suite
        self._experts: dict[int, tuple[Script, np.random.Generator]] = {}

    def begin(self, lane: int, environment: Environment, seed: int) -> None:
        self._learner.begin(lane, environment, stable_seed(seed, "learner"))
        expert = self._make_expert(environment, np.random.default_rng(seed))
        expert = expert if isinstance(expert, ExpertScript) else Recovering(expert)
        self._experts[lane] = (expert, np.random.default_rng(stable_seed(seed, "who acts")))

    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        decisions: dict[int, Decision | None] = {}
        for lane, proposed in self._learner.decide(observations).items():
            expert, coin = self._experts[lane]
            label = expert.act(observations[lane])
            assert proposed is not None
            if label is None:  # The goal cannot be reached, so no action is right.
                decisions[lane] = None
            elif coin.random() < self._probability or proposed.action == label:
                self._learner.overrule(lane, label)
                decisions[lane] = Decision(label)
            else:
                expert.overruled()
                decisions[lane] = Decision(proposed.action, label)
        return decisions
