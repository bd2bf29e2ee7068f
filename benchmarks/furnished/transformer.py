"""Makes `furnished-transformer`: python -m benchmarks.furnished.transformer [--curve]

Run it again to continue. OUT/transformer/run/policy is what ships in configs/policies.
With --curve it then trains in ever more of the homes, and scores each policy on the test homes.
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
SPLITS = ("val_hm3d", "val")
CURVE_HOMES = (12, 50, 200)
_CURVE_UPDATES = 800


def make_homes(out: Path) -> None:
    """Among models that the segmenter has not seen, the policy learns how far to trust it."""
    counts = {"train": 0, "val": PRACTICE_HOMES}
    onav.make_houses(out / "transformer" / "homes", **counts, seed=1, **HOMES, furniture=[DEBIAN])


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


def score_with_homes(out: Path, count: int) -> Path:
    """Train in the first `count` homes, and return the folder of the policy's scores."""
    episodes = read_split(out / "transformer" / "homes" / SPLITS[0]).episodes
    homes = sorted({scene_name(episode.scene_id) for episode in episodes})
    scenes = json.dumps(homes[:count])
    name = f"{count}-homes"
    run = train(out, name, "--subset.scenes", scenes, "--schedule.steps", _CURVE_UPDATES)
    on_one_core(
        *("eval", "--policy", run, "--out", out / "test" / name, *IN_THIS_PROCESS),
        *("--episodes", out / "homes" / "test_hm3d", "--scenes", out / "homes" / "scenes"),
    )
    return out / "test" / name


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
        train(out, "run")
        if given.curve:
            make_benchmark(out / "homes", [DEBIAN])
            scores = list(cores.map(lambda count: score_with_homes(out, count), CURVE_HOMES))
            print(onav.report(scores, out / "curve.md"))


if __name__ == "__main__":
    main()
