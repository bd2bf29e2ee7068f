"""Makes `furnished-transformer`: python -m benchmarks.furnished.transformer [--curve]

Run it again to continue. OUT/transformer/reinforced/policy is what ships in configs/policies.
With --curve it then clones in ever more of the homes, and scores each policy on the test homes.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onav
from benchmarks.furnished.homes import DEBIAN, HOMES, make_benchmark
from benchmarks.measure import IN_THIS_PROCESS, hardware, on_one_core, training_done
from onav.spec.episode import scene_name
from onav.support.hardware import usable_cores
from onav.tasks.split import read_split

RECIPE = "furnished-transformer"
PRACTICE_HOMES = 600
FURTHER_HOMES = 64
"""The cloned policy is reinforced in these."""
SPLITS = ("val_hm3d", "val")
CURVE_HOMES = (12, 50, 200)
_CURVE_UPDATES = 800


def make_homes(out: Path) -> None:
    """Among models that the segmenter has not seen, the policy learns how far to trust it."""
    of_val_models = HOMES | {"train": 0, "furniture": [DEBIAN]}
    onav.make_houses(out / "transformer" / "homes", val=PRACTICE_HOMES, seed=1, **of_val_models)
    onav.make_houses(out / "transformer" / "further", val=FURTHER_HOMES, seed=2, **of_val_models)


def record(out: Path, split: str) -> None:
    homes = out / "transformer" / "homes"
    on_one_core(
        *("record", "--config", RECIPE, "--out", out / "transformer" / "demos" / split),
        *("--episodes", homes / split, "--scenes", homes / "scenes", *IN_THIS_PROCESS),
    )


def train(out: Path, name: str, *settings: object) -> Path:
    data = [out / "transformer" / "demos" / split / "rendered" for split in SPLITS]
    run = out / "transformer" / name
    on_one_core(
        *("train", "--config", RECIPE, "--data", *data, "--out", run),
        *("--loader_workers=0", "--precision=auto", *settings),
    )
    print(f"{name}: {training_done(run)}")
    return run


def reinforce(out: Path, cloned: Path) -> None:
    homes = out / "transformer" / "further"
    run = out / "transformer" / "reinforced"
    on_one_core(
        *("reinforce", "--config", RECIPE, "--init", cloned, "--out", run),
        *("--episodes", homes / SPLITS[0], "--scenes", homes / "scenes"),
        *("--loader_workers=0", *IN_THIS_PROCESS),
    )


def train_in_first_homes(out: Path, count: int) -> Path:
    episodes = read_split(out / "transformer" / "homes" / SPLITS[0]).episodes
    homes = sorted({scene_name(episode.scene_id) for episode in episodes})
    scenes = json.dumps(homes[:count])
    settings = ("--subset.scenes", scenes, "--schedule.steps", _CURVE_UPDATES)
    return train(out, f"{count}-homes", *settings)


def score(out: Path, run: Path) -> Path:
    """Return the folder of a run's scores in the test homes."""
    on_one_core(
        *("eval", "--policy", run, "--out", out / "test" / run.name, *IN_THIS_PROCESS),
        *("--episodes", out / "homes" / "test_hm3d", "--scenes", out / "homes" / "scenes"),
    )
    return out / "test" / run.name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--curve", action="store_true")
    given = parser.parse_args()
    out = given.out
    print(hardware())
    make_homes(out)
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda split: record(out, split), SPLITS))
        cloned = train(out, "cloned")
        reinforce(out, cloned)
        if given.curve:
            make_benchmark(out / "homes", [DEBIAN])
            runs = [*cores.map(lambda count: train_in_first_homes(out, count), CURVE_HOMES), cloned]
            scores = list(cores.map(lambda run: score(out, run), runs))
            print(onav.report(scores, out / "curve.md"))


if __name__ == "__main__":
    main()
