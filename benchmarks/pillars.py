"""Drives the ROS guide's exported agent among new pillars: python -m benchmarks.pillars EXPORTED"""

import argparse
import runpy
from pathlib import Path

import numpy as np
import simplejpeg

from data_tools.example_bags import PILLAR_RADIUS, draw_pillars, view

_TRIPS = 50
_DISTANCES = ((1.5, 2.4), (3, 5))
_MOST_STEPS = 160
_ARRIVED = 0.3


def _trip(random: np.random.Generator, pillars: np.ndarray, metres: tuple[float, float]):
    """Return a start, a yaw and a goal that have room, with a pillar on the line between them."""
    while True:
        start = complex(*random.uniform(-5, 5, 2))
        yaw = random.uniform(-np.pi, np.pi)
        goal = start + random.uniform(*metres) * np.exp(1j * (yaw + random.uniform(-1, 1)))
        distances = abs(pillars[:, None] - np.linspace(start, goal, 80)).min(axis=0)
        if min(distances[0], distances[-1]) > 0.7 and distances.min() < PILLAR_RADIUS:
            return start, yaw, goal


def drive(agent, seed: int, metres: tuple[float, float], is_blind: bool) -> tuple[bool, bool]:
    """Return whether it stopped at the goal, and whether its centre was ever inside a pillar."""
    random = np.random.default_rng(seed)
    pillars, colours = draw_pillars(random)
    place, yaw, goal = _trip(random, pillars, metres)
    has_hit = False
    agent.reset()
    for _ in range(_MOST_STEPS):
        seen = (np.append(pillars, goal) - place) * np.exp(-1j * yaw)
        frame = simplejpeg.decode_jpeg(view(seen[: 0 if is_blind else -1], colours))
        pointer = [abs(seen[-1]), np.angle(seen[-1])]
        path, stop = agent.act({"rgb": frame, "pointgoal_with_gps_compass": pointer})
        if stop:
            return abs(goal - place) < _ARRIVED, has_hit
        ahead, _, heading = path[1] / 0.5
        for _ in range(5):
            place += max(0, ahead) * 0.05 * np.exp(1j * yaw)
            yaw += heading * 0.05
            has_hit |= abs(pillars - place).min() < PILLAR_RADIUS
    return False, has_hit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("exported", type=Path)
    agent = runpy.run_path(str(parser.parse_args().exported / "onav_agent.py"))["Agent"]()
    print("| Frames | Trips | Arrives | Hits a pillar |\n|---|---|---|---|")
    for name, is_blind in (("As they are", False), ("With the pillars erased", True)):
        trips = [
            drive(agent, 100 + number, metres, is_blind)
            for metres in _DISTANCES
            for number in range(_TRIPS)
        ]
        arrivals, hits = np.sum(trips, axis=0)
        print(f"| {name} | {len(trips)} | {arrivals} | {hits} |")


if __name__ == "__main__":
    main()
