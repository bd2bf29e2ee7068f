"""How a recipe that was written for cloning trains on rollouts."""

from msgspec.structs import replace

from onav.data.pipeline import acting_transforms
from onav.policies.options import spelt_out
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
    *("protocol", "frames", "sensors", "packing", "hindsight", "dagger", "dataset_weights"),
    *("auxiliary", "losses", "inflection_weight", "stop_weight", "learn_failed_stops"),
    *("subset.fraction", "subset.demonstrations", "subset.steps", "subset.seed"),
    *("subset.only_successful", "validation", "cache", "optimizer.learning_rate"),
    *("schedule.epochs", "schedule.steps", "schedule.warmup_steps"),
)
_UNLIKE_ACTING = ("augmentation", "window", "policy.dropout")
"""With any of these, an action would have another probability in training than it had in play."""


def unread_settings(recipe: Recipe) -> list[str]:
    """Return the settings and sections that play no part in what rollouts teach."""
    ahead = [f"encoders.{name}" for name in recipe.encoders.keys() - recipe.encoders_inside.keys()]
    unread = [*_ABOUT_DEMONSTRATIONS, *ahead]
    if recipe.reinforce.learn_from == "advantage":
        unread += _UNLIKE_ACTING
    return unread


def recipe_for_rollouts(recipe: Recipe, episodes: int) -> Recipe:
    """Return the recipe for rounds of so many episodes, without what is only for cloning."""
    settings = recipe.reinforce
    schedule = Schedule(epochs=settings.epochs, decay=recipe.schedule.decay)
    steps = replace(recipe, schedule=schedule).steps_for(settings.epoch_size(episodes))
    recipe = replace(
        _at_rate(recipe, settings.learning_rate or recipe.optimizer.learning_rate / _SLOWDOWN),
        schedule=replace(schedule, warmup_steps=min(_WARMUP_STEPS, steps)),
        hindsight=None,
        dataset_weights=(),
        auxiliary=AuxiliaryWeights(),
        losses={},
        inflection_weight=1.0,
        stop_weight=None,
        subset=Subset(),
        validation=Validation(),
    )
    if settings.learn_from == "best":
        return recipe
    policy = spelt_out(recipe.policy)
    if "dropout" in policy:
        policy["dropout"] = 0.0
    transforms = acting_transforms(recipe.transforms)
    return replace(
        recipe, policy=policy, transforms=transforms, augmentation=Augmentation(), window=None
    )


def _at_rate(recipe: Recipe, rate: float) -> Recipe:
    """Change the learning rate. Groups with rates of their own keep their proportions."""
    factor = rate / recipe.optimizer.learning_rate
    of_groups = {name: factor * each for name, each in recipe.optimizer.learning_rates.items()}
    optimizer = replace(recipe.optimizer, learning_rate=rate, learning_rates=of_groups)
    backbone = replace(recipe.backbone, frozen_steps=0)
    if backbone.learning_rate:
        backbone = replace(backbone, learning_rate=factor * backbone.learning_rate)
    return replace(recipe, optimizer=optimizer, backbone=backbone)
