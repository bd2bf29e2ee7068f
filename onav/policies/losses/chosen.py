"""The auxiliary losses that a recipe chooses, and the targets that packing stores for them."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from onav.policies.losses.loss import Loss
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import AuxiliaryWeights, Recipe
from onav.spec.sensors import State, explained
from onav.spec.streams import Stream, as_stream, check_stream_name, declared_stream, flipped
from onav.support.components import Component, build, code_of, with_defaults
from onav.support.errors import OnavError
from onav.support.settings import NonNegative, convert

_OWN = {
    "view": "onav.policies.losses.view.ViewLoss",
    "map": "onav.policies.losses.map.MapLoss",
    "categories": "onav.policies.losses.categories.CategoriesLoss",
    "segmentation": "onav.policies.losses.categories.SegmentationLoss",
}
"""The classes that a recipe's `auxiliary` weights stand for."""


def chosen_losses(recipe: Recipe) -> dict[str, tuple[Component, float]]:
    """Return each loss whose weight is not 0, with that weight."""
    chosen: dict[str, tuple[Component, float]] = {
        name: ({"class_path": _OWN[name]}, weight)
        for name, weight in recipe.auxiliary.active.items()
    }
    for name, written in sorted(recipe.losses.items()):
        if name in (*AuxiliaryWeights.__struct_fields__, "action", "total"):
            raise OnavError(f"losses.{name}: onav has a loss of that name. Choose another.")
        check_stream_name(f"{name}_loss", f"losses.{name}")
        if written is None:
            continue
        if "class_path" not in written:
            raise OnavError(f"losses.{name} has no class_path. Check that loss's name.")
        options = dict(written)
        weight = convert(options.pop("weight", 1), NonNegative, f"losses.{name}.weight")  # type: ignore[call-overload]
        if weight:
            chosen[name] = (with_defaults(options, Loss), weight)
    return chosen


def recorded_losses(recipe: Recipe) -> tuple[dict[str, Component], dict[str, str]]:
    """Return the user's own losses without their weights, and digests of their source."""
    chosen = chosen_losses(recipe)
    own = {name: component for name, (component, _) in chosen.items() if name in recipe.losses}
    return own, code_of(own.values())


def build_losses(recipe: Recipe, spec: DataSpec) -> dict[str, Loss]:
    """Return the recipe's losses by name. They have no heads yet."""
    losses = {}
    for name, (component, _) in chosen_losses(recipe).items():
        loss = build(component, Loss, spec)
        loss.key = f"target_{name}"
        declared = getattr(loss, "stream", None)
        loss.stream = declared_stream(declared, f"The loss {name}", needs_kind=False)
        for frame in loss.needs:
            spec.protocol.source_of(frame)  # It refuses a frame that no camera gives.
        losses[name] = loss
    return losses


def stored_targets(losses: Mapping[str, Loss]) -> dict[str, Stream]:
    """Return the streams that packing must add."""
    return {loss.key: loss.stream for loss in losses.values() if loss.source is None}


def targets_at(loss: Loss, states: Sequence[State]) -> np.ndarray:
    """Return a loss's target at consecutive steps, checked against its stream."""
    try:
        return as_stream(loss.targets_of(states), loss.stream, (len(states),), "its target")
    except OnavError as error:
        owner = f"The loss {loss.key.removeprefix('target_')}"
        raise OnavError(explained(owner, states[0], error)) from None


def mirror_of(owner: object, stream: Stream) -> Callable[[np.ndarray], np.ndarray] | None:
    """Return the function that mirrors what a sensor or a loss gives, if that is known."""
    usual = flipped if stream.is_image else None
    return getattr(owner, "mirrored", usual)
