"""Floor plans: a rectangle cut into rooms, with doors that connect them all."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from onav.scenes.shapes import Colour, Solid, Span, box

DOOR_WIDTH = 1.1
DOOR_TO_CORNER = 0.3
_NARROWEST_ROOM = 2.8


class _RoomUses(NamedTuple):
    """The kinds of room on a floor. Those that it may have besides are drawn from `further`."""

    smallest: str
    middle: tuple[str, ...]
    largest: str
    further: tuple[str, ...]


_ANY_ROOM = ("bedroom", "office", "hall", "storeroom")
_BUNGALOW = _RoomUses("bathroom", ("bedroom", "kitchen"), "living room", _ANY_ROOM)
_DOWNSTAIRS = _RoomUses("storeroom", ("kitchen",), "living room", ("bathroom", "office", "hall"))
_UPSTAIRS = _RoomUses("bathroom", (), "bedroom", _ANY_ROOM)


class Rectangle(NamedTuple):
    """A rectangle on the plan. Axis 0 is x, and axis 1 is z."""

    x0: float
    z0: float
    x1: float
    z1: float

    def span(self, axis: int) -> Span:
        return self[axis], self[axis + 2]

    def size(self, axis: int) -> float:
        return self[axis + 2] - self[axis]

    def area(self) -> float:
        return self.size(0) * self.size(1)

    def longer_axis(self) -> int:
        return int(self.size(1) > self.size(0))

    def grown(self, margin: float) -> "Rectangle":
        return Rectangle(self.x0 - margin, self.z0 - margin, self.x1 + margin, self.z1 + margin)

    def overlaps(self, other: "Rectangle") -> bool:
        return all(self[i] < other[i + 2] and other[i] < self[i + 2] for i in (0, 1))

    def holds(self, other: "Rectangle") -> bool:
        return all(self[i] <= other[i] and other[i + 2] <= self[i + 2] for i in (0, 1))

    def block(self, heights: Span, colour: Colour) -> Solid:
        return box(self.span(0), heights, self.span(1), colour)


def across(axis: int, thickness: Span, length: Span) -> Rectangle:
    """Return the rectangle that spans `thickness` on `axis` and `length` on the other."""
    if axis == 0:
        return Rectangle(thickness[0], length[0], thickness[1], length[1])
    return Rectangle(length[0], thickness[0], length[1], thickness[1])


class Door(NamedTuple):
    """An opening that one walks through along `axis`. The wall is at `wall` on that axis."""

    axis: int
    wall: float
    span: Span

    def surroundings(self, depth: float) -> Rectangle:
        """Return the floor within `depth` metres of it, on both sides."""
        return across(self.axis, (self.wall - depth, self.wall + depth), self.span)


class Layout(NamedTuple):
    """The plan of one floor: its rooms, each with its kind, and its doors."""

    rooms: list[tuple[str, Rectangle]]
    doors: list[Door]

    @property
    def outline(self) -> Rectangle:
        rooms = np.array([room for _, room in self.rooms])
        return Rectangle(*rooms[:, :2].min(axis=0).tolist(), *rooms[:, 2:].max(axis=0).tolist())


def draw_layout(random: np.random.Generator, room_count: int) -> Layout | None:
    """Draw a house of one floor. Return None if it cannot be cut into so many connected rooms."""
    return _draw_floor(random, _draw_outline(random, room_count), room_count, _BUNGALOW)


def draw_storeys(
    random: np.random.Generator, room_count: int, floor_count: int
) -> list[Layout] | None:
    """Draw floors of one outline, from the ground up. Return None if one cannot be cut."""
    outline = _draw_outline(random, room_count)
    layouts = []
    for level in range(floor_count):
        uses = _UPSTAIRS if level else _DOWNSTAIRS
        layout = _draw_floor(random, outline, room_count, uses)
        if layout is None:
            return None
        layouts.append(layout)
    return layouts


def _draw_outline(random: np.random.Generator, room_count: int) -> Rectangle:
    area = room_count * random.uniform(15, 19)
    stretch = random.uniform(0.75, 1.33)
    half_x = math.sqrt(area * stretch) / 2
    half_z = math.sqrt(area / stretch) / 2
    return Rectangle(-half_x, -half_z, half_x, half_z)


def _draw_floor(
    random: np.random.Generator, outline: Rectangle, room_count: int, uses: _RoomUses
) -> Layout | None:
    rooms = [outline]
    while len(rooms) < room_count:
        largest = rooms.pop()
        axis = largest.longer_axis()
        low, high = largest.span(axis)
        if high - low < 2 * _NARROWEST_ROOM:
            return None
        cut = random.uniform(low + _NARROWEST_ROOM, high - _NARROWEST_ROOM)
        rooms.append(across(axis, (low, cut), largest.span(1 - axis)))
        rooms.append(across(axis, (cut, high), largest.span(1 - axis)))
        rooms.sort(key=Rectangle.area)
    further = random.choice(uses.further, room_count - 2 - len(uses.middle)).tolist()
    middle = random.permutation([*uses.middle, *further]).tolist()
    doors = _connect(random, rooms)
    if doors is None:
        return None
    kinds = [uses.smallest, *middle, uses.largest]
    return Layout(list(zip(kinds, rooms, strict=True)), doors)


def _connect(random: np.random.Generator, rooms: list[Rectangle]) -> list[Door] | None:
    """Draw a spanning tree of doors, and a few more that make loops. Return None if none spans."""
    pairs = list(combinations(range(len(rooms)), 2))
    groups = DisjointSet(range(len(rooms)))
    doors = []
    for first, second in random.permutation(pairs).tolist():
        door = _door_between(random, rooms[first], rooms[second])
        if door is None:
            continue
        if not groups.connected(first, second) or random.random() < 0.3:
            doors.append(door)
            groups.merge(first, second)
    if groups.n_subsets > 1:
        return None
    return doors


def _door_between(random: np.random.Generator, a: Rectangle, b: Rectangle) -> Door | None:
    for axis in (0, 1):
        for wall in set(a.span(axis)) & set(b.span(axis)):
            low = max(a.span(1 - axis)[0], b.span(1 - axis)[0]) + DOOR_TO_CORNER
            high = min(a.span(1 - axis)[1], b.span(1 - axis)[1]) - DOOR_TO_CORNER - DOOR_WIDTH
            if low <= high:
                start = random.uniform(low, high)
                return Door(axis, wall, (start, start + DOOR_WIDTH))
    return None
