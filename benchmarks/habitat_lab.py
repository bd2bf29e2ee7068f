"""An agent in a plain loop over habitat-lab's Env, which runs under Habitat's interpreter."""

import socket
import subprocess
from pathlib import Path

import onav
from onav.sim.habitat import find_interpreter
from onav.sim.habitat_worker import wire
from onav.sim.jobs.runtime import gpu_of


def play(
    agent: onav.Agent, houses: Path, scratch: Path, width: int, height: int
) -> dict[tuple[str, str], dict[str, float]]:
    """habitat-lab's metrics for each `val` episode, by its scene and id."""
    (scratch / "data").mkdir()
    (scratch / "data" / "scene_datasets").symlink_to(houses / "scenes")
    (here, there), played = socket.socketpair(), {}
    driver, gpu = Path(__file__).with_name("habitat_lab_driver.py"), -1 if gpu_of(0) is None else 0
    arguments = (there.fileno(), houses / "val" / "val.json.gz", gpu, width, height)
    command = list(map(str, (find_interpreter(None), driver, *arguments)))
    with (
        subprocess.Popen(command, cwd=scratch, pass_fds=[there.fileno()]),
        here,
        here.makefile("rwb") as stream,
    ):
        there.close()
        while message := wire.receive(stream):
            if "goal" in message:
                agent.reset(goal=message["goal"])
            elif "metrics" in message:
                played[tuple(message["episode"])] = message["metrics"]
            else:
                wire.send(stream, {"action": agent.act(message)})
    return played
