"""A house with stairs, and a walk up and down them. Coordinates are Habitat's: x, up and z.

The stairs rise along the wall at z = 0, from x = 2 to 7, and are open to the room on their other
side. A crate stands beside them, and a bed upstairs.
"""

import math

import numpy as np
import trimesh

from onav.sim.builtin.mesh import read_mesh
from onav.sim.builtin.raster import block_spheres, face_normals
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.spec.actions import Action
from tests.helpers import write_gz

DOWNSTAIRS, UPSTAIRS = 0.1, 3.1
"""The heights of the navmesh, which floats above the floors."""
CRATE = ((3, 0, 1.5), (4.5, 0.5, 3))
BED = ((0, 3, 3.3), (1, 3.6, 4.7))
START = (1, DOWNSTAIRS, 4)
_FORWARD, _LEFT, _RIGHT = ["MOVE_FORWARD"], ["TURN_LEFT"], ["TURN_RIGHT"]
LOOK_AROUND = _LEFT * 12
UP = _FORWARD * 13 + _RIGHT * 3 + _FORWARD * 28 + _RIGHT * 3 + _FORWARD * 13
UP += _RIGHT * 3 + _FORWARD * 26
DOWN = _LEFT * 6 + _FORWARD * 26 + _LEFT * 3 + _FORWARD * 13 + _LEFT * 3 + _FORWARD * 28
WALKS = {
    "up": [*UP, "STOP"],
    "up and down": [*LOOK_AROUND, *UP, *DOWN, "STOP"],
    "downstairs": [*LOOK_AROUND, "STOP"],
}


def write_house(folder):
    """The scene goes into scenes/, and a demonstration of each of WALKS into demos.json.gz."""
    boxes = [((0, -0.1, 0), (9, 0, 6)), ((0, 2.9, 1.5), (9, 3, 6)), ((7, 0, 0), (9, 3, 1.5))]
    boxes += [((-0.1, 0, 0), (0, 5.5, 6)), ((9, 0, 0), (9.1, 5.5, 6))]
    boxes += [((0, 0, -0.1), (9, 5.5, 0)), ((0, 0, 6), (9, 5.5, 6.1)), CRATE, BED]
    boxes += [((2 + n / 4, 0, 0), (2.25 + n / 4, 0.15 * (n + 1), 1.5)) for n in range(20)]
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=box) for box in boxes])
    mesh.apply_transform(trimesh.transformations.rotation_matrix(math.pi / 2, (1, 0, 0)))  # Z up.
    mesh.visual.vertex_colors = (180, 180, 180, 255)
    (folder / "scenes").mkdir(parents=True)
    mesh.export(folder / "scenes" / "house.glb")
    view_point = {"agent_state": {"position": (1.5, UPSTAIRS, 4)}}
    goals = [{"position": (0.5, 3.3, 4), "view_points": [view_point]}]
    episodes = [
        {
            "episode_id": name,
            "scene_id": "house.glb",
            "object_category": "bed",
            "goals": goals,
            "start_position": START,
            "start_rotation": (0, 0, 0, 1),
            "reference_replay": [{"action": action} for action in ["STOP", *actions]],
        }
        for name, actions in WALKS.items()
    ]
    content = {"episodes": episodes, "category_to_task_category_id": {"bed": 0}}
    write_gz(folder / "demos.json.gz", content)


def _height_of_stairs(x):
    return float(np.interp(x, (1.8, 6.8), (DOWNSTAIRS, UPSTAIRS)))


class ClimbingSimulator(BuiltinSimulator):
    """The built-in renderer on this house's navmesh, written out. Nothing blocks its moves."""

    is_flat = False

    def load(self, scene):
        self._mesh = read_mesh(scene)
        self._spheres = block_spheres(self._mesh.triangles)
        self._normals = face_normals(self._mesh.triangles)

    def navmesh_triangles(self):
        def patch(x0, x1, z0, z1, low, high):
            corners = np.array([(x0, low, z0), (x1, high, z0), (x1, high, z1), (x0, low, z1)])
            return corners[[[0, 1, 2], [0, 2, 3]]]

        down, up = (DOWNSTAIRS, DOWNSTAIRS), (UPSTAIRS, UPSTAIRS)
        patches = [(1.8, 6.8, 0.2, 1.3, DOWNSTAIRS, UPSTAIRS)]
        patches += [(0.2, 1.8, *z, *down) for z in [(0.2, 1.3), (1.3, 3.2), (3.2, 5.8)]]
        patches += [(6.8, 8.8, *z, *up) for z in [(0.2, 1.3), (1.3, 1.7), (1.7, 5.8)]]
        patches += [
            (1.8, 8.8, 3.2, 5.8, *down),
            (4.7, 8.8, 1.7, 3.2, *down),
            (1.2, 6.8, 1.7, 5.8, *up),
        ]
        patches += [(0.2, 0.8, 3.5, 4.5, 3.7, 3.7)]  # The top of the bed is an island.
        return np.concatenate([patch(*each) for each in patches])

    def navmesh_offsets(self, points):
        return np.zeros(len(points))

    def set_goal(self, slot, view_points):
        self._goal = tuple(view_points[0].tolist())

    def distance(self, slot, position):
        return math.dist(position, self._goal)

    def shortest_path(self, slot, position):
        turns = [(1.8, DOWNSTAIRS, 1.3), (6.8, UPSTAIRS, 1.3), (6.8, UPSTAIRS, 1.7)]
        return [position, *turns, self._goal]

    def move_body(self, pose, action):
        if action != Action.MOVE_FORWARD:
            return super().move_body(pose, action)
        x, height, z = pose.position
        x -= self.protocol.forward_step * math.sin(pose.yaw)
        z -= self.protocol.forward_step * math.cos(pose.yaw)
        if z < 1.5:
            height = _height_of_stairs(x)
        return pose._replace(position=(x, height, z)), False
