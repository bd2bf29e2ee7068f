"""Floor plans: a rectangle cut into rooms, with doors that connect them all."""

import math
from itertools import combinations
from typing import NamedTuple

import numpy as np

DOOR_WIDTH = 1.1
_NARROWEST_ROOM = 2.8
_DOOR_TO_CORNER = 0.3
_FURTHER_ROOMS = ("bedroom", "office", "hall", "storeroom")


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


def draw_layout(random: np.random.Generator, room_count: int) -> Layout | None:
    """None if this draw cannot be cut into so many connected rooms."""
    area, stretch = room_count * random.uniform(15, 19), random.uniform(0.75, 1.33)
    half_x, half_z = math.sqrt(area * stretch) / 2, math.sqrt(area / stretch) / 2
    rooms = [Rectangle(-half_x, -half_z, half_x, half_z)]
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
    middle = ["bedroom", "kitchen", *map(str, random.choice(_FURTHER_ROOMS, room_count - 4))]
    kinds = ["bathroom", *(middle[i] for i in random.permutation(len(middle))), "living room"]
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
            low = max(a.span(1 - axis)[0], b.span(1 - axis)[0]) + _DOOR_TO_CORNER
            high = min(a.span(1 - axis)[1], b.span(1 - axis)[1]) - _DOOR_TO_CORNER - DOOR_WIDTH
            if low <= high:
                start = random.uniform(low, high)
                return Door(axis, wall, (start, start + DOOR_WIDTH))
    return None
