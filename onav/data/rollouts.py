"""What is learned from each of an episode's rollouts, by how it did beside the others."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.data.corpus import Stored
from onav.data.corrections import has_failed_stop, without_failed_stop
from onav.data.examples import Example, Examples
from onav.formats.manifest import PROBABILITIES
from onav.spec.streams import Arrays

ADVANTAGE = "advantage"


def groups_among(rollouts: Sequence[Stored]) -> list[list[Stored]]:
    """Return the rollouts of each episode in one dataset."""
    groups = defaultdict(list)
    for stored in rollouts:
        assert stored.entry.outcome is not None
        groups[stored.entry.shard, stored.entry.outcome.group].append(stored)
    return list(groups.values())


def rewards_of(group: Sequence[Stored]) -> np.ndarray:
    return np.array([stored.entry.outcome.reward for stored in group if stored.entry.outcome])


def advantages_in(groups: Sequence[Sequence[Stored]]) -> dict[str, float]:
    """Return each rollout's advantage by its key: its reward less its episode's mean, scaled.

    All share one scale, which makes their mean square 1. A scale for each episode, as in GRPO,
    would make as much of a step's difference as of a failure.
    """
    advantages = {}
    for group in groups:
        rewards = rewards_of(group)
        above_worst = rewards - rewards.min()  # Equal rewards then give exactly 0.
        for stored, reward in zip(group, above_worst - above_worst.mean(), strict=True):
            advantages[stored.entry.key] = float(reward)
    scale = float(np.sqrt(np.mean(np.square(list(advantages.values())))))
    return {key: advantage / (scale or 1) for key, advantage in advantages.items()}


def best_of(group: Sequence[Stored]) -> Stored:
    """Return the rollout with the highest reward, without any STOP that failed."""
    best = group[int(rewards_of(group).argmax())]
    return without_failed_stop(best) or best


def as_filler(stored: Stored) -> Stored:
    """Return the first step of a rollout that teaches nothing. It keeps its place in the plan."""
    entry = stored.entry
    unread = entry.unread_steps + entry.steps - 1
    return stored._replace(entry=msgspec.structs.replace(entry, steps=1, unread_steps=unread))


@dataclass(frozen=True, kw_only=True)
class BestExamples(Examples):
    """Examples to imitate. One that is no better than the others of its episode has no weight."""

    advantages: Mapping[str, float]

    def _step_weights(self, stored: Stored, read: Arrays) -> np.ndarray:
        is_taught = self.advantages[stored.entry.key] > 0 and not has_failed_stop(stored)
        return super()._step_weights(stored, read) * is_taught


@dataclass(frozen=True, kw_only=True)
class AdvantageExamples(Examples):
    """Examples whose targets also have each step's probabilities and its advantage.

    Every step has the same weight. If a rollout's weights summed to 1, as a demonstration's do,
    each step of a long failure would be blamed less than each step of a short one.
    """

    advantages_of: Callable[[Stored, Arrays], ArrayLike]
    """It gives one advantage for each of a rollout's steps, or one for them all."""
    step_weight: float

    def _made_of(
        self,
        stored: Stored,
        read: Arrays,
        random: np.random.Generator,
        window_starts: Sequence[int],
    ) -> Example:
        example = super()._made_of(stored, read, random, window_starts)
        steps = stored.entry.steps
        example.targets[PROBABILITIES] = read[PROBABILITIES]
        example.targets[ADVANTAGE] = np.full(steps, self.advantages_of(stored, read), np.float32)
        example.targets["weights"] = np.full(steps, self.step_weight, np.float32)
        return example
