"""Coloured solids. Y is up; a piece of furniture has its back at z = 0 and faces +z."""

import colorsys
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from onav.sim.builtin.raster import face_normals

Colour = tuple[float, float, float]
Span = tuple[float, float]

_LIGHT = np.array([0.35, 0.8, 0.5]) / np.linalg.norm([0.35, 0.8, 0.5])


class Solid(NamedTuple):
    """Triangles [N, 3 corners, 3] of one colour, wound anticlockwise as seen from outside."""

    triangles: np.ndarray
    colour: Colour


Builder = Callable[[np.random.Generator], list[Solid]]
"""A builder draws one piece of furniture. The function's name is the piece's category."""


def hsv(random: np.random.Generator, hue: Span, saturation: Span, value: Span) -> Colour:
    """Draw a colour from within these ranges."""
    return colorsys.hsv_to_rgb(*(random.uniform(*span) for span in (hue, saturation, value)))


def between_rings(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the closed solid between two rings [K, 3], which run anticlockwise from above."""
    count = len(lower)
    corners = np.vstack([lower, upper])
    faces = []
    for i in range(count):
        j = (i + 1) % count
        faces += [(i, j, count + j), (i, count + j, count + i)]
    for i in range(1, count - 1):
        faces += [(0, i + 1, i), (count, count + i, count + i + 1)]
    return corners[np.array(faces)]


def box(x: Span, y: Span, z: Span, colour: Colour) -> Solid:
    outline = ((x[0], z[0]), (x[0], z[1]), (x[1], z[1]), (x[1], z[0]))
    lower = np.array([(a, y[0], b) for a, b in outline])
    upper = np.array([(a, y[1], b) for a, b in outline])
    return Solid(between_rings(lower, upper), colour)


def cone(centre: Span, y: Span, radii: Span, colour: Colour) -> Solid:
    """Return a seven-sided column from `radii[0]` at the bottom to `radii[1]` at the top."""
    angles = np.linspace(0, -2 * np.pi, 7, endpoint=False)
    rings = []
    for height, radius in zip(y, radii, strict=True):
        x = centre[0] + radius * np.cos(angles)
        z = centre[1] + radius * np.sin(angles)
        rings.append(np.column_stack([x, np.full(7, height), z]))
    return Solid(between_rings(*rings), colour)


def legs(half: float, z: Span, height: float, thickness: float, colour: Colour) -> list[Solid]:
    """Return a leg at each corner of a piece that reaches `half` metres to either side."""
    return [
        box((x, x + thickness), (0, height), (depth, depth + thickness), colour)
        for x in (-half, half - thickness)
        for depth in (z[0], z[1] - thickness)
    ]


def underside(slab: Solid) -> Solid:
    """Return a slab's lowest face. That is all of a ceiling, as a roof would be on the navmesh."""
    heights = slab.triangles[..., 1]
    return slab._replace(triangles=slab.triangles[(heights == heights.min()).all(axis=1)])


def placed(solids: list[Solid], x: float, z: float, quarter_turns: int) -> list[Solid]:
    """Turn solids about the origin so that +z points to +z, +x, -z or -x, and then move them."""
    sin = (0, 1, 0, -1)[quarter_turns]
    cos = (1, 0, -1, 0)[quarter_turns]
    rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    return [Solid(solid.triangles @ rotation + (x, 0, z), solid.colour) for solid in solids]


def joined(solids: Sequence[Solid]) -> tuple[np.ndarray, np.ndarray]:
    """Return all the triangles [N, 3, 3], and their colours [N, 3] from 0 to 1."""
    sizes = [len(solid.triangles) for solid in solids]
    colours = np.repeat([solid.colour for solid in solids], sizes, axis=0)
    return np.concatenate([solid.triangles for solid in solids]), colours


def shaded(solids: list[Solid]) -> tuple[np.ndarray, np.ndarray]:
    """Return the triangles, and their colours as bytes with light baked in, as scenes are unlit."""
    triangles, colours = joined(solids)
    normals = face_normals(triangles)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    lit = 255 * colours * (0.82 + 0.2 * normals @ _LIGHT)[:, None]
    return triangles, np.round(lit).astype(np.uint8)
