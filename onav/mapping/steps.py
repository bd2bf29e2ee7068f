"""The records that a search over the volume keeps, and what it is told."""

from typing import NamedTuple

import numpy as np

STEP = np.dtype(
    [
        ("row", np.int64),
        ("column", np.int64),
        ("layer", np.int64),
        ("ground", np.float64),
        ("room", np.float64),
        ("footing", np.int64),
        ("blind", np.int64),  # For how many cells its path has met no solid ground.
        ("cost", np.int64),
        ("parent", np.int64),  # The step before it.
        ("lead", np.int64),  # The step by which its path leaves the agent's surroundings.
        ("next", np.int64),  # The next step in its bucket.
    ]
)
"""The end of a path from the agent. Steps refer to each other by their number in one array."""

STAIRS, UNDERFOOT, STOREY = range(3)
"""What a layer is. Unknown ground is taken to go on only on a storey and at the agent's feet."""


class Goal(NamedTuple):
    best_reach: float
    """How near the goal it should get."""
    least_reach: float
    """How near will do, if furniture stands before that."""
    room: float
    """The room that it needs to stop."""
    greatest_cost: float


class Unseen(NamedTuple):
    """What makes one unseen place better than another."""

    compass: float
    climbing: int
    """It is 1 on the way up a stair, -1 on the way down and 0 on a storey."""
    goal_direction: int
    """It is 1 or -1 if the goal is known to be on a floor above or below, and else 0."""
    storeys: tuple[float, float]
    """The heights of the lowest and the highest storey that it has been on."""
