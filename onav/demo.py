"""`onav demo`: the whole job on generated houses. Every stage continues if it is run again."""

from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from onav.evaluation.evaluate import evaluate
from onav.evaluation.report.report import AS_WRITTEN, report
from onav.ingest.pack import pack
from onav.ingest.record import record
from onav.jobs.outputs import Output, require_own_file
from onav.scenes.generate import make_houses
from onav.sim.habitat import find_interpreter
from onav.sim.jobs.runtime import Runtime
from onav.support.errors import log
from onav.support.files import local_path
from onav.support.hardware import usable_cores, visible_gpus
from onav.training.train import train

RECIPE = "houses-transformer"
ACTING: dict[str, Any] = {"sample": True, "temperature": 0.7, "lanes": 4}
"""Greedy actions can circle for ever, and at a temperature of 1 a stray STOP ends long searches."""
_MOST_CPU_RANKS = 4
_STAGES = {
    "houses": "houses",
    "unseen": "houses",
    "demos": "record",
    "shards": "pack",
    "run": "train",
    "random": "eval",
    "demonstrator": "eval",
    "eval": "eval",
}


class _Size(NamedTuple):
    houses: int
    episodes_per_house: int
    unseen_houses: int
    overrides: dict[str, Any] | None


_FULL = _Size(210, 10, 20, None)
_QUICK = _Size(2, 6, 1, {"schedule": {"steps": 5, "warmup_steps": 1}})


def demo(
    out: str | Path = "runs/demo",
    sim: Literal["habitat", "builtin"] = "builtin",
    habitat_python: str | None = None,
    quick: bool = False,
) -> tuple[str, Path]:
    """Run every stage, and return the table of scores and the path of the page.

    Args:
        out: The folder to write.
        sim: The simulator.
        habitat_python: The interpreter that has habitat-sim. By default it is ONAV_HABITAT_PYTHON.
        quick: Use a few houses and steps, to check the machinery. It will not navigate.
    """
    out = local_path(out)
    runtime = Runtime(sim=sim, habitat_python=habitat_python)
    if runtime.sim == "habitat":
        find_interpreter(runtime.habitat_python)
    for name, command in _STAGES.items():  # Check every output folder before starting.
        Output(out / name, command)
    page = require_own_file(out / "report.html", AS_WRITTEN[".html"])
    size = _QUICK if quick else _FULL
    houses = out / "houses"
    unseen = out / "unseen"

    log.info("1/5 Generating houses")
    make_houses(houses, train=size.houses, val=0, episodes_per_house=size.episodes_per_house)
    make_houses(unseen, train=0, val=0, test=size.unseen_houses, episodes_per_house=10)

    log.info("2/5 Recording scripted demonstrations")
    record(houses / "train", houses / "scenes", out / "demos", runtime=runtime)

    log.info("3/5 Packing them into shards")
    pack(out / "demos", houses / "scenes", out / "shards", config=RECIPE, runtime=runtime)

    log.info("4/5 Training")
    ranks = 1 if visible_gpus() else min(usable_cores(), _MOST_CPU_RANKS)
    policy = train(RECIPE, out / "shards", out / "run", overrides=size.overrides, devices=ranks)

    log.info("5/5 Evaluating in houses that the policy has not seen")
    score = partial(evaluate, episodes=unseen / "test", scenes=unseen / "scenes", runtime=runtime)
    score("random", out=out / "random")
    score("frontier", out=out / "demonstrator")
    score(policy, out=out / "eval", **ACTING)
    evaluations = [out / "random", out / "demonstrator", out / "eval"]
    return report(evaluations, page, names={"eval": "trained policy"}), page
