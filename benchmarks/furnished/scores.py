"""The table of furnished homes: python -m benchmarks.furnished.scores [--habitat] [--only ROW...]

Run it again to continue. The row `boxes` is the policy of `onav demo`, which it runs first.
The rows `in-flats` need Debian's package sweethome3d.
"""

import argparse
from pathlib import Path
from typing import Any

import onav
from benchmarks.furnished import designed
from benchmarks.furnished.homes import DEBIAN, make_benchmark
from onav.demo import ACTING, demo

_ACTING_OF: dict[str, dict[str, Any]] = {
    "furnished": {},
    "furnished-transformer": {"sample": True, "temperature": 0.7},
}
_MISLED = {"policy": "benchmarks.searching.Misled", "protocol": "hm3d-small"}
_A_THIRD = {"limit": 200, "spread": True}


def rows(demo_folder: Path) -> dict[str, dict[str, Any]]:
    every: dict[str, dict[str, Any]] = {
        "demonstrator": {"policy": "frontier"},
        "demonstrator-all-goals": {"policy": "frontier", "split": "homes/test"},
        "demonstrator-in-flats": {"policy": "frontier", "split": "flats/test"},
        "boxes": {"policy": demo_folder / "run", **ACTING},
        "furnished-transformer-greedy": {"policy": "furnished-transformer", "lanes": 4},
    }
    for name, acting in _ACTING_OF.items():
        shipped = {"policy": name, "lanes": 4, **acting}
        every[name] = shipped
        every[f"{name}-in-habitat"] = shipped | {"sim": "habitat"}
        every[f"{name}-in-flats"] = shipped | {"split": "flats/test"}
        every[f"{name}-misled"] = _MISLED | _A_THIRD | {"agent_options": {"policy": name, **acting}}
    return every


def _score(
    out: Path, name: str, split: str = "homes/test_hm3d", sim: Any = "builtin", **row: Any
) -> Path:
    episodes = out / split
    where = (episodes, episodes.parent / "scenes", out / "test" / name)
    onav.evaluate(row.pop("policy"), *where, runtime=onav.Runtime(sim=sim), **row)
    return out / "test" / name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--demo", type=Path, default=Path("runs/demo"))
    parser.add_argument("--jar", type=Path, default=designed.JAR)
    parser.add_argument("--habitat", action="store_true")
    parser.add_argument("--only", nargs="+", choices=rows(Path()), metavar="ROW")
    given = parser.parse_args()
    every = rows(given.demo)
    names = given.only or [name for name in every if given.habitat or "sim" not in every[name]]
    make_benchmark(given.out / "homes", [DEBIAN])
    if any(name.endswith("-in-flats") for name in names):
        designed.make_benchmark(given.out / "flats", given.jar)
    if "boxes" in names:
        demo(given.demo)
    for name in names:
        print(onav.report([_score(given.out, name, **every[name])], given.out / f"{name}.md"))


if __name__ == "__main__":
    main()
