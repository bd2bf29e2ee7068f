"""Which goals `Routes` can see: those that it and the data's segmenter list in the same place."""

from collections.abc import Iterable

from onav.data.inputs import Inputs
from onav.data.routes import Routes
from onav.data.transforms import Transform
from onav.spec.goal_names import goal_key
from onav.support.components import Component, resolve
from onav.support.errors import OnavError


def _categories_of_routes(transforms: Iterable[Component]) -> list[str] | None:
    """Return the `categories` of the Routes among some transforms, or None if there is none."""
    for transform in transforms:
        cls, options = resolve(transform, Transform)
        if issubclass(cls, Routes) and "categories" in options:
            return list(options["categories"])
    return None


def goals_in_sight(transforms: Iterable[Component], inputs: Inputs) -> list[str] | None:
    """Return the goals that Routes can see, or None if it is not among the transforms."""
    named = _categories_of_routes(transforms)
    segmented = _categories_of_segmenter(inputs)
    if named is None or segmented is None:
        return named
    pairs = zip(named, segmented, strict=False)
    return [name for name, theirs in pairs if goal_key(name) == goal_key(theirs)]


def require_categories_of_segmenter(transforms: Iterable[Component], inputs: Inputs) -> None:
    """Refuse a Routes that would take one of the segmenter's categories for another."""
    named = _categories_of_routes(transforms) or []
    segmented = _categories_of_segmenter(inputs) or []
    for name, theirs in zip(named, segmented, strict=False):
        if goal_key(name) != goal_key(theirs):
            raise OnavError(
                f"Routes would take the segmenter's {theirs} for {name}. Give it the segmenter's "
                f"`categories`: [{', '.join(segmented)}]."
            )


def _categories_of_segmenter(inputs: Inputs) -> list[str] | None:
    card = inputs.encoders.get("rgb")
    if card is None or "categories" not in card.options:
        return None
    return list(card.options["categories"])
