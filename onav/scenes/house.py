"""From a floor plan to a furnished house."""

from typing import NamedTuple

import numpy as np

from onav.scenes.furniture import FURNISHINGS, Builder
from onav.scenes.layout import Door, Layout, Rectangle, across
from onav.scenes.shapes import Colour, Solid, box, hsv, placed, underside

WALL = 0.06  # Each of two neighbouring rooms has its own half of the wall.
CEILING = 2.6
LINTEL = 2.1
STOREY_HEIGHT = (
    2.8  # A whole number of the navmesh's voxels, so that it floats alike on each floor.
)
SLAB = 0.1  # With this thickness Habitat's navmesh floats least: 0.1 m.
_DOORWAY_DEPTH = 1.0
_PLACEMENT_TRIES = 30
_STRUCTURE = ("floor", "wall", "ceiling", "stairs")


class Thing(NamedTuple):
    category: str
    room: int
    solids: list[Solid]

    @property
    def bounds(self) -> np.ndarray:
        """[2, 3]: the lower and the upper corner."""
        corners = np.concatenate([solid.triangles for solid in self.solids])
        return np.array([corners.min(axis=(0, 1)), corners.max(axis=(0, 1))])

    @property
    def footprint(self) -> Rectangle:
        return Rectangle(*self.bounds[:, ::2].ravel().tolist())

    def lifted(self, metres: float, rooms_below: int = 0) -> "Thing":
        """Return it as it stands on a higher floor."""
        up = np.array([0.0, metres, 0.0])
        solids = [Solid(solid.triangles + up, solid.colour) for solid in self.solids]
        return Thing(self.category, self.room + rooms_below, solids)


def furniture_of(things: list[Thing]) -> dict[int, Thing]:
    """By instance id."""
    numbered = enumerate(things, start=1)
    return {n: thing for n, thing in numbered if thing.category not in _STRUCTURE}


def furnish(random: np.random.Generator, layout: Layout) -> list[Thing]:
    """Everything in the house. A thing's instance id is its position in the list, plus 1."""
    doorways = [
        across(door.axis, (door.wall - _DOORWAY_DEPTH, door.wall + _DOORWAY_DEPTH), door.span)
        for door in layout.doors
    ]
    things = []
    for number, (kind, room) in enumerate(layout.rooms):
        things += _shell(random, number, room, layout.doors)
        taken = list(doorways)
        for builder, chance in FURNISHINGS[kind]:
            if random.random() < chance and (thing := _place(random, builder, number, room, taken)):
                things.append(thing)
                taken.append(thing.footprint)
    return things


def _shell(
    random: np.random.Generator, number: int, room: Rectangle, doors: list[Door]
) -> list[Thing]:
    x, z = room.span(0), room.span(1)
    paint = hsv(random, (0, 1), (0.04, 0.25), (0.7, 0.92))
    floor = box(x, (-SLAB, 0), z, hsv(random, (0.03, 0.15), (0.05, 0.5), (0.35, 0.7)))
    slab = box(x, (CEILING, CEILING + SLAB), z, (0.97, 0.97, 0.95))
    walls = [
        solid
        for axis in (0, 1)
        for side, inward in zip(room.span(axis), (WALL, -WALL), strict=True)
        for solid in _wall(axis, side, inward, room.span(1 - axis), doors, paint)
    ]
    return [
        Thing("floor", number, [floor]),
        Thing("wall", number, walls),
        Thing("ceiling", number, [underside(slab)]),
    ]


def _wall(
    axis: int,
    side: float,
    inward: float,
    length: tuple[float, float],
    doors: list[Door],
    paint: Colour,
) -> list[Solid]:
    thickness = (min(side, side + inward), max(side, side + inward))
    openings = sorted(
        door.span
        for door in doors
        if (door.axis, door.wall) == (axis, side) and length[0] < door.span[0] < length[1]
    )
    edges = [length[0], *(edge for opening in openings for edge in opening), length[1]]
    solids = []
    for index in range(len(edges) - 1):
        piece = across(axis, thickness, (edges[index], edges[index + 1]))
        bottom = LINTEL if index % 2 else 0
        solids.append(box(piece.span(0), (bottom, CEILING), piece.span(1), paint))
    return solids


def _place(
    random: np.random.Generator,
    builder: Builder,
    number: int,
    room: Rectangle,
    taken: list[Rectangle],
) -> Thing | None:
    """Stand a piece with its back to a wall, or a chair or table anywhere, if there is space."""
    category, solids = builder.__name__, builder(random)
    inner = room.grown(-WALL - 0.02)
    for _ in range(_PLACEMENT_TRIES):
        x, z = random.uniform(*inner.span(0)), random.uniform(*inner.span(1))
        facing = int(random.integers(4))
        if category not in ("chair", "table") or random.random() < 0.5:
            x, z = ((x, inner.z0), (inner.x0, z), (x, inner.z1), (inner.x1, z))[facing]
        thing = Thing(category, number, placed(solids, x, z, facing))
        footprint = thing.footprint
        if room.grown(-WALL).holds(footprint) and not any(
            map(footprint.grown(0.1).overlaps, taken)
        ):
            return thing
    return None
