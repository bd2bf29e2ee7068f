"""The set-up of `onav reinforce`, whose only data is the rollouts of its newest round."""

from collections.abc import Sequence
from pathlib import Path
from statistics import mean
from typing import Any

import msgspec
from numpy.typing import ArrayLike

from onav.data.corpus import PolicysCorpus, Stored
from onav.data.credit import StepCredit
from onav.data.examples import Examples
from onav.data.rollouts import (
    AdvantageExamples,
    BestExamples,
    advantages_in,
    as_filler,
    best_of,
    groups_among,
)
from onav.data.selection import Selection
from onav.policies.options import spelt_out, with_goal_streams
from onav.policies.saved import load_policy
from onav.spec.streams import Arrays
from onav.support.errors import OnavError, log
from onav.training import checking
from onav.training.clipped_objective import ClippedObjective
from onav.training.objective import Objective
from onav.training.setup import Setup
from onav.training.starting_policy import with_rounds


class RolloutSetup(Setup):
    """Its inputs are those of --init. Before any round, it has a policy and nothing to train on."""

    def _open_data(self) -> None:
        request = self.request
        assert request.init is not None
        self.initial = load_policy(request.init)
        self.corpus = PolicysCorpus(request.init, self.initial.card.inputs)
        self.hindsight = None
        options = with_goal_streams(spelt_out(request.recipe.policy), self.corpus.inputs.streams)
        self.recipe = msgspec.structs.replace(request.recipe, policy=options)
        self._imitates = self.recipe.reinforce.learn_from == "best"
        checking.require_scorers_inputs(self.recipe)

    def _select(self) -> Selection:
        return Selection(
            training=[], validation=[], goals=[], held_out=[], quotas=[], corrections={}
        )

    def _new_objective(self) -> Objective:
        if self._imitates:
            return Objective(self.policy, self.recipe.step_budget)
        settings = self.recipe.reinforce
        budget = self.recipe.step_budget
        return ClippedObjective(self.policy, budget, settings.temperature, settings.clip)

    def _add_rounds(self, folders: Sequence[Path]) -> None:
        added = self.corpus.add_rounds(folders)
        self.card = with_rounds(self.card, added, self.corpus.datasets)
        newest = [stored for stored in added if stored.dataset is self.corpus.datasets[-1]]
        groups = groups_among(newest)
        self._advantages = advantages_in(groups)
        horizon = self.recipe.reinforce.horizon_in_steps()
        self._credit = None
        if not any(self._advantages.values()):
            self._object_to_equal_rewards(len(folders))
        elif horizon:
            self._credit = StepCredit(groups, horizon, self.corpus.inputs.max_steps)
        self._mean_steps = mean(stored.entry.steps for stored in newest)
        taught = newest
        if self._imitates:
            taught = list(map(best_of, groups))
        self.training = list(map(self._as_taught, taught))

    def _as_taught(self, stored: Stored) -> Stored:
        if self._credit or self._advantages[stored.entry.key]:
            return stored
        return as_filler(stored)

    def _advantages_of(self, stored: Stored, read: Arrays) -> ArrayLike:
        if self._credit:
            return self._credit.of(stored, read)
        return self._advantages[stored.entry.key]

    def _object_to_equal_rewards(self, number: int) -> None:
        fault = f"In round {number}, all rollouts of each episode had the same reward"
        if number > 1:
            log.warning(f"{fault}, so it teaches nothing.")
            return
        raise OnavError(
            f"{fault}, so there is nothing to learn from. Choose another --out, with a finer "
            "reinforce.reward such as soft_spl, a higher reinforce.temperature, or a better --init."
        )

    def _new_examples(self, **fields: Any) -> Examples:
        if not self.training:
            return Examples(**fields)
        if self._imitates:
            return BestExamples(**fields, advantages=self._advantages)
        fields["varies_gaps"] = False  # The policy saw every step when it acted.
        step_weight = 1 / self._mean_steps
        return AdvantageExamples(
            **fields, advantages_of=self._advantages_of, step_weight=step_weight
        )

    def _keep_to_demonstrated_actions(self) -> None:
        """Its rollouts show no action that the policy was kept from."""
        assert self.initial is not None
        if self.recipe.actions == "demonstrated":
            self.card = self.card.kept_to(self.initial.card.allowed_actions())
