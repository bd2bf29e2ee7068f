"""Which goals a trained policy can be sent to. Every way of acting asks this module."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path

import msgspec
from torch import Tensor

from onav.data.pipeline import Pipeline
from onav.data.route_goals import goals_in_sight
from onav.inference.folder import SavedPolicy
from onav.policies.inputs.goals import GOAL_EMBEDDINGS
from onav.policies.policy import Policy, reads_text_alone
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.streams import GOAL_TEXT

ANY_OTHER_GOAL = "any other goal"
"""The name of the row that stands for whatever goal the user insists on."""


class KnownGoals:
    """A policy knows the goals that it was trained on, and those that it has a vector for.

    One that reads text knows any goal. None knows a goal that its `Routes` cannot see.
    """

    def __init__(self, saved: SavedPolicy, goal_vectors: str | Path | None = None) -> None:
        card = saved.card
        self._saved = saved
        spare = saved.new_vectors(goal_vectors)
        self.vectors = {goal: spare[goal] for goal in distinct_goals(spare, known=card.goals)}
        """Those of the goals that have no row in the policy."""
        self._names = GoalNames((*card.goals, *self.vectors))
        self._trained = card.trained_goals
        self._in_sight = goals_in_sight(card.transforms or (), card.inputs)

    @cached_property
    def policy(self) -> Policy:
        """The policy as it is stored."""
        return self._saved.build()

    @cached_property
    def takes_any_text(self) -> bool:
        return GOAL_TEXT in self._saved.card.inputs.streams and reads_text_alone(self.policy)

    def spelling(self, goal: str) -> str:
        """Return the policy's own name for a goal, or else the goal as it is."""
        return self._names.spelling(goal)

    def was_trained_on(self, goal: str) -> bool:
        return self.spelling(goal) in self._trained

    def can_see(self, goal: str) -> bool:
        return self._in_sight is None or goal in GoalNames(self._in_sight)

    def has_learned(self, goal: str) -> bool:
        """A fixed vector needs no training, whether or not its goal has a row."""
        has_vector = bool(self._saved.card.goal_vector_size) and goal in self._names
        return self.takes_any_text or has_vector or self.was_trained_on(goal)

    def objection_to(self, goal: str) -> str | None:
        """Return why the policy cannot be sent to a goal, or None if it can."""
        if not self.can_see(goal):
            return f"the goal {goal} is no category of the segmenter, so Routes cannot see it"
        if not self.has_learned(goal):
            return f"the goal {goal} was not in training"
        return None

    def without_rows(self, goals: Iterable[str]) -> list[str]:
        """Return those of `goals` that `with_rows` must add to the policy, each once."""
        if self.takes_any_text:
            return []
        return distinct_goals(sorted(map(self.spelling, goals)), known=self._saved.card.goals)

    def for_any_request(self, insist: bool) -> tuple[Policy, Pipeline]:
        """Build the policy for an agent, which is not told beforehand what it will be asked."""
        goals = list(self.vectors)
        if insist:
            known = (*self._saved.card.goals, *goals)
            goals += distinct_goals((*(self._in_sight or ()), ANY_OTHER_GOAL), known)
        return with_rows(self._saved, goals, self.vectors)


def with_rows(
    saved: SavedPolicy, goals: list[str], vectors: Mapping[str, Tensor]
) -> tuple[Policy, Pipeline]:
    """Build a policy with rows for further goals, and the pipeline that feeds it.

    A goal that it never learned gets the mean of all rows, also if it has an untrained one.
    """
    card = saved.card
    trained = card.trained_goals
    untrained = [row for row, goal in enumerate(card.goals) if goal not in trained]
    policy = saved.build(goals, vectors)
    if untrained and GOAL_EMBEDDINGS in saved.weights:
        mean = saved.weights[GOAL_EMBEDDINGS].mean(0)
        policy.get_parameter(GOAL_EMBEDDINGS).detach()[untrained] = mean
    widened = msgspec.structs.replace(card, goals=policy.spec.goals)
    return policy, widened.pipeline(policy)
