"""A simulator that walks on generated houses' own triangles, so that stairs need no Habitat."""

import math

import numpy as np

from onav.sim.builtin.raster import face_normals
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.spec.actions import Action
from tests.stairs.house import ClimbingSimulator

_FLOAT = 0.1
_HIGHEST_STEP = 0.2
_KNEE = 0.5
_AROUND = np.array([(0, 0), (1, 0), (-1, 0), (0, 1), (0, -1)])


class WalkingSimulator(ClimbingSimulator):
    """A move succeeds whole or not at all. Distances are straight lines."""

    def load(self, scene):
        super().load(scene)
        self.has_semantics = True
        triangles = self._mesh.triangles
        normals = face_normals(triangles)
        faces_up = normals[:, 1] > 0.7 * np.linalg.norm(normals, axis=1)
        self._floors = triangles[faces_up]
        self._to_weights = np.linalg.inv((self._floors[:, 1:] - self._floors[:, :1])[..., ::2])
        self._lower = triangles[~faces_up].min(axis=1)
        self._upper = triangles[~faces_up].max(axis=1)

    def set_goal(self, slot, view_points):
        self._goal = view_points

    def distance(self, slot, position):
        return float(np.linalg.norm(self._goal - position, axis=1).min())

    def _ground(self, point, below):
        weights = np.einsum("ni,nij->nj", point - self._floors[:, 0, ::2], self._to_weights)
        is_under = (weights >= 0).all(axis=1) & (weights.sum(axis=1) <= 1)
        corners = self._floors[is_under][..., 1]
        heights = corners[:, 0] + (weights[is_under] * (corners[:, 1:] - corners[:, :1])).sum(1)
        return heights[heights < below].max(initial=-math.inf)

    def move_body(self, pose, action):
        if action != Action.MOVE_FORWARD:
            return BuiltinSimulator.move_body(self, pose, action)
        body = self.protocol.body
        place = np.array(pose.position[::2])
        ground = pose.position[1] - _FLOAT
        half_step = np.array([math.sin(pose.yaw), math.cos(pose.yaw)]) / 8
        for _ in range(2):
            place = place - half_step
            ring = place + body.radius * _AROUND
            centre, *around = (self._ground(point, ground + body.height) for point in ring)
            lower = (place[0] - body.radius, centre + _KNEE, place[1] - body.radius)
            upper = (place[0] + body.radius, centre + body.height, place[1] + body.radius)
            hits_a_wall = ((self._lower < upper) & (self._upper > lower)).all(axis=1).any()
            steps = np.abs(np.subtract([ground, *around], max(centre, -1)))
            if hits_a_wall or steps.max() > _HIGHEST_STEP:
                return pose, True
            ground = centre
        return pose._replace(position=(place[0], ground + _FLOAT, place[1])), False
