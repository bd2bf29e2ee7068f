"""The scripts that users can name: baselines for evaluation, and demonstrators."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onav.sim.actor import Actor
from onav.sim.environment import Environment
from onav.sim.experts.custom import ExpertActor
from onav.sim.experts.frontier import Frontier
from onav.sim.experts.paths import ReferencePath, ShortestPath
from onav.sim.experts.points import ImageSearch, PointSearch
from onav.sim.experts.script import Script, ScriptActor
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.tasks.recognition import task_name


class Random(Script):
    """It mostly walks, and stops rarely enough to get somewhere first."""

    def act(self, observation: Observation) -> int:
        return int(self.random.choice(4, p=(0.02, 0.5, 0.24, 0.24)))


class Replay(Script):
    """It plays the episode's own demonstration, with any actions that no policy can take."""

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        super().__init__(environment, random)
        shown = environment.episode.demonstration
        self._actions = iter([] if shown is None else shown.actions.tolist())

    def act(self, observation: Observation) -> int | None:
        return next(self._actions, None)


DEMONSTRATORS: dict[str, type[Script]] = {
    "frontier": Frontier,
    "shortest-path": ShortestPath,
    "reference-path": ReferencePath,
}
SCRIPTS: dict[str, type[Script]] = {"random": Random, "replay": Replay, **DEMONSTRATORS}
_IN_PLACE_OF_FRONTIER: dict[str | None, type[Script]] = {
    "pointnav": PointSearch,
    "imagenav": ImageSearch,
    "vln": ReferencePath,
}


def script_named(name: str, protocol: Protocol) -> ScriptActor:
    """Return the actor of one of `SCRIPTS`. The name `frontier` means the task's own expert."""
    script = SCRIPTS[name]
    if name == "frontier":
        script = _IN_PLACE_OF_FRONTIER.get(task_name(protocol), script)
    return ScriptActor(script, name)


def expert_named(expert: str | Mapping[str, Any], protocol: Protocol) -> Actor:
    """Return the expert that a name, a class path, or a class path with options stands for."""
    if not isinstance(expert, str):
        return ExpertActor(expert, protocol)
    if "." in expert:
        return ExpertActor({"class_path": expert}, protocol)
    return script_named(expert, protocol)
