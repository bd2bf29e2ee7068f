"""A room's floor, ceiling, walls, doors and windows, and what decorates them."""

import math
from collections.abc import Iterator
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import shapely

from onav.contrib.furnished.homes.arrangement import HALF_WALL, Arrangement, Wall
from onav.contrib.furnished.homes.floor_plan import HomePlan
from onav.contrib.furnished.homes.models import Frame, Model, Piece, any_colour
from onav.scenes.house import SLAB
from onav.scenes.shapes import Colour, Solid, Span, box, hsv
from onav.sim.builtin.raster import face_normals

_LINTEL = 2.04
_CASING = 0.06
_SKIRTING = 0.09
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


class _Dado(NamedTuple):
    """The lower part of a wall, where that has a colour of its own."""

    height: float
    colour: Colour


def draw_style(random: np.random.Generator) -> Style:
    woodwork = hsv(random, (0, 1), (0, 0.06), (0.85, 1))
    if random.random() >= 0.5:
        woodwork = any_colour(random)
    brightness = (0.75, 1) if random.random() < 0.85 else (0.03, 0.3)
    daylight = hsv(random, (0.3, 0.65), (0, 0.4), brightness)
    return Style(random.uniform(2.35, 2.9), _paint(random), woodwork, any_colour(random), daylight)


def _paint(random: np.random.Generator) -> Colour:
    if random.random() < 0.7:
        return hsv(random, (0, 1), (0, 0.22), (0.72, 0.98))
    return any_colour(random)


def build_shell(room: Arrangement, plan: HomePlan, style: Style) -> list[Piece]:
    """Return a room's fixed parts. Its doors' leaves are placed in `room`, as furniture is."""
    random = room.random
    kind, outline = plan.rooms[room.room]
    walls = _build_walls(room, plan, style)
    for wall in room.walls:
        for span, opens_here in _doors_in(wall, plan, room.room):
            if opens_here and span[1] - span[0] < _WIDEST_LEAF:
                _hang_leaf(room, wall, span, style)
    flooring = style.floor
    if kind in _TILED or random.random() < 0.3:
        flooring = any_colour(random)
    panels, _ = _triangulate(_cells(outline, _PANEL, _PANEL), style.ceiling, faces_up=False)
    whitewash = np.tile(hsv(random, (0, 1), (0, 0.05), (0.85, 1)), (len(panels), 1))
    floor = _floor(random, outline, flooring, is_tiled=kind in _TILED)
    ceiling = Model("ceiling", panels, whitewash)
    return [Piece(floor, room.room), Piece(ceiling, room.room), *walls]


def _build_walls(room: Arrangement, plan: HomePlan, style: Style) -> list[Piece]:
    """Return a room's walls, and then the windows and entrances in its outer ones."""
    random = room.random
    paint = style.paint if random.random() < 0.45 else _paint(random)
    dado = None
    if random.random() < 0.25:
        dado = _Dado(random.uniform(0.8, 1.6), _paint(random))
    indoors = shapely.union_all([each.outline for each in plan.rooms])
    walls = []
    fittings = []
    for wall in room.walls:
        doors = [span for span, _ in _doors_in(wall, plan, room.room)]
        for span in doors:
            room.add_doorway(wall, span)
        colour = paint if random.random() < 0.9 else any_colour(random)
        solids = _wall(wall.length, sorted(doors), colour, dado, style)
        walls.append(Piece(Model.of_solids("wall", solids), room.room, wall.frame))
        outside = wall.frame.rectangle((0.1, wall.length - 0.1), (-0.4, -0.2))
        if wall.length > 1.5 and not outside.intersects(indoors) and random.random() < 0.7:
            if plan.rooms[room.room].kind == "corridor" and random.random() < 0.4:
                fittings.append(_entrance(room, wall, style))
            else:
                fittings.append(_window(room, wall, style))
    return walls + fittings


def _doors_in(wall: Wall, plan: HomePlan, room: int) -> Iterator[tuple[Span, bool]]:
    """Yield each door's span along the wall, and whether it opens into this room."""
    for door in plan.doors:
        if room not in door.rooms:
            continue
        along, out = wall.frame.from_plan(door.ends).T
        is_in_line = np.abs(out + HALF_WALL).max() < 1e-6
        if is_in_line and 0 < along.mean() < wall.length:
            yield (along.min(), along.max()), door.rooms[1] == room


def _wall(
    length: float, doors: list[Span], paint: Colour, dado: _Dado | None, style: Style
) -> list[Solid]:
    thickness = (-HALF_WALL, 0)
    bands = [((0.0, style.ceiling), paint)]
    if dado:
        bands = [((0.0, dado.height), dado.colour), ((dado.height, style.ceiling), paint)]
    solids = []
    edges = [0, *chain(*doors), length]
    for start, end in zip(edges[::2], edges[1::2], strict=True):
        for span in pairwise(np.linspace(start, end, math.ceil((end - start) / _PANEL) + 1)):
            solids += [box(span, heights, thickness, colour) for heights, colour in bands]
        solids.append(box((start, end), (0, _SKIRTING), (0, 0.01), style.woodwork))
    proud = (0, 0.015)
    for start, end in doors:
        left = start - _CASING
        right = end + _CASING
        solids += [
            box((start, end), (_LINTEL, style.ceiling), thickness, paint),
            box((left, right), (_LINTEL, _LINTEL + _CASING), proud, style.woodwork),
            box((left, start), (0, _LINTEL), proud, style.woodwork),
            box((end, right), (0, _LINTEL), proud, style.woodwork),
        ]
    return solids


def _window(room: Arrangement, wall: Wall, style: Style) -> Piece:
    random = room.random
    half = min(random.uniform(0.3, 1.2), wall.length / 2 - 0.35)
    sill = 0.1
    if random.random() < 0.8:
        sill = random.uniform(0.7, 1.2)
    top = random.uniform(1.9, 2.2)
    solids = [box((-half, half), (sill, top), (0, 0.02), style.woodwork)]
    for start, end in pairwise(np.linspace(-half, half, max(1, round(half / 0.35)) + 1)):
        pane = ((start + 0.04, end - 0.04), (sill + 0.05, top - 0.05), (0.02, 0.03))
        solids.append(box(*pane, style.daylight))
    if random.random() < 0.4:  # It has curtains.
        cloth = any_colour(random)
        hem = random.choice([0.05, sill])
        for side in (-half, half):
            solids.append(box((side - 0.2, side + 0.2), (hem, top + 0.1), (0.03, 0.06), cloth))
    frame = wall.frame.moved(random.uniform(half + 0.3, wall.length - half - 0.3), 0)
    room.reserve(frame.rectangle((-half, half), (0, 0.3)), (max(sill, 0.9) + 0.25, top))
    return Piece(Model.of_solids("window", solids), room.room, frame)


def _leaf(width: float, style: Style) -> Model:
    half = width / 2
    board = box((-half, half), (0.01, _LINTEL), (0.01, 0.05), style.woodwork)
    handle = box((half - 0.17, half - 0.05), (1, 1.03), (0, 0.06), (0.55, 0.55, 0.5))
    return Model.of_solids("door", [board, handle])


def _entrance(room: Arrangement, wall: Wall, style: Style) -> Piece:
    frame = wall.frame.moved(room.random.uniform(0.6, wall.length - 0.6), 0)
    room.reserve(frame.rectangle((-0.5, 0.5), (0, 0.6)), (0, _LINTEL))
    return Piece(_leaf(0.9, style), room.room, frame)


def _hang_leaf(room: Arrangement, wall: Wall, span: Span, style: Style) -> None:
    """Hang most doors' leaves on the side nearer a corner, open by a right angle or more."""
    if room.random.random() >= 0.8:
        return
    start, end = span
    width = end - start
    degrees = [room.random.uniform(92, 175), 100, 91]
    if start + end < wall.length:
        hinge = wall.frame.moved(start - 0.04, 0.04)
    else:
        hinge = wall.frame.moved(end + 0.04, 0.04)
        degrees = [180 - each for each in degrees]
    for angle in map(math.radians, degrees):
        if room.place(_leaf(width, style), hinge.moved(0, 0, -angle).moved(width / 2, -0.03)):
            return


def _cells(area: shapely.Polygon, size_x: float, size_z: float) -> np.ndarray:
    """Cut an area along a grid, and return the polygons."""
    left, top, right, bottom = area.bounds
    x, z = np.meshgrid(np.arange(left, right, size_x), np.arange(top, bottom, size_z))
    cells = shapely.intersection(shapely.box(x, z, x + size_x, z + size_z).ravel(), area)
    return np.asarray(cells[shapely.area(cells) > 1e-6])


def _triangulate(cells: np.ndarray, height: float, faces_up: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return level triangles [N, 3, 3], and the cell [N] that each belongs to."""
    collections = shapely.constrained_delaunay_triangles(cells)
    parts, owners = shapely.get_parts(collections, return_index=True)
    triangles = np.insert(shapely.get_coordinates(parts).reshape(-1, 4, 2)[:, :3], 1, height, 2)
    is_wrong = (face_normals(triangles)[:, 1] > 0) != faces_up
    triangles[is_wrong] = triangles[is_wrong, ::-1]
    return triangles, owners


def _floor(
    random: np.random.Generator, outline: shapely.Polygon, colour: Colour, is_tiled: bool
) -> Model:
    tile = random.uniform(0.35, 0.7)
    plank = random.permutation([random.uniform(0.2, 0.35), 2.5])
    cells = _cells(outline, tile, tile) if is_tiled else _cells(outline, *plank)
    top, owners = _triangulate(cells, 0, faces_up=True)
    shades = 1 + random.uniform(0, 0.18) * random.uniform(-1, 1, (len(cells), 1))
    underside, _ = _triangulate(_cells(outline, 99, 99), -SLAB, faces_up=False)
    colours = np.vstack([shades[owners], np.ones((len(underside), 1))]) * colour
    return Model("floor", np.concatenate([top, underside]), colours.clip(0, 1))


def rug(room: Arrangement, frame: Frame) -> Piece | None:
    """Draw a rug, if it fits there. It is flat enough to walk on, so it takes no room."""
    random = room.random
    half_x, half_z = random.uniform(0.45, 1.2, 2)
    if not room.floor.contains(frame.rectangle((-half_x, half_x), (-half_z, half_z))):
        return None
    solids = []
    for border, top in ((0, 0.01), (0.15, 0.02)):
        x = half_x - border
        z = half_z - border
        solids.append(box((-x, x), (0, top), (-z, z), any_colour(random)))
    return Piece(Model.of_solids("rug", solids[: random.integers(1, 3)]), room.room, frame)


def picture(random: np.random.Generator) -> Model:
    """Draw a picture of level bands. Some are dark and wide, as a television is."""
    half = random.uniform(0.15, 0.55)
    top = random.uniform(0.3, 0.8)
    solids = [box((-half, half), (0, top), (0, 0.02), any_colour(random))]
    cuts = np.sort([0.04, *random.uniform(0.04, top - 0.04, random.integers(1, 4)), top - 0.04])
    for band in pairwise(cuts):
        solids.append(box((0.04 - half, half - 0.04), band, (0.02, 0.03), any_colour(random)))
    return Model.of_solids("picture", solids)
