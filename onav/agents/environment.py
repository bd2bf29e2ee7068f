"""One episode in progress, and everything that has happened in it."""

from collections.abc import Collection

from onav.sim.goal_distance import GoalDistance
from onav.sim.interface import Simulator
from onav.task.actions import Action
from onav.task.episode import Episode
from onav.task.metrics import Scores, path_length, score
from onav.task.pose import Vector, gps_and_compass
from onav.task.sensors import Observation, Sensor


class Environment:
    def __init__(self, simulator: Simulator, episode: Episode, slot: int = 0) -> None:
        """Episodes that run at the same time need different slots."""
        self.simulator, self.episode = simulator, episode
        self.poses = [episode.start]
        self.actions: list[int] = []
        self.collisions: list[bool] = []
        self.goal = GoalDistance(simulator, episode.goal, slot)
        self.goal_ids = simulator.instance_ids(episode.goal)
        self._measured: tuple[Vector, float] | None = None
        self.start_distance = self.distance()

    @property
    def stopped(self) -> bool:
        return self.actions[-1:] == [Action.STOP]

    @property
    def done(self) -> bool:
        return self.stopped or len(self.actions) >= self.simulator.protocol.max_steps

    def observe(self, sensors: Collection[Sensor]) -> Observation:
        frames = self.simulator.observe(self.poses[-1], sensors)
        return Observation(frames, *gps_and_compass(self.episode.start, self.poses[-1]))

    def step(self, action: int) -> None:
        pose, collided = self.simulator.move(self.poses[-1], action)
        self.poses.append(pose)
        self.actions.append(action)
        self.collisions.append(collided)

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
