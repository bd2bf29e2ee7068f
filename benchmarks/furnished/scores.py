"""The table of furnished homes: python -m benchmarks.furnished.scores [--habitat] [--only ROW...]

Run it again to continue. The row `boxes` is the policy of `onav demo`, which it runs first.
"""

import argparse
from pathlib import Path
from typing import Any

import onav
from benchmarks.furnished.homes import DEBIAN, make_benchmark
from onav.demo import ACTING, demo

_SHIPPED = {"policy": "furnished", "lanes": 4}
_MISLED = {
    "policy": "benchmarks.searching.Misled",
    "agent_options": {"policy": "furnished"},
    "protocol": "hm3d-small",
    "limit": 200,
    "spread": True,
}


def rows(demo_folder: Path) -> dict[str, dict[str, Any]]:
    return {
        "demonstrator": {"policy": "frontier"},
        "demonstrator-all-goals": {"policy": "frontier", "split": "test"},
        "furnished": _SHIPPED,
        "furnished-in-habitat": _SHIPPED | {"sim": "habitat"},
        "misled": _MISLED,
        "boxes": {"policy": demo_folder / "run", **ACTING},
    }


def _score(
    out: Path, name: str, split: str = "test_hm3d", sim: Any = "builtin", **row: Any
) -> Path:
    where = {"episodes": out / "homes" / split, "scenes": out / "homes" / "scenes"}
    onav.evaluate(**where, out=out / "test" / name, runtime=onav.Runtime(sim=sim), **row)
    return out / "test" / name


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/furnished"))
    parser.add_argument("--demo", type=Path, default=Path("runs/demo"))
    parser.add_argument("--habitat", action="store_true")
    parser.add_argument("--only", nargs="+", choices=rows(Path()), metavar="ROW")
    given = parser.parse_args()
    every = rows(given.demo)
    names = given.only or [name for name in every if given.habitat or "sim" not in every[name]]
    make_benchmark(given.out / "homes", [DEBIAN])
    if "boxes" in names:
        demo(given.demo)
    for name in names:
        print(onav.report([_score(given.out, name, **every[name])], given.out / f"{name}.md"))
