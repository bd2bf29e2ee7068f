"""Which of a recipe's settings decide the trained weights."""

from typing import Any

import msgspec

from onav.spec.recipe import FIXED_BY_PACKING, Recipe, Subset

_FREE_TO_CHANGE = (
    *FIXED_BY_PACKING,
    # The vectors themselves are compared, wherever their file is.
    "goal_vectors",
    # It counts only where the data has failed STOPs, and is then among a run's corrections.
    "learn_failed_stops",
    *("step_budget", "loader_workers", "compile", "gpu_fused_adamw", "checkpoints", "wandb"),
    *("cache", "kernels", "callbacks", "loggers", "log_every_n_steps", "scoring"),
    *("cuda_graphs", "packed_attention", "profile_steps"),
    *("dagger", "reinforce"),  # Each of these commands adds its own.
)


def what_is_learned(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that affect the trained weights, and so cannot change on a resume.

    A section that is not in use is left out, so that adding one to Recipe changes no run.
    """
    settings = msgspec.to_builtins(recipe)
    del settings["validation"]["every_steps"]
    del settings["backbone"]["frames_at_once"]
    if not recipe.optimizer.learning_rates:
        del settings["optimizer"]["learning_rates"]
    for name in ("losses", "transforms", "dataset_weights", "hindsight"):
        if not settings[name]:
            del settings[name]
    if recipe.actions == "demonstrated":
        del settings["actions"]
    if recipe.subset == Subset():
        del settings["subset"]
    if recipe.backbone.mode == "ahead":
        del settings["backbone"]
    return {name: value for name, value in settings.items() if name not in _FREE_TO_CHANGE}


def blank_recipe() -> Recipe:
    """Return a recipe in which every setting that has a default is at it."""
    return Recipe(protocol="", encoders={}, policy={})


def learned_by_default() -> dict[str, Any]:
    return what_is_learned(blank_recipe())
