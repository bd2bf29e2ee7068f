"""Runs under Habitat's interpreter: an exported agent in habitat-lab's own Benchmark."""

import json
import sys
from pathlib import Path

import habitat

folder, episodes, gpu = sys.argv[1:]
sys.path.insert(0, folder)
from onav_agent import Agent  # noqa: E402

small = {"width": 64, "height": 48}
config = {
    "defaults": ["/benchmark/nav/objectnav/objectnav_hm3d", "_self_"],
    "habitat": {
        "dataset": {"data_path": episodes, "scenes_dir": "data/scene_datasets"},
        "simulator": {
            "habitat_sim_v0": {"gpu_device_id": int(gpu)},
            "agents": {"main_agent": {"sim_sensors": {"rgb_sensor": small, "depth_sensor": small}}},
        },
    },
}
Path("small.yaml").write_text("# @package _global_\n" + json.dumps(config))
metrics = habitat.Benchmark("small.yaml").evaluate(Agent(threads=1))
Path("metrics.json").write_text(json.dumps({name: float(x) for name, x in metrics.items()}))
