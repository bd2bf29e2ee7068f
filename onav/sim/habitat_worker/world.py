"""habitat-sim, set up as habitat-lab's ObjectNav benchmarks set it up."""

from __future__ import annotations

import math
import os
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import habitat_sim
import magnum as mn
import no_sliding
import numpy as np
from objects import add_object, as_quaternion, has_articulated, hold_still, number_furniture

_SENSOR_TYPES = {"rgb": "COLOR", "depth": "DEPTH", "semantic": "SEMANTIC"}
_FREE_CAMERA = "free camera"
_COLLISION_SLACK = 1e-5
"""A move has collided if its squared length falls short by more than this."""
_MOST_CACHED_BYTES = 16 << 20
"""Closing frees old scenes, but also lighting tables that take Mesa many seconds to rebuild."""
_LARGEST_NAVMESH = 250_000
"""This is `limits.SCENE_AREA` in square metres, which this interpreter cannot import."""


class Refusal(Exception):
    """A fault in the user's files, which onav explains. Trying again would not help."""

    def __init__(self, reason: str, file: str | None = None) -> None:
        """Name the `file` if it is not the scene's own."""
        self.reason = reason
        self.file = file


def _defaults_without_lighting() -> Any:
    """Return defaults without image-based lighting, which takes Mesa many seconds to build.

    Flat shading never reads it. Habitat has no switch for it, but reads this file in the working
    folder, and skips an image that is not there.
    """
    before = os.getcwd()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "data", "default.pbr_config.json")
        config.parent.mkdir()
        config.write_text('{"ibl_envmap_filename": "none.hdr"}')
        os.chdir(folder)
        try:
            return habitat_sim.metadata.MetadataMediator()
        finally:
            os.chdir(before)


class World:
    """Habitat's simulator. Each public method answers the request of that name with a message."""

    def __init__(self, protocol: dict[str, Any], sensors: dict[str, Any], gpu: int) -> None:
        self._protocol = protocol
        self._sensors = sensors
        self._gpu = gpu
        self._sim: Any = None
        self._paths: dict[int, Any] = {}
        self._inserted: list[int] = []
        self._needs_workaround = False
        self._cached_bytes = 0
        self._is_lit = False
        self._unlit_defaults = _defaults_without_lighting()
        self._cached_stages: dict[str, Any] = {}

    def examine(self) -> dict[str, Any]:
        """Open a GL context on a scene of our own, and see how stepping behaves in it."""
        self._open_probe()
        pathfinder = self._recomputed_navmesh()
        centre = pathfinder.snap_point(mn.Vector3())
        pinned = no_sliding.pins_agent_to_walls(pathfinder.try_step_no_sliding, centre)
        self._needs_workaround = pinned and not self._protocol["sliding"]
        return {"version": habitat_sim.__version__, "no_sliding_workaround": self._needs_workaround}

    def build_lighting(self) -> dict[str, Any]:
        """Go on with Habitat's own defaults. Its lighting tables then stay for every scene."""
        if not self._is_lit:
            self._close()
            self._is_lit = True
            self._open_probe()
        return {}

    def _open_probe(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            floor = Path(folder, "probe.obj")
            floor.write_text(no_sliding.PROBE_FLOOR_OBJ)
            self._configure(str(floor), None, has_objects=False)

    def _close(self) -> None:
        self._sim.close(destroy=True)
        self._sim = None
        self._inserted.clear()
        self._forget_cached_stages()

    def _forget_cached_stages(self) -> None:
        self._cached_stages.clear()
        self._cached_bytes = 0

    def load(
        self, scene: str, dataset_config: str | None, size: int, has_objects: bool
    ) -> dict[str, Any]:
        holds_all = self._protocol["furniture"] == "all"
        if holds_all and not habitat_sim.built_with_bullet and has_articulated(scene):
            raise Refusal("no Bullet")
        self._remove_inserted()
        self._open(scene, dataset_config, has_objects)
        self._cached_bytes += size
        if holds_all:
            hold_still(self._sim)
        else:  # habitat-lab's ObjectNav has no physics, and so does not load these.
            self._sim.get_articulated_object_manager().remove_all_objects()
        self._scene_navmesh = self._chosen_navmesh()
        self._use_navmesh(self._scene_navmesh)
        is_annotated = self._stage_is_annotated()
        furniture = number_furniture(self._sim, is_annotated)
        return {"stage_is_annotated": is_annotated, "furniture": furniture}

    def insert(self, objects: list[dict[str, Any]]) -> dict[str, Any]:
        self._remove_inserted()
        for placed in objects:
            added = add_object(self._sim, placed)
            if added is None:
                raise Refusal("bad object", placed["template"])
            self._inserted.append(added)
        if objects and self._protocol["navmesh"] != "shipped":
            self._use_navmesh(self._recomputed_navmesh())
        else:
            self._use_navmesh(self._scene_navmesh)
        return {}

    def _remove_inserted(self) -> None:
        while self._inserted:
            self._sim.get_rigid_object_manager().remove_object_by_id(self._inserted.pop())

    def _open(self, scene: str, dataset_config: str | None, has_objects: bool) -> None:
        self._configure(scene, dataset_config, has_objects)
        stage = self._sim.get_stage_initialization_template()
        mesh = getattr(stage, "render_asset_fullpath", stage.render_asset_handle)
        is_flat = stage.force_flat_shading
        reading = (list(stage.orient_up), list(stage.orient_front), is_flat, stage.shader_type)
        if not (is_flat or self._is_lit):  # Its dataset's config turns the lights on.
            self.build_lighting()
            self._configure(scene, dataset_config, has_objects)
        elif self._cached_stages.get(mesh, reading) != reading:
            # Habitat keeps a mesh as it first read it, whatever a later scene's config says.
            self._close()
            self._configure(scene, dataset_config, has_objects)
        self._cached_stages[mesh] = reading

    def _configure(self, scene: str, dataset_config: str | None, has_objects: bool) -> None:
        settings = habitat_sim.SimulatorConfiguration()
        settings.scene_id = scene
        settings.scene_dataset_config_file = dataset_config or "default"
        settings.gpu_device_id = self._gpu
        settings.allow_sliding = self._protocol["sliding"]
        # A build with Bullet hands out objects only while physics is on. Its clock never runs.
        settings.enable_physics = has_objects and habitat_sim.built_with_bullet
        configuration = habitat_sim.Configuration(settings, [self._agent_configuration()])
        if not self._is_lit:
            configuration.metadata_mediator = self._unlit_defaults
        if self._sim is None:
            self._sim = habitat_sim.Simulator(configuration)
        else:
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._sim.close(destroy=False)
                self._forget_cached_stages()
            self._sim.reconfigure(configuration)
        self._agent = self._sim.get_agent(0)

    def _stage_is_annotated(self) -> bool:
        """Return True if the stage has a table of objects, and also a mesh to draw them from."""
        table = self._sim.semantic_scene
        stage = self._sim.get_stage_initialization_template()
        mesh = getattr(stage, "semantic_asset_fullpath", stage.semantic_asset_handle)
        return table is not None and len(table.objects) > 0 and Path(mesh).is_file()

    def _agent_configuration(self) -> Any:
        agent = habitat_sim.AgentConfiguration()
        agent.height = self._protocol["body"]["height"]
        agent.radius = self._protocol["body"]["radius"]
        specifications = []
        for name, camera in self._sensors.items():
            sensor = habitat_sim.CameraSensorSpec()
            sensor.uuid = name
            sensor.sensor_type = getattr(habitat_sim.SensorType, _SENSOR_TYPES[camera["modality"]])
            sensor.channels = 4 if camera["modality"] == "rgb" else 1
            sensor.resolution = [camera["height"], camera["width"]]
            sensor.position = [0.0, camera["elevation"], 0.0]
            sensor.hfov = camera["hfov_degrees"]
            specifications.append(sensor)
        agent.sensor_specifications = specifications
        amounts = {
            "move_forward": self._protocol["forward_step"],
            "turn_left": self._protocol["turn_degrees"],
            "turn_right": self._protocol["turn_degrees"],
        }
        agent.action_space = {
            name: habitat_sim.ActionSpec(name, habitat_sim.ActuationSpec(amount=amount))
            for name, amount in amounts.items()
        }
        return agent

    def _navmesh_settings(self) -> Any:
        body = self._protocol["body"]
        settings = habitat_sim.NavMeshSettings()
        settings.set_defaults()
        settings.agent_height = body["height"]
        settings.agent_radius = body["radius"]
        settings.agent_max_climb = body["max_climb"]
        settings.cell_height = body["navmesh_cell_height"]
        return settings

    def _chosen_navmesh(self) -> Any:
        """Return the navmesh that the protocol asks for."""
        rule = self._protocol["navmesh"]
        shipped = self._sim.pathfinder
        if rule == "shipped":
            if not shipped.is_loaded:
                raise Refusal("no shipped navmesh")
            return shipped
        may_fit = rule == "auto" and shipped.is_loaded
        if may_fit and shipped.nav_mesh_settings == self._navmesh_settings():
            return shipped
        return self._recomputed_navmesh()

    def _recomputed_navmesh(self) -> Any:
        """Build a navmesh for the body. Without any, Habitat lets the agent walk through walls."""
        size = self._sim.get_active_scene_graph().get_root_node().cumulative_bb.size()
        if size.x * size.z > _LARGEST_NAVMESH:
            raise Refusal("too large")
        settings = self._navmesh_settings()
        settings.include_static_objects = True
        pathfinder = habitat_sim.PathFinder()
        if not self._sim.recompute_navmesh(pathfinder, settings) or not pathfinder.navigable_area:
            raise Refusal("no floor")
        return pathfinder

    def _use_navmesh(self, pathfinder: Any) -> None:
        self._paths.clear()
        self._sim.pathfinder = pathfinder
        if self._needs_workaround:
            self._agent.controls.move_filter_fn = partial(
                no_sliding.longest_straight_step, pathfinder.try_step
            )

    def _place(self, position: list[float], rotation: list[float]) -> None:
        # Both are stored as given, so a pose that came from here is restored bit for bit.
        node = self._agent.scene_node
        node.translation = mn.Vector3(*position)
        node.rotation = as_quaternion(rotation)

    def move(self, position: list[float], rotation: list[float], action: str) -> dict[str, Any]:
        self._place(position, rotation)
        return self._outcome(self._agent.act(action))

    def drive(
        self,
        position: list[float],
        rotation: list[float],
        linear: float,
        angular: float,
        seconds: float,
    ) -> dict[str, Any]:
        control = habitat_sim.physics.VelocityControl()
        control.controlling_lin_vel = control.lin_vel_is_local = True
        control.controlling_ang_vel = control.ang_vel_is_local = True
        control.linear_velocity = mn.Vector3(0, 0, -linear)
        control.angular_velocity = mn.Vector3(0, angular, 0)
        start = mn.Vector3(*position)
        state = habitat_sim.RigidState(as_quaternion(rotation), start)
        wanted = control.integrate_transform(seconds, state)
        end = mn.Vector3(self._agent.controls.move_filter_fn(start, wanted.translation))
        node = self._agent.scene_node
        node.translation = end
        node.rotation = wanted.rotation
        shortfall = (wanted.translation - start).dot() - (end - start).dot()
        return self._outcome(shortfall > _COLLISION_SLACK)

    def _outcome(self, collided: bool) -> dict[str, Any]:
        node = self._agent.scene_node
        return {
            "position": list(node.translation),
            "rotation": [*node.rotation.vector, node.rotation.scalar],
            "collided": bool(collided),
        }

    def render(
        self, position: list[float], rotation: list[float], tilt: float, sensors: list[str]
    ) -> dict[str, np.ndarray]:
        self._place(position, rotation)
        for name, sensor in self._agent.scene_node.node_sensors.items():
            yaw = math.radians(self._sensors[name]["yaw_degrees"])
            pitch = math.radians(self._sensors[name]["pitch_degrees"])
            turned = mn.Quaternion.rotation(mn.Rad(yaw), mn.Vector3.y_axis())
            tilted = mn.Quaternion.rotation(mn.Rad(pitch + tilt), mn.Vector3.x_axis())
            sensor.node.rotation = turned * tilted
        cameras = {name: self._sim._sensors[name] for name in sensors}  # The others are not drawn.
        for camera in cameras.values():
            camera.draw_observation()
        return {name: np.asarray(camera.get_observation()) for name, camera in cameras.items()}

    def photograph(
        self, position: list[float], rotation: list[float], hfov_degrees: float, size: list[int]
    ) -> dict[str, np.ndarray]:
        """Render one picture with a camera made for it, since a camera's size cannot change."""
        settings = habitat_sim.CameraSensorSpec()
        settings.uuid = _FREE_CAMERA
        settings.resolution = size
        settings.hfov = hfov_degrees
        settings.position = [0.0, 0.0, 0.0]
        self._sim.add_sensor(settings)
        try:
            self._place(position, rotation)
            camera = self._sim._sensors[_FREE_CAMERA]
            camera.draw_observation()
            return {"rgb": np.array(camera.get_observation())}
        finally:
            del self._sim._sensors[_FREE_CAMERA]
            del self._agent._sensors[_FREE_CAMERA]
            habitat_sim.SensorFactory.delete_subtree_sensor(self._agent.scene_node, _FREE_CAMERA)
            listed = self._agent.agent_config.sensor_specifications
            listed[:] = [each for each in listed if each.uuid != _FREE_CAMERA]

    def navmesh_triangles(self) -> dict[str, np.ndarray]:
        corners = [list(corner) for corner in self._sim.pathfinder.build_navmesh_vertices()]
        return {"triangles": np.array(corners).reshape(-1, 3, 3)}

    def labels(self) -> dict[str, Any]:
        if not self._stage_is_annotated():
            return {"labels": []}
        listed = self._sim.semantic_scene.objects
        named = (item for item in listed if item is not None and item.category is not None)
        return {"labels": [[item.semantic_id, item.category.name()] for item in named]}

    def set_goal(self, slot: int, view_points: np.ndarray) -> dict[str, Any]:
        self._paths[slot] = habitat_sim.MultiGoalShortestPath()
        self._paths[slot].requested_ends = view_points
        return {}

    def distance(self, slot: int, position: list[float]) -> dict[str, Any]:
        path = self._paths[slot]
        path.requested_start = np.array(position, np.float32)
        self._sim.pathfinder.find_path(path)
        return {"distance": float(path.geodesic_distance)}

    def shortest_path(self, slot: int, position: list[float]) -> dict[str, Any]:
        path = habitat_sim.MultiGoalShortestPath()  # The slot's own keeps bounds between calls.
        path.requested_ends = self._paths[slot].requested_ends
        path.requested_start = np.array(position, np.float32)
        self._sim.pathfinder.find_path(path)
        return {"corners": [[float(x) for x in corner] for corner in path.points]}

    def navmesh_offsets(self, points: np.ndarray) -> dict[str, Any]:
        pathfinder = self._sim.pathfinder
        snapped = np.array([list(pathfinder.snap_point(mn.Vector3(*p))) for p in points.tolist()])
        offsets = np.linalg.norm(snapped - points, axis=1)
        lost = np.flatnonzero(np.isnan(offsets))  # Habitat searches only a few metres.
        if len(lost):
            corners = self.navmesh_triangles()["triangles"].reshape(-1, 3)
            offsets[lost] = [np.linalg.norm(corners - points[i], axis=1).min() for i in lost]
        return {"offsets": offsets}

    def floor_plan(self, cell: float, height: float) -> dict[str, Any]:
        lower, _ = self._sim.pathfinder.get_bounds()
        return {
            "navigable": np.asarray(self._sim.pathfinder.get_topdown_view(cell, height)),
            "origin": [float(lower[0]), float(lower[2])],
        }
