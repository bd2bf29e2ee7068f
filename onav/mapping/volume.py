"""A stack of grids that grows to hold whatever has been seen.

Places are (forward, right, height) in metres, in the episode's start frame. Each grid is a layer
of heights. Its cells say what a body would meet if it stood on a surface within that layer.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from onav.mapping.grid import CELL, COMFORT, Point

Place = tuple[float, float, float]
Index = tuple[int, int, int]
"""A row, a column and a layer."""

LAYER = 0.4
STEP_OVER = 0.15
"""A body passes over whatever is less than this above its feet. It is also the top of layer 0."""
FLOAT = 0.1
"""A navmesh floats above the floor, and so do the feet, by 0 to twice this much."""

VOXEL = np.dtype(
    [
        ("clearance", np.float32),  # The distance to the nearest seen obstacle, up to COMFORT.
        ("felt_clearance", np.float32),  # The same for obstacles that were only run into.
        ("goal_distance", np.float32),
        ("top", np.float32),  # The height of the highest point that was seen in it.
        ("air", np.float32),  # The lowest height at which a ray passed down through it.
        ("feet", np.float32),  # The height at which the agent walked through it.
        ("seen", np.bool_),
        ("is_suspect", np.bool_),  # Whether there may be a wall that the camera cannot measure.
    ],
    align=True,
)
_UNKNOWN = np.array((COMFORT, COMFORT, np.inf, -np.inf, np.inf, np.inf, False, False), VOXEL)

_RIM = (14, 14, 0)
"""The cells that are kept around all that is known, so that few loops need to check bounds."""
_SPARE = np.array([35, 35, 0])
"""The volume grows by this much more than it must, so that it seldom has to."""


class Volume(NamedTuple):
    voxels: np.ndarray  # VOXEL [rows, columns, layers]
    origin: Index
    """The index of the episode's start."""


def empty_volume() -> Volume:
    return Volume(_UNKNOWN.reshape(1, 1, 1), (0, 0, 0))


def grown_to_hold(volume: Volume, lower: Place, upper: Place) -> Volume:
    """Return the volume itself if the box fits inside its rim, and otherwise a larger copy."""
    if _holds(*volume, lower) and _holds(*volume, upper):
        return volume
    shape = np.array(volume.voxels.shape)
    before = np.subtract(_RIM, index_of(volume.origin, lower))
    after = np.add(_RIM, index_of(volume.origin, upper)) + 1 - shape
    before = np.where(before > 0, before + _SPARE, 0)
    after = np.where(after > 0, after + _SPARE, 0)
    # NumPy copies records a field at a time, and plain bytes many times as fast.
    as_bytes = np.dtype((np.void, VOXEL.itemsize))
    voxels = np.tile(_UNKNOWN.view(as_bytes), shape + before + after)
    voxels[tuple(map(slice, before, before + shape))] = volume.voxels.view(as_bytes)
    return Volume(voxels.view(VOXEL), tuple((before + volume.origin).tolist()))


@numba.njit(cache=True, nogil=True)
def _holds(voxels: np.ndarray, origin: Index, place: Place) -> bool:
    index = index_of(origin, place)
    for axis in range(3):  # noqa: SIM110
        if not _RIM[axis] <= index[axis] < voxels.shape[axis] - _RIM[axis]:
            return False
    return True


@numba.njit(cache=True, inline="always")
def layer_of(origin: Index, height: float) -> int:
    return math.ceil((height - STEP_OVER) / LAYER) + origin[2]


@numba.njit(cache=True, inline="always")
def index_of(origin: Index, place: Place) -> Index:
    row = math.floor(place[0] * (1 / CELL) + origin[0])
    column = math.floor(place[1] * (1 / CELL) + origin[1])
    return row, column, layer_of(origin, place[2])


@numba.njit(cache=True, inline="always")
def centre_of(origin: Index, row: int, column: int) -> tuple[float, float]:
    return (row - origin[0] + 0.5) * CELL, (column - origin[1] + 0.5) * CELL


@numba.njit(cache=True, inline="always")
def layers_underfoot(origin: Index, feet: float) -> tuple[int, int]:
    """Return the first and the last layer that the floor under feet at this height may be in."""
    return layer_of(origin, feet - 2.4 * FLOAT), layer_of(origin, feet + 0.5 * FLOAT)


def ahead(place: Point | Place, heading: float, metres: float) -> Point:
    return (place[0] + metres * math.cos(heading), place[1] - metres * math.sin(heading))
