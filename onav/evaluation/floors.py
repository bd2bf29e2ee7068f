"""The floors of a house with stairs: where they are, and a plan of each."""

import io
import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import trimesh
from PIL import Image, ImageDraw

from onav.formats.evaluation import Plan
from onav.mapping.ground import commonest_height
from onav.sim.simulator import PLAN_CELL
from onav.spec.streams import FLOOR_GAP

WALL_GREY = 190
FLOOR_GREY = 250
_STEP_COLOURS = ((253, 230, 168), (232, 190, 106))
_STEP = 0.2
"""Stairs change colour with every so many metres of height."""
_UNEVEN = 0.3
"""Ground within so many metres of a floor's height is part of that floor."""
_SMALLEST_FLOOR = 4.0
"""A floor has at least so many square metres of level ground."""
_CELL = PLAN_CELL / 2
_OUTER_WALL = 0.3
"""So many metres of wall are drawn around a house."""


def floor_heights(ground: np.ndarray) -> list[float]:
    """Return the heights of the floors of connected triangles [N, 3, 3], lowest first.

    A landing is too small to count as one, and a raised part of a room is too near a larger floor.
    """
    heights = [commonest_height(ground)]
    rest = ground[np.ptp(ground[..., 1], axis=1) < _UNEVEN]
    while True:
        rest = rest[_distances_from(heights[-1], rest) > FLOOR_GAP]
        if not len(rest):
            break
        height = commonest_height(rest)
        level = rest[_distances_from(height, rest) < _UNEVEN]
        if trimesh.triangles.area(level).sum() < _SMALLEST_FLOOR:
            break
        heights.append(height)
    return sorted(heights)


def _distances_from(height: float, triangles: np.ndarray) -> np.ndarray:
    return np.abs(triangles[..., 1].mean(axis=1) - height)


def borders_of(heights: Sequence[float]) -> list[float]:
    """Return the heights at which one floor's plan gives way to the next one's."""
    return [(lower + upper) / 2 for lower, upper in pairwise(heights)]


def draw_plan(
    navmesh: np.ndarray, ground: np.ndarray, heights: Sequence[float], floor: int
) -> Plan:
    """Draw one of the floors at `heights`, with the stairs of `ground` that lead to its neighbours.

    As on a flat plan, the `navmesh` of rooms that cannot be reached is drawn too.
    """
    corner = navmesh.min(axis=(0, 1))[::2] - _OUTER_WALL
    far_corner = navmesh.max(axis=(0, 1))[::2] + _OUTER_WALL
    columns, rows = (far_corner - corner) / _CELL
    picture = Image.new("RGB", (int(columns), int(rows)), (WALL_GREY,) * 3)
    pen = ImageDraw.Draw(picture)

    def fill(triangles: np.ndarray, low: float, high: float, colour: tuple[int, ...]) -> None:
        spans = triangles[..., 1]
        for corners in triangles[(spans.max(axis=1) >= low) & (spans.min(axis=1) < high)]:
            outline = (_between(corners, low, high)[:, ::2] - corner) / _CELL
            if len(outline) > 2:
                pen.polygon(outline.ravel().tolist(), colour)

    def fill_stairs(low: float, high: float) -> None:
        for step in range(math.floor(low / _STEP), math.ceil(high / _STEP)):
            bottom = max(low, step * _STEP)
            fill(ground, bottom, min(high, (step + 1) * _STEP), _STEP_COLOURS[step % 2])

    height = heights[floor]
    ends = [ground[..., 1].min() - 2 * _UNEVEN, *heights, ground[..., 1].max() + 2 * _UNEVEN]
    borders = [ends[0], *borders_of(heights), ends[-1]]
    # The floor hides the stairs that pass under it or high over it, but not those on its own plan.
    fill_stairs(ends[floor] + _UNEVEN, borders[floor])
    fill_stairs(borders[floor + 1], ends[floor + 2] - _UNEVEN)
    fill_stairs(borders[floor], height - _UNEVEN)
    fill(navmesh, height - _UNEVEN, height + _UNEVEN, (FLOOR_GREY,) * 3)
    fill_stairs(height + _UNEVEN, borders[floor + 1])
    return as_plan(picture, corner.tolist(), _CELL)


def as_plan(picture: Image.Image, corner: Sequence[float], cell: float) -> Plan:
    """Store a picture whose pixels are `cell` metres wide, and whose top left is at `corner`."""
    png = io.BytesIO()
    picture.save(png, "png")
    left, top = corner
    return Plan(png.getvalue(), (left, top, picture.width * cell, picture.height * cell))


def _between(corners: np.ndarray, low: float, high: float) -> np.ndarray:
    """Return the corners [N, 3] of the part of a triangle that lies between two heights."""
    outline = []
    for start, end in pairwise([*corners, corners[0]]):
        if low <= start[1] <= high:
            outline.append(start)
        outline += crossings(start, end, (low, high))
    return np.reshape(outline, (-1, 3))


def crossings(start: np.ndarray, end: np.ndarray, heights: Sequence[float]) -> list[np.ndarray]:
    """Return the points at which a straight line passes any of `heights`, in its own order."""
    passed = (height for height in heights if (start[1] - height) * (end[1] - height) < 0)
    shares = sorted((height - start[1]) / (end[1] - start[1]) for height in passed)
    return [start + share * (end - start) for share in shares]
