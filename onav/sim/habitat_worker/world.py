"""habitat-sim, set up as habitat-lab's ObjectNav benchmarks set it up."""

from __future__ import annotations

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import habitat_sim
import magnum as mn
import no_sliding
import numpy as np

_SENSOR_TYPES = {"rgb": "COLOR", "depth": "DEPTH", "semantic": "SEMANTIC"}
_MOST_CACHED_BYTES = 16 << 20
"""Closing frees old scenes, but also lighting tables that take Mesa many seconds to rebuild."""


class World:
    def __init__(self, protocol: dict[str, Any], sensors: list[str], gpu: int) -> None:
        self._protocol, self._sensors, self._gpu = protocol, sensors, gpu
        self._sim: Any = None
        self._paths: dict[int, Any] = {}
        self._needs_workaround = False
        self._cached_bytes = 0

    def examine(self) -> dict[str, Any]:
        """Open a GL context on a scene of our own, and see how stepping behaves in it."""
        with tempfile.TemporaryDirectory() as folder:
            floor = Path(folder, "probe.obj")
            floor.write_text(no_sliding.PROBE_FLOOR_OBJ)
            self.load(str(floor), None)
        pathfinder = self._sim.pathfinder
        centre = pathfinder.snap_point(mn.Vector3())
        pinned = no_sliding.pins_agent_to_walls(pathfinder.try_step_no_sliding, centre)
        self._needs_workaround = pinned and not self._protocol["sliding"]
        return {"version": habitat_sim.__version__, "no_sliding_workaround": self._needs_workaround}

    def load(self, mesh: str, dataset_config: str | None) -> dict[str, Any]:
        self._paths.clear()
        settings = habitat_sim.SimulatorConfiguration()
        settings.scene_id = mesh
        settings.scene_dataset_config_file = dataset_config or "default"
        settings.gpu_device_id = self._gpu
        settings.allow_sliding = self._protocol["sliding"]
        settings.enable_physics = False
        configuration = habitat_sim.Configuration(settings, [self._agent_configuration()])
        if self._sim is None:
            self._sim = habitat_sim.Simulator(configuration)
        else:
            if self._cached_bytes > _MOST_CACHED_BYTES:
                self._sim.close(destroy=False)
                self._cached_bytes = 0
            self._sim.reconfigure(configuration)
        self._cached_bytes += Path(mesh).stat().st_size
        self._recompute_navmesh()
        self._agent = self._sim.get_agent(0)
        if self._needs_workaround:
            self._agent.controls.move_filter_fn = partial(
                no_sliding.longest_straight_step, self._sim.pathfinder.try_step
            )
        annotations = self._sim.semantic_scene
        return {"has_semantics": annotations is not None and len(annotations.objects) > 0}

    def _agent_configuration(self) -> Any:
        camera = self._protocol["camera"]
        agent = habitat_sim.AgentConfiguration()
        agent.height = self._protocol["body"]["height"]
        agent.radius = self._protocol["body"]["radius"]
        specifications = []
        for name in self._sensors:
            sensor = habitat_sim.CameraSensorSpec()
            sensor.uuid = name
            sensor.sensor_type = getattr(habitat_sim.SensorType, _SENSOR_TYPES[name])
            sensor.channels = 4 if name == "rgb" else 1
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

    def _recompute_navmesh(self) -> None:
        """Shipped navmeshes are for another body, and with none the agent passes through walls."""
        body = self._protocol["body"]
        settings = habitat_sim.NavMeshSettings()
        settings.set_defaults()
        settings.agent_height = body["height"]
        settings.agent_radius = body["radius"]
        settings.agent_max_climb = body["max_climb"]
        settings.cell_height = body["navmesh_cell_height"]
        if not self._sim.recompute_navmesh(self._sim.pathfinder, settings):
            raise RuntimeError("no navmesh could be built for this body")

    def _place(self, position: list[float], rotation: list[float]) -> None:
        # Both are stored as given, so a pose that came from here is restored bit for bit.
        quaternion = mn.Quaternion(mn.Vector3(*rotation[:3]), rotation[3])
        node = self._agent.scene_node
        node.translation = mn.Vector3(*position)
        node.rotation = quaternion if quaternion.is_normalized() else quaternion.normalized()

    def move(self, position: list[float], rotation: list[float], action: str) -> dict[str, Any]:
        self._place(position, rotation)
        collided = self._agent.act(action)
        node = self._agent.scene_node
        return {
            "position": list(node.translation),
            "rotation": [*node.rotation.vector, node.rotation.scalar],
            "collided": bool(collided),
        }

    def render(
        self, position: list[float], rotation: list[float], tilt: float
    ) -> dict[str, np.ndarray]:
        self._place(position, rotation)
        pitch = mn.Quaternion.rotation(mn.Rad(tilt), mn.Vector3.x_axis())
        for sensor in self._agent.scene_node.node_sensors.values():
            sensor.node.rotation = pitch
        observations = self._sim.get_sensor_observations()
        return {name: np.asarray(observations[name]) for name in self._sensors}

    def set_goal(self, slot: int, view_points: np.ndarray) -> dict[str, Any]:
        self._paths[slot] = habitat_sim.MultiGoalShortestPath()
        self._paths[slot].requested_ends = view_points
        return {}

    def distance(self, slot: int, position: list[float]) -> dict[str, Any]:
        path = self._paths[slot]
        path.requested_start = np.array(position, np.float32)
        self._sim.pathfinder.find_path(path)
        return {"distance": float(path.geodesic_distance)}

    def floor_plan(self, cell: float, height: float) -> dict[str, Any]:
        lower, _ = self._sim.pathfinder.get_bounds()
        return {
            "navigable": np.asarray(self._sim.pathfinder.get_topdown_view(cell, height)),
            "origin": [float(lower[0]), float(lower[2])],
        }
