"""What an auxiliary loss is, and building those of a recipe."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike
from torch import Tensor, nn

from onav.data.batch import Batch, Steps
from onav.policies.policy import Output, Policy
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import AuxiliaryWeights, Recipe
from onav.spec.sensors import State, explained
from onav.spec.streams import Arrays, Stream, as_stream, check_stream_name, declared_stream, flipped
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


class Loss(nn.Module):
    """An auxiliary loss: its target, which packing stores, its head, and its value.

    A subclass sets `stream`, lists in `needs` the frames that its target is made from, and defines
    `target`, `build` and `forward`. To allow mirroring, one whose target is no image also defines
    `mirrored(values)`, for [T, ...]. Its options are keyword-only arguments. Its head serves
    training only, and is not part of the policy.

    Args:
        spec: The dataset's streams, protocol and categories.
    """

    stream: Stream
    needs: tuple[str, ...] = ()
    needs_pose: ClassVar[bool] = False
    """Whether a demonstration without poses is of no use to it."""
    key: str
    """Its target's name in a batch and in a dataset."""
    source: str | None = None
    """One of the dataset's streams that is its target, so that packing has none to store."""

    def __init__(self, spec: DataSpec) -> None:
        super().__init__()
        self.spec = spec

    def target(self, state: State) -> ArrayLike:
        """One step of its target. Packing calls it.

        Args:
            state: What is known before this step.
        """
        raise NotImplementedError

    def build(self, policy: Policy) -> None:
        """Make its head. Training calls it.

        Args:
            policy: With its `width` and `dropout`. Do not keep it as an attribute.
        """

    def forward(self, features: Tensor, target: Tensor) -> Tensor:
        """Its value at each of N steps, [N]. onav averages it within each demonstration.

        Args:
            features: [N, width], from which the policy chooses its action.
            target: [N, ...], in the stream's type.
        """
        raise NotImplementedError

    # onav's own losses also use the following, which may change.

    def _targets(self, states: Sequence[State]) -> ArrayLike:
        return np.array([self.target(state) for state in states])

    def _load(self, stored: Arrays, categories: Sequence[str], goal: str) -> np.ndarray:
        """Its target, from a demonstration for `goal` in a dataset with these categories."""
        return stored[self.source or self.key]

    def _draw(self, window: Arrays, random: np.random.Generator) -> Arrays:
        """Further targets, drawn at random for one window."""
        return {}

    def _ask(self, steps: Steps, batch: Batch) -> Steps:
        """Add what the policy must be told."""
        return steps

    def _values(self, output: Output, steps: Steps, chunk: Batch, whole: Batch) -> Tensor:
        """[N], for the real steps of `chunk`, which is a span of time of `whole`."""
        values: Tensor = self(
            steps.pack(output.recall.features), steps.pack(chunk.targets[self.key])
        )
        return values


def chosen_losses(recipe: Recipe) -> dict[str, tuple[Component, float]]:
    """Each loss whose weight is not 0, with that weight."""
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
    """The user's own losses without their weights, and digests of their source."""
    own = {name: c for name, (c, _) in chosen_losses(recipe).items() if name in recipe.losses}
    return own, code_of(own.values())


def build_losses(recipe: Recipe, spec: DataSpec) -> dict[str, Loss]:
    """They have no heads yet."""
    losses = {}
    for name, (component, _) in chosen_losses(recipe).items():
        loss = losses[name] = build(component, Loss, spec)
        loss.key, declared = f"target_{name}", getattr(loss, "stream", None)
        loss.stream = declared_stream(declared, f"The loss {name}", needs_kind=False)
        for frame in loss.needs:
            spec.protocol.source_of(frame)
    return losses


def stored_targets(losses: Mapping[str, Loss]) -> dict[str, Stream]:
    """The arrays that packing must add."""
    return {loss.key: loss.stream for loss in losses.values() if loss.source is None}


def targets_at(loss: Loss, states: Sequence[State]) -> np.ndarray:
    try:
        return as_stream(loss._targets(states), loss.stream, (len(states),), "its target")
    except OnavError as error:
        owner = f"The loss {loss.key.removeprefix('target_')}"
        raise OnavError(explained(owner, states[0], error)) from None


def mirror_of(owner: object, stream: Stream) -> Callable[[np.ndarray], np.ndarray] | None:
    """How to mirror what a sensor or a loss gives, if that is known."""
    return getattr(owner, "mirrored", flipped if stream.is_image else None)
