"""The one interface of all that acts: scripts, users' agents and experts, and trained policies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from onav.sim.environment import Environment
from onav.sim.jobs.runtime import Devices
from onav.spec.actions import Decision
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation, SensorSuite
from onav.support.fingerprints import stable_seed

Decisions = dict[int, Decision | None]
"""A decision for each lane. None ends the lane's episode without a STOP."""


class Randomness:
    """The randomness of one episode. Actors that are given the same one draw from it in turn."""

    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.generator = np.random.default_rng(seed)

    def apart(self, purpose: str) -> "Randomness":
        """Return randomness that does not depend on what is drawn from this one."""
        return Randomness(stable_seed(self.seed, purpose))


class Actor(ABC):
    """An actor plays one episode in each of its lanes, and `rollout` drives it.

    A command makes and checks it, and pickles it to its workers. A worker calls `prepare` once, and
    enters `playing` for each unit of work.
    """

    lanes = 1
    """The number of episodes that it plays at once."""
    takes_any_lanes = False
    """This is True if it can just as well follow another actor's lanes, however many they are."""

    is_trained = False
    """This is True for a policy, and False for a script or a class of the user's."""
    identity: Any = None
    """A name, a class with its options, or a fingerprint. Results store it."""
    settings: Mapping[str, Any] = {}
    """The other settings that decide its actions, as a recording stores them."""
    sources: Mapping[str, str] = {}
    """The digests of the code and the files that decide its actions."""

    suite: SensorSuite | None = None
    """The sensors whose readings it is given beside its frames. `prepare` may set them."""

    @property
    def as_demonstrator(self) -> dict[str, Any]:
        """Return the setting by which a recording says that its labels are this actor's."""
        name = "demonstrating_policy" if self.is_trained else "scripted_demonstrator"
        return {name: self.identity}

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        """Return the names of the frames that it and its sensors read."""
        return frozenset()

    def prepare(self, devices: Devices) -> None:  # noqa: B027
        """Load whatever is too large to pickle."""

    @contextmanager
    def playing(self, overlap: bool = False) -> Iterator[Sequence["Actor"]]:
        """Get ready for a unit of work, and yield the actors to give to `rollout`.

        That is this actor alone. With `overlap` it may be two that each have half of the lanes, so
        that one decides while the simulator steps the other's episodes.
        """
        yield [self]

    @abstractmethod
    def begin(self, lane: int, environment: Environment, randomness: Randomness) -> None:
        """Begin an episode in a lane."""

    @abstractmethod
    def decide(self, observations: dict[int, Observation]) -> Decisions:
        """Return a decision for at least one lane. The others wait, and are asked again."""

    def overrule(self, lane: int, action: int, by_noise: bool = False) -> None:  # noqa: B027
        """Note that `action` is taken in place of the lane's last decision."""


class ActorWrapper(Actor):
    """An actor that changes another's decisions, and has that one's lanes and sensors."""

    def __init__(self, actor: Actor) -> None:
        self.lanes = actor.lanes
        self.sources = actor.sources
        self.is_trained = actor.is_trained
        self._actor = actor

    def frames_needed(self, protocol: Protocol) -> frozenset[str]:
        return self._actor.frames_needed(protocol)

    def prepare(self, devices: Devices) -> None:
        self._actor.prepare(devices)
        self.suite = self._actor.suite
