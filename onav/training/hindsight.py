"""Whether a run draws its goals in hindsight."""

from onav.data.corpus import Corpus
from onav.policies.base import BasePolicy
from onav.policies.options import makes_tokens
from onav.spec.goal_names import NO_GOAL
from onav.spec.recipe import Hindsight, Recipe
from onav.spec.streams import GOAL_TEXT
from onav.support.errors import OnavError


def hindsight_for(recipe: Recipe, corpus: Corpus) -> Hindsight | None:
    """Return the recipe's settings, unless the data has goals that the policy can read."""
    settings = recipe.hindsight
    if settings is None or settings.when == "always":
        return settings
    has_raw_text = any(stream.kind == "text" for stream in corpus.inputs.streams.values())
    if corpus.goals == [NO_GOAL] or (has_raw_text and makes_tokens(recipe.policy)):
        return settings
    if NO_GOAL in corpus.goals:
        raise OnavError(
            "Some of the demonstrations have goals, and others have none. Set hindsight.when to "
            "always, which gives all of them goals in hindsight."
        )
    return None


def require_telling_hidden_goals(policy: BasePolicy, settings: Hindsight | None) -> None:
    """Refuse a policy that would take a hidden goal for one that it has reached."""
    if settings and settings.hidden and {"goal", GOAL_TEXT}.isdisjoint(policy.reads):
        raise OnavError(
            "The policy must read `goal` to know when its goal is hidden. Add that to "
            "policy.inputs, or set hindsight.hidden to 0."
        )
