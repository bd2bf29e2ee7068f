"""Runs under Habitat's interpreter: habitat-lab's own Env, asking for actions over a socket."""

import socket
import sys
from pathlib import Path

import habitat

sys.path.insert(0, str(Path(__file__).parents[1] / "onav" / "sim" / "habitat_worker"))
import wire

descriptor, episodes, gpu, width, height = sys.argv[1:]
stream = socket.socket(fileno=int(descriptor)).makefile("rwb")
config = habitat.get_config("benchmark/nav/objectnav/objectnav_hm3d.yaml")
with habitat.config.read_write(config):
    config.habitat.dataset.data_path = episodes
    config.habitat.dataset.scenes_dir = "data/scene_datasets"
    config.habitat.environment.iterator_options.shuffle = False
    config.habitat.simulator.habitat_sim_v0.gpu_device_id = int(gpu)
    for sensor in config.habitat.simulator.agents.main_agent.sim_sensors.values():
        sensor.width, sensor.height = int(width), int(height)
with habitat.Env(config) as env:
    for _ in env.episodes:
        observations, steps = env.reset(), 0
        episode = env.current_episode
        wire.send(stream, {"goal": episode.object_category})
        while not env.episode_over:
            wire.send(stream, dict(observations))
            observations, steps = env.step(wire.receive(stream)["action"]), steps + 1
        metrics = {name: float(value) for name, value in env.get_metrics().items()}
        name = [Path(episode.scene_id).name.split(".")[0], episode.episode_id]
        wire.send(stream, {"metrics": {**metrics, "steps": steps}, "episode": name})
wire.send(stream, {})
