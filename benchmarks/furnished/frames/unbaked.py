"""The libraries' models as their creators made them, with thin legs and single leaves.

Other people's homes have such models, and many things of no category that onav knows.
"""

import pickle
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree

from onav.contrib.furnished.homes.baking import bake
from onav.contrib.furnished.homes.catalogue import read_library
from onav.contrib.furnished.homes.categories import category_of
from onav.contrib.furnished.homes.entry import Entry
from onav.contrib.furnished.homes.job import Furniture
from onav.contrib.furnished.homes.model_files import Surface, UnusableModel, read_surface
from onav.contrib.furnished.homes.models import Model
from onav.support.files import write_bytes

_MOST_TRIANGLES = 5000
_TRIANGLES_OF_A_STRANGER = 300
_SMALLEST_STRANGER = 0.25
_LOWEST_STANDING = 0.45
_LIKE_A_GOAL = re.compile(
    r"chair|seat|bench|lounge|bed|crib|futon|mattress|sofa|living room|table|workbench|screen|"
    r"tree|plant|flower|bidet|urinal|potty|basin|box|cabinet|freezer|island|lamp|light|sitting|lying"
)
"""People would not agree whether a piece with such a name is one of the goals."""
_OUTDOORS = ("exterior", "staircases")


class Unbaked(NamedTuple):
    """More models for the training homes. None of them is in a `val` or a `test` home.

    Attributes:
        originals: Those of the `train` models that have few triangles, by their keys.
        strangers: Models of no known category, as `clutter` or `ornament`.
    """

    originals: dict[str, Model]
    strangers: list[Model]


def read_unbaked(furniture: Furniture, cache: Path) -> Unbaked:
    """Read the models from their libraries, or from the `cache` that an earlier call wrote."""
    if not cache.exists():
        splits = furniture.library.splits
        entries = furniture.entries
        training = {key: entries[key] for key in splits if "train" in splits[key]}
        libraries = sorted({entry.source for entry in entries.values() if not entry.is_from_table})
        write_bytes(cache, pickle.dumps((_originals(training), _strangers(libraries))))
    return Unbaked(*pickle.loads(cache.read_bytes()))


def _originals(entries: dict[str, Entry]) -> dict[str, Model]:
    surfaces = ((key, read_surface(entry)[0]) for key, entry in entries.items())
    return {
        key: as_it_is(surface, entries[key].category)
        for key, surface in surfaces
        if len(surface.triangles) <= _MOST_TRIANGLES
    }


def _strangers(libraries: Sequence[Path]) -> list[Model]:
    models = []
    for entry in (each for path in libraries for each in read_library(path, _as_stranger)):
        if entry.problem or max(entry.size) < _SMALLEST_STRANGER:
            continue
        try:
            surface, _ = read_surface(entry)
            triangles, colours = bake(surface, _TRIANGLES_OF_A_STRANGER)
        except UnusableModel:
            continue
        models.append(Model(entry.category, _centred(triangles), colours))
    return models


def _as_stranger(name: str, section: str, height: float, elevation: float) -> str | None:
    is_known = category_of(name, section, height, elevation) is not None
    if is_known or section.casefold() in _OUTDOORS or _LIKE_A_GOAL.search(name.casefold()):
        return None
    return "clutter" if height >= _LOWEST_STANDING else "ornament"


def as_it_is(surface: Surface, category: str) -> Model:
    """Return a model with one colour for each triangle, which is seen from both sides."""
    count = len(surface.triangles)
    colours = surface.paint(np.arange(count), np.full((count, 3), 1 / 3)) / 255
    # Neighbours are put together, since the built-in simulator culls triangles in runs.
    order = cKDTree(surface.triangles.mean(axis=1), leafsize=4).indices
    triangles = _centred(surface.triangles)[order]
    both_sides = np.stack([triangles, triangles[:, ::-1]], axis=1).reshape(-1, 3, 3)
    return Model(category, both_sides, colours[order, :3].repeat(2, axis=0))


def _centred(triangles: np.ndarray) -> np.ndarray:
    return triangles - (triangles[..., 0].max() / 2, 0, 0)
