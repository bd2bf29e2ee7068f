"""Runs under Habitat's interpreter: habitat-lab's own GPS of three dimensions, along one walk."""

import json
import sys
from pathlib import Path

import habitat

episodes, gpu, *actions = sys.argv[1:]
overrides = [
    f"habitat.dataset.data_path={episodes}",
    f"habitat.simulator.habitat_sim_v0.gpu_device_id={gpu}",
    "habitat.task.lab_sensors.gps_sensor.dimensionality=3",
]
for sensor in ("rgb", "depth"):
    settings = f"habitat.simulator.agents.main_agent.sim_sensors.{sensor}_sensor"
    overrides += [f"{settings}.width=64", f"{settings}.height=48"]
config = habitat.get_config("benchmark/nav/objectnav/objectnav_hm3d.yaml", overrides)
with habitat.Env(config) as environment:
    seen = [environment.reset(), *(environment.step(action.lower()) for action in actions)]
Path("gps.json").write_text(json.dumps([each["gps"].tolist() for each in seen]))
