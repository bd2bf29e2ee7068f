"""What makes two runs the same, and two encoded datasets.

Only what differs from a default counts. So a setting that is spelt out is no change, and neither
is one that a later release adds.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from onav.encoders.encoder import Encoder
from onav.policies.base import BasePolicy
from onav.policies.losses.chosen import chosen_losses
from onav.policies.saved import load_policy
from onav.spec.learned import blank_recipe, what_is_learned
from onav.spec.recipe import Recipe
from onav.spec.sensors import Sensor
from onav.support.components import Component, without_defaults
from onav.support.digests import file_digest
from onav.support.fingerprints import differences, fingerprint
from onav.support.settings import merge
from onav.support.sharing import shareable
from onav.sweeps.grid import label_of
from onav.training.backbones import identity_of
from onav.training.request import Request


def identity_of_run(request: Request, data: Sequence[str]) -> dict[str, Any]:
    """Return all that decides a run's weights, by dotted names. `data` holds fingerprints."""
    recipe = request.recipe
    settings = _deciding(recipe) | {
        "policy": without_defaults(recipe.policy, BasePolicy),
        "encoders": _encoders_of(recipe),
        "sensors": _chosen(recipe.sensors, Sensor),
        "data": data,
        "steps": request.steps,
        "init_parts": request.takes_parts or None,
    }
    if request.init:
        settings["init"] = load_policy(request.init).fingerprint
    if recipe.goal_vectors:
        settings["goal_vectors"] = file_digest(Path(recipe.goal_vectors))
    defaults = _deciding(blank_recipe())
    changes = differences(defaults, shareable(merge(defaults, settings)))
    return {name: value for name, _, value in changes}


def name_of_encoded(recipe: Recipe, frames: str) -> str:
    """Name the dataset that a recipe makes of the frames with this fingerprint."""
    inside = recipe.encoders_inside
    ahead = {name: each for name, each in _encoders_of(recipe).items() if name not in inside}
    deciding = {
        "from": frames,
        "encoders": ahead,
        "frames": recipe.stored_frames,
        "sensors": _chosen(recipe.sensors, Sensor),
        "packing": recipe.packing,
        "losses": {name: loss for name, (loss, _) in chosen_losses(recipe).items()},
    }
    encoder = ahead.get("rgb") or next(iter(ahead.values()), "frames")
    return f"{label_of(shareable(encoder))[:64]}-{fingerprint(deciding)[:8]}"


def _deciding(recipe: Recipe) -> dict[str, Any]:
    """Return the settings that decide what is learned, and what is packed for it."""
    further = ("frames", "packing", "learn_failed_stops", "callbacks")
    settings = msgspec.to_builtins(recipe)
    return what_is_learned(recipe) | {name: settings[name] for name in further}


def _encoders_of(recipe: Recipe) -> dict[str, Component]:
    return identity_of(_chosen(recipe.encoders, Encoder))


def _chosen(components: Mapping[str, Component | None], base: type) -> dict[str, Component]:
    return {name: without_defaults(each, base) for name, each in components.items() if each}
