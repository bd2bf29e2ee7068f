"""`houses-vlm` in unseen houses: python -m benchmarks.vlm_houses [--out runs/vlm] [--split val]

It is scored beside itself with wrong goals, and beside the small policy on the same
demonstrations. Run it again to continue.
"""

import argparse
import json
import time
from pathlib import Path

import onav
from benchmarks import measure
from benchmarks.houses import EPISODES_PER_HOUSE, SPLITS
from onav.demo import ACTING
from onav.spec.recipe import load_recipe
from onav.support.hardware import usable_cores

TRAINING_HOUSES = 3000
DEMONSTRATIONS_A_HOUSE = 4
"""With frozen tokens nothing can be augmented, so a policy soon knows few houses by heart."""


def run(stage: str, command: str, *arguments: object) -> None:
    began = time.monotonic()
    measure.onav(command, *arguments)
    print(f"{stage}: {(time.monotonic() - began) / 60:.1f} minutes", flush=True)


def in_simulator(houses: Path) -> list[object]:
    return ["--scenes", houses / "scenes", "--sim=builtin", "--workers", usable_cores()]


def demonstrate(out: Path) -> None:
    houses = out / "houses"
    counts = ["--train", TRAINING_HOUSES, "--episodes_per_house", DEMONSTRATIONS_A_HOUSE]
    run("Houses", "houses", *counts, "--val=0", "--out", houses)
    recording = ["--episodes", houses / "train", "--out", out / "demos"]
    run("Recording", "record", *recording, *in_simulator(houses))


def pack(out: Path, recipe: str) -> None:
    packing = ["--config", recipe, "--demos", out / "demos", "--out", out / "shards" / recipe]
    run(f"Packing {recipe}", "pack", *packing, *in_simulator(out / "houses"))


def train(out: Path, recipe: str) -> None:
    """Both policies see each demonstration equally often."""
    epochs = load_recipe("houses-vlm").schedule.epochs
    training = ["--config", recipe, "--data", out / "shards" / recipe, "--schedule.epochs", epochs]
    ranks = ["--devices", usable_cores(), "--loader_workers=0"]
    run(f"Training {recipe}", "train", *training, *ranks, "--out", out / "runs" / recipe)


def score(out: Path, split: str) -> list[Path]:
    unseen = out / "unseen"
    counts = SPLITS["small"] | {"train": 0, "episodes_per_house": EPISODES_PER_HOUSE}
    onav.make_houses(unseen, **counts)
    wrong = {"class_path": "benchmarks.tasks.WrongGoal", "protocol": "hm3d-small"}
    (out / "wrong.yaml").write_text(json.dumps({"base": "hm3d-small", "task": wrong}))
    rows = {
        "houses-vlm": ("houses-vlm", []),
        "wrong goals": ("houses-vlm", ["--protocol", out / "wrong.yaml", "--insist"]),
        "houses-gru": ("houses-gru", []),
    }
    acting = [f"--{name}={value}" for name, value in ACTING.items()]
    for name, (recipe, options) in rows.items():
        played = ["--policy", out / "runs" / recipe, "--episodes", unseen / split, *acting]
        where = [*in_simulator(unseen), "--out", out / split / name]
        run(f"Scoring {name}", "eval", *played, *options, *where)
    return [out / split / name for name in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/vlm"))
    parser.add_argument("--split", choices=("val", "test"), default="test")
    given = parser.parse_args()
    print(measure.hardware())
    demonstrate(given.out)
    for recipe in ("houses-vlm", "houses-gru"):
        pack(given.out, recipe)
        train(given.out, recipe)
        print(measure.training_done(given.out / "runs" / recipe))
    print(onav.report(score(given.out, given.split)))
