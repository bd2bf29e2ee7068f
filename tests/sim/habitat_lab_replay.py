"""Runs under Habitat's interpreter: habitat-lab's own Env replays a file's demonstrations.

Each step's frames and metrics go into an .npz. Habitat-Web's additions to habitat-lab, which were
written for an older one, are made here: its objects, and its straight-line distance to them.
"""

import gzip
import json
import sys
from pathlib import Path

import habitat
import habitat_sim
import magnum as mn
import numpy as np
from habitat.config.default_structured_configs import HabitatSimSemanticSensorConfig
from habitat.sims.habitat_simulator.habitat_simulator import HabitatSimSemanticSensor
from habitat.tasks.nav.nav import DistanceToGoal

benchmark, split, scenes_dir, gpu, out, config_file = sys.argv[1:]
content = json.loads(gzip.decompress(Path(split).read_bytes()))
extras = [
    {key: episode.pop(key, None) for key in ("reference_replay", "scene_state", "is_thda")}
    for episode in content["episodes"]
]
inserting = any(extra["is_thda"] for extra in extras)
for episode in content["episodes"]:
    episode.update({"scene_dataset_config": config_file} if config_file else {})
    if episode["goals"]:
        key = f"{Path(episode['scene_id']).name}_{episode['object_category']}"
        content["goals_by_category"][key], episode["goals"] = episode["goals"], []
plain = Path(out).with_suffix(".json.gz")
plain.write_bytes(gzip.compress(json.dumps(content).encode()))

config = habitat.get_config(f"benchmark/nav/objectnav/{benchmark}.yaml")
with habitat.config.read_write(config):
    config.habitat.dataset.data_path, config.habitat.dataset.scenes_dir = str(plain), scenes_dir
    config.habitat.environment.iterator_options.shuffle = False
    simulator = config.habitat.simulator
    simulator.habitat_sim_v0.gpu_device_id = int(gpu)
    simulator.habitat_sim_v0.enable_physics = inserting and habitat_sim.built_with_bullet
    sensors = simulator.agents.main_agent.sim_sensors
    sensors.semantic_sensor = HabitatSimSemanticSensorConfig(hfov=79, position=[0, 0.88, 0])
    for sensor in sensors.values():
        sensor.width, sensor.height = 64, 48


def insert(sim, objects):
    templates, added = sim.get_object_template_manager(), sim.get_rigid_object_manager()
    added.remove_all_objects()
    for item in objects:
        name = "data/objects/" + Path(item["object_template"]).name
        has_config = Path(name + ".object_config.json").exists()
        template = templates.create_template(
            name + (".object_config.json" if has_config else ".glb")
        )
        template.scale = mn.Vector3(item["scale"])
        piece = added.add_object_by_template_id(templates.register_template(template))
        piece.semantic_id, piece.translation = int(item["object_id"]), item["position"]
        piece.rotation = mn.Quaternion(mn.Vector3(item["rotation"][:3]), item["rotation"][3])
        piece.motion_type = habitat_sim.physics.MotionType.STATIC
    settings = sim.pathfinder.nav_mesh_settings
    settings.include_static_objects = True
    sim.recompute_navmesh(sim.pathfinder, settings)


def straight_line(measure, episode, *_, **__):
    here = measure._sim.get_agent_state().position
    measure._metric = min(np.linalg.norm(here - np.array(goal.position)) for goal in episode.goals)


def drawing_object_ids():
    specification = habitat_sim.CameraSensorSpec()
    specification.semantic_target = type(specification.semantic_target).OBJECT_ID
    return specification


if benchmark == "objectnav_hssd-hab":  # By default, furniture is drawn with its category's id.
    HabitatSimSemanticSensor._get_default_spec = staticmethod(drawing_object_ids)
recorded, geodesic = {}, DistanceToGoal.update_metric
with habitat.Env(config) as env:
    success = env.task.measurements.measures["success"]
    for number, extra in enumerate(extras):
        if inserting:
            insert(env.sim, extra["scene_state"]["objects"] if extra["is_thda"] else [])
        DistanceToGoal.update_metric = straight_line if extra["is_thda"] else geodesic
        success._success_distance = 1.0 if extra["is_thda"] else 0.1
        steps = [env.reset() | env.get_metrics()]
        assert env.current_episode.episode_id == str(number)
        on_foot = [
            [view.agent_state.position for view in g.view_points] for g in env.current_episode.goals
        ]
        start = env.sim.get_agent_state().position
        recorded[f"{number}/on_foot"] = env.sim.geodesic_distance(start, np.concatenate(on_foot))
        for step in extra["reference_replay"][1:]:
            steps.append(env.step(step["action"].lower()) | env.get_metrics())
        recorded |= {f"{number}/{name}": [step[name] for step in steps] for name in steps[0]}
np.savez(out, **recorded)
