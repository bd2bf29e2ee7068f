"""A grid of voxels that can grow to hold whatever has been seen.

Places are (forward, right, height) in metres, in the episode's start frame. Headings are radians to
the left of the start's.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onav.support.compiling import compiled, inlined

Point = tuple[float, float]
Place = tuple[float, float, float]
Index = tuple[int, int, int]
"""An index is a row, a column and a layer."""

CELL = 0.1
LAYER = 0.4
STEP_OVER = 0.15
"""A body passes over whatever is less than this above its feet. It is also the top of layer 0."""

_RIM = (14, 14, 0)
"""So many voxels are kept around all that is known, so that few loops need to check bounds."""
_SPARE = (35, 35, 0)
"""A grid grows by so many voxels more than it must, so that it seldom has to."""
_ROUNDING = 1e-6


class Grid(NamedTuple):
    """An array of voxels, and where it lies in the world."""

    voxels: np.ndarray
    """The voxels are records, [rows, columns, layers]."""
    origin: Index = (0, 0, 0)
    """This is the index of the place (0, 0, 0)."""
    cell: float = CELL
    """This is the side of a cell, in metres."""
    border: int = 0
    """No point is put within so many cells of a side. One that lies farther out is moved in."""
    is_flat: bool = False
    """A flat grid has one layer, which every height falls into."""


def record_of(fields: Mapping[str, np.generic]) -> np.ndarray:
    """Return one record that has these values, with their types."""
    types = np.dtype([(name, value.dtype) for name, value in fields.items()], align=True)
    return np.array(tuple(fields.values()), types)


def filled_with(blank: np.ndarray, shape: Index) -> np.ndarray:
    """Return voxels that are all copies of the record `blank`."""
    one_row = np.full((1, *shape[1:]), _as_bytes(blank))
    return one_row.repeat(shape[0], axis=0).view(blank.dtype)


def inner_box(grid: Grid) -> tuple[Place, Place]:
    """Return the corners of a box that fits inside the grid's rim, whatever the rounding."""
    first = np.subtract(_RIM, grid.origin) + _ROUNDING
    last = np.subtract(grid.voxels.shape, _RIM) - grid.origin - _ROUNDING
    corners = np.array([first, last]) * (grid.cell, grid.cell, LAYER)
    corners[:, 2] += STEP_OVER - LAYER
    if grid.is_flat:
        corners[:, 2] = (-math.inf, math.inf)
    lower, upper = corners.tolist()
    return tuple(lower), tuple(upper)


def grown_to_hold(grid: Grid, lower: Place, upper: Place, blank: np.ndarray) -> Grid:
    """Return the grid itself if the box fits inside its rim, and otherwise a larger copy."""
    shape = np.array(grid.voxels.shape)
    before = np.subtract(_RIM, _unbounded_index_of(grid, lower))
    after = np.add(_RIM, _unbounded_index_of(grid, upper)) + 1 - shape
    before = np.where(before > 0, before + _SPARE, 0)
    after = np.where(after > 0, after + _SPARE, 0)
    if not (before.any() or after.any()):
        return grid
    voxels = filled_with(blank, tuple(shape + before + after))
    old_part = tuple(map(slice, before, before + shape))
    _as_bytes(voxels)[old_part] = _as_bytes(grid.voxels)
    return grid._replace(voxels=voxels, origin=tuple((before + grid.origin).tolist()))


def _as_bytes(records: np.ndarray) -> np.ndarray:
    """View records as plain bytes, which NumPy copies many times as fast."""
    return records.view((np.void, records.itemsize))


@inlined
def _unbounded_index_of(grid: Grid, place: Place) -> Index:
    row = math.floor(place[0] * (1 / grid.cell) + grid.origin[0])
    column = math.floor(place[1] * (1 / grid.cell) + grid.origin[1])
    return row, column, layer_of(grid, place[2])


@inlined
def cell_of(grid: Grid, forward: float, right: float) -> tuple[int, int]:
    """Return the row and the column of a point."""
    row, column, _ = _unbounded_index_of(grid, (forward, right, 0.0))
    rows, columns, _ = grid.voxels.shape
    row = min(max(row, grid.border), rows - 1 - grid.border)
    column = min(max(column, grid.border), columns - 1 - grid.border)
    return row, column


@inlined
def layer_of(grid: Grid, height: float) -> int:
    if grid.is_flat:
        return 0
    return math.ceil((height - STEP_OVER) / LAYER) + grid.origin[2]


@inlined
def centre_of(grid: Grid, row: int, column: int) -> Point:
    return (row - grid.origin[0] + 0.5) * grid.cell, (column - grid.origin[1] + 0.5) * grid.cell


@inlined
def ahead(here: Point | Place, heading: float, metres: float) -> Point:
    """Return the point that lies so many metres from `here` along a heading."""
    return here[0] + metres * math.cos(heading), here[1] - metres * math.sin(heading)


@compiled
def bearing_of(there: Point, here: Point | Place, compass: float) -> float:
    """Return the turn to the left, from -pi to pi, after which the agent faces `there`."""
    angle = math.atan2(here[1] - there[1], there[0] - here[0]) - compass
    return (angle + math.pi) % math.tau - math.pi
