"""Runs under Habitat's interpreter: habitat-lab's own Env, driven by its `velocity_control`."""

import json
import sys
from pathlib import Path

import habitat
import numpy as np
from habitat.config.default_structured_configs import VelocityControlActionConfig
from habitat.tasks.nav.nav import VelocityAction

split, scenes_dir, gpu, job_file, out = sys.argv[1:]
job = json.loads(Path(job_file).read_text())
control = job["velocity_control"]
ranges = [control["linear_range"], np.degrees(control["angular_range"]).tolist()]

config = habitat.get_config("benchmark/nav/objectnav/objectnav_hm3d.yaml")
with habitat.config.read_write(config):
    config.habitat.dataset.data_path = split
    config.habitat.dataset.scenes_dir = scenes_dir
    config.habitat.environment.iterator_options.shuffle = False
    config.habitat.environment.max_episode_steps = job["max_steps"]
    config.habitat.task.actions.velocity_control = VelocityControlActionConfig(
        lin_vel_range=ranges[0],
        ang_vel_range=ranges[1],
        min_abs_lin_speed=control["stop_below"][0],
        min_abs_ang_speed=float(np.degrees(control["stop_below"][1])),
        time_step=control["time_step"],
    )
    simulator = config.habitat.simulator
    simulator.habitat_sim_v0.gpu_device_id = int(gpu)
    simulator.habitat_sim_v0.allow_sliding = job["sliding"]
    for sensor in simulator.agents.main_agent.sim_sensors.values():
        sensor.width, sensor.height = 64, 48


def step_and_note_collision(action, *arguments, **options):
    """The action flags a collision, and rendering wipes that before any measure reads it."""
    step(action, *arguments, **options)
    action.has_collided = bool(action._sim.previous_step_collided)


step = VelocityAction.step
VelocityAction.step = step_and_note_collision


def state_after(env, velocity):
    linear, angular = velocity[0], np.degrees(velocity[1])
    scaled = [np.interp(x, bounds, [-1, 1]) for x, bounds in zip([linear, angular], ranges)]  # noqa: B905
    arguments = {"linear_velocity": scaled[0], "angular_velocity": scaled[1]}
    seen = env.step({"action": "velocity_control", "action_args": arguments})
    pose = env.sim.get_agent_state()
    metrics = env.get_metrics()
    return {
        "position": pose.position.tolist(),
        "rotation": [*pose.rotation.imag, pose.rotation.real],
        "odometry": [*seen["gps"].tolist(), *seen["compass"].tolist()],
        "collided": env.task.actions["velocity_control"].has_collided,
        "is_over": env.episode_over,
        **{name: float(metrics[name]) for name in ("distance_to_goal", "success", "spl")},
        "soft_spl": float(metrics["soft_spl"]),
    }


with habitat.Env(config) as env:
    played = []
    for velocities in job["episodes"]:
        env.reset()
        played.append([state_after(env, velocity) for velocity in velocities])
Path(out).write_text(json.dumps(played))
