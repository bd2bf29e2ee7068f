"""Carrying out what an actor wants by the actions of the protocol, whichever form either has."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from onav.sim.actor import Actor, ActorWrapper, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.steering import Commands, Steering
from onav.spec.actions import Decision
from onav.spec.motions import Velocity, Waypoints
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation


class Following(ActorWrapper):
    """Any actor, which is asked again only once its last decision has been carried out."""

    def __init__(self, actor: Actor, protocol: Protocol) -> None:
        super().__init__(actor)
        self.identity = actor.identity
        self.settings = actor.settings
        self.suite = actor.suite
        self._protocol = protocol
        self._steerings: dict[int, Steering] = {}
        self._environments: dict[int, Environment] = {}
        self._commands: dict[int, Commands] = {}

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence[Actor]]:
        with self._actor.playing(overlap) as actors:
            yield [Following(actor, self._protocol) for actor in actors]

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._actor.begin(lane, environment, randomness)
        self._environments[lane] = environment
        self._steerings[lane] = Steering(self._protocol)
        self._commands[lane] = iter(())

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        """Lanes that have arrived wait for the others, so that the actor decides for all."""
        underway: Decisions = {}
        for lane, seen in observations.items():
            self._steerings[lane].locate(seen.gps, seen.compass)
            command = next(self._commands[lane], None)
            if command is not None:
                underway[lane] = Decision(self._reported(lane, command))
        if underway:
            return underway
        decisions = self._actor.decide(observations)
        return {
            lane: each and self._begin_following(lane, each) for lane, each in decisions.items()
        }

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        self._commands[lane] = iter(())
        self._actor.overrule(lane, action, by_noise)

    def _begin_following(self, lane: int, decision: Decision) -> Decision:
        wanted = decision.action
        self._commands[lane] = self._steerings[lane].commands_for(wanted)
        command = next(self._commands[lane])
        if isinstance(wanted, Waypoints):
            return Decision(self._reported(lane, command), waypoints=wanted.path)
        if isinstance(command, Velocity) and not isinstance(wanted, Velocity):
            self._environments[lane].discrete_actions.append(wanted)
        return decision._replace(action=command)

    def _reported(self, lane: int, command: int | Velocity) -> int | Velocity:
        """Tell the actor of a discrete action that is taken for its waypoints."""
        if not isinstance(command, Velocity):
            self._actor.overrule(lane, command, by_noise=True)
        return command
