"""Which of an evaluation's episodes `onav film` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from onav.formats.evaluation import Cause, Ending, EpisodeResult, Sight, StoppedAt
from onav.spec.goal_names import GoalNames
from onav.support.errors import OnavError, did_you_mean, log

_OUTCOMES = tuple(
    dict.fromkeys(("any", "failure", *get_args(Ending), *get_args(Sight), *get_args(Cause)))
)


@dataclass(frozen=True)
class Choice:
    """The options of `film` that choose episodes. An episode must meet them all."""

    outcome: str
    goal: str | None
    stopped_at: str | None
    only: Sequence[str]

    def lines_among(self, results: Sequence[EpisodeResult], limit: int) -> list[int]:
        """Return the lines of episodes.jsonl that are to be filmed."""
        names = [f"{result.scene}/{result.episode_id}" for result in results]
        self._require_known_words(results, names)
        lines = []
        for line, result in enumerate(results):
            is_named = not self.only or names[line] in self.only
            if is_named and result.steps and self._fits(result):
                lines.append(line)

        left_out = set(self.only) - {names[line] for line in lines}
        if left_out:
            raise OnavError(
                f"--only names {min(left_out)}, which took no step or has another outcome or goal "
                "than was asked for."
            )
        if not lines:
            log.info("There is nothing to film: no episode is as was asked for.")
        if self.only and len(lines) > limit:
            raise OnavError(
                f"--only names {len(lines)} episodes, and --limit is {limit}. Raise it."
            )
        if len(lines) > limit:
            log.info(f"Filming the first {limit} of {len(lines)} episodes. --limit films more.")
        return lines[:limit]

    def _require_known_words(self, results: Sequence[EpisodeResult], names: list[str]) -> None:
        if self.outcome not in _OUTCOMES:
            hint = did_you_mean(self.outcome, _OUTCOMES)
            raise OnavError(f"There is no outcome {self.outcome}. {hint}")
        unknown = set(self.only).difference(names)
        if unknown:
            raise OnavError(
                f"There is no episode {min(unknown)}. They have names such as {names[0]}."
            )
        goals = sorted({result.goal for result in results})
        if self.goal is not None and self.goal not in GoalNames(goals):
            raise OnavError(f"No episode sought {self.goal}. {did_you_mean(self.goal, goals)}")
        places = sorted({_word_for(each.stopped_at) for each in results if each.stopped_at})
        if self.stopped_at is not None and self.stopped_at not in GoalNames(places):
            hint = "The evaluation does not say what any was made at."
            if places:
                hint = did_you_mean(self.stopped_at, places)
            raise OnavError(f"No wrong STOP was made at {self.stopped_at}. {hint}")

    def _fits(self, result: EpisodeResult) -> bool:
        outcomes: list[str | None] = ["any", result.ending]
        if not result.success:
            outcomes += ["failure", result.sight]
        if result.cause == "stopped too far":
            outcomes.append(result.cause)
        if self.outcome not in outcomes:
            return False
        if self.goal is not None and self.goal not in GoalNames([result.goal]):
            return False
        if self.stopped_at is None:
            return True
        place = result.stopped_at
        return place is not None and self.stopped_at in GoalNames([_word_for(place)])


def _word_for(place: StoppedAt) -> str:
    if place.kind == "goal":
        return "goal"
    return place.label or "nothing"
