"""onav's work on a frame, Habitat's start, and evaluation beside habitat-lab's Env.

python -m benchmarks.in_habitat [--policy POLICY] [--episodes N]

ONAV_HABITAT_PYTHON must have habitat-lab too.
"""

import argparse
import json
import resource
import subprocess
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import onav
from benchmarks import measure
from benchmarks.habitat_lab import play
from onav.sim.habitat import find_interpreter, without_alpha
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.support.frame_operations import resize
from onav.tasks.split import read_split

_PLAIN_START = """
import habitat_sim, sys
settings, camera = habitat_sim.SimulatorConfiguration(), habitat_sim.CameraSensorSpec()
settings.scene_id, settings.gpu_device_id, camera.uuid = sys.argv[1], int(sys.argv[2]), "rgb"
agent = habitat_sim.AgentConfiguration(sensor_specifications=[camera])
habitat_sim.Simulator(habitat_sim.Configuration(settings, [agent]))
"""


def frames() -> None:
    rgba = np.random.default_rng(0).integers(256, size=(480, 640, 4), dtype=np.uint8)

    def resized(method: str) -> np.ndarray:
        return resize(without_alpha(rgba)[None], 298, 224, method)

    for method in ("bilinear", "bicubic"):
        seconds = timeit.repeat(partial(resized, method), number=1, repeat=300)
        print(f"A frame, {method}: {1000 * np.median(seconds):.2f} ms")


def _cpu_of_children(work: Callable[[], object]) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    work()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def starting(houses: Path) -> None:
    (scene,) = find_scenes(read_split(houses / "val", 1).episodes, houses / "scenes").values()

    def own() -> None:
        protocol, gpu = load_protocol("hm3d-2022"), gpu_of(0)
        with closing(open_simulator(onav.Runtime(), protocol, ["rgb"], gpu)) as simulator:
            simulator.load(scene)

    gpu = "-1" if gpu_of(0) is None else "0"
    command = [find_interpreter(None), "-c", _PLAIN_START, str(scene.file), gpu]
    plain = partial(subprocess.run, command, check=True, capture_output=True)
    fast, slow = map(_cpu_of_children, (own, plain))
    print(f"Starting, with a scene: {fast:.1f} s of CPU; plain habitat-sim {slow:.1f} s")


def evaluation(policy: str, houses: Path, scratch: Path) -> None:
    started = time.perf_counter()
    agent = onav.load_agent(policy, sample=True, temperature=0.7)
    camera = agent._inputs.protocol.camera
    played = play(agent, houses, scratch, camera.width, camera.height)
    seconds, steps = time.perf_counter() - started, sum(m["steps"] for m in played.values())
    print(f"habitat-lab's Env: {steps:,} steps in {seconds:.0f} s, {steps / seconds:.0f} a second")
    where = ("--episodes", houses / "val", "--scenes", houses / "scenes", "--out", scratch / "eval")
    seconds = measure.onav("eval", "--policy", policy, *where, "--sample", "--temperature=0.7")[1]
    lines = (scratch / "eval" / "episodes.jsonl").read_text().splitlines()
    steps = sum(json.loads(line)["steps"] for line in lines)
    print(f"onav eval: {steps:,} steps in {seconds:.0f} s, {steps / seconds:.0f} a second")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--policy", default="runs/demo/run")
    parser.add_argument("--episodes", type=int, default=16, help="In each of 6 houses.")
    given = parser.parse_args()
    print(measure.hardware())
    with tempfile.TemporaryDirectory() as name:
        houses = Path(name, "houses")
        onav.make_houses(houses, train=0, val=6, episodes_per_house=given.episodes)
        frames()
        starting(houses)
        evaluation(given.policy, houses, Path(name))
