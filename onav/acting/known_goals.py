"""Which goals a trained policy can be sent to. Every way of acting asks this module."""

from collections.abc import Iterable, Mapping
from functools import cached_property

import msgspec
import torch
from torch import Tensor

from onav.data.pipeline import Pipeline
from onav.encoders.weights import weights_to_be_loaded
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.building import new_policy, pipeline_of, whole_pipeline
from onav.policies.saved import SavedPolicy
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.streams import goal_streams

ANY_OTHER_GOAL = "any other goal"
"""The name of the row that stands for whatever goal the user insists on."""


def blank_policy(card: PolicyCard) -> BasePolicy:
    """Return a card's policy with meaningless weights, to see what it reads and proposes."""
    with weights_to_be_loaded(), torch.random.fork_rng(devices=[]):
        return new_policy(card).eval()


class KnownGoals:
    """A policy knows the goals that it was trained on, and those that it has a vector for.

    One that reads text knows any goal. None knows a goal that its `Routes` cannot see.
    """

    def __init__(self, card: PolicyCard, vectors: Mapping[str, Tensor] = {}) -> None:
        self._card = card
        self.vectors = {goal: vectors[goal] for goal in distinct_goals(vectors, known=card.goals)}
        """The vectors of the goals that have no row in the policy."""
        self._names = GoalNames((*card.goals, *self.vectors))
        self._trained = card.trained_goals
        self._in_sight: tuple[str, ...] | None = None
        for transform in whole_pipeline(card).transforms:
            if transform.goals_in_sight is not None:
                self._in_sight = transform.goals_in_sight
                self._seer = type(transform).__name__
        self._texts = goal_streams(card.inputs.streams, "text")

    @cached_property
    def takes_any_text(self) -> bool:
        """Return True if the policy knows goals by their text, and not by a list of names."""
        return bool(self._texts) and self._reads_text_alone(blank_policy(self._card))

    def look_at(self, policy: BasePolicy) -> None:
        """Learn what the policy reads from one that is built already, which saves building one."""
        self.takes_any_text = self._reads_text_alone(policy)

    def _reads_text_alone(self, policy: BasePolicy) -> bool:
        return "goal" not in policy.reads and any(name in policy.reads for name in self._texts)

    def spelling(self, goal: str) -> str:
        """Return the policy's own name for a goal, or else the goal as it is."""
        return self._names.spelling(goal)

    def was_trained_on(self, goal: str) -> bool:
        return self.spelling(goal) in self._trained

    def can_see(self, goal: str) -> bool:
        return self._in_sight is None or goal in GoalNames(self._in_sight)

    def has_learned(self, goal: str) -> bool:
        """Return True if the goal means something to the policy. A vector needs no training."""
        has_vector = bool(self._card.goal_vector_size) and goal in self._names
        return self.takes_any_text or has_vector or self.was_trained_on(goal)

    def objection_to(self, goal: str) -> str | None:
        """Return why the policy cannot be sent to a goal, or None if it can."""
        if not self.can_see(goal):
            return f"the goal {goal} is no category of the segmenter, so {self._seer} cannot see it"
        if not self.has_learned(goal):
            return f"the goal {goal} was not in training"
        return None

    def without_rows(self, goals: Iterable[str]) -> list[str]:
        """Return those of `goals` that `with_rows` must add to the policy, each once."""
        if self.takes_any_text:
            return []
        return distinct_goals(sorted(map(self.spelling, goals)), known=self._card.goals)

    def further_rows(self, insist: bool) -> list[str]:
        """Return the goals to add for an agent, which is not told beforehand what it will seek."""
        goals = list(self.vectors)
        if insist:
            known = (*self._card.goals, *goals)
            goals += distinct_goals((*(self._in_sight or ()), ANY_OTHER_GOAL), known)
        return goals


def with_rows(
    saved: SavedPolicy, goals: list[str], vectors: Mapping[str, Tensor]
) -> tuple[BasePolicy, Pipeline]:
    """Build a policy with rows for further goals, and the pipeline that feeds it.

    A goal that it never learned gets the mean of all rows, also if it has an untrained one.
    """
    card = saved.card
    trained = card.trained_goals
    untrained = [row for row, goal in enumerate(card.goals) if goal not in trained]
    policy = saved.build(goals, vectors)
    for name, table in policy.named_parameters():  # Fixed vectors are no parameters, and stay.
        if untrained and name in policy.goal_weights:
            table.detach()[untrained] = saved.weights[name].mean(0)
    widened = msgspec.structs.replace(card, goals=policy.spec.goals)
    return policy, pipeline_of(widened, policy)
