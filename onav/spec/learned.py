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
    *("cuda_graphs", "packed_attention"),
    "dagger",  # `onav dagger` adds these itself.
)


def what_is_learned(recipe: Recipe) -> dict[str, Any]:
    """The settings that affect the trained weights, and so cannot change on a resume."""
    settings = msgspec.to_builtins(recipe)
    del settings["validation"]["every_steps"], settings["backbone"]["frames_at_once"]
    if not recipe.optimizer.learning_rates:
        del settings["optimizer"]["learning_rates"]
    unused = [name for name in ("losses", "transforms", "dataset_weights") if not settings[name]]
    unused += ["subset"] * (recipe.subset == Subset())
    unused += ["backbone"] * (recipe.backbone.mode == "ahead")
    return {k: v for k, v in settings.items() if k not in (*_FREE_TO_CHANGE, *unused)}


def learned_by_default() -> dict[str, Any]:
    return what_is_learned(Recipe(protocol="", encoders={}, policy={}))
