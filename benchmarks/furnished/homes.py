"""The frozen benchmark of furnished homes: python -m benchmarks.furnished.homes OUT

Tune on `val_hm3d`, and report `test_hm3d`. No model in the test homes is in any other.
"""

import sys
from pathlib import Path

import onav
from onav.tasks.split import read_split

DEBIAN = Path("/usr/share/sweethome3d/furniture")
"""Where the package sweethome3d-furniture puts its five libraries."""
HOMES = {"min_rooms": 5, "max_rooms": 9, "episodes_per_house": 12}
TEST_FINGERPRINTS = {"test": "7ddd08d534a75a4a", "test_hm3d": "373a0bb7da4ebb92"}


def make_benchmark(out: Path, furniture: list[Path], train: int = 0) -> None:
    onav.make_houses(out, train=train, val=30, test=50, **HOMES, furniture=furniture)
    for split, published in TEST_FINGERPRINTS.items():
        if (found := read_split(out / split).fingerprint) != published:
            print(
                f"Warning: the episodes of {split} ({found}) are not the published ones "
                f"({published}). The furniture differs, or a library computes differently here.",
                file=sys.stderr,
            )


if __name__ == "__main__":
    make_benchmark(Path(sys.argv[1]), [DEBIAN], train=300)
