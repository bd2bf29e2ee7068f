"""Learning from its own rollouts in the small houses: python -m benchmarks.reinforce [--out DIR]

Run it again to continue. Each run has one core. For every seed, the best recipe is cloned, and then
reinforced in houses that it has not seen.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onav
from benchmarks.houses import EPISODES_PER_HOUSE, SPLITS, make_benchmark
from benchmarks.measure import IN_THIS_PROCESS, hardware, on_one_core, training_done
from onav.demo import ACTING
from onav.support.hardware import usable_cores

RECIPE = "houses-gru"
SEEDS = (0, 1, 2)
_PRACTICE_HOUSES = 200
_FURTHER_HOUSES = 150
"""These small houses are only scored in. They narrow the interval of a change in success."""
_SCORED = (*SPLITS, "further")


def prepare(out: Path) -> None:
    make_benchmark(out / "houses")
    for split in SPLITS:
        houses = out / "houses" / split
        where = (houses / "train", houses / "scenes", out / "demos" / split)
        onav.record(*where, config=RECIPE, runtime=onav.Runtime(sim="builtin"))
    small = SPLITS["small"] | {"train": 0, "val": 0, "test": 0}
    small["episodes_per_house"] = EPISODES_PER_HOUSE
    onav.make_houses(out / "houses" / "practice", **small | {"train": _PRACTICE_HOUSES}, seed=1)
    onav.make_houses(out / "houses" / "further", **small | {"test": _FURTHER_HOUSES}, seed=3)


def clone(out: Path, seed: int) -> Path:
    run = out / "runs" / f"cloned-{seed}"
    data = [out / "demos" / split / "rendered" for split in SPLITS]
    on_one_core(
        *("train", "--config", RECIPE, "--data", *data, "--out", run),
        *("--seed", seed, "--loader_workers=0"),
    )
    return run


def _reinforce(out: Path, cloned: Path, seed: int) -> Path:
    run = out / "runs" / f"reinforced-{seed}"
    houses = out / "houses" / "practice"
    on_one_core(
        *("reinforce", "--config", RECIPE, "--init", cloned, "--out", run),
        *("--episodes", houses / "train", "--scenes", houses / "scenes"),
        *("--seed", seed, "--loader_workers=0", *IN_THIS_PROCESS),
    )
    return run


def _score(out: Path, run: Path) -> None:
    for split in _SCORED:
        houses = out / "houses" / split
        on_one_core(
            *("eval", "--policy", run, "--out", out / split / run.name, *IN_THIS_PROCESS),
            *("--episodes", houses / "test", "--scenes", houses / "scenes"),
            *(f"--{option}={value}" for option, value in ACTING.items()),
        )


def run_seed(out: Path, seed: int) -> None:
    cloned = clone(out, seed)
    _score(out, cloned)
    _score(out, _reinforce(out, cloned, seed))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/reinforce"))
    out = parser.parse_args().out
    prepare(out)
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda seed: run_seed(out, seed), SEEDS))
    print(hardware())
    for run in sorted(out.glob("runs/*")):
        print(f"{run.name}: {training_done(run)}")
    for split in _SCORED:
        scores = sorted((out / split).iterdir())
        print(f"The {split} houses\n{onav.report(scores, baseline='cloned-0')}")


if __name__ == "__main__":
    main()
