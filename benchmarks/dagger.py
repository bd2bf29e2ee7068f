"""DAgger beside cloning in the large houses: python -m benchmarks.dagger [--out runs/dagger]

Run it again to continue. Each run has one core. For every seed, cloning gets as many labelled
steps and as many updates as DAgger had, and a batch size that shows it as many steps.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

import onav
from benchmarks.houses import SPLITS, make_benchmark
from benchmarks.measure import hardware, on_one_core, training_done
from onav.data.corpus import Corpus
from onav.data.selection import select
from onav.demo import ACTING
from onav.spec.recipe import load_recipe
from onav.support.hardware import usable_cores

RECIPE = "houses-dagger"
SEEDS = (0, 1, 2)
HOUSES = {
    "first": {"seed": 0, "train": 360, "episodes_per_house": 8, "min_rooms": 4},
    "further": {"seed": 1, "train": 90, "episodes_per_house": 20, "min_rooms": 9},
}
"""DAgger begins on demonstrations in `first`, and collects in `further`."""
FIRST_STEPS = 220_000
_BUILTIN = onav.Runtime(sim="builtin")


def _data(out: Path) -> list[Path]:
    return [out / "demos" / f"noisy-{name}" / "rendered" for name in HOUSES]


def _demonstrate(out: Path) -> None:
    for name, options in HOUSES.items():
        houses = out / "houses" / name
        onav.make_houses(houses, val=0, max_rooms=SPLITS["large"]["max_rooms"], **options)
        where = (houses / "train", houses / "scenes", out / "demos" / f"noisy-{name}")
        onav.record(*where, config=RECIPE, runtime=_BUILTIN)


def _score(out: Path, name: str) -> None:
    houses = out / "houses" / "large"
    on_one_core(
        *("eval", "--policy", out / "runs" / name, "--out", out / "test" / name),
        *("--episodes", houses / "test", "--scenes", houses / "scenes", "--sim=builtin"),
        *("--workers=0", *(f"--{option}={value}" for option, value in ACTING.items())),
    )


def _dagger(out: Path, seed: int) -> None:
    houses = out / "houses" / "further"
    name = f"dagger-{seed}"
    on_one_core(
        *("dagger", "--config", RECIPE, "--data", _data(out)[0]),
        *("--episodes", houses / "train", "--scenes", houses / "scenes"),
        *("--out", out / "runs" / name, "--seed", seed, "--subset.steps", FIRST_STEPS),
        *("--sim=builtin", "--workers=0", "--loader_workers=0"),
    )
    _score(out, name)


def _budget(out: Path) -> tuple[int, int, float]:
    """Return DAgger's labelled steps, updates and steps seen in an update, as the seeds' means."""
    runs = [out / "runs" / f"dagger-{seed}" for seed in SEEDS]
    collected = [sum(onav.inspect(d)["steps"] for d in r.glob("rounds/*/rendered")) for r in runs]
    logs = [(run / "metrics.jsonl").read_text().splitlines() for run in runs]
    seen = mean(json.loads(line)["demo_steps"] for log in logs for line in log)
    return FIRST_STEPS + round(mean(collected)), len(logs[0]), seen


def _clone(out: Path, seed: int) -> None:
    labelled, updates, seen = _budget(out)
    name = f"noisy-{seed}"
    recipe = load_recipe(RECIPE, {"subset.steps": labelled})
    length = mean(each.entry.steps for each in select(Corpus(_data(out)), recipe).training)
    on_one_core(
        *("train", "--config", RECIPE, "--data", *_data(out), "--out", out / "runs" / name),
        *("--seed", seed, "--subset.steps", labelled, "--schedule.steps", updates),
        *("--batch_size", round(seen / length), "--loader_workers=0"),
    )
    _score(out, name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/dagger"))
    out = parser.parse_args().out
    make_benchmark(out / "houses", ["large"])
    _demonstrate(out)
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda seed: _dagger(out, seed), SEEDS))
        list(cores.map(lambda seed: _clone(out, seed), SEEDS))
    print(f"{hardware()}\n{_budget(out)[0]:,} labelled steps")
    for run in sorted(out.glob("runs/*")):
        print(f"{run.name}: {training_done(run)}")
    evaluations = [out / "test" / f"{arm}-{seed}" for arm in ("noisy", "dagger") for seed in SEEDS]
    onav.report(evaluations, out / "report.html")
    print(onav.report(evaluations, out / "report.md"))
