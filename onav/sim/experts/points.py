"""Demonstrators that search for a point. Only the last of the way is asked of the simulator.

A shortest path would show a learner turns towards doors that neither could have seen.
"""

import math

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.explorer import Explorer
from onav.sim.experts.paths import ShortestPath, turn_by
from onav.spec.actions import Action
from onav.spec.pose import Pose, gps_and_compass, wrap_angle
from onav.spec.sensors import Observation

_LAST_STRETCH = 0.7
_SAME_FLOOR = 1.0
_IN_PLAIN_SIGHT = 1.5
_RECOGNISED_SHARE = 0.3
_DEPTH_SLACK = 0.06
"""A landmark may be off by so many metres and 2% of its depth. More would see through a wall."""


class PointSearch(Explorer):
    """Heads for the point, taking whatever it has not yet seen to be free."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        episode = environment.episode
        x, y, z = episode.goal.view_points[0].tolist()
        self._goal, _ = gps_and_compass(episode.start, episode.start._replace(position=(x, y, z)))
        self._goal_height = y - episode.start.position[1]
        place = np.array([*self._goal, self._goal_height])
        # The map need not stretch to a goal that is too far to be reached.
        longest_walk = self.protocol.max_steps * self.protocol.forward_step
        place *= longest_walk / max(longest_walk, float(np.linalg.norm(place)))
        self._map.add_goal(place[None])
        self._finish = ShortestPath(environment, random)
        self._is_finishing = False

    def act(self, observation: Observation) -> int | None:
        if not self._is_finishing:
            self._take_in(observation)
            is_on_its_floor = abs(self._feet - self._goal_height) < _SAME_FLOOR
            is_near = math.dist(self._here, self._goal) < _LAST_STRETCH
            self._is_finishing = is_near and is_on_its_floor
        if self._is_finishing:
            return self._finish.act(observation)
        return self._walk()


class ImageSearch(Explorer):
    """Explores until it sees what the middle of the image shows, then takes the image's pose."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        episode = environment.episode
        assert episode.goal.view is not None
        pose = Pose(episode.goal.view.position, episode.goal.view.rotation)
        place, self._heading = gps_and_compass(episode.start, pose)
        name = self.protocol.aligned_depth
        depth = self._projector.thin(environment.simulator.observe(pose, [name])[name])
        points = self._projector.points(depth, place, self._heading, 0.0)
        is_in_range = (depth > 0) & (depth < 1)
        middle = tuple(slice(side // 4, -side // 4, 2) for side in depth.shape)
        self._landmarks = points[middle][is_in_range[middle]]  # [N, 3]
        self._landmarks[:, 2] += pose.position[1] - episode.start.position[1]
        self._finish = ShortestPath(environment, random)
        self._is_finishing = False

    def act(self, observation: Observation) -> int | None:
        if not self._is_finishing:
            self._take_in(observation)
            is_level = self.environment.poses[-1].is_level
            self._is_finishing = is_level and self._recognises(observation)
        if not self._is_finishing:
            return self._walk()
        action = self._finish.act(observation)
        off = wrap_angle(self._heading - observation.compass)
        is_askew = abs(off) > 0.51 * math.radians(self.protocol.turn_degrees)
        if action == Action.STOP and is_askew:
            return turn_by(off)
        return action

    def _recognises(self, observation: Observation) -> bool:
        """Return True if enough of the image's landmarks are where this frame's depth says."""
        if not len(self._landmarks):  # All of it is beyond the depth camera's range.
            return self.environment.distance() < _IN_PLAIN_SIGHT
        camera = self.protocol.camera
        depth = observation.frames[self.protocol.aligned_depth]
        eye = (*self._here, self._feet + camera.elevation)
        forward, right, up = (self._landmarks - eye).T
        cos = math.cos(observation.compass)
        sin = math.sin(observation.compass)
        ahead = (forward * cos - right * sin).clip(min=1e-3)
        aside = forward * sin + right * cos
        rows = np.floor(camera.height / 2 - camera.focal_length * up / ahead)
        columns = np.floor(camera.width / 2 + camera.focal_length * aside / ahead)
        framed = (rows >= 0) & (rows < camera.height) & (columns >= 0) & (columns < camera.width)
        seen = depth[rows[framed].astype(int), columns[framed].astype(int)]
        metres = camera.min_depth + seen * (camera.max_depth - camera.min_depth)
        matches = (abs(metres - ahead[framed]) < _DEPTH_SLACK + 0.02 * metres) & (seen < 1)
        return bool(matches.sum() >= _RECOGNISED_SHARE * len(self._landmarks))
