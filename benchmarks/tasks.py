"""Every task in generated houses: python -m benchmarks.tasks [--out runs/tasks] [--only TASK...]

Run it again to continue. Each task trains alone, on two ranks of one core. Tune with --split val.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

import onav
from benchmarks.houses import EPISODES_PER_HOUSE
from benchmarks.measure import hardware, on_one_core, training_done
from onav.demo import ACTING
from onav.spec.protocol import Protocol, load_protocol
from onav.spec.recipe import load_recipe
from onav.support.hardware import usable_cores
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.pointnav import PointEntry, PointGoal
from onav.tasks.task import goal_in, in_words, task_of

TRAINING_HOUSES = {"pointnav": 400, "imagenav": 800, "vln": 2400, "ovon": 500}
RARER_WORDS = {
    "chair": "recliner",
    "bed": "cot",
    "plant": "fern",
    "toilet": "loo",
    "tv monitor": "telly",
    "sofa": "chesterfield",
}
"""The splits of synonyms share their words with `val`, where the recipe was tuned. These do not."""


class _WrongPoint(PointGoal):
    def read(self, state: onav.State) -> tuple[float, float]:
        assert state.episode
        wrong = onav.Goal("point", np.array(goal_in(state).route))
        return super().read(replace(state, episode=replace(state.episode, goal=wrong)))


class WrongGoal(onav.Task):
    """Shows the goal of the house's next episode that has another one, and scores the true one."""

    def __init__(self, *, protocol: str) -> None:
        self._task = task_of(load_protocol(protocol))
        self.actions = self._task.actions  # type: ignore[misc]

    def goal(self, episode: dict[str, Any], file: EpisodeFile) -> onav.Goal:
        listed = file.table("episodes")
        here = listed.index(episode)
        true, *others = (
            self._task.goal(msgspec.convert(each, self._task.episode_type), file)
            for each in listed[here:] + listed[:here]
        )
        wrong = next(each for each in others if each.objects != true.objects)
        text, route = wrong.text or in_words(wrong.name), (tuple(wrong.view_points[0].tolist()),)
        return replace(true, view=wrong.view, text=text, route=route)

    def sensors(self, protocol: Protocol) -> dict[str, onav.Sensor]:
        sensors = self._task.sensors(protocol)
        points = [name for name, sensor in sensors.items() if sensor.stream.goal == "point"]
        return sensors | {name: _WrongPoint(protocol) for name in points}


class AnyYaw(onav.ImageNav):
    """The image faces any way, as in habitat-lab, and so is often of a bare wall."""

    def goal(self, episode: PointEntry, file: EpisodeFile) -> onav.Goal:
        return super().goal(msgspec.structs.replace(episode, info=None), file)


class RarerWords(onav.ObjectNav):
    def goal(self, episode: Any, file: EpisodeFile) -> onav.Goal:
        goal = super().goal(episode, file)
        return replace(goal, told=RARER_WORDS[goal.category])


def _demonstrate(out: Path, task: str) -> None:
    houses, recipe = out / "houses", f"houses-{task}"
    counts = [f"--train={TRAINING_HOUSES[task]}", "--val=30", "--test=50"]
    counts.append(f"--episodes_per_house={EPISODES_PER_HOUSE}")
    on_one_core("houses", "--task", task, *counts, "--out", houses)
    played = ["--scenes", houses / "scenes", "--sim=builtin", "--workers=0"]
    on_one_core("record", "--episodes", houses / "train", *played, "--out", out / "demos")
    packing = ["--config", recipe, "--demos", out / "demos", *played]
    on_one_core("pack", *packing, "--out", out / "shards")


def _train(out: Path, task: str) -> None:
    training = ["--config", f"houses-{task}", "--data", out / "shards", "--loader_workers=0"]
    on_one_core("train", *training, "--devices=2", "--out", out / "run")


def _score(out: Path, task: str, split: str) -> None:
    def evaluate(name: str, episodes: str, policy: object, *flags: object) -> None:
        where = ["--episodes", out / "houses" / episodes, "--scenes", out / "houses" / "scenes"]
        where += ["--out", out / split / name, "--sim=builtin", "--workers=0"]
        on_one_core("eval", "--policy", policy, *where, *flags)

    def changed(name: str, **options: str) -> list[object]:
        path, named = out / f"{name}.yaml", {"class_path": f"benchmarks.tasks.{name}", **options}
        path.write_text(json.dumps({"base": protocol, "task": named}))
        return [*acting, "--protocol", path, "--insist"]

    protocol = load_recipe(f"houses-{task}").protocol
    acting = [f"--{name}={x}" for name, x in (ACTING | {"lanes": EPISODES_PER_HOUSE}).items()]
    evaluate("policy", split, out / "run", *acting)
    if task == "ovon":
        evaluate("synonyms", f"{split}_synonyms", out / "run", *acting)
        evaluate("rarer-words", split, out / "run", *changed("RarerWords"))
    if task == "imagenav":
        evaluate("any-yaw", split, out / "run", *changed("AnyYaw"))
    evaluate("wrong-goal", split, out / "run", *changed("WrongGoal", protocol=protocol))
    evaluate("demonstrator", split, "frontier")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/tasks"))
    parser.add_argument("--only", nargs="+", choices=TRAINING_HOUSES, default=[*TRAINING_HOUSES])
    parser.add_argument("--split", choices=("val", "test"), default="test")
    given = parser.parse_args()
    folders = [given.out / task for task in given.only]
    with ThreadPoolExecutor(usable_cores()) as cores:
        list(cores.map(_demonstrate, folders, given.only))
        list(map(_train, folders, given.only))
        list(cores.map(partial(_score, split=given.split), folders, given.only))
    print(hardware())
    for task in given.only:
        print(f"\n{task}: {training_done(given.out / task / 'run')}")
        print(onav.report(sorted((given.out / task / given.split).iterdir())))
