"""Carrying out what an actor wants by the actions of the protocol, whichever form either has."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from onav.sim.actor import Actor, Decisions, Randomness
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.sim.steering import Commands, commands_for
from onav.spec.actions import Decision
from onav.spec.motions import Waypoints
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation


class Following(Actor):
    """Any actor, which is asked again only once its last decision has been carried out.

    The follower reads GPS and compass, and nothing else of the scene.
    """

    def __init__(self, actor: Actor, protocol: Protocol) -> None:
        self.lanes = actor.lanes
        self.identity = actor.identity
        self.settings = actor.settings
        self.sources = actor.sources
        self.suite = actor.suite
        self._actor = actor
        self._protocol = protocol
        self._poses: dict[int, np.ndarray] = {}
        self._commands: dict[int, Commands] = {}

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return self._actor.frames_needed(protocol)

    def prepare(self, devices: Devices) -> None:
        self._actor.prepare(devices)
        self.suite = self._actor.suite

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence[Actor]]:
        with self._actor.playing(overlap) as actors:
            yield [Following(actor, self._protocol) for actor in actors]

    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        self._actor.begin(lane, environment, randomness)
        self._poses[lane] = np.zeros(3)
        self._commands[lane] = iter(())

    def decide(self, observations: dict[int, Observation]) -> Decisions:
        """Lanes that have arrived wait for the others, so that the actor decides for all."""
        underway: Decisions = {}
        for lane, seen in observations.items():
            self._update_pose(lane, seen)
            command = next(self._commands[lane], None)
            if command is not None:
                underway[lane] = Decision(command)
        if underway:
            return underway
        decisions = self._actor.decide(observations)
        return {
            lane: each and self._begin_following(lane, each) for lane, each in decisions.items()
        }

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:
        self._commands[lane] = iter(())
        self._actor.overrule(lane, action, by_noise)

    def _update_pose(self, lane: int, seen: Observation) -> None:
        """Write the pose in place, since the lane's commands read it. Its heading never wraps."""
        pose = self._poses[lane]
        forward, right = seen.gps
        pose[:2] = (forward, -right)
        pose[2] += math.remainder(seen.compass - pose[2], math.tau)

    def _begin_following(self, lane: int, decision: Decision) -> Decision:
        wanted = decision.action
        self._commands[lane] = commands_for(wanted, self._poses[lane], self._protocol)
        path = wanted.path if isinstance(wanted, Waypoints) else None
        return decision._replace(action=next(self._commands[lane]), waypoints=path)
