"""Datasets of random features, for measuring and testing without a simulator."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from onav.formats.inputs import Inputs
from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD, complete_dataset
from onav.formats.shards import Sample, step_arrays, write_shard
from onav.spec.protocol import load_protocol
from onav.spec.streams import Stream

GOALS = ("bed", "chair", "sofa")


def log_normal_lengths(count: int, most: int | None = None) -> list[int]:
    """Like Habitat-Web's: median 170, sigma 0.8."""
    lengths = np.random.default_rng(0).lognormal(np.log(170), 0.8, count)
    return lengths.round().clip(2, most).astype(int).tolist()


def random_samples(
    lengths: Sequence[int], width: int, goals: Sequence[str] = GOALS, seed: int = 0
) -> Iterator[Sample]:
    for number, steps in enumerate(lengths):
        random = np.random.default_rng((seed, number))
        actions = np.append(random.choice([1, 1, 1, 2, 3, 4, 5], steps - 1), 0)
        gps, compass = random.normal(size=(steps, 2)), random.uniform(-3, 3, steps)
        arrays = step_arrays(actions, actions, gps, compass) | {
            "rgb": random.random((steps, width), np.float32).astype(np.float16),
            "depth": random.random((steps, width), np.float32).astype(np.float16),
            "target_map": random.integers(256, size=(steps, 2, 48, 6), dtype=np.uint8),
            "target_categories": random.choice([0, 0.2], (steps, len(goals))).astype(np.float16),
        }
        yield Sample(f"scene{number % 4}", str(number), goals[number % len(goals)], arrays)


def write_dataset(folder: Path, samples: Iterator[Sample], goals: Sequence[str] = GOALS) -> Path:
    shards, width = [], 0
    while group := [s for _, s in zip(range(DEMONSTRATIONS_PER_SHARD), samples, strict=False)]:
        width = group[0].arrays["rgb"].shape[1]
        shards.append(write_shard(folder, f"{len(shards):06d}", group))
    stream = Stream("float16", (width,))
    inputs = Inputs(load_protocol("mp3d-2021"), {"rgb": stream, "depth": stream}, {}, False, False)
    targets = {
        "target_map": Stream("uint8", (2, 48, 6)),
        "target_categories": Stream("float16", (len(goals),)),
    }
    complete_dataset(folder, inputs, targets, list(goals), shards, {"synthetic": True})
    return folder
