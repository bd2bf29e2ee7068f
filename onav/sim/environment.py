"""One episode in progress: what has happened in it, and how far its goal is."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from onav.sim.simulator import Simulator
from onav.spec.actions import Action
from onav.spec.episode import Episode, Goal
from onav.spec.motions import Velocity
from onav.spec.pose import Vector, gps_and_compass
from onav.spec.sensors import Observation, SensorSuite, State
from onav.tasks.task import Scores, path_length, score

_INSERTED_SUCCESS_DISTANCE = 1.0  # Habitat-Web's THDA_SUCCESS_DISTANCE.
_LOOKS = (Action.LOOK_UP, Action.LOOK_DOWN)
_ACTIONS_FOR_EACH_STEP = 10
"""With free looks, an episode ends at this multiple of its step limit, as InternNav's on R2R do."""


class GoalDistance:
    """How far a goal is, and how near counts as being there."""

    def __init__(self, simulator: Simulator, goal: Goal, slot: int = 0) -> None:
        """Give the goal a slot. Goals that are measured at the same time need different ones."""
        self._simulator = simulator
        self._goal = goal
        self._slot = slot
        self.success_distance = simulator.protocol.success_distance
        if goal.is_inserted:
            self.success_distance = _INSERTED_SUCCESS_DISTANCE
        if goal.is_located and len(goal.view_points):
            simulator.set_goal(slot, goal.view_points)
        elif goal.is_located:
            simulator.set_goal(slot, np.array(goal.positions, np.float32))

    def on_foot(self, position: Vector) -> float:
        if not self._goal.is_located:
            return math.inf
        return self._simulator.distance(self._slot, position)

    def shortest_path(self, start: Vector) -> list[Vector]:
        if not self._goal.is_located:
            return []
        return self._simulator.shortest_path(self._slot, start)

    def as_scored(self, position: Vector) -> float:
        """Return the distance on foot, or in a straight line to an inserted object."""
        if self._goal.is_inserted:
            return min(math.dist(position, place) for place in self._goal.positions)
        return self.on_foot(position)


class Environment:
    """An episode that is being played in a simulator's loaded scene."""

    def __init__(self, simulator: Simulator, episode: Episode, slot: int = 0) -> None:
        """Begin the episode. Those that run at the same time need different slots."""
        self.simulator = simulator
        self.episode = episode
        self.slot = slot
        self.poses = [episode.start]
        self.actions: list[Any] = []
        self.discrete_actions: list[int] = (
            [] if simulator.protocol.velocity_control else self.actions
        )
        """Under velocity control, these are the discrete actions that velocities carried out."""
        self._action_space = simulator.protocol.action_space
        self.collisions: list[bool] = []
        self.counted_steps = 0
        """This counts its actions, but for any looks that the protocol leaves free."""
        self.was_made_to_stop = False
        self.goal = GoalDistance(simulator, episode.goal, slot)
        self.goal_ids = simulator.instance_ids(episode.goal)
        self._measured: tuple[Vector, float] | None = None
        self._sensor_memory: dict[object, object] = {}
        self.start_distance = self.distance()

    @property
    def stopped(self) -> bool:
        return bool(self.actions) and self._action_space.is_stop(self.actions[-1])

    @property
    def done(self) -> bool:
        limit = self.simulator.protocol.max_steps
        has_looked_too_long = len(self.actions) >= _ACTIONS_FOR_EACH_STEP * limit
        return self.stopped or self.counted_steps >= limit or has_looked_too_long

    def observe(self, sensors: Collection[str], suite: SensorSuite | None = None) -> Observation:
        """Render the frames in `sensors`, which must hold those that `suite` needs, and read it."""
        pose = self.poses[-1]
        frames = self.simulator.observe(pose, sensors)
        height = pose.position[1] - self.episode.start.position[1]
        seen = Observation(frames, *gps_and_compass(self.episode.start, pose), height)
        if suite is None or not suite.sensors:
            return seen
        return replace(seen, frames=frames | suite.read(self.state(seen)))

    def state(self, seen: Observation) -> State:
        return State(
            step=len(self.actions),
            frames=seen.frames,
            gps=seen.gps,
            compass=seen.compass,
            pose=self.poses[-1],
            memory=self._sensor_memory,
            episode=self.episode,
            goal_ids=self.goal_ids,
            measure=self.goal.as_scored,
            photograph=self.simulator.photograph,
        )

    def step(self, action: int | Velocity) -> None:
        pose, collided = self._action_space.execute(action, self.poses[-1], self.simulator)
        self.poses.append(pose)
        self.actions.append(action)
        self.collisions.append(collided)
        if not (self.simulator.protocol.looks == "free" and action in _LOOKS):
            self.counted_steps += 1

    def distance(self) -> float:
        position = self.poses[-1].position
        if self._measured is None or self._measured[0] != position:
            self._measured = (position, self.goal.as_scored(position))
        return self._measured[1]

    def scores(self) -> Scores:
        return score(
            self.start_distance,
            self.distance(),
            path_length(self.poses),
            self.stopped,
            self.goal.success_distance,
        )
