"""Scripts, which are onav's own rules for acting, and the actor that follows one."""

import numpy as np

from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.spec.actions import Action, Decision
from onav.spec.pose import wrap_angle
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation


class Script:
    """A rule for acting, with what it remembers of one episode."""

    @staticmethod
    def frames_needed(protocol: Protocol) -> frozenset[str]:
        """Return the names of the frames that `act` reads."""
        return frozenset()

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        self.environment = environment
        self.random = random
        self.protocol = environment.simulator.protocol

    def act(self, observation: Observation) -> int | None:
        """Return the next action, or None to give the episode up."""
        raise NotImplementedError

    def overruled(self) -> None:
        """Note that a learner did something else than `act` last returned."""


class ScriptActor(Actor):
    """An actor that starts a script for each episode.

    No script expects a camera that someone else has tilted, so this actor levels that first.
    """

    takes_any_lanes = True

    def __init__(self, script: type[Script], name: str = "") -> None:
        self.identity = name
        self._script_class = script
        self._scripts: dict[int, Script] = {}
        self._overruled_lanes: set[int] = set()

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return self._script_class.frames_needed(protocol)

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._scripts[lane] = self._script_class(environment, randomness.generator)
        self._overruled_lanes.discard(lane)

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        return {lane: self._decide(lane, seen) for lane, seen in observations.items()}

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        """Tell the script of a learner's action. Through noise, it keeps to its plan."""
        if not by_noise:
            self._scripts[lane].overruled()
            self._overruled_lanes.add(lane)

    def _decide(self, lane: int, observation: Observation) -> Decision | None:
        script = self._scripts[lane]
        action = script.act(observation)
        if action is None:
            return None
        pose = script.environment.poses[-1]
        if lane not in self._overruled_lanes or action == Action.STOP or pose.is_level:
            return Decision(action)
        script.overruled()
        if wrap_angle(pose.tilt) > 0:
            return Decision(Action.LOOK_DOWN)
        return Decision(Action.LOOK_UP)
