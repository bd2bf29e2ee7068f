"""Floor plans with corridors, L-shaped rooms and tiny ones.

They are drawn in whole decimetres, so that neighbours share their walls exactly.
"""

import math
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import shapely

from onav.scenes.layout import Rectangle, across

NARROWEST_DOOR = 0.7
_SIZES = {
    "living room": ((1400, 2600), 30),
    "bedroom": ((800, 1500), 24),
    "kitchen": ((600, 1300), 19),
    "dining room": ((950, 1500), 27),
    "office": ((600, 1200), 21),
    "bathroom": ((350, 750), 16),
    "utility room": ((350, 650), 16),
    "lavatory": ((150, 250), 10),
    "closet": ((160, 320), 11),
}
"""The range of each kind's area, and its least width, between the middles of its walls."""
_FURTHER_ROOMS = ("bedroom", *(kind for kind in _SIZES if kind not in ("living room", "kitchen")))
_THOROUGHFARES = {"corridor": 0.0, "living room": 1.0, "dining room": 1.2, "kitchen": 1.6}
"""How reluctantly a door is put into each. Other rooms come last."""
_DEAD_ENDS = ("bathroom", "utility room", "lavatory", "closet")
_CORRIDOR_WIDTHS = (10, 16)
_LEFT_BESIDE_A_NICHE = 12
_TRIES = 150


class Room(NamedTuple):
    kind: str
    outline: shapely.Polygon


class Door(NamedTuple):
    ends: np.ndarray  # [2, 2] in (x, z), in the middle of the wall
    rooms: tuple[int, int]
    """It opens into the second."""

    @property
    def width(self) -> float:
        return math.dist(*self.ends)


class HomePlan(NamedTuple):
    rooms: list[Room]
    doors: list[Door]


class _Lot(NamedTuple):
    """A rectangle's room, and the small one that takes a corner of it."""

    kind: str
    area: float
    niche: tuple[str, float] | None = None


def draw_plan(random: np.random.Generator, room_count: int) -> HomePlan:
    """Corridors are not counted."""
    has_corridor = random.random() < 1 - 1 / (room_count - 1)
    while True:
        lots = _draw_lots(random, room_count)
        # The rooms stay for many tries, or plans with only large ones would win.
        for _ in range(_TRIES):
            plan = _fit_together(random, lots, has_corridor)
            if plan and has_corridor <= any(room.kind == "corridor" for room in plan.rooms):
                return plan


def _fit_together(
    random: np.random.Generator, lots: list[_Lot], has_corridor: bool
) -> HomePlan | None:
    lots = [lots[i] for i in random.permutation(len(lots))]
    area, stretch = sum(lot.area for lot in lots), random.uniform(0.55, 1.8)
    area *= 1.15 if has_corridor else 1
    half_x, half_z = (round(math.sqrt(area * each) / 2) for each in (stretch, 1 / stretch))
    strips: list[Rectangle] = []
    shares = _share_out(
        random, Rectangle(-half_x, -half_z, half_x, half_z), lots, strips, has_corridor
    )
    if any(min(map(place.size, (0, 1))) < _SIZES[lot.kind][1] for lot, place in shares):
        return None
    rooms = []
    for lot, place in shares:
        if not (carved := _carve(random, lot, place)):
            return None
        rooms += carved
    for strip in strips:
        _give_away_an_end(random, strip, rooms)
    taken = shapely.union_all([room.outline for room in rooms])
    corridors = shapely.get_parts(shapely.union_all([shapely.box(*s) for s in strips]) - taken)
    rooms += [Room("corridor", part) for part in corridors if part.area] if strips else []
    rooms = [Room(kind, outline.simplify(0)) for kind, outline in rooms]
    if any(room.outline.interiors for room in rooms) or not (doors := _connect(random, rooms)):
        return None
    return HomePlan(
        [Room(kind, shapely.transform(outline, lambda at: at / 10)) for kind, outline in rooms],
        [Door(ends / 10, between) for ends, between in doors],
    )


def _draw_lots(random: np.random.Generator, room_count: int) -> list[_Lot]:
    further = map(str, random.choice(_FURTHER_ROOMS, room_count - 4))
    lots: list[_Lot] = []
    for kind in ("living room", "bedroom", "kitchen", "bathroom", *further):
        area = random.uniform(*_SIZES[kind][0])
        hosts = [n for n, lot in enumerate(lots) if not lot.niche and lot.area > 800]
        if hosts and (area < 330 or (kind in _DEAD_ENDS and random.random() < 0.35)):
            host = lots.pop(random.choice(hosts))
            lots.append(_Lot(host.kind, host.area + area, (kind, area)))
        else:
            lots.append(_Lot(kind, area))
    return lots


def _share_out(
    random: np.random.Generator,
    place: Rectangle,
    lots: list[_Lot],
    strips: list[Rectangle],
    corridor_chance: float,
) -> list[tuple[_Lot, Rectangle]]:
    """Cut `place` in two again and again. A cut may become a corridor, which joins `strips`."""
    if len(lots) == 1:
        return [(lots[0], place)]
    axis, width = int(place.size(1) > place.size(0)), 0
    if len(lots) > 2 and random.random() < corridor_chance:
        width = int(random.integers(*_CORRIDOR_WIDTHS))
        axis = 1 - axis if place.size(1 - axis) > 65 else axis
    middle = int(np.clip(round(len(lots) * random.uniform(0.3, 0.7)), 1, len(lots) - 1))
    share = sum(lot.area for lot in lots[:middle]) / sum(lot.area for lot in lots)
    (low, high), length = place.span(axis), place.span(1 - axis)
    cut = low + round(share * (high - low - width))
    strips += [across(axis, (cut, cut + width), length)] if width else []
    parts = (((low, cut), lots[:middle]), ((cut + width, high), lots[middle:]))
    return [
        each
        for span, some in parts
        for each in _share_out(random, across(axis, span, length), some, strips, 0.3)
    ]


def _carve(random: np.random.Generator, lot: _Lot, place: Rectangle) -> list[Room]:
    """A large room with no niche may lose a corner to a shaft. Empty if the niche has no space."""
    whole, (kind, area) = shapely.box(*place), lot.niche or ("", random.uniform(40, 300))
    if not kind and (lot.area < 1100 or random.random() < 0.7):
        return [Room(lot.kind, whole)]
    narrow = (_SIZES[kind][1] if kind else 5) + int(random.integers(4))
    sizes = random.permutation([narrow, max(narrow + 2, round(area / narrow))])
    left = [place.size(axis) - sizes[axis] for axis in (0, 1)]
    if min(left) < _LEFT_BESIDE_A_NICHE or max(left) < _SIZES[lot.kind][1]:
        return [] if kind else [Room(lot.kind, whole)]
    x, z = (place[axis] + left[axis] * random.integers(2) for axis in (0, 1))
    corner = shapely.box(x, z, x + sizes[0], z + sizes[1])
    return [Room(lot.kind, whole - corner), *([Room(kind, corner)] if kind else [])]


def _give_away_an_end(random: np.random.Generator, strip: Rectangle, rooms: list[Room]) -> None:
    """A corridor need not reach the outer wall. The room beside its end then has an alcove."""
    axis, length = int(strip.size(1) > strip.size(0)), int(random.integers(10, 26))
    low, high = strip.span(axis)
    span = (low, low + length) if random.random() < 0.5 else (high - length, high)
    end = shapely.box(*across(axis, span, strip.span(1 - axis)))
    if high - low < length + 25 or any((room.outline & end).area for room in rooms):
        return
    for number, (kind, outline) in enumerate(rooms):
        if kind not in _DEAD_ENDS and (outline & end).length == length:
            rooms[number] = Room(kind, outline | end)
            return


def _connect(random: np.random.Generator, rooms: list[Room]) -> list[Door]:
    """The cheapest tree of doors, and a few loops. Empty if some room cannot be reached."""
    costs = [_THOROUGHFARES.get(kind, 20 if kind in _DEAD_ENDS else 4) for kind, _ in rooms]
    pairs = [sorted(pair, key=costs.__getitem__) for pair in combinations(range(len(rooms)), 2)]
    pairs.sort(key=lambda pair: costs[pair[0]] + costs[pair[1]] + 1.5 * random.random())
    group, doors = list(range(len(rooms))), []
    for outer, inner in pairs:
        kinds = {rooms[outer].kind, rooms[inner].kind}
        is_public = kinds <= _THOROUGHFARES.keys()
        loop_chance = 0 if kinds & {*_DEAD_ENDS} else 0.4 if is_public else 0.05
        is_wanted = group[outer] != group[inner] or random.random() < loop_chance
        if not is_wanted or rooms[outer].kind in _DEAD_ENDS:
            continue
        ends = _opening(random, rooms[outer], rooms[inner], is_public)
        if ends is not None:
            doors.append(Door(ends, (outer, inner)))
            group = [group[outer] if label == group[inner] else label for label in group]
    return doors if len(set(group)) == 1 else []


def _opening(
    random: np.random.Generator, outer: Room, inner: Room, is_public: bool
) -> np.ndarray | None:
    shared = shapely.line_merge(outer.outline.exterior & inner.outline.exterior).simplify(0)
    walls = [
        (start, end)
        for line in shapely.get_parts(shared)
        for start, end in pairwise(shapely.get_coordinates(line))
        if math.dist(start, end) >= 10 * NARROWEST_DOOR + 3
    ]
    if not walls:
        return None
    start, end = walls[random.integers(len(walls))]
    length, widths = math.dist(start, end), (7, 7.5) if inner.kind in _DEAD_ENDS else (7, 8, 8.5, 9)
    is_open_plan = is_public and random.random() < 0.45
    width = min(length - 3, random.uniform(11, 30) if is_open_plan else random.choice(widths))
    # Most doors are in a corner, where they take least wall from the furniture.
    before = 1.5 + (length - 3 - width) * np.clip(random.uniform(-0.5, 1.5), 0, 1)
    return np.asarray(start + np.outer([before, before + width], (end - start) / length))
