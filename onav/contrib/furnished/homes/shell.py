"""A room's floor, ceiling, walls, doors and windows, and what decorates them."""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from onav.contrib.furnished.homes.arrangement import HALF_WALL, Arrangement, Wall
from onav.contrib.furnished.homes.floor_plan import HomePlan
from onav.contrib.furnished.homes.models import Frame, Model, Piece, any_colour
from onav.scenes.shapes import Colour, Solid, Span, box, hsv
from onav.sim.builtin.raster import face_normals

_SLAB = 0.1  # With this thickness Habitat's navmesh floats least: 0.1 m.
_LINTEL, _CASING, _SKIRTING = 2.04, 0.06, 0.09
_PANEL = 1.6  # Light is baked at corners, so large surfaces are cut up.
_WIDEST_LEAF = 1.0
_TILED = ("bathroom", "lavatory", "kitchen", "utility room")


class Style(NamedTuple):
    """What the rooms of a home have in common, unless they differ."""

    ceiling: float
    paint: Colour
    woodwork: Colour
    floor: Colour
    daylight: Colour


def draw_style(random: np.random.Generator) -> Style:
    white = hsv(random, (0, 1), (0, 0.06), (0.85, 1))
    woodwork = white if random.random() < 0.5 else any_colour(random)
    sky = hsv(random, (0.3, 0.65), (0, 0.4), (0.75, 1) if random.random() < 0.85 else (0.03, 0.3))
    return Style(random.uniform(2.35, 2.9), _paint(random), woodwork, any_colour(random), sky)


def _paint(random: np.random.Generator) -> Colour:
    is_pale = random.random() < 0.7
    return hsv(random, (0, 1), (0, 0.22), (0.72, 0.98)) if is_pale else any_colour(random)


def build_shell(room: Arrangement, plan: HomePlan, style: Style) -> list[Piece]:
    """The fixed parts. Doors' leaves are placed in `room`, as furniture is."""
    random, (kind, outline) = room.random, plan.rooms[room.room]
    paint = style.paint if random.random() < 0.45 else _paint(random)
    dado = (random.uniform(0.8, 1.6), _paint(random)) if random.random() < 0.25 else None
    indoors = shapely.union_all([each.outline for each in plan.rooms])
    walls, fittings, leaves = [], [], []
    for wall in room.walls:
        doors = list(_doors_in(wall, plan, room.room))
        for span, opens_here in doors:
            room.add_doorway(wall, span)
            if opens_here and span[1] - span[0] < _WIDEST_LEAF:
                leaves.append((wall, span))
        colour = paint if random.random() < 0.9 else any_colour(random)
        solids = _wall(wall.length, sorted(span for span, _ in doors), colour, dado, style)
        walls.append(Piece(Model.of_solids("wall", solids), room.room, wall.frame))
        outside = wall.frame.rectangle((0.1, wall.length - 0.1), (-0.4, -0.2))
        if wall.length > 1.5 and not outside.intersects(indoors) and random.random() < 0.7:
            is_entrance = kind == "corridor" and random.random() < 0.4
            fittings.append((_entrance if is_entrance else _window)(room, wall, style))
    for wall, span in leaves:
        _hang_leaf(room, wall, span, style)
    floor = any_colour(random) if kind in _TILED or random.random() < 0.3 else style.floor
    ceiling = _tiles(outline, (_PANEL, _PANEL), style.ceiling, faces_up=False)
    whitewash = np.tile(hsv(random, (0, 1), (0, 0.05), (0.85, 1)), (len(ceiling), 1))
    return [
        Piece(_floor(random, outline, floor, kind in _TILED), room.room),
        Piece(Model("ceiling", ceiling, whitewash), room.room),
        *walls,
        *fittings,
    ]


def _doors_in(wall: Wall, plan: HomePlan, room: int) -> Iterator[tuple[Span, bool]]:
    for door in plan.doors:
        along, out = wall.frame.own(door.ends).T
        is_in_line = np.abs(out + HALF_WALL).max() < 1e-6
        if room in door.rooms and is_in_line and 0 < along.mean() < wall.length:
            yield (along.min(), along.max()), door.rooms[1] == room


def _wall(
    length: float, doors: list[Span], paint: Colour, dado: tuple[float, Colour] | None, style: Style
) -> list[Solid]:
    thickness, solids = (-HALF_WALL, 0), []
    edges = [0, *(edge for span in doors for edge in span), length]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        bands = [(0.0, dado[0], dado[1])] if dado else []
        bands.append((dado[0] if dado else 0, style.ceiling, paint))
        for span in pairwise(np.linspace(start, end, math.ceil((end - start) / _PANEL) + 1)):
            solids += [box(span, (low, high), thickness, colour) for low, high, colour in bands]
        solids.append(box((start, end), (0, _SKIRTING), (0, 0.01), style.woodwork))
    for start, end in doors:
        posts, proud = ((start - _CASING, start), (end, end + _CASING)), (0, 0.015)
        solids += [
            box((start, end), (_LINTEL, style.ceiling), thickness, paint),
            box(
                (start - _CASING, end + _CASING),
                (_LINTEL, _LINTEL + _CASING),
                proud,
                style.woodwork,
            ),
            *(box(post, (0, _LINTEL), proud, style.woodwork) for post in posts),
        ]
    return solids


def _window(room: Arrangement, wall: Wall, style: Style) -> Piece:
    random = room.random
    half = min(random.uniform(0.3, 1.2), wall.length / 2 - 0.35)
    sill, top = random.uniform(0.7, 1.2) if random.random() < 0.8 else 0.1, random.uniform(1.9, 2.2)
    solids = [box((-half, half), (sill, top), (0, 0.02), style.woodwork)]
    for start, end in pairwise(np.linspace(-half, half, max(1, round(half / 0.35)) + 1)):
        pane = ((start + 0.04, end - 0.04), (sill + 0.05, top - 0.05), (0.02, 0.03))
        solids.append(box(*pane, style.daylight))
    if random.random() < 0.4:
        cloth, hem = any_colour(random), random.choice([0.05, sill])
        for side in (-half, half):
            solids.append(box((side - 0.2, side + 0.2), (hem, top + 0.1), (0.03, 0.06), cloth))
    frame = wall.frame.moved(random.uniform(half + 0.3, wall.length - half - 0.3), 0)
    room.reserve(frame.rectangle((-half, half), (0, 0.3)), (max(sill, 0.9) + 0.25, top))
    return Piece(Model.of_solids("window", solids), room.room, frame)


def _leaf(width: float, style: Style) -> Model:
    half, metal = width / 2, (0.55, 0.55, 0.5)
    board = box((-half, half), (0.01, _LINTEL), (0.01, 0.05), style.woodwork)
    return Model.of_solids(
        "door", [board, box((half - 0.17, half - 0.05), (1, 1.03), (0, 0.06), metal)]
    )


def _entrance(room: Arrangement, wall: Wall, style: Style) -> Piece:
    frame = wall.frame.moved(room.random.uniform(0.6, wall.length - 0.6), 0)
    room.reserve(frame.rectangle((-0.5, 0.5), (0, 0.6)), (0, _LINTEL))
    return Piece(_leaf(0.9, style), room.room, frame)


def _hang_leaf(room: Arrangement, wall: Wall, span: Span, style: Style) -> None:
    """On the side nearer a corner. It stands open, anywhere from square to flat on the wall."""
    is_at_start, width = sum(span) < wall.length, span[1] - span[0]
    hinge = wall.frame.moved(span[0] - 0.04 if is_at_start else span[1] + 0.04, 0.04)
    for degrees in (room.random.uniform(92, 175), 100, 91) if room.random.random() < 0.8 else ():
        angle = math.radians(degrees if is_at_start else 180 - degrees)
        if room.place(_leaf(width, style), hinge.moved(0, 0, -angle).moved(width / 2, -0.03)):
            return


def _cells(area: shapely.Polygon, sizes: tuple[float, float]) -> np.ndarray:
    left, top, right, bottom = area.bounds
    x, z = np.meshgrid(np.arange(left, right, sizes[0]), np.arange(top, bottom, sizes[1]))
    cells = shapely.intersection(shapely.box(x, z, x + sizes[0], z + sizes[1]).ravel(), area)
    return np.asarray(cells[shapely.area(cells) > 1e-6])


def _laid(cells: np.ndarray, height: float, faces_up: bool) -> tuple[np.ndarray, np.ndarray]:
    """Triangles [N, 3, 3], and the cell [N] that each is of."""
    parts, owners = shapely.get_parts(
        shapely.constrained_delaunay_triangles(cells), return_index=True
    )
    triangles = np.insert(shapely.get_coordinates(parts).reshape(-1, 4, 2)[:, :3], 1, height, 2)
    is_wrong = (face_normals(triangles)[:, 1] > 0) != faces_up
    triangles[is_wrong] = triangles[is_wrong, ::-1]
    return triangles, owners


def _tiles(area: shapely.Polygon, sizes: Span, height: float, faces_up: bool) -> np.ndarray:
    return _laid(_cells(area, sizes), height, faces_up)[0]


def _floor(
    random: np.random.Generator, outline: shapely.Polygon, colour: Colour, is_tiled: bool
) -> Model:
    side, plank = random.uniform(0.35, 0.7), random.permutation([random.uniform(0.2, 0.35), 2.5])
    cells = _cells(outline, (side, side) if is_tiled else (plank[0], plank[1]))
    top, owners = _laid(cells, 0, faces_up=True)
    shades = 1 + random.uniform(0, 0.18) * random.uniform(-1, 1, (len(cells), 1))
    underside = _tiles(outline, (99, 99), -_SLAB, faces_up=False)
    colours = np.vstack([shades[owners], np.ones((len(underside), 1))]) * colour
    return Model("floor", np.concatenate([top, underside]), colours.clip(0, 1))


def rug(room: Arrangement, frame: Frame) -> Piece | None:
    """It is flat enough to walk on, so it takes no room."""
    random, (half_x, half_z) = room.random, room.random.uniform(0.45, 1.2, 2)
    if not room.floor.contains(frame.rectangle((-half_x, half_x), (-half_z, half_z))):
        return None
    solids = [
        box((-half_x + edge, half_x - edge), (0, top), (-half_z + edge, half_z - edge), colour)
        for edge, top, colour in ((0, 0.01, any_colour(random)), (0.15, 0.02, any_colour(random)))
    ]
    return Piece(Model.of_solids("rug", solids[: random.integers(1, 3)]), room.room, frame)


def picture(random: np.random.Generator) -> Model:
    """Some are dark and wide, as a television is."""
    half, top = random.uniform(0.15, 0.55), random.uniform(0.3, 0.8)
    solids = [box((-half, half), (0, top), (0, 0.02), any_colour(random))]
    cuts = np.sort([0.04, *random.uniform(0.04, top - 0.04, random.integers(1, 4)), top - 0.04])
    for band in pairwise(cuts):
        solids.append(box((0.04 - half, half - 0.04), band, (0.02, 0.03), any_colour(random)))
    return Model.of_solids("picture", solids)
