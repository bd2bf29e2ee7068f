"""When an expert steps in for a learner, and when it lets the learner's STOP stand."""

import math

from onav.sim.environment import Environment
from onav.sim.experts.paths import would_succeed

_PLACE = 0.75
"""A place is a cube with a side of so many metres."""


class Takeover:
    """Watches one episode. A learner is lost after `patience` steps in which no place was new.

    A lost learner would fill the episode with corrections that it never follows. Those teach it
    to begin turning back, and never to go on with that.
    """

    def __init__(self, environment: Environment, patience: int) -> None:
        self._environment = environment
        self._patience = patience
        self._visited: set[tuple[int, ...]] = set()
        self._steps_since_new_place = 0

    def note_step(self) -> None:
        """Call this once before each action."""
        place = tuple(math.floor(each / _PLACE) for each in self._environment.poses[-1].position)
        self._steps_since_new_place += 1
        if place not in self._visited:
            self._visited.add(place)
            self._steps_since_new_place = 0

    @property
    def is_lost(self) -> bool:
        return self._steps_since_new_place > self._patience

    @property
    def may_stop(self) -> bool:
        """Return True if a STOP here is worth teaching. Near a point it must leave room to err."""
        environment = self._environment
        if environment.episode.goal.is_point:
            return environment.distance() < environment.goal.success_distance / 2
        return would_succeed(environment)
