"""The results table: python -m benchmarks.results [--out runs/results] [--habitat] [--only ROW...]

Run it again to continue. The rows train side by side, on one core each.
"""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import onav
from benchmarks.houses import EPISODES_PER_HOUSE, SPLITS, make_benchmark
from benchmarks.measure import hardware, on_one_core, training_done
from onav.demo import ACTING
from onav.sim.habitat import find_interpreter
from onav.support.hardware import usable_cores

_RECIPES = Path(__file__).parent / "rows"
_BUILTIN = onav.Runtime(sim="builtin")


class Row(NamedTuple):
    recipe: str | Path
    evaluations: dict[str, dict[str, object]]
    """Options of `onav eval`, by what they add to the row's name."""
    demonstrator: str = "frontier"


_ACTING = {**ACTING, "lanes": EPISODES_PER_HOUSE}
_MASKED = {"": {**_ACTING, "mask_blocked": True}}
ROWS = {
    "best": Row("houses-gru", {"": _ACTING}),
    "transformer": Row(_RECIPES / "transformer.yaml", {**_MASKED, "-unmasked": _ACTING}),
    "rim": Row(_RECIPES / "rim.yaml", _MASKED),
    "rim-aux": Row(_RECIPES / "rim-aux.yaml", _MASKED),
    "gru": Row(_RECIPES / "gru.yaml", _MASKED),
    "shortest-path": Row(_RECIPES / "transformer-shortest-path.yaml", _MASKED, "shortest-path"),
}


def shards_of(out: Path, demonstrator: str) -> list[Path]:
    return [out / "shards" / f"{demonstrator}-{split}" for split in SPLITS]


def demonstrate(out: Path, demonstrator: str) -> None:
    with_targets = _RECIPES / ("rim-aux.yaml" if demonstrator == "frontier" else "transformer.yaml")
    for split, shards in zip(SPLITS, shards_of(out, demonstrator), strict=True):
        houses, demos = out / "houses" / split, out / "demos" / shards.name
        scenes = houses / "scenes"
        onav.record(houses / "train", scenes, demos, demonstrator=demonstrator, runtime=_BUILTIN)
        onav.pack(demos, scenes, shards, config=with_targets, runtime=_BUILTIN)


def score(out: Path, policy: str | Path, name: str, options: dict[str, object]) -> None:
    flags = [f"--{option}={value}" for option, value in {"sim": "builtin", **options}.items()]
    for split in SPLITS:
        houses = out / "houses" / split
        where = ["--episodes", houses / "test", "--scenes", houses / "scenes"]
        where += ["--out", out / split / name]
        on_one_core("eval", "--policy", policy, *where, "--workers=0", *flags)


def _make_row(out: Path, name: str, habitat: bool) -> None:
    if name not in ROWS:
        return score(out, name, name, {})
    row, run = ROWS[name], out / "runs" / name
    data = shards_of(out, row.demonstrator)
    on_one_core(
        "train", "--config", row.recipe, "--data", *data, "--out", run, "--loader_workers=0"
    )
    for suffix, options in row.evaluations.items():
        score(out, run, name + suffix, options)
    if habitat and name == "best":
        score(out, run, "best-in-habitat", {**_ACTING, "sim": "habitat"})


def _summarise(out: Path) -> None:
    print(hardware())
    for log in sorted(out.glob("runs/*/metrics.jsonl")):
        print(f"{log.parent.name}: {training_done(log.parent)}")
    for split in SPLITS:
        finished = sorted(summary.parent for summary in out.glob(f"{split}/*/summary.json"))
        onav.report(finished, out / f"{split}.html")
        print(f"\nThe {split} houses\n{onav.report(finished, out / f'{split}.md')}")


if __name__ == "__main__":
    everything = [*ROWS, "frontier", "random"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/results"))
    parser.add_argument("--habitat", action="store_true", help="also score the best row there")
    parser.add_argument("--only", nargs="+", choices=everything, default=everything)
    given = parser.parse_args()
    if given.habitat:
        find_interpreter(None)
    make_benchmark(given.out / "houses")
    for needed in sorted({ROWS[name].demonstrator for name in given.only if name in ROWS}):
        demonstrate(given.out, needed)
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(lambda name: _make_row(given.out, name, given.habitat), given.only))
    _summarise(given.out)
