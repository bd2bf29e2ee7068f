"""Training homes whose furniture has more shapes than the benchmark's, and stands anywhere."""

from collections.abc import Sequence

import numpy as np
from numpy.random import Generator

from benchmarks.furnished.frames.plants import any_plant
from benchmarks.furnished.frames.unbaked import Unbaked
from onav.contrib.furnished.homes.arrangement import Arrangement
from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.homes.floor_plan import draw_plan
from onav.contrib.furnished.homes.furnishing import furnish
from onav.contrib.furnished.homes.home import Home, lit_mesh
from onav.contrib.furnished.homes.models import Model, Piece, Stock
from onav.contrib.furnished.homes.shell import build_shell, draw_style, picture
from onav.contrib.furnished.homes.variants import VARIANTS
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.shapes import Solid

_STRAYS = (*GOALS, *GOAL_TABLE, *GOAL_TABLE, "plant", "tv_monitor", *["clutter"] * 5, "ornament")
"""What is put where it does not belong. A category comes as often as it is listed."""
_MOST_STRAYS = 5
_SUPPORTS = ("table", "chest_of_drawers", "counter", "shelves", "stool", "box")
_SIZE_SPREAD = 0.09
_CHANCE_OF_ORIGINAL = 0.4
_CHANCE_OF_BENDING = 0.6


def plant(random: Generator) -> list[Solid]:
    draw = any_plant if random.random() < 0.7 else VARIANTS["plant"]
    return draw(random)


class VariedStock(Stock):
    """The `train` models and the strangers, in more sizes and proportions."""

    def __init__(self, models: Sequence[Model], unbaked: Unbaked) -> None:
        super().__init__([*models, *unbaked.strangers], VARIANTS | {"plant": plant})
        self.originals = unbaked.originals

    def draw(self, random: Generator, category: str, *spans, **named_spans) -> Model | None:
        model = super().draw(random, category, *spans, **named_spans)
        return model and model.scaled(np.exp(random.normal(0, _SIZE_SPREAD, 3)))


def draw_varied_home(random: Generator, room_count: int, stock: VariedStock) -> Home:
    """Draw a home as the benchmark does, but with strays in some rooms, and only them in a few."""
    plan = draw_plan(random, room_count)
    style = draw_style(random)
    shells = []
    contents = []
    for number, (kind, outline) in enumerate(plan.rooms):
        room = Arrangement(random, number, outline, style.ceiling)
        shells += build_shell(room, plan, style)
        if random.random() < 0.55:
            _add_strays(room, stock)
        furnished = room.pieces
        if random.random() < 0.85:
            furnished = furnish(room, kind, stock)
        count = len(room.pieces)
        contents += furnished
        _add_on_top(room, stock)
        contents += room.pieces[count:]
    pieces = shells + [_reshaped(random, piece, stock) for piece in contents]
    return Home(plan, pieces, lit_mesh(random, plan, pieces))


def _add_strays(room: Arrangement, stock: Stock) -> None:
    random = room.random
    for category in random.choice(_STRAYS, random.integers(1, _MOST_STRAYS + 1)).tolist():
        model = stock.draw(random, category)
        if model is None:
            continue
        if category == "plant":
            width, height, _ = model.size
            model = model.scaled(min(random.uniform(0.4, 2) / height, 1.2 / width))
        if category in ("tv_monitor", "ornament") and model.size[2] < 0.3:
            room.by_wall(model, random.uniform(0.4, 1.5))
        elif random.random() < 0.45:
            room.anywhere(model, is_square=random.random() < 0.5)
        else:
            room.by_wall(model)
    if random.random() < 0.3:  # A low picture is easily taken for a screen.
        room.by_wall(picture(random), random.uniform(0.6, 1.3))


def _add_on_top(room: Arrangement, stock: Stock) -> None:
    random = room.random
    for support in [piece for piece in room.pieces if piece.category in _SUPPORTS]:
        if random.random() < 0.35:
            category = random.choice(["plant", "tv_monitor", "ornament", "kitchenware", "vase"])
            width = (0, 1.3 * support.model.size[0])
            room.on_top(stock.draw(random, str(category), width, height=(0, 1.1)), support)


def _reshaped(random: Generator, piece: Piece, stock: VariedStock) -> Piece:
    """Give a piece another shape within the same box, so that it still fits its place."""
    model = piece.model
    original = stock.originals.get(model.key)
    if original and random.random() < _CHANCE_OF_ORIGINAL:
        model = original.scaled(model.size / original.size.clip(0.01))
    if model.category in GOALS and random.random() < _CHANCE_OF_BENDING:
        model = model._replace(triangles=_bent(random, model.triangles))
    return piece._replace(model=model)


def _bent(random: Generator, triangles: np.ndarray) -> np.ndarray:
    """Move a shape's middle along each axis, and narrow its top or its bottom."""
    lower = triangles.min(axis=(0, 1))
    size = (triangles.max(axis=(0, 1)) - lower).clip(0.01)
    across, up, along = np.moveaxis((triangles - lower) / size, 2, 0)
    bulge, rise, advance = random.uniform(-0.45, 0.45, 3)
    taper = random.uniform(-0.2, 0.2)
    aside = 2 * across - 1
    aside = aside * (1 + bulge * (1 - np.abs(aside))) * (1 + taper * (up - (taper > 0)))
    bent = [(aside + 1) / 2, up * (1 + rise * (1 - up)), along * (1 + advance * (1 - along))]
    return lower + size * np.stack(bent, axis=2)
