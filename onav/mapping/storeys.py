"""Telling storeys from stairs, by how the agent's own height changes as it walks."""

import math

from onav.mapping.grid import Place

_LEVEL = 0.1
_SAME_STOREY = 0.25
_SHORTEST_STOREY = 1.5
"""A landing is shorter than this."""


class Storeys:
    """The floors that the agent has been on, and whether it is between two."""

    def __init__(self) -> None:
        self.heights = [0.0]
        """At these heights the agent has walked some way on the level."""
        self.climbing = 0
        """It is 1 above the last storey that the agent was on, -1 below it and 0 on it."""
        self._last_storey = 0.0
        self._level_since: Place = (0.0, 0.0, 0.0)

    def follow(self, here: Place) -> None:
        """Take in the agent's next place."""
        feet = here[2]
        if abs(feet - self._level_since[2]) > _LEVEL:
            self._level_since = here
        nearest = min(self.heights, key=lambda height: abs(height - feet))
        if abs(nearest - feet) < _SAME_STOREY:
            self._last_storey = nearest
            self.climbing = 0
        elif math.dist(here, self._level_since) > _SHORTEST_STOREY:
            self.heights.append(feet)
            self._last_storey = feet
            self.climbing = 0
        elif feet > self._last_storey:
            self.climbing = 1
        else:
            self.climbing = -1
