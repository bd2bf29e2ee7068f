"""The README's figures over 3 seeds: python -m benchmarks.headlines [--out runs/headlines]

A seed changes the first weights and the batches. The demonstrations and the test episodes stay the
same. Run it again to continue.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import onav
from benchmarks import results
from benchmarks.houses import SPLITS, make_benchmark
from benchmarks.measure import hardware, on_one_core, training_done
from onav.demo import ACTING, RECIPE, demo
from onav.support.hardware import usable_cores

SEEDS = (0, 1, 2)
_BEST = results.ROWS["best"]


def _train(recipe: str | Path, data: list[Path], run: Path, seed: int) -> None:
    where = ("--data", *data, "--out", run)
    on_one_core("train", "--config", recipe, *where, f"--seed={seed}", "--loader_workers=0")
    print(f"{run.name}: {training_done(run)}")


def _demo_again(out: Path, seed: int) -> None:
    run, unseen = out / "runs" / f"demo-{seed}", out / "demo" / "unseen"
    _train(RECIPE, [out / "demo" / "shards"], run, seed)
    where = ("--episodes", unseen / "test", "--scenes", unseen / "scenes")
    acting = (f"--{option}={value}" for option, value in ACTING.items())
    scores = out / "demo-scores" / run.name
    on_one_core(
        "eval", "--policy", run, *where, "--out", scores, "--sim=builtin", "--workers=0", *acting
    )


def _best(out: Path, seed: int) -> None:
    run = out / "runs" / f"best-{seed}"
    _train(_BEST.recipe, results.shards_of(out, _BEST.demonstrator), run, seed)
    results.score(out, run, run.name, _BEST.evaluations[""])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/headlines"))
    out = parser.parse_args().out
    demo(out / "demo")
    make_benchmark(out / "houses")
    results.demonstrate(out, _BEST.demonstrator)
    jobs = [partial(_best, out, seed) for seed in SEEDS]
    jobs += [partial(_demo_again, out, seed) for seed in SEEDS[1:]]
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda job: job(), jobs))
    print(hardware())
    print(onav.report([out / "demo" / "eval", *sorted((out / "demo-scores").iterdir())]))
    for split in SPLITS:
        print(f"The {split} houses\n{onav.report(sorted((out / split).iterdir()))}")
