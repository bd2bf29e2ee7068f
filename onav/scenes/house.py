"""The walls and the furniture of one floor of a box house."""

from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np

from onav.scenes.furniture import FURNISHINGS
from onav.scenes.layout import Door, Layout, Rectangle, across
from onav.scenes.shapes import Builder, Colour, Solid, Span, hsv, placed, underside

WALL = 0.06  # Each of two neighbouring rooms has its own half of the wall.
CEILING = 2.6
LINTEL = 2.1
STOREY_HEIGHT = 2.8  # It is a whole number of voxels, so the navmesh floats alike on each floor.
SLAB = 0.1  # With this thickness Habitat's navmesh floats least: 0.1 m.
_DOORWAY_DEPTH = 1.0
_PLACEMENT_TRIES = 30
_STRUCTURE = ("floor", "wall", "ceiling", "stairs")


class Thing(NamedTuple):
    """One annotated instance of a house, such as a chair or the walls of a room."""

    category: str
    room: int
    solids: list[Solid]

    @property
    def bounds(self) -> np.ndarray:
        """Return the lower and the upper corner [2, 3]."""
        corners = np.concatenate([solid.triangles for solid in self.solids])
        return np.array([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])

    @property
    def centre(self) -> np.ndarray:
        return np.asarray(self.bounds.mean(axis=0))

    @property
    def footprint(self) -> Rectangle:
        return Rectangle(*self.bounds[:, ::2].ravel().tolist())

    def lifted(self, metres: float, rooms_below: int = 0) -> "Thing":
        """Return it as it stands on a higher floor."""
        up = np.array([0.0, metres, 0.0])
        solids = [Solid(solid.triangles + up, solid.colour) for solid in self.solids]
        return Thing(self.category, self.room + rooms_below, solids)


def furniture_of(things: list[Thing]) -> dict[int, Thing]:
    """Return the pieces of furniture by their instance ids."""
    numbered = enumerate(things, start=1)
    return {number: thing for number, thing in numbered if thing.category not in _STRUCTURE}


def furnish(random: np.random.Generator, layout: Layout) -> list[Thing]:
    """Return everything on a floor. A thing's instance id is its position in the list, plus 1."""
    things = []
    for number, (kind, room) in enumerate(layout.rooms):
        things += _shell(random, number, room, layout.doors)
        taken = [door.surroundings(_DOORWAY_DEPTH) for door in layout.doors]
        for builder, chance in FURNISHINGS[kind]:
            if random.random() >= chance:
                continue
            thing = _place(random, builder, number, room, taken)
            if thing is not None:
                things.append(thing)
                taken.append(thing.footprint)
    return things


def _shell(
    random: np.random.Generator, number: int, room: Rectangle, doors: list[Door]
) -> list[Thing]:
    paint = hsv(random, (0, 1), (0.04, 0.25), (0.7, 0.92))
    flooring = hsv(random, (0.03, 0.15), (0.05, 0.5), (0.35, 0.7))
    walls = []
    for axis in (0, 1):
        low, high = room.span(axis)
        length = room.span(1 - axis)
        for side, thickness in ((low, (low, low + WALL)), (high, (high - WALL, high))):
            spans = [door.span for door in doors if door.axis == axis and door.wall == side]
            openings = sorted(span for span in spans if length[0] < span[0] < length[1])
            walls += _wall(axis, thickness, length, openings, paint)
    ceiling = underside(room.block((CEILING, CEILING + SLAB), (0.97, 0.97, 0.95)))
    return [
        Thing("floor", number, [room.block((-SLAB, 0), flooring)]),
        Thing("wall", number, walls),
        Thing("ceiling", number, [ceiling]),
    ]


def _wall(
    axis: int, thickness: Span, length: Span, openings: list[Span], paint: Colour
) -> list[Solid]:
    solids = []
    for span in pairwise([length[0], *chain(*openings), length[1]]):
        bottom = LINTEL if span in openings else 0
        solids.append(across(axis, thickness, span).block((bottom, CEILING), paint))
    return solids


def _place(
    random: np.random.Generator,
    builder: Builder,
    number: int,
    room: Rectangle,
    taken: list[Rectangle],
) -> Thing | None:
    """Stand a piece with its back to a wall, or a chair or table anywhere, if there is space."""
    category = builder.__name__
    solids = builder(random)
    inner = room.grown(-WALL - 0.02)
    for _ in range(_PLACEMENT_TRIES):
        x = random.uniform(*inner.span(0))
        z = random.uniform(*inner.span(1))
        facing = int(random.integers(4))
        if category not in ("chair", "table") or random.random() < 0.5:
            at_walls = [(x, inner.z0), (inner.x0, z), (x, inner.z1), (inner.x1, z)]
            x, z = at_walls[facing]
        thing = Thing(category, number, placed(solids, x, z, facing))
        footprint = thing.footprint
        is_clear = not any(map(footprint.grown(0.1).overlaps, taken))
        if is_clear and room.grown(-WALL).holds(footprint):
            return thing
    return None
