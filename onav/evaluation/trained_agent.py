"""A trained policy as an agent to evaluate, with what its results record of it."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from onav.acting.acting_policy import ActingPolicy
from onav.evaluation.agents import EvaluatedAgent
from onav.formats.evaluation import PolicyRecord
from onav.formats.run import SCORES_FOLDER, run_of, scores_in, step_reached
from onav.policies.building import chosen_settings
from onav.policies.saved import load_policy
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.tasks.split import Listed


class TrainedAgent(ActingPolicy, EvaluatedAgent):
    @property
    def record(self) -> PolicyRecord:  # type: ignore[override]
        training = self.card.training
        # Each seed peaks at another step.
        stage = training.chosen.by if training.chosen else self._is_best or training.step
        return PolicyRecord(
            name=self.card.policy["class_path"].rpartition(".")[2],
            fingerprint=self.fingerprint,
            family=fingerprint((chosen_settings(self.card), stage)),
            step=training.step,
            seed=training.seed,
            untrained_for=self.untrained_for,
        )

    @property
    def _is_best(self) -> bool:
        return self.folder.name == "best"

    @property
    def training(self) -> dict[str, str]:
        """What else must be equal in policies that differ only in their seed."""
        training = self.card.training
        conditions = {"precision": training.precision}
        if self.card.height:
            conditions["trail"] = "by floor"
        if training.chosen:
            conditions["chosen among steps"] = fingerprint(training.chosen.among)
            conditions["chosen on episodes"] = fingerprint(training.chosen.episodes)
        elif self._is_best:
            conditions["chosen among steps up to"] = str(step_reached(self.folder.parent))
        return conditions

    def chosen_on(self, episodes: Iterable[Listed], out: Path) -> int:
        """How many of the episodes of the evaluation in `out` it was chosen on.

        It is the copy in best/, or else may be the snapshot that won in its run's scores/.
        """
        choice, scores = self.card.training.chosen, run_of(self.folder) / SCORES_FOLDER
        has_won = any(line.best and line.policy == self.fingerprint for line in scores_in(scores))
        if not choice and has_won and out.resolve().parent != scores.resolve():
            with suppress(OnavError):
                choice = load_policy(scores / "best").card.training.chosen
        played = set(choice.episodes if choice and len(choice.among) > 1 else ())
        return sum(episode.identity in played for episode in episodes)
