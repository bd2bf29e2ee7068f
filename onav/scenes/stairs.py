"""Stairwells, which stand against a house's outer wall and join two of its floors.

A stairwell is built in a frame of its own: `along` the wall from its lower door's end, `out` from
the wall, and up from the lower floor.
"""

import math
from itertools import pairwise
from typing import Literal, NamedTuple, get_args

import numpy as np

from onav.scenes.house import CEILING, LINTEL, SLAB, STOREY_HEIGHT, WALL, Thing
from onav.scenes.layout import DOOR_TO_CORNER, DOOR_WIDTH, Door, Layout, Rectangle, across
from onav.scenes.shapes import Colour, Solid, Span, hsv, underside

Kind = Literal["enclosed", "open-sided", "ramp", "switchback"]

_RISERS = 16
_LANDING = 1.4
_TREAD_DEPTHS = (0.24, 0.29)
_FLIGHT_WIDTHS = (1.0, 1.3)
_INSIDE_THE_DOOR = 0.4
_PLACEMENT_TRIES = 20


class Stairwell(NamedTuple):
    """The plan of one stairwell.

    Attributes:
        axis: The axis along which one walks through its doors.
        wall: The place of the house's wall on that axis. Houses are centred on 0.
        start: The place of its lower end on the other axis.
        direction: The sign of the direction in which its first flight rises.
    """

    kind: Kind
    tread_depth: float
    flight_width: float
    axis: int
    wall: float
    start: float
    direction: int

    @property
    def flight_length(self) -> float:
        if self.kind == "switchback":
            return (_RISERS // 2 - 1) * self.tread_depth
        return (_RISERS - 1) * self.tread_depth

    @property
    def length(self) -> float:
        return self.flight_length + 2 * _LANDING

    @property
    def width(self) -> float:
        if self.kind in ("open-sided", "switchback"):
            return 2 * self.flight_width
        return self.flight_width

    @property
    def openings(self) -> tuple[Span, Span]:
        """Return where its lower and its upper door are along the wall."""
        near = (_LANDING - DOOR_WIDTH) / 2
        lower = (near, near + DOOR_WIDTH)
        if self.kind == "switchback":
            return lower, lower
        return lower, (self.length - lower[1], self.length - lower[0])

    @property
    def doors(self) -> list[Door]:
        """Return the lower and the upper door, as the floors' plans have them."""
        return [Door(self.axis, self.wall, self._on_wall(opening)) for opening in self.openings]

    @property
    def thresholds(self) -> list[np.ndarray]:
        """Return the places [1, 2] just inside the house at the lower and at the upper door."""
        inside = (-_INSIDE_THE_DOOR, -_INSIDE_THE_DOOR)
        lines = [self.on_plan(opening, inside) for opening in self.openings]
        return [np.reshape(line, (2, 2)).mean(axis=0, keepdims=True) for line in lines]

    @property
    def walking_length(self) -> float:
        """Return roughly how many metres it is on foot from one threshold to the other."""
        length = math.hypot((_RISERS - 1) * self.tread_depth, STOREY_HEIGHT)
        if self.kind == "switchback":
            length += self.flight_width
        return length + 2 * DOOR_WIDTH

    def on_plan(self, along: Span, out: Span) -> Rectangle:
        near, far = sorted(self.wall + math.copysign(1, self.wall) * metres for metres in out)
        return across(self.axis, (near, far), self._on_wall(along))

    def _on_wall(self, along: Span) -> Span:
        low, high = sorted(self.start + self.direction * metres for metres in along)
        return low, high


def draw_stairwell(
    random: np.random.Generator, lower: Layout, upper: Layout, side: int
) -> Stairwell | None:
    """Draw a stairwell on one of the house's sides, 0 to 3. Return None if it finds no place."""
    axis = side % 2
    outline = lower.outline
    low, high = outline.span(1 - axis)
    kind = get_args(Kind)[random.integers(len(get_args(Kind)))]
    for _ in range(_PLACEMENT_TRIES):
        stairwell = Stairwell(
            kind=kind,
            tread_depth=random.uniform(*_TREAD_DEPTHS),
            flight_width=random.uniform(*_FLIGHT_WIDTHS),
            axis=axis,
            wall=outline[side],
            start=random.uniform(low, high),
            direction=int(random.choice((-1, 1))),
        )
        lower_door, upper_door = stairwell.doors
        if _opens_into_a_room(lower_door, lower) and _opens_into_a_room(upper_door, upper):
            return stairwell
    return None


def _opens_into_a_room(door: Door, layout: Layout) -> bool:
    for _, room in layout.rooms:
        low, high = room.grown(-DOOR_TO_CORNER).span(1 - door.axis)
        if door.wall in room.span(door.axis) and low <= door.span[0] and door.span[1] <= high:
            return True
    return False


def build_stairwell(random: np.random.Generator, stairwell: Stairwell, room: int) -> list[Thing]:
    """Return its stairs, walls and ceiling, with the lower floor at height 0."""
    wood = hsv(random, (0.03, 0.15), (0.2, 0.6), (0.35, 0.7))
    paint = hsv(random, (0, 1), (0.04, 0.25), (0.7, 0.92))
    top = STOREY_HEIGHT + CEILING
    roof = stairwell.on_plan((0, stairwell.length), (0, stairwell.width))
    return [
        Thing("stairs", room, _stairs(stairwell, wood)),
        Thing("wall", room, _walls(stairwell, paint)),
        Thing("ceiling", room, [underside(roof.block((top, top + SLAB), paint))]),
    ]


def _stairs(stairwell: Stairwell, colour: Colour) -> list[Solid]:
    rise = STOREY_HEIGHT / _RISERS
    near_landing = (0.0, _LANDING)
    far_landing = (stairwell.length - _LANDING, stairwell.length)
    inner_lane = (0.0, stairwell.flight_width)
    outer_lane = (stairwell.flight_width, stairwell.width)
    both_lanes = (0.0, stairwell.width)
    tread_count = round(stairwell.flight_length / stairwell.tread_depth)
    treads = list(pairwise(_LANDING + n * stairwell.tread_depth for n in range(tread_count + 1)))

    def platform(along: Span, out: Span, height: float) -> Solid:
        return stairwell.on_plan(along, out).block((-SLAB, height), colour)

    solids = [platform(near_landing, both_lanes, 0.0)]
    if stairwell.kind == "ramp":
        solids.append(_ramp(stairwell, colour))
    else:
        solids += [platform(tread, inner_lane, n * rise) for n, tread in enumerate(treads, 1)]
    if stairwell.kind == "open-sided":
        solids.append(platform((_LANDING, stairwell.length), outer_lane, 0.0))
    if stairwell.kind != "switchback":
        return [*solids, platform(far_landing, inner_lane, STOREY_HEIGHT)]
    halfway = STOREY_HEIGHT / 2
    solids.append(platform(far_landing, both_lanes, halfway))
    for number, tread in enumerate(reversed(treads), start=1):
        solids.append(platform(tread, outer_lane, halfway + number * rise))
    upstairs = (STOREY_HEIGHT - SLAB, STOREY_HEIGHT)
    return [*solids, stairwell.on_plan(near_landing, both_lanes).block(upstairs, colour)]


def _ramp(stairwell: Stairwell, colour: Colour) -> Solid:
    along = (_LANDING, stairwell.length - _LANDING)
    block = stairwell.on_plan(along, (0, stairwell.width)).block((-SLAB, STOREY_HEIGHT), colour)
    on_wall = block.triangles[..., ::2][..., 1 - stairwell.axis]
    is_lower_end = abs(on_wall - stairwell.start) < stairwell.length / 2
    heights = block.triangles[..., 1]
    heights[is_lower_end & (heights > 0)] = 0.0
    return block


def _walls(stairwell: Stairwell, colour: Colour) -> list[Solid]:
    whole_length = (0.0, stairwell.length)
    whole_width = (0.0, stairwell.width)
    whole_height = (0.0, STOREY_HEIGHT + CEILING)
    shared = (0.0, WALL)
    pieces = [
        (whole_length, (stairwell.width, stairwell.width + WALL), whole_height),
        ((-WALL, 0.0), whole_width, whole_height),
        ((stairwell.length, stairwell.length + WALL), whole_width, whole_height),
        (whole_length, shared, (CEILING, STOREY_HEIGHT - 0.01)),
    ]
    for floor, opening in zip((0.0, STOREY_HEIGHT), stairwell.openings, strict=True):
        beside = (max(0.0, floor - 0.01), floor + CEILING)
        pieces.append(((0.0, opening[0]), shared, beside))
        pieces.append(((opening[1], stairwell.length), shared, beside))
        pieces.append((opening, shared, (floor + LINTEL, floor + CEILING)))
    return [stairwell.on_plan(along, out).block(up, colour) for along, out, up in pieces]
