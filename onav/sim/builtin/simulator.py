"""The built-in back end."""

import math
from collections.abc import Collection

import numpy as np
import shapely

from onav.sim.builtin.mesh import read_labels, read_mesh, unsupported
from onav.sim.builtin.navigation import Navigation
from onav.sim.builtin.raster import block_spheres, face_normals, rasterise
from onav.sim.builtin.walkable import NotFlat, find_walkable
from onav.sim.scene_files import IF_ON_ITS_SIDE, BadScene, SceneFiles
from onav.sim.simulator import PLAN_CELL, FloorPlan, Simulator, SimulatorCard
from onav.spec.actions import Action
from onav.spec.episode import GoalView, InsertedObject
from onav.spec.pose import Pose, Vector, rotate
from onav.spec.protocol import Camera
from onav.spec.sensors import Frames
from onav.support.errors import OnavError
from onav.support.limits import PastLimit

_BEHAVIOUR_VERSION = "1"
"""This goes up when a change could alter results."""

_COLLISION_SLACK = 1e-5  # Habitat's, in square metres.
_MOST_ROLL = 0.01
_MOST_REMEMBERED_GOALS = 1024


class BuiltinSimulator(Simulator):
    """A simulator of one flat floor, which runs in this process and needs no GPU."""

    is_flat = True

    def card(self) -> SimulatorCard:
        return SimulatorCard("builtin", _BEHAVIOUR_VERSION)

    def load(self, scene: SceneFiles) -> None:
        if self.protocol.navmesh == "shipped":
            raise OnavError("Only Habitat reads a shipped navmesh. Use --sim habitat.")
        self._scene = scene
        self._mesh = read_mesh(scene)
        try:
            self._walkable = find_walkable(self._mesh.triangles, self.protocol.body)
        except NotFlat as reason:
            raise BadScene(f"{unsupported(scene.file, str(reason))} {IF_ON_ITS_SIDE}") from None
        except PastLimit as error:
            raise BadScene(f"{scene.file} is too wide. Export it in metres. {error}") from None
        if self._walkable.area.is_empty:
            raise BadScene(f"{scene.file} has no floor that this body can stand on.")
        self._navigation = Navigation(self._walkable.area)
        self._spheres = block_spheres(self._mesh.triangles)
        self._normals = face_normals(self._mesh.triangles)
        self._waypoints_by_goal: dict[bytes, np.ndarray] = {}
        self._waypoints_by_slot: dict[int, np.ndarray] = {}
        self.has_semantics = bool(self._mesh.instances.any())

    def insert(self, objects: tuple[InsertedObject, ...]) -> None:
        if objects:
            raise OnavError("Only Habitat inserts objects. Use --sim habitat.")

    def _render(self, pose: Pose, sensors: Collection[str]) -> Frames:
        frames = {}
        drawn = {}
        for name in sensors:
            source = self.frame_sources[name]
            if source.camera_name not in drawn:
                drawn[source.camera_name] = self._draw(pose, source.camera)
            frames[name] = drawn[source.camera_name][source.modality]
        return frames

    def _draw(self, pose: Pose, camera: Camera) -> Frames:
        x, y, z = pose.position
        return self._rasterise(
            (x, y + camera.elevation, z),
            pose.yaw + math.radians(camera.yaw_degrees),
            pose.tilt + math.radians(camera.pitch_degrees),
            camera.focal_length,
            camera.width,
            camera.height,
        )

    def _render_freely(self, view: GoalView) -> np.ndarray:
        assert view.size and view.hfov_degrees
        right = rotate(view.rotation, (1, 0, 0))
        ahead = rotate(view.rotation, (0, 0, -1))
        if abs(right[1]) > _MOST_ROLL:
            raise OnavError(
                "Only Habitat renders a goal whose camera is rolled. Use --sim habitat."
            )
        height, width = view.size
        yaw = math.atan2(-right[2], right[0])
        tilt = math.asin(max(-1, min(1, ahead[1])))
        focal = width / 2 / math.tan(math.radians(view.hfov_degrees) / 2)
        return self._rasterise(view.position, yaw, tilt, focal, width, height)["rgb"]

    def _rasterise(
        self, eye: Vector, yaw: float, tilt: float, focal: float, width: int, height: int
    ) -> Frames:
        scene = (*self._mesh, self._spheres, self._normals)
        rgb, depth, semantic = rasterise(*scene, eye, yaw, tilt, focal, width, height)
        return {"rgb": rgb, "depth": depth, "semantic": semantic}

    def navmesh_triangles(self) -> np.ndarray:
        triangles = shapely.constrained_delaunay_triangles(self._walkable.area)
        corners = shapely.get_coordinates(triangles).reshape(-1, 4, 2)[:, :3]
        return np.insert(corners, 1, self._walkable.height, axis=2)

    def labels(self) -> dict[int, str]:
        return read_labels(self._scene) if self.has_semantics else {}

    def set_goal(self, slot: int, view_points: np.ndarray) -> None:
        key = view_points.tobytes()
        if key not in self._waypoints_by_goal:
            if len(self._waypoints_by_goal) == _MOST_REMEMBERED_GOALS:
                self._waypoints_by_goal.clear()
            targets = view_points[:, ::2].astype(np.float64)
            self._waypoints_by_goal[key] = self._navigation.waypoints(targets)
        self._waypoints_by_slot[slot] = self._waypoints_by_goal[key]

    def distance(self, slot: int, position: Vector) -> float:
        return self._navigation.distance(self._waypoints_by_slot[slot], (position[0], position[2]))

    def shortest_path(self, slot: int, position: Vector) -> list[Vector]:
        corners = self._navigation.path(self._waypoints_by_slot[slot], (position[0], position[2]))
        return [(x, self._walkable.height, z) for x, z in corners]

    def navmesh_offsets(self, points: np.ndarray) -> np.ndarray:
        outside = ~self._navigation.contains(points[:, ::2])
        aside = np.zeros(len(points))
        aside[outside] = shapely.distance(self._walkable.area, shapely.points(points[outside, ::2]))
        return np.asarray(np.hypot(aside, points[:, 1] - self._walkable.height))

    def floor_plan(self, height: float) -> FloorPlan:
        left, top, right, bottom = self._walkable.area.bounds
        cells = np.meshgrid(np.arange(left, right, PLAN_CELL), np.arange(top, bottom, PLAN_CELL))
        centres = np.stack(cells, axis=-1) + PLAN_CELL / 2
        return FloorPlan(self._navigation.contains(centres), (left, top))

    def move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]:
        yaw = pose.yaw
        turn = math.radians(self.protocol.turn_degrees)
        if action == Action.TURN_LEFT:
            return pose.facing(yaw + turn), False
        if action == Action.TURN_RIGHT:
            return pose.facing(yaw - turn), False
        return self._step_ahead(pose, self.protocol.forward_step)

    def drive(self, pose: Pose, linear: float, angular: float, seconds: float) -> tuple[Pose, bool]:
        moved, collided = self._step_ahead(pose, linear * seconds)
        return moved.facing(pose.yaw + angular * seconds), collided

    def _step_ahead(self, pose: Pose, stride: float) -> tuple[Pose, bool]:
        yaw = pose.yaw
        start = (pose.position[0], pose.position[2])
        wanted = (start[0] - stride * math.sin(yaw), start[1] - stride * math.cos(yaw))
        x, z = self._navigation.step(start, wanted, self.protocol.sliding)
        collided = math.dist(start, (x, z)) ** 2 + _COLLISION_SLACK < stride**2
        return pose._replace(position=(x, self._walkable.height, z)), collided
