"""Draws scenes in one habitat-sim with its own defaults. It runs under Habitat's interpreter."""

import json
import sys

import habitat_sim
import numpy as np


def configuration(scene):
    settings = habitat_sim.SimulatorConfiguration()
    settings.scene_id = scene
    settings.gpu_device_id = -1
    agent = habitat_sim.AgentConfiguration()
    camera = habitat_sim.CameraSensorSpec()
    camera.uuid = "rgb"
    camera.resolution = [48, 64]
    camera.hfov = 79
    camera.position = [0.0, 0.88, 0.0]
    agent.sensor_specifications = [camera]
    return habitat_sim.Configuration(settings, [agent])


if __name__ == "__main__":
    out, position, *scenes = sys.argv[1:]
    frames = []
    with habitat_sim.Simulator(configuration(scenes[0])) as simulator:
        for scene in scenes:
            simulator.reconfigure(configuration(scene))
            state = habitat_sim.AgentState(position=np.array(json.loads(position)))
            simulator.get_agent(0).set_state(state)
            frames.append(np.array(simulator.get_sensor_observations()["rgb"][..., :3]))
    np.save(out, frames)
