"""Finding places for pieces in one room, so that all its doors and furniture stay within reach."""

import math
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from onav.contrib.furnished.homes.models import Frame, Model, Piece
from onav.scenes.shapes import Span
from onav.sim.builtin.raster import face_normals

HALF_WALL = 0.05
LOWEST_OBSTACLE = 0.34
"""Habitat's agent would climb on anything lower, and the built-in simulator's cannot."""
_HEADROOM = 1.15
_HALF_PASSAGE = 0.31
_REACH = 0.75
_TRIES = 12
_LEVEL = 0.04


class Wall(NamedTuple):
    """The face of a wall. Its frame is at one end, with x along the wall and z into the room."""

    frame: Frame
    length: float


class Arrangement:
    """One room, as it fills up.

    A method that places a model returns its piece, or None if it does not fit. Each also takes None
    for a model that the stock lacks or a piece that did not fit, so that callers need not check.
    """

    def __init__(
        self, random: np.random.Generator, room: int, outline: shapely.Polygon, ceiling: float
    ) -> None:
        self.random = random
        self.room = room
        self.ceiling = ceiling
        self.floor = shapely.orient_polygons(outline.buffer(-HALF_WALL, join_style="mitre"))
        self.walls = [
            Wall(Frame(a[0], a[1], math.atan2(a[1] - b[1], b[0] - a[0])), math.dist(a, b))
            for a, b in pairwise(shapely.get_coordinates(self.floor).tolist())
        ]
        self.pieces: list[Piece] = []
        self._free = self.floor
        self._within = self.floor.buffer(1e-3, join_style="mitre")
        self._taken: list[tuple[shapely.Polygon, Span, Piece | None]] = []
        self._to_reach: list[shapely.Geometry] = []

    def reserve(self, area: shapely.Polygon, heights: Span) -> None:
        self._taken.append((area, heights, None))

    def add_doorway(self, wall: Wall, span: Span) -> None:
        self.reserve(wall.frame.rectangle(span, (0, 0.42)), (0, 2.15))
        self._free |= wall.frame.rectangle(span, (-1, 0.01))
        self._to_reach.append(shapely.Point(wall.frame.moved(sum(span) / 2, -0.4)[:2]))

    def place(
        self, model: Model | None, frame: Frame, elevation: float = 0.0, into: Piece | None = None
    ) -> Piece | None:
        """Place a model exactly there. It may overlap `into`, as a chair does a table."""
        if model is None:
            return None
        width, height, depth = model.size.tolist()
        area = frame.rectangle((-width / 2, width / 2), (0, depth))
        top = elevation + height
        if top > self.ceiling + 1e-6 or top < LOWEST_OBSTACLE or not self._within.contains(area):
            return None
        for other, (low, high), owner in self._taken:
            may_overlap = into is not None and owner is into
            if low < top and elevation < high and not may_overlap and other.intersects(area):
                return None
        if elevation < _HEADROOM and not self._take_floor(area):
            return None
        piece = Piece(model, self.room, frame, elevation)
        self.pieces.append(piece)
        self._taken.append((area, (elevation, top), piece))
        return piece

    def _take_floor(self, area: shapely.Polygon) -> bool:
        """Take `area` from the floor and return True, if that leaves a way to everything."""
        free = self._free - area
        to_reach = [*self._to_reach, area.buffer(_REACH, quad_segs=2)]
        for part in shapely.get_parts(free.buffer(-_HALF_PASSAGE, quad_segs=2)):
            if shapely.intersects(part, to_reach).all():
                self._free = free
                self._to_reach = to_reach
                return True
        return False

    def _first_to_fit(
        self, model: Model, frames: Iterable[Frame], elevation: float = 0.0
    ) -> Piece | None:
        for frame in frames:
            piece = self.place(model, frame, elevation)
            if piece:
                return piece
        return None

    def by_wall(
        self, model: Model | None, elevation: float = 0.0, in_corner: float = 0.35
    ) -> Piece | None:
        """Place a model with its back to a wall. Each try has the chance `in_corner` of an end."""
        if model is None:
            return None
        half = model.size[0] / 2 + 0.02
        walls = [wall for wall in self.walls if wall.length > 2 * half]
        if not walls:
            return None
        beyond = in_corner / (1 - in_corner)

        def draw_frame() -> Frame:
            wall = walls[self.random.integers(len(walls))]
            share = min(1, max(0, self.random.uniform(-beyond / 2, 1 + beyond / 2)))
            return wall.frame.moved(half + share * (wall.length - 2 * half), 0.02)

        return self._first_to_fit(model, (draw_frame() for _ in range(_TRIES)), elevation)

    def somewhere(self, is_square: bool = False) -> Frame:
        """Draw a frame in the room's bounds. If it `is_square`, it is parallel to the walls."""
        left, top, right, bottom = self.floor.bounds
        quarters = self.random.integers(4) if is_square else self.random.uniform(0, 4)
        x, z = self.random.uniform((left, top), (right, bottom)).tolist()
        return Frame(x, z, float(quarters) * math.pi / 2)

    def anywhere(
        self, model: Model | None, is_square: bool = False, elevation: float = 0.0
    ) -> Piece | None:
        if model is None:
            return None
        frames = (self.somewhere(is_square) for _ in range(2 * _TRIES))
        return self._first_to_fit(model, frames, elevation)

    def beside(self, model: Model | None, other: Piece | None, gap: float = 0.02) -> Piece | None:
        if model is None or other is None:
            return None
        offset = (model.size[0] + other.model.size[0]) / 2 + gap
        sides = self.random.permutation([-offset, offset]).tolist()
        return self._first_to_fit(model, (other.frame.moved(side, 0) for side in sides))

    def before(
        self, model: Model | None, other: Piece | None, gap: float, elevation: float = 0.0
    ) -> Piece | None:
        """Place a model so that it faces `other` across `gap` metres."""
        if model is None or other is None:
            return None
        away = other.model.size[2] + gap + model.size[2]
        frames = (other.frame.moved(x, away, math.pi) for x in self.random.normal(0, 0.3, 4))
        return self._first_to_fit(model, frames, elevation)

    def opposite(
        self, model: Model | None, other: Piece | None, elevation: float = 0.0
    ) -> Piece | None:
        """Place a model at the wall that `other` faces, or else at any."""
        piece = None
        if model and other:
            sight = shapely.LineString([other.frame.moved(0, z)[:2] for z in (0.1, 30)])
            across = shapely.Point(other.frame[:2]).distance(sight & self.floor.exterior)
            gap = across - 0.02 - other.model.size[2] - model.size[2]
            if gap > 0.7:
                piece = self.before(model, other, gap, elevation)
        return piece or self.by_wall(model, elevation)

    def round_table(
        self, chair: Model | None, table: Piece | None, chance: float, sides: int = 4
    ) -> None:
        """Give each of a table's `sides` chairs with this `chance`, beginning at its front."""
        if chair is None or table is None:
            return
        width, _, depth = table.model.size
        middle = table.frame.moved(0, depth / 2)
        edges = [(width, depth / 2), (depth, width / 2), (width, depth / 2), (depth, width / 2)]
        for side, (length, out) in enumerate(edges[:sides]):
            if self.random.random() >= chance:
                continue
            edge = middle.moved(0, 0, side * math.pi / 2)
            count = max(1, int(length / (chair.size[0] + 0.2)))
            for seat in range(count):
                if self.random.random() < 0.75:  # The chair is pushed under the table.
                    share = self.random.uniform(0.35, 0.7)
                    askew = self.random.normal(0, 0.05)
                else:
                    share = self.random.uniform(0.9, 1.4)
                    askew = self.random.normal(0, 0.5)
                along = length * ((seat + 0.5) / count - 0.5)
                frame = edge.moved(along, out + share * chair.size[2], math.pi + askew)
                self.place(chair, frame, into=table)

    def on_top(self, model: Model | None, support: Piece | None) -> Piece | None:
        """Place a model where the support's surface is level under its middle."""
        if model is None or support is None:
            return None
        width, _, depth = model.size
        support_width, _, support_depth = support.model.size
        base = np.array([(x * width, z * depth) for x in (-0.25, 0.25) for z in (0.3, 0.7)])
        for _ in range(4):
            x = self.random.uniform(-0.5, 0.5) * max(0, support_width - width)
            z = self.random.uniform(0, 0.7) * max(0, support_depth - depth)
            heights = _heights_of(support.model.triangles, np.add(base, (x, z)))
            if heights.min() > 0 and np.ptp(heights) < _LEVEL:
                level = support.elevation + heights.max()
                piece = self.place(model, support.frame.moved(x, z), level, into=support)
                if piece:
                    return piece
        return None


def _heights_of(triangles: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the height [P] of the highest upward face over each of `points` [P, 2], or 0."""
    normals = face_normals(triangles)
    faces_up = normals[:, 1] > 1e-9
    triangles = triangles[faces_up]
    normals = normals[faces_up]
    offsets = points[:, None, None] - triangles[..., ::2]  # [P, N, 3, 2]
    edges = np.roll(triangles[..., ::2], -1, axis=1) - triangles[..., ::2]
    is_over = (edges[..., 1] * offsets[..., 0] >= edges[..., 0] * offsets[..., 1]).all(axis=2)
    heights = triangles[:, 0, 1] - (offsets[:, :, 0] * normals[:, ::2]).sum(axis=2) / normals[:, 1]
    return np.asarray(np.where(is_over, heights, 0).max(axis=1, initial=0))
