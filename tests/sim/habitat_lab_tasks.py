"""Runs under Habitat's interpreter: habitat-lab's Env takes given actions, as a benchmark sets it.

Each step's observations and metrics go into an .npz.
"""

import json
import sys

import habitat
import numpy as np

benchmark, split, scenes, gpu, actions, out = sys.argv[1:]
config = habitat.get_config(f"benchmark/nav/{benchmark}.yaml")
with habitat.config.read_write(config):
    config.habitat.dataset.data_path, config.habitat.dataset.scenes_dir = split, scenes
    config.habitat.environment.iterator_options.shuffle = False
    config.habitat.simulator.habitat_sim_v0.gpu_device_id = int(gpu)
    config.habitat.task.measurements.pop("top_down_map", None)
recorded = {}
with habitat.Env(config) as env:
    if "imagegoal_sensor" in config.habitat.task.lab_sensors:
        for episode in env.episodes:  # The hash of a text, its seed, differs in every process.
            episode.episode_id = int(episode.episode_id)
    for number, taken in enumerate(json.loads(actions)):
        steps = [env.reset() | env.get_metrics()]
        steps += [env.step(action) | env.get_metrics() for action in taken]
        recorded |= {f"{number}/{name}": [step[name] for step in steps] for name in steps[0]}
np.savez(out, **recorded)
