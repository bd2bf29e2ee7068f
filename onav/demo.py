"""`onav demo`: the whole job on generated houses. Every stage continues if it is run again."""

from pathlib import Path
from typing import Any, Literal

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


def demo(
    out: str | Path = "runs/demo",
    sim: Literal["habitat", "builtin"] = "builtin",
    habitat_python: str | None = None,
    quick: bool = False,
) -> tuple[str, Path]:
    """Returns the table of scores and the path of the page.

    Args:
        out: The folder to write.
        sim: The simulator.
        habitat_python: The interpreter that has habitat-sim. By default ONAV_HABITAT_PYTHON.
        quick: A few houses and steps, to check the machinery. It will not navigate.
    """
    out, runtime = local_path(out), Runtime(sim=sim, habitat_python=habitat_python)
    if runtime.sim == "habitat":
        find_interpreter(runtime.habitat_python)
    houses, unseen = out / "houses", out / "unseen"
    scenes = houses / "scenes"
    for name, command in _STAGES.items():  # Each would refuse its folder, but only in its turn.
        Output(out / name, command)
    page = require_own_file(out / "report.html", AS_WRITTEN[".html"])
    log.info("1/5 Generating houses")
    make_houses(houses, train=2 if quick else 210, val=0, episodes_per_house=6 if quick else 10)
    make_houses(unseen, train=0, val=0, test=1 if quick else 20, episodes_per_house=10)
    log.info("2/5 Recording scripted demonstrations")
    record(houses / "train", scenes, out / "demos", runtime=runtime)
    log.info("3/5 Packing them into shards")
    pack(out / "demos", scenes, out / "shards", config=RECIPE, runtime=runtime)
    log.info("4/5 Training")
    ranks = 1 if visible_gpus() else min(usable_cores(), _MOST_CPU_RANKS)
    briefly = {"schedule": {"steps": 5, "warmup_steps": 1}} if quick else None
    policy = train(RECIPE, out / "shards", out / "run", overrides=briefly, devices=ranks)
    log.info("5/5 Evaluating in houses that the policy has not seen")
    agents: dict[str, str | Path] = {
        "random": "random",
        "demonstrator": "frontier",
        "eval": policy,
    }
    for name, agent in agents.items():
        options = ACTING if agent is policy else {}
        evaluate(agent, unseen / "test", unseen / "scenes", out / name, **options, runtime=runtime)
    return report([out / name for name in agents], page, names={"eval": "trained policy"}), page
