"""How a recipe that was written for cloning trains on rollouts."""

from collections.abc import Iterator

from msgspec.structs import replace

from onav.data.pipeline import acting_transforms
from onav.spec.effects import Idle
from onav.spec.recipe import (
    Augmentation,
    AuxiliaryWeights,
    Recipe,
    Schedule,
    Subset,
    Validation,
)

_SLOWDOWN = 10
"""Rollouts are learned from at a rate that is so many times lower than cloning's."""
_WARMUP_STEPS = 10
_ABOUT_DEMONSTRATIONS = (
    *("protocol", "frames", "sensors", "packing", "hindsight", "dataset_weights", "cache"),
    *("auxiliary", "losses", "inflection_weight", "stop_weight", "learn_failed_stops"),
    *("subset.fraction", "subset.demonstrations", "subset.steps", "subset.seed"),
    *("subset.only_successful", "validation.demonstrations", "validation.every_steps"),
    *("schedule.warmup_steps", "backbone.frozen_steps"),
)
_IN_THEIR_PLACE = {
    "optimizer.learning_rate": "reinforce.learning_rate",
    "schedule.epochs": "reinforce.epochs",
    "schedule.steps": "reinforce.epochs",
}
_UNLIKE_ACTING = ("augmentation", "window", "policy.dropout")
"""With any of these, an action would have another probability in training than it had in play."""


def idle_on_rollouts(recipe: Recipe) -> Iterator[Idle]:
    """Yield what plays no part here. A file may hold it for cloning, but an option may not."""
    reasons = dict.fromkeys(_ABOUT_DEMONSTRATIONS, "on rollouts")
    for setting, other in _IN_THEIR_PLACE.items():
        reasons[setting] = f"on rollouts, where {other} takes its place"
    for name in recipe.encoders.keys() - recipe.encoders_inside.keys():
        reasons[f"encoders.{name}"] = "on rollouts, which are encoded as the data of --init was"
    if isinstance(recipe.validation.scenes, int):
        reasons["validation.scenes"] = "on rollouts, unless it names the scenes"
    if recipe.reinforce.learn_from == "advantage":
        unlike_acting = list(_UNLIKE_ACTING)
        if len(acting_transforms(recipe.transforms)) < len(recipe.transforms):
            unlike_acting.append("transforms")
        reasons |= dict.fromkeys(unlike_acting, "on advantages, which need the inputs of play")
    for setting, reason in reasons.items():
        yield Idle(setting, reason, is_harmless=True)


def recipe_for_rollouts(recipe: Recipe, episodes: int) -> Recipe:
    """Return the recipe for rounds of so many episodes, without what is only for cloning.

    A run writes this as its config.yaml, so to apply it again must change nothing.
    """
    settings = recipe.reinforce
    rate = settings.learning_rate or recipe.optimizer.learning_rate / _SLOWDOWN
    schedule = Schedule(epochs=settings.epochs, decay=recipe.schedule.decay)
    steps = replace(recipe, schedule=schedule).steps_for(settings.epoch_size(episodes))
    recipe = replace(
        _at_rate(recipe, rate),
        schedule=replace(schedule, warmup_steps=min(_WARMUP_STEPS, steps)),
        hindsight=None,
        dataset_weights=(),
        auxiliary=AuxiliaryWeights(),
        losses={},
        inflection_weight=1.0,
        stop_weight=None,
        subset=_filters_of(recipe.subset),
        validation=Validation(scenes=scenes_held_out(recipe) or 0),
    )
    if settings.learn_from == "best":
        return recipe
    transforms = acting_transforms(recipe.transforms)
    return replace(recipe, transforms=transforms, augmentation=Augmentation(), window=None)


def scenes_held_out(recipe: Recipe) -> tuple[str, ...]:
    """Return the scenes that validation names. A count chooses among a dataset's, and so none."""
    named = recipe.validation.scenes
    return () if isinstance(named, int) else named


def _filters_of(subset: Subset) -> Subset:
    return Subset(
        scenes=subset.scenes,
        without_scenes=subset.without_scenes,
        goals=subset.goals,
        without_goals=subset.without_goals,
    )


def _at_rate(recipe: Recipe, rate: float) -> Recipe:
    """Change the learning rate. Groups with rates of their own keep their proportions."""
    factor = rate / recipe.optimizer.learning_rate
    of_groups = {name: factor * each for name, each in recipe.optimizer.learning_rates.items()}
    optimizer = replace(recipe.optimizer, learning_rate=rate, learning_rates=of_groups)
    backbone = replace(recipe.backbone, frozen_steps=0)
    if backbone.learning_rate:
        backbone = replace(backbone, learning_rate=factor * backbone.learning_rate)
    reinforce = replace(recipe.reinforce, learning_rate=rate)
    return replace(recipe, optimizer=optimizer, backbone=backbone, reinforce=reinforce)
