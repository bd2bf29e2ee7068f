"""The demonstrator's own future poses, followed as waypoints: python -m benchmarks.following OUT

This is the most that a policy of waypoints could score with each way of following them. The
demonstrator acts without noise in the small test houses, and its poses are then given as a policy
would give them.
"""

import argparse
import math
from pathlib import Path
from unittest import mock

import numpy as np

import onav
from benchmarks.houses import make_benchmark
from onav.data.futures import planar_poses
from onav.sim.experts.baselines import SCRIPTS
from onav.sim.experts.script import Script
from onav.spec.motions import seen_from
from onav.spec.pose import gps_and_compass

PROTOCOLS = {"actions": "hm3d-small", "velocities": "hm3d-small-velocity"}
_HORIZON = 8


class Foresight(Script):
    """Gives the next of the poses that the episode's demonstration went through."""

    spacing = 1

    def __init__(self, environment, random) -> None:
        super().__init__(environment, random)
        poses = [environment.episode.start]
        for action in environment.episode.demonstration.actions[:-1].tolist():
            poses.append(environment.simulator.move(poses[-1], action)[0])
        gps, compass = zip(*(gps_and_compass(poses[0], pose) for pose in poses), strict=True)
        planar = planar_poses(np.array(gps), np.array(compass))
        self._ahead = np.concatenate([planar[self.spacing : -1 : self.spacing], planar[-1:]])
        self._heading = 0.0

    def act(self, observation) -> onav.Waypoints:
        self._heading += math.remainder(observation.compass - self._heading, math.tau)
        forward, right = observation.gps
        path = seen_from(np.array([forward, -right, self._heading]), self._ahead)
        while len(path) and self._is_reached(path[0]):
            path = path[1:]
        self._ahead = self._ahead[len(self._ahead) - len(path) + 1 :]
        if not len(path):
            return onav.Waypoints(np.zeros((1, 3)), stop=True)
        return onav.Waypoints(path[:_HORIZON])

    def _is_reached(self, waypoint: np.ndarray) -> bool:
        x, y, heading = waypoint
        is_near = math.hypot(x, y) < self.protocol.forward_step / 2
        return is_near and abs(heading) < math.radians(self.protocol.turn_degrees) / 2


def follow(
    demos: Path, scenes: Path, out: Path, way: str, spacing: int, runtime: onav.Runtime, **options
) -> dict:
    """Evaluate in this process, with `Foresight` in the place of the script `replay`."""
    script = type("Foresight", (Foresight,), {"spacing": spacing})
    with mock.patch.dict(SCRIPTS, replay=script):
        protocol = PROTOCOLS[way]
        return onav.evaluate(
            "replay", demos, scenes, out, protocol=protocol, runtime=runtime, **options
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--sim", choices=["builtin", "habitat"], default="builtin")
    parser.add_argument("--spacings", type=int, nargs="+", default=[1, 2, 4])
    given = parser.parse_args()
    here = onav.Runtime(sim=given.sim, workers=0)
    make_benchmark(given.out / "houses", ["small"])
    houses = given.out / "houses" / "small"
    folder = given.out / f"following in {given.sim}"
    onav.record(houses / "test", houses / "scenes", folder / "demos", noise=0, runtime=here)
    for spacing in given.spacings:
        for way in PROTOCOLS:
            out = folder / f"{way}, spacing {spacing}"
            summary = follow(folder / "demos", houses / "scenes", out, way, spacing, here)
            scores = f"success {summary['success']:.1%}, SPL {summary['spl']:.1%}"
            print(f"{out.name}: {summary['episodes']} episodes, {scores}", flush=True)
