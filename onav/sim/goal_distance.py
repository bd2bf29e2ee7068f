"""How far a goal is, and how near counts as being there."""

import math

import numpy as np

from onav.sim.interface import Simulator
from onav.task.episode import Goal
from onav.task.pose import Vector

_INSERTED_SUCCESS_DISTANCE = 1.0  # Habitat-Web's THDA_SUCCESS_DISTANCE.


class GoalDistance:
    def __init__(self, simulator: Simulator, goal: Goal, slot: int = 0) -> None:
        """Goals that are measured at the same time need different slots."""
        self._simulator, self._goal, self._slot = simulator, goal, slot
        usual = simulator.protocol.success_distance
        self.success_distance = _INSERTED_SUCCESS_DISTANCE if goal.is_inserted else usual
        ends = goal.view_points if len(goal.view_points) else np.array(goal.positions, np.float32)
        simulator.set_goal(slot, ends)

    def on_foot(self, position: Vector) -> float:
        return self._simulator.distance(self._slot, position)

    def as_scored(self, position: Vector) -> float:
        if self._goal.is_inserted:
            return min(math.dist(position, place) for place in self._goal.positions)
        return self.on_foot(position)
