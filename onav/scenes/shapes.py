"""Coloured solids. Y is up; a piece of furniture has its back at z = 0 and faces +z."""

import colorsys
from typing import NamedTuple

import numpy as np

from onav.sim.builtin.raster import face_normals

Colour = tuple[float, float, float]
Span = tuple[float, float]

_LIGHT = np.array([0.35, 0.8, 0.5]) / np.linalg.norm([0.35, 0.8, 0.5])


class Solid(NamedTuple):
    triangles: np.ndarray  # [N, 3 corners, 3], wound anticlockwise from outside
    colour: Colour


def hsv(random: np.random.Generator, hue: Span, saturation: Span, value: Span) -> Colour:
    return colorsys.hsv_to_rgb(*(random.uniform(*span) for span in (hue, saturation, value)))


def between_rings(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """The closed solid between two rings [K, 3], which run anticlockwise seen from above."""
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
    lower, upper = (np.array([(a, height, b) for a, b in outline]) for height in y)
    return Solid(between_rings(lower, upper), colour)


def underside(slab: Solid) -> Solid:
    """Return a slab's lowest face. That is all of a ceiling, as a roof would be on the navmesh."""
    heights = slab.triangles[..., 1]
    return slab._replace(triangles=slab.triangles[(heights == heights.min()).all(axis=1)])


def cone(centre: Span, y: Span, radii: Span, colour: Colour) -> Solid:
    """A seven-sided column from `radii[0]` at the bottom to `radii[1]` at the top."""
    angles = np.linspace(0, -2 * np.pi, 7, endpoint=False)
    lower, upper = (
        np.column_stack(
            [centre[0] + r * np.cos(angles), np.full(7, height), centre[1] + r * np.sin(angles)]
        )
        for height, r in zip(y, radii, strict=True)
    )
    return Solid(between_rings(lower, upper), colour)


def placed(solids: list[Solid], x: float, z: float, quarter_turns: int) -> list[Solid]:
    """Turned about the origin so that +z points to +z, +x, -z or -x, then moved."""
    sin, cos = ((0, 1), (1, 0), (0, -1), (-1, 0))[quarter_turns]
    rotation = np.array([[cos, 0, -sin], [0, 1, 0], [sin, 0, cos]])
    return [Solid(solid.triangles @ rotation + (x, 0, z), solid.colour) for solid in solids]


def shaded(solids: list[Solid]) -> tuple[np.ndarray, np.ndarray]:
    """Triangles, and their colours [N, 3] with light baked in, since the scenes are unlit."""
    triangles = np.concatenate([solid.triangles for solid in solids])
    colours = np.repeat([s.colour for s in solids], [len(s.triangles) for s in solids], axis=0)
    normals = face_normals(triangles)
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    lit = 255 * colours * (0.82 + 0.2 * normals @ _LIGHT)[:, None]
    return triangles, np.round(lit).astype(np.uint8)
