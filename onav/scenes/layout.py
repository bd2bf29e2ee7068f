"""Floor plans: a rectangle cut into rooms, with doors that connect them all."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

DOOR_WIDTH = 1.1
_NARROWEST_ROOM = 2.8
DOOR_TO_CORNER = 0.3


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
    x0: float
    z0: float
    x1: float
    z1: float

    def span(self, axis: int) -> tuple[float, float]:
        """Axis 0 is x and axis 1 is z."""
        return self[axis], self[axis + 2]

    def size(self, axis: int) -> float:
        return self[axis + 2] - self[axis]

    def grown(self, margin: float) -> "Rectangle":
        return Rectangle(self.x0 - margin, self.z0 - margin, self.x1 + margin, self.z1 + margin)

    def overlaps(self, other: "Rectangle") -> bool:
        return all(self[i] < other[i + 2] and other[i] < self[i + 2] for i in (0, 1))

    def holds(self, other: "Rectangle") -> bool:
        return all(self[i] <= other[i] and other[i + 2] <= self[i + 2] for i in (0, 1))


def across(axis: int, thickness: tuple[float, float], length: tuple[float, float]) -> Rectangle:
    """The rectangle that spans `thickness` on `axis` and `length` on the other."""
    x, z = (thickness, length) if axis == 0 else (length, thickness)
    return Rectangle(x[0], z[0], x[1], z[1])


class Door(NamedTuple):
    axis: int
    """The axis along which one walks through it."""
    wall: float
    span: tuple[float, float]


class Layout(NamedTuple):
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
        layout = _draw_floor(random, outline, room_count, _UPSTAIRS if level else _DOWNSTAIRS)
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
        rooms.sort(key=lambda room: room.size(0) * room.size(1))
        largest = rooms.pop()
        axis = int(largest.size(1) > largest.size(0))
        low, high = largest.span(axis)
        if high - low < 2 * _NARROWEST_ROOM:
            return None
        cut = random.uniform(low + _NARROWEST_ROOM, high - _NARROWEST_ROOM)
        rooms += [across(axis, part, largest.span(1 - axis)) for part in ((low, cut), (cut, high))]
    rooms.sort(key=lambda room: room.size(0) * room.size(1))
    further = random.choice(uses.further, room_count - 2 - len(uses.middle))
    middle = [*uses.middle, *map(str, further)]
    kinds = [uses.smallest, *(middle[i] for i in random.permutation(len(middle))), uses.largest]
    doors = _connect(random, rooms)
    return None if doors is None else Layout(list(zip(kinds, rooms, strict=True)), doors)


def _connect(random: np.random.Generator, rooms: list[Rectangle]) -> list[Door] | None:
    """A random spanning tree of doors, and a few more that make loops."""
    pairs = list(combinations(range(len(rooms)), 2))
    group, doors = list(range(len(rooms))), []
    for first, second in (pairs[i] for i in random.permutation(len(pairs))):
        door = _door_between(random, rooms[first], rooms[second])
        if door and (group[first] != group[second] or random.random() < 0.3):
            doors.append(door)
            group = [group[first] if label == group[second] else label for label in group]
    return doors if len(set(group)) == 1 else None


def _door_between(random: np.random.Generator, a: Rectangle, b: Rectangle) -> Door | None:
    for axis in (0, 1):
        for wall in set(a.span(axis)) & set(b.span(axis)):
            low = max(a.span(1 - axis)[0], b.span(1 - axis)[0]) + DOOR_TO_CORNER
            high = min(a.span(1 - axis)[1], b.span(1 - axis)[1]) - DOOR_TO_CORNER - DOOR_WIDTH
            if low <= high:
                start = random.uniform(low, high)
                return Door(axis, wall, (start, start + DOOR_WIDTH))
    return None
