"""Steps a second of a back end, and episodes a second of evaluation, start-up included.

python -m benchmarks.simulators [--sim habitat] [--policy POLICY] [--furniture FILE...]
"""

import argparse
import tempfile
import time
from contextlib import closing
from pathlib import Path

import numpy as np

import onav
from benchmarks import measure
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split

_SENSORS, _STEPS = ("rgb", "depth"), 1000


def steps_per_second(houses: Path, runtime: onav.Runtime) -> float:
    """A random walk through each house, with RGB-D at 64 by 48, GPS and compass."""
    first_of_each = [e for e in read_split(houses / "val").episodes if e.position == 0]
    actions, seconds = np.random.default_rng(0).choice([1, 1, 2, 3], _STEPS).tolist(), []
    with closing(open_simulator(runtime, load_protocol("hm3d-small"), _SENSORS, gpu_of(0))) as sim:
        for listed in first_of_each:
            sim.load(*find_scenes([listed], houses / "scenes").values())
            environment = Environment(sim, EpisodeFile(listed.file).episode(0))
            started = time.perf_counter()
            for action in actions:
                environment.step(action)
                environment.observe(_SENSORS)
            seconds.append(time.perf_counter() - started)
    return _STEPS / float(np.mean(seconds[1:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sim", default="builtin")
    parser.add_argument("--policy")
    parser.add_argument("--furniture", nargs="+", default=())
    given = parser.parse_args()
    print(measure.hardware())
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        onav.make_houses(folder, train=0, val=6, episodes_per_house=32, furniture=given.furniture)
        print(f"{given.sim}: {steps_per_second(folder, onav.Runtime(sim=given.sim)):,.0f} steps/s")
        for workers, lanes in ((1, 1), (2, 8)) if given.policy else ():
            paths = ["--episodes", folder / "val", "--scenes", folder / "scenes"]
            options = ["--sim", given.sim, "--workers", workers, "--lanes", lanes, "--sample"]
            run = measure.onav(
                "eval", "--policy", given.policy, *paths, *options, "--out", folder / str(lanes)
            )
            print(f"{workers} worker(s) of {lanes} lane(s): {192 / run.seconds:.1f} episodes/s")
