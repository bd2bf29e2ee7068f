"""The sections of a recipe that say how rounds are collected and learned from."""

from typing import Annotated, Literal

import msgspec

from onav.support import limits
from onav.support.components import Component
from onav.support.settings import Fraction, PositiveFloat, PositiveInt, Probability, Settings

ROUND_SECTIONS = ("dagger", "reinforce")
"""Each is read only by the command of its name."""
_USUAL_HORIZON = 15
_USUAL_REWARD: Component = {"success": 1, "spl": 1, "time_left": 1}
_SCORES_OF_PROGRESS = frozenset({"success", "spl", "soft_spl", "steps", "time_left"})


class RoundSettings(Settings, frozen=True):
    """What both kinds of round have."""

    rounds: PositiveInt = 3
    episodes: PositiveInt | None = None
    """Each round plays this many episodes, or all."""
    temperature: PositiveFloat = 1.0
    lanes: PositiveInt = 8

    def __post_init__(self) -> None:
        super().__post_init__()
        section = type(self).__name__.lower()
        limits.LANES.check(self.lanes, f"{section}.lanes")
        limits.ROUNDS.check(self.rounds, f"{section}.rounds")


class Dagger(RoundSettings, frozen=True):
    """The settings of `onav dagger`."""

    expert: str | Component = "frontier"
    expert_probability: Probability = 0.75
    decay: Probability = 0.75
    takeover: PositiveInt | None = 20
    """The expert acts after so many steps in which the policy came to no new place."""
    newest_weight: PositiveFloat = 3.0
    """An episode of the newest round is drawn so many times as often as any other."""
    greedy: bool = False

    def expert_probability_in(self, round_number: int) -> float:
        return self.expert_probability * self.decay ** (round_number - 1)


class Reinforce(RoundSettings, frozen=True):
    """The settings of `onav reinforce`."""

    rounds: PositiveInt = 10
    episodes: PositiveInt | None = 128
    rollouts: Annotated[int, msgspec.Meta(ge=2)] = 8
    """Each episode is played this many times."""
    reward: str | Component = msgspec.field(default_factory=_USUAL_REWARD.copy)
    """It is a score's name, a table of scores' weights, or an `onav.Reward`."""
    learn_from: Literal["advantage", "best"] = "advantage"
    horizon: PositiveInt | Literal["auto"] | None = "auto"
    """A step is credited with what follows within about so many, or else with its whole rollout."""
    clip: Fraction = 0.2
    epochs: PositiveFloat = 2.0
    learning_rate: PositiveFloat | None = None
    """By default it is a fixed share of the optimizer's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        limits.ROLLOUTS.check(self.rollouts, "reinforce.rollouts")

    def horizon_in_steps(self) -> int | None:
        """By default there is one only if a step's progress tells what becomes of the reward."""
        if self.learn_from == "best":
            return None
        if self.horizon != "auto":
            return self.horizon
        names = [self.reward] if isinstance(self.reward, str) else self.reward
        return _USUAL_HORIZON if _SCORES_OF_PROGRESS.issuperset(names) else None

    def epoch_size(self, episodes: int) -> int:
        """Return how many rollouts of so many episodes are learned from."""
        if self.learn_from == "best":
            return episodes
        return episodes * self.rollouts
