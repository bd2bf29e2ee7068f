"""PointNav, and ImageNav, which shows an image from the point in place of its coordinates."""

import math

import msgspec
import numpy as np

from onav.spec.episode import Goal, GoalObject, GoalView
from onav.spec.pose import Pose, gps_and_compass, yaw_rotation
from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor, State
from onav.spec.streams import Stream
from onav.support.fingerprints import stable_seed
from onav.tasks.file_schema import EpisodeEntry, Position
from onav.tasks.raw_file import RawFile
from onav.tasks.task import WITHOUT_LOOKING, GoalImage, Task, goal_in


class Point(msgspec.Struct):
    """A goal that is a place."""

    position: Position
    radius: float | None = None


class Info(msgspec.Struct):
    """What generated houses add, where habitat-lab's loaders allow it."""

    goal_yaw: float | None = None
    goal_object_id: int | None = None
    """This is the object that the image shows, or that the instruction ends at."""


class PointEntry(EpisodeEntry):
    """An episode whose goal is a place."""

    goals: list[Point] | None = None
    info: Info | None = None

    @property
    def point(self) -> Point:
        goals = self.goals or []
        if len(goals) != 1:
            raise ValueError(f"goals must hold one point, not {len(goals)}")
        return goals[0]

    @property
    def objects(self) -> tuple[GoalObject, ...]:
        """Return the point as the object that `info` names, so that pictures can mark it."""
        info = self.info or Info()
        return (GoalObject(info.goal_object_id, None, self.point.position),)


class PointGoal(Sensor):
    """The sensor of the goal's distance in the plane, and of its direction with left positive."""

    stream = Stream("float32", (2,), "vector", goal="point")

    def read(self, state: State) -> tuple[float, float]:
        x, y, z = goal_in(state).view_points[0].tolist()
        (forward, right), _ = gps_and_compass(state.pose, Pose((x, y, z), state.pose.rotation))
        return math.hypot(forward, right), -math.atan2(right, forward)

    def mirrored(self, values: np.ndarray) -> np.ndarray:
        return values * np.array([1, -1], np.float32)


class PointNav(Task):
    """Go to a point whose distance and direction are given at every step."""

    episode_type = PointEntry
    actions = WITHOUT_LOOKING
    goal_name = "point"

    def goal(self, episode: PointEntry, file: RawFile) -> Goal:
        place = (GoalObject(None, None, episode.point.position),)
        return Goal("point", np.array(episode.point.position), place, is_point=True)

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        return {"pointgoal_with_gps_compass": PointGoal(protocol)}


class ImageNav(Task):
    """Go to where the agent's own camera took an image."""

    episode_type = PointEntry
    actions = WITHOUT_LOOKING
    goal_name = "image"

    def goal(self, episode: PointEntry, file: RawFile) -> Goal:
        position = episode.point.position
        view = GoalView(position, yaw_rotation(_yaw_of_image(episode)))
        return Goal("image", np.array(position), episode.objects, is_point=True, view=view)

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        return {"imagegoal": GoalImage(protocol, protocol.camera.width, protocol.camera.height)}


def _yaw_of_image(episode: PointEntry) -> float:
    """Return habitat-lab's yaw for an id that is a number. For text, its own is not repeatable."""
    if episode.info and episode.info.goal_yaw is not None:
        return episode.info.goal_yaw
    name = str(episode.episode_id)
    seed = int(name) if name.isdecimal() else stable_seed(name)
    return float(np.random.RandomState(seed % 2**32).uniform(0, math.tau))
