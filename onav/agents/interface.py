"""What the rollout loop asks of an agent."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from onav.agents.environment import Environment
from onav.task.sensors import Observation, Sensor


class Decision(NamedTuple):
    action: int
    label: int | None = None
    """What a demonstrator would have done, where noise made it do something else."""
    probabilities: np.ndarray | None = None  # [6]


class Actor(ABC):
    """Plays `lanes` episodes at once."""

    lanes = 1

    @abstractmethod
    def begin(self, lane: int, environment: Environment, seed: int) -> None: ...

    @abstractmethod
    def decide(self, observations: dict[int, Observation]) -> dict[int, Decision | None]:
        """A decision for each lane that has an observation. None ends its episode without STOP."""


class Script:
    """A scripted agent's state for one episode."""

    sensors: frozenset[Sensor] = frozenset()

    def __init__(self, environment: Environment, random: np.random.Generator) -> None:
        self.environment, self.random = environment, random
        self.protocol = environment.simulator.protocol

    def act(self, observation: Observation) -> int | None:
        raise NotImplementedError
