"""The frozen benchmark: python -m benchmarks.houses OUT

Train in `train`, tune on `val`, and report `test`. No two of them share a house.
"""

import sys
from collections.abc import Iterable
from pathlib import Path

import onav
from onav.tasks.split import read_split

SPLITS = {
    "small": {"min_rooms": 4, "max_rooms": 6, "train": 360, "val": 30, "test": 50},
    "large": {"min_rooms": 9, "max_rooms": 12, "train": 140, "val": 20, "test": 50},
}
EPISODES_PER_HOUSE = 10
TEST_FINGERPRINTS = {"small": "4bf89c71ef9a1a55", "large": "14d71ce0da65ea25"}


def make_benchmark(out: Path, splits: Iterable[str] = SPLITS) -> None:
    for split in splits:
        options = SPLITS[split]
        onav.make_houses(out / split, **options, episodes_per_house=EPISODES_PER_HOUSE, seed=0)
        found = read_split(out / split / "test").fingerprint
        if found != TEST_FINGERPRINTS[split]:
            print(
                f"Warning: the {split} test episodes ({found}) are not the published ones "
                f"({TEST_FINGERPRINTS[split]}). NumPy or Shapely may compute differently here.",
                file=sys.stderr,
            )


if __name__ == "__main__":
    make_benchmark(Path(sys.argv[1]))
