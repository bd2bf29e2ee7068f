"""Agents that follow rules: baselines for evaluation, and demonstrators."""

import numpy as np

from onav.sim.environment import Environment
from onav.sim.experts.frontier import Frontier
from onav.sim.experts.paths import ReferencePath, ShortestPath
from onav.sim.experts.points import ImageSearch, PointSearch
from onav.sim.experts.script import Script
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.tasks.recognition import task_name


class Random(Script):
    """Mostly walks, and stops rarely enough to get somewhere first."""

    def act(self, observation: Observation) -> int:
        return int(self.random.choice(4, p=(0.02, 0.5, 0.24, 0.24)))


class Replay(Script):
    """Plays the episode's own demonstration, with any actions that no policy can take."""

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


def script_named(name: str, protocol: Protocol) -> type[Script]:
    """`frontier` is the task's own expert. All but an instruction's have to search."""
    own = _IN_PLACE_OF_FRONTIER.get(task_name(protocol)) if name == "frontier" else None
    return own or SCRIPTS[name]
