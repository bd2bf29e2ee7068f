"""The STOP that some papers' evaluation loops take in place of the agent's action."""

import math

import numpy as np

from onav.sim.environment import Environment
from onav.spec.episode_rules import ForcedStop

_SAME_POSITION = 1e-4
"""habitat-lab measures the distance to the goal again only after a move of more metres."""


class StopWatch:
    """Follows one episode, and tells when the protocol stops its agent."""

    def __init__(self, rule: ForcedStop, environment: Environment) -> None:
        self._rule = rule
        self._environment = environment
        self._measured_at = environment.poses[-1].position
        self._distance = environment.start_distance
        self._idle_steps = 0

    def is_due(self) -> bool:
        """Return True if the next action must be STOP."""
        if self._environment.counted_steps >= (self._rule.after_steps or math.inf):
            return True
        return self._idle_steps >= (self._rule.after_idle_steps or math.inf)

    def note_step(self) -> None:
        environment = self._environment
        if not environment.episode.goal.is_located:  # A test split has no distances.
            return
        before = self._distance
        position = environment.poses[-1].position
        if not np.allclose(self._measured_at, position, atol=_SAME_POSITION):
            self._measured_at = position
            self._distance = environment.distance()
        self._idle_steps += 1
        if self._distance != before:
            self._idle_steps = 0
