"""The floor that a body can stand on, derived by the same steps and sizes as Habitat's navmesh."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import shapely
from scipy import ndimage

from onav.sim.builtin.raster import face_normals
from onav.spec.protocol import Body
from onav.support.compiling import allocating
from onav.support.limits import SCENE_AREA

_CELL = 0.05
_SMALLEST_ISLAND_CELLS = 400
_SMALLEST_STEP = 0.1  # In square metres.
_OUTLINE_ERROR = 1.3 * _CELL


class NotFlat(ValueError):
    """The mesh is not one level floor. The message follows the mesh's name."""


class Walkable(NamedTuple):
    """The area on which a body can stand, and its height."""

    area: shapely.Geometry  # in (x, z)
    height: float


def find_walkable(triangles: np.ndarray, body: Body) -> Walkable:
    lower = triangles.min(axis=(0, 1))
    extent = (triangles.max(axis=(0, 1)) - lower)[::2]
    SCENE_AREA.check(float(np.prod(extent)), "Its area")
    bottoms = triangles[..., 1].min(axis=1)
    tops = triangles[..., 1].max(axis=1)
    normals = face_normals(triangles)
    areas = np.linalg.norm(normals, axis=1) / 2
    faces_up = normals[:, 1] > areas * math.sqrt(2)  # Less steep than 45 degrees.
    if not faces_up.any():
        raise NotFlat("has no floor")

    # The navmesh lies on top of the voxel that holds the floor, so it floats a little above it.
    voxel = body.navmesh_cell_height
    layers = np.floor((tops - lower[1]) / voxel + 1e-4).astype(int) + 1
    area_by_layer = np.bincount(layers[faces_up], areas[faces_up])
    floor_layer = int(np.argmax(area_by_layer >= area_by_layer.max() / 2))
    height = float(lower[1] + floor_layer * voxel)
    headroom = height + math.ceil(body.height / voxel) * voxel
    above = layers > floor_layer

    plan = np.ascontiguousarray((triangles[..., ::2] - lower[::2]) / _CELL)
    columns, rows = (int(size / _CELL + 0.5) for size in extent)

    def cells_under(chosen: np.ndarray) -> np.ndarray:
        return _covered(plan[chosen], rows, columns)

    is_low = bottoms < height + body.max_climb
    steps = faces_up & is_low & (layers != floor_layer)
    steps &= (above | (tops > lower[1])) & (areas > _SMALLEST_STEP)
    if steps.any():
        # A low shelf is no step, since nobody can stand under the shelf above it.
        overhead = ~is_low & (bottoms < headroom)
        if _largest_patch(cells_under(steps) & ~cells_under(overhead)) > _SMALLEST_STEP:
            raise NotFlat("has ramps, steps or several floors")

    free = cells_under(faces_up & (layers == floor_layer))
    free &= ~cells_under(above & (bottoms < headroom))
    free = _without_islets(_eroded(free, math.ceil(body.radius / _CELL)))
    return Walkable(_outline(free, lower[::2]), height)


def _largest_patch(cells: np.ndarray) -> float:
    """Return the square metres of the largest connected patch of cells."""
    labels, _ = ndimage.label(cells)
    return float(np.bincount(labels[cells]).max(initial=0) * _CELL**2)


@allocating
def _covered(plan: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Return bool [rows, columns] for the cells that any triangle [N, 3, 2] touches."""
    cells = np.zeros((rows, columns), np.bool_)
    for corners in plan:
        zs = (corners[0, 1], corners[1, 1], corners[2, 1])
        for row in range(max(0, int(min(zs))), min(rows, int(max(zs)) + 1)):
            left = np.inf
            right = -np.inf
            for i in range(3):
                x0, z0 = corners[i]
                x1, z1 = corners[i - 1]
                if row <= z0 <= row + 1:
                    left = min(left, x0)
                    right = max(right, x0)
                for line in (row, row + 1):
                    if (z0 - line) * (z1 - line) < 0:
                        x = x0 + (x1 - x0) * (line - z0) / (z1 - z0)
                        left = min(left, x)
                        right = max(right, x)
            cells[row, max(0, int(left)) : int(right) + 1] = True
    return cells


def _eroded(free: np.ndarray, radius: int) -> np.ndarray:
    """Take `radius` cells off the edges. Recast counts a straight step as 2, a diagonal as 3."""
    outermost = ~ndimage.binary_erosion(free)
    reach = np.abs(np.arange(-radius, radius + 1))
    chamfer = 2 * np.maximum.outer(reach, reach) + np.minimum.outer(reach, reach)
    return np.asarray(~ndimage.binary_dilation(outermost, chamfer < 2 * radius, mask=free) & free)


def _without_islets(free: np.ndarray) -> np.ndarray:
    labels, _ = ndimage.label(free)
    return np.asarray(free & (np.bincount(labels.ravel()) >= _SMALLEST_ISLAND_CELLS)[labels])


@lru_cache(maxsize=32)  # Recording, packing and scoring often load the same few scenes.
def _staircase(cells: bytes, shape: tuple[int, ...]) -> shapely.Geometry:
    free = np.frombuffer(cells, bool).reshape(shape)
    changes = np.diff(np.pad(free, ((0, 0), (1, 1))).astype(np.int8), axis=1)
    rows, starts = np.nonzero(changes > 0)
    _, ends = np.nonzero(changes < 0)
    return shapely.union_all(shapely.box(starts, rows, ends, rows + 1)).simplify(0)


def _outline(free: np.ndarray, origin: np.ndarray) -> shapely.Geometry:
    staircase = _staircase(free.tobytes(), free.shape)
    in_metres = shapely.transform(staircase, lambda cells: origin + cells * _CELL)
    return in_metres.simplify(_OUTLINE_ERROR)
