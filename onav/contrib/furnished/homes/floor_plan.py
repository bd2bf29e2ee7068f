"""Floor plans with corridors, L-shaped rooms and tiny ones.

They are drawn in whole decimetres, so that neighbours share their walls exactly.
"""

import math
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import shapely
from scipy.cluster.hierarchy import DisjointSet

from onav.scenes.layout import Rectangle, across


class _Size(NamedTuple):
    """The range of a room's area, and its least width, between the middles of its walls."""

    area: tuple[int, int]
    width: int


_SIZES = {
    "living room": _Size((1400, 2600), 30),
    "bedroom": _Size((800, 1500), 24),
    "kitchen": _Size((600, 1300), 19),
    "dining room": _Size((950, 1500), 27),
    "office": _Size((600, 1200), 21),
    "bathroom": _Size((350, 750), 16),
    "utility room": _Size((350, 650), 16),
    "lavatory": _Size((150, 250), 10),
    "closet": _Size((160, 320), 11),
}
_FURTHER_ROOMS = ("bedroom", *(kind for kind in _SIZES if kind not in ("living room", "kitchen")))
_THOROUGHFARES = {"corridor": 0.0, "living room": 1.0, "dining room": 1.2, "kitchen": 1.6}
_DEAD_ENDS = dict.fromkeys(("bathroom", "utility room", "lavatory", "closet"), 20.0)
_DOOR_COSTS = _THOROUGHFARES | {"bedroom": 4.0, "office": 4.0} | _DEAD_ENDS
"""Doors go first into the rooms where they cost least."""
_NARROWEST_DOOR = 7
_CORRIDOR_WIDTHS = (10, 16)
_LEFT_BESIDE_A_NICHE = 12
_TRIES = 150


class Room(NamedTuple):
    """A room, whose outline runs along the middles of its walls."""

    kind: str
    outline: shapely.Polygon


class Door(NamedTuple):
    """A door between two `ends` [2, 2] in the middle of a wall. It opens into its second room."""

    ends: np.ndarray
    rooms: tuple[int, int]

    @property
    def width(self) -> float:
        return math.dist(*self.ends)


class HomePlan(NamedTuple):
    """A finished plan, in metres."""

    rooms: list[Room]
    doors: list[Door]


class _Lot(NamedTuple):
    """A rectangle's room, and the small one that takes a corner of it."""

    kind: str
    area: float
    niche: tuple[str, float] | None = None


def draw_plan(random: np.random.Generator, room_count: int) -> HomePlan:
    """Draw a plan of so many rooms. Corridors are not counted."""
    wants_corridor = random.random() < 1 - 1 / (room_count - 1)
    while True:
        lots = _draw_lots(random, room_count)
        # The rooms stay for many tries, or plans with only large ones would win.
        for _ in range(_TRIES):
            rooms = _fit_together(random, lots, wants_corridor)
            if not rooms:
                continue
            doors = _connect(random, rooms)
            has_corridor = any(room.kind == "corridor" for room in rooms)
            if doors and (has_corridor or not wants_corridor):
                return _in_metres(rooms, doors)


def _in_metres(rooms: list[Room], doors: list[Door]) -> HomePlan:
    return HomePlan(
        [Room(kind, shapely.transform(outline, lambda at: at / 10)) for kind, outline in rooms],
        [Door(ends / 10, between) for ends, between in doors],
    )


def _draw_lots(random: np.random.Generator, room_count: int) -> list[_Lot]:
    further = random.choice(_FURTHER_ROOMS, room_count - 4).tolist()
    lots: list[_Lot] = []
    for kind in ("living room", "bedroom", "kitchen", "bathroom", *further):
        area = random.uniform(*_SIZES[kind].area)
        hosts = [n for n, lot in enumerate(lots) if not lot.niche and lot.area > 800]
        if hosts and (area < 330 or (kind in _DEAD_ENDS and random.random() < 0.35)):
            host = lots.pop(random.choice(hosts))
            lots.append(_Lot(host.kind, host.area + area, (kind, area)))
        else:
            lots.append(_Lot(kind, area))
    return lots


def _fit_together(
    random: np.random.Generator, lots: list[_Lot], wants_corridor: bool
) -> list[Room]:
    """Share a rectangle out among the lots. Return no room if one would be too narrow."""
    lots = [lots[i] for i in random.permutation(len(lots))]
    area = sum(lot.area for lot in lots)
    if wants_corridor:
        area *= 1.15
    stretch = random.uniform(0.55, 1.8)
    half_x = round(math.sqrt(area * stretch) / 2)
    half_z = round(math.sqrt(area * (1 / stretch)) / 2)
    whole = Rectangle(-half_x, -half_z, half_x, half_z)
    strips: list[Rectangle] = []
    shares = _share_out(random, whole, lots, strips, corridor_chance=float(wants_corridor))
    if any(min(place.size(0), place.size(1)) < _SIZES[lot.kind].width for lot, place in shares):
        return []
    rooms = []
    for lot, place in shares:
        carved = _carve(random, lot, place)
        if not carved:
            return []
        rooms += carved
    for strip in strips:
        _give_away_an_end(random, strip, rooms)
    taken = shapely.union_all([room.outline for room in rooms])
    corridors = shapely.union_all([shapely.box(*strip) for strip in strips]) - taken
    rooms += [Room("corridor", part) for part in shapely.get_parts(corridors) if part.area]
    if any(room.outline.interiors for room in rooms):
        return []
    return [Room(kind, outline.simplify(0)) for kind, outline in rooms]


def _share_out(
    random: np.random.Generator,
    place: Rectangle,
    lots: list[_Lot],
    strips: list[Rectangle],
    corridor_chance: float = 0.3,
) -> list[tuple[_Lot, Rectangle]]:
    """Cut `place` in two again and again. A cut may become a corridor, which joins `strips`."""
    if len(lots) == 1:
        return [(lots[0], place)]
    axis = place.longer_axis()
    width = 0
    if len(lots) > 2 and random.random() < corridor_chance:
        width = int(random.integers(*_CORRIDOR_WIDTHS))
        if place.size(1 - axis) > 65:  # There is room for it to run lengthwise.
            axis = 1 - axis
    middle = int(np.clip(round(len(lots) * random.uniform(0.3, 0.7)), 1, len(lots) - 1))
    share = sum(lot.area for lot in lots[:middle]) / sum(lot.area for lot in lots)
    low, high = place.span(axis)
    length = place.span(1 - axis)
    cut = low + round(share * (high - low - width))
    if width:
        strips.append(across(axis, (cut, cut + width), length))
    first = _share_out(random, across(axis, (low, cut), length), lots[:middle], strips)
    second = _share_out(random, across(axis, (cut + width, high), length), lots[middle:], strips)
    return first + second


def _carve(random: np.random.Generator, lot: _Lot, place: Rectangle) -> list[Room]:
    """Return a lot's rooms, or none if its niche has no space."""
    whole = shapely.box(*place)
    if lot.niche:
        kind, area = lot.niche
        corner = _draw_corner(random, lot, place, area, _SIZES[kind].width)
        if corner is None:
            return []
        return [Room(lot.kind, whole - corner), Room(kind, corner)]
    shaft_area = random.uniform(40, 300)
    if lot.area >= 1100 and random.random() >= 0.7:  # A large room may lose a corner to a shaft.
        corner = _draw_corner(random, lot, place, shaft_area, least_width=5)
        if corner is not None:
            return [Room(lot.kind, whole - corner)]
    return [Room(lot.kind, whole)]


def _draw_corner(
    random: np.random.Generator, lot: _Lot, place: Rectangle, area: float, least_width: int
) -> shapely.Polygon | None:
    """Draw a corner of `place` with this area. Return None if too little would be left."""
    narrow = least_width + int(random.integers(4))
    size_x, size_z = random.permutation([narrow, max(narrow + 2, round(area / narrow))])
    left_x = place.size(0) - size_x
    left_z = place.size(1) - size_z
    if min(left_x, left_z) < _LEFT_BESIDE_A_NICHE or max(left_x, left_z) < _SIZES[lot.kind].width:
        return None
    x = place.x0 + left_x * random.integers(2)
    z = place.z0 + left_z * random.integers(2)
    return shapely.box(x, z, x + size_x, z + size_z)


def _give_away_an_end(random: np.random.Generator, strip: Rectangle, rooms: list[Room]) -> None:
    """Make a corridor's end an alcove of the room beside it, if there is such a room."""
    axis = strip.longer_axis()
    length = int(random.integers(10, 26))
    low, high = strip.span(axis)
    start = low if random.random() < 0.5 else high - length
    end = shapely.box(*across(axis, (start, start + length), strip.span(1 - axis)))
    if high - low < length + 25 or any((room.outline & end).area for room in rooms):
        return
    for number, (kind, outline) in enumerate(rooms):
        if kind not in _DEAD_ENDS and (outline & end).length == length:
            rooms[number] = Room(kind, outline | end)
            return


def _connect(random: np.random.Generator, rooms: list[Room]) -> list[Door]:
    """Return the cheapest tree of doors and a few loops, or no door if a room is cut off."""
    costs = [_DOOR_COSTS[room.kind] for room in rooms]
    pairs = [sorted(pair, key=costs.__getitem__) for pair in combinations(range(len(rooms)), 2)]
    pairs.sort(key=lambda pair: costs[pair[0]] + costs[pair[1]] + 1.5 * random.random())
    groups = DisjointSet(range(len(rooms)))
    doors = []
    for outer, inner in pairs:
        kinds = {rooms[outer].kind, rooms[inner].kind}
        is_public = kinds.issubset(_THOROUGHFARES)
        loop_chance = 0.05
        if is_public:
            loop_chance = 0.4
        elif not kinds.isdisjoint(_DEAD_ENDS):
            loop_chance = 0
        is_wanted = not groups.connected(outer, inner) or random.random() < loop_chance
        if not is_wanted or rooms[outer].kind in _DEAD_ENDS:
            continue
        ends = _opening(random, rooms[outer], rooms[inner], is_public)
        if ends is not None:
            doors.append(Door(ends, (outer, inner)))
            groups.merge(outer, inner)
    if groups.n_subsets > 1:
        return []
    return doors


def _opening(
    random: np.random.Generator, outer: Room, inner: Room, is_public: bool
) -> np.ndarray | None:
    """Draw the ends [2, 2] of a door, or return None if the rooms share no wall long enough."""
    shared = shapely.line_merge(outer.outline.exterior & inner.outline.exterior).simplify(0)
    walls = [
        (start, end)
        for line in shapely.get_parts(shared)
        for start, end in pairwise(shapely.get_coordinates(line))
        if math.dist(start, end) >= _NARROWEST_DOOR + 3
    ]
    if not walls:
        return None
    start, end = walls[random.integers(len(walls))]
    length = math.dist(start, end)
    if is_public and random.random() < 0.45:  # The rooms are open-plan.
        width = random.uniform(11, 30)
    elif inner.kind in _DEAD_ENDS:
        width = random.choice((_NARROWEST_DOOR, 7.5))
    else:
        width = random.choice((_NARROWEST_DOOR, 8, 8.5, 9))
    width = min(length - 3, width)
    # Most doors are in a corner, where they take least wall from the furniture.
    before = 1.5 + (length - 3 - width) * np.clip(random.uniform(-0.5, 1.5), 0, 1)
    return np.asarray(start + np.outer([before, before + width], (end - start) / length))
