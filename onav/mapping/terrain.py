"""Reading the volume as ground: where a foot comes down, and how much room the body has there."""

import math
from typing import NamedTuple

import numba
import numpy as np

from onav.mapping.grid import CELL
from onav.mapping.volume import FLOAT, Index, Place, index_of, layer_of

SOLID, HOLE, UNKNOWN, OVER_GROUND, BLOCKED = range(5)
"""What a cell is.

SOLID ground has been seen or walked. In a HOLE, the ground is taken to be where the lowest ray
passed. A cell is OVER_GROUND if all that has been seen of it is a surface well below.
"""
OPEN = 0.35
"""A place with so much room is not along a wall."""
_STRIDE = 0.5
"""How far above or below itself a walk may join the agent's own footsteps."""
_HIGHEST_BARRIER = 0.8
"""What is higher above the ground than this may be overhead, and is left to the clearance."""
_MOST_HIDDEN_RISE = 0.3
_WELL_HIDDEN = 3
"""So many cells of unknown ground can hide the most."""
_LAYERS_OF_A_DROP = 4
_CELLS_TO_STAIRS = 6
_CELLS_ALONG_STAIRS = 14
_LEAST_RISE = 0.03
_DEEPEST_TREAD = 4
"""What stays level for so many cells is a seat."""
_CELLS_OF_A_TREAD = 6
"""So many of the nine cells around a place on a tread are at its height, or a step above."""
_SIDES = ((1, 0), (0, 1), (-1, 0), (0, -1))


class Gait(NamedTuple):
    climb: float
    """The greatest difference in height between two cells that can be walked."""
    margin: float
    """The distance that is kept from obstacles."""


@numba.njit(cache=True, nogil=True, error_model="numpy")
def footing(
    voxels: np.ndarray,
    origin: Index,
    row: int,
    column: int,
    ground: float,
    climb: float,
    blind: int,
) -> tuple[int, float]:
    """Step into a cell from ground at this height. Return what is there, and its height.

    The `blind` cells of unknown ground that came before it may have hidden a step or two.
    """
    layer = layer_of(origin, ground)
    nearby = range(max(0, layer - 2), min(voxels.shape[2], layer + 3))
    was_walked = False
    for each in nearby:
        walked = voxels[row, column, each]["feet"] - FLOAT
        if abs(walked - ground) < _STRIDE:
            was_walked = True
            ground = walked
    surface = -math.inf
    air = math.inf
    for each in range(max(0, layer - _LAYERS_OF_A_DROP), nearby.stop):
        voxel = voxels[row, column, each]
        air = min(air, voxel["air"])
        if voxel["top"] < ground + (climb if was_walked else _HIGHEST_BARRIER):
            surface = max(surface, voxel["top"])
    if abs(surface - ground) <= climb + min(_MOST_HIDDEN_RISE, blind * CELL):
        return SOLID, surface
    if was_walked:
        return SOLID, ground
    is_hole = air < ground + CELL
    if surface > ground or (is_hole and surface > -math.inf):
        return BLOCKED, ground
    if is_hole:
        return HOLE, max(air, ground - climb)
    return (UNKNOWN if surface == -math.inf else OVER_GROUND), ground


@numba.njit(cache=True, nogil=True, error_model="numpy")
def room_at(
    voxels: np.ndarray, origin: Index, row: int, column: int, ground: float, climb: float
) -> float:
    """Return the distance to the nearest obstacle. The next steps of a stair are none."""
    layer = min(max(0, layer_of(origin, ground)), voxels.shape[2] - 2)
    clearance = voxels[row, column, layer]["clearance"]
    above_steps = voxels[row, column, layer + 1]["clearance"]
    is_hemmed_in_low = clearance < OPEN and above_steps > clearance + CELL / 2
    if is_hemmed_in_low and _leads_up(voxels, origin, row, column, ground, climb):
        clearance = above_steps
    return float(min(clearance, voxels[row, column, layer]["felt_clearance"]))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _leads_up(
    voxels: np.ndarray, origin: Index, row: int, column: int, ground: float, climb: float
) -> bool:
    """Return True if a short, straight walk from this cell climbs into the next layer."""
    layer = layer_of(origin, ground)
    own_footing, _ = footing(voxels, origin, row, column, ground, climb, 0)
    for down, across in _SIDES:
        height = ground
        blind = 0 if own_footing == SOLID else _WELL_HIDDEN
        least_height = -math.inf
        last_rise = 0
        for cells in range(1, _CELLS_ALONG_STAIRS):
            r = row + cells * down
            c = column + cells * across
            if not (0 < r < voxels.shape[0] - 1 and 0 < c < voxels.shape[1] - 1):
                break
            before = height
            may_be_hidden = blind if least_height == -math.inf else 0
            found, height = footing(voxels, origin, r, c, height, climb, may_be_hidden)
            blind = 0 if found == SOLID else blind + 1
            if height > before + climb:
                # Its lowest steps are hidden, so it is a stair only if it goes on rising.
                least_height = height + _MOST_HIDDEN_RISE
            if layer_of(origin, height) <= layer:
                last_rise = cells
                is_over = cells >= _CELLS_TO_STAIRS
            else:
                last_rise = cells if height > before + _LEAST_RISE else last_rise
                is_over = cells - last_rise >= _DEEPEST_TREAD
                if height > least_height and found == SOLID and is_broad(voxels, r, c, height):
                    return True
            if is_over or found == BLOCKED:
                break
    return False


@numba.njit(cache=True, nogil=True, error_model="numpy")
def is_broad(voxels: np.ndarray, row: int, column: int, surface: float) -> bool:
    """Return True if a surface is more than the top of a rail or of a low wall."""
    count = 0
    for r in range(row - 1, row + 2):
        for c in range(column - 1, column + 2):
            for layer in range(voxels.shape[2]):
                if -CELL < voxels[r, c, layer]["top"] - surface < 2.5 * CELL:
                    count += 1
                    break
    return count >= _CELLS_OF_A_TREAD


@numba.njit(cache=True, nogil=True, error_model="numpy")
def open_sides(
    voxels: np.ndarray, origin: Index, row: int, column: int, ground: float, climb: float
) -> int:
    """Count the sides on which the ground is not known to go on, as at a stair's edge."""
    count = 0
    for down, across in _SIDES:
        found, _ = footing(
            voxels, origin, row + 3 * down, column + 3 * across, ground, 2 * climb, 0
        )
        count += found != SOLID
    return count


@numba.njit(cache=True, nogil=True, error_model="numpy")
def ground_under(voxels: np.ndarray, origin: Index, here: Place, climb: float) -> float:
    row, column, _ = index_of(origin, here)
    return footing(voxels, origin, row, column, here[2] - FLOAT, climb, 0)[1]


@numba.njit(cache=True, nogil=True, error_model="numpy")
def walk(
    voxels: np.ndarray, origin: Index, here: Place, there: tuple[float, float], gait: Gait
) -> float:
    """Return the ground's height at the end of a straight walk.

    It is NaN unless the walk keeps the margin, or at least loses no room.
    """
    row, column, _ = index_of(origin, here)
    ground = ground_under(voxels, origin, here, gait.climb)
    needed = min(gait.margin, room_at(voxels, origin, row, column, ground, gait.climb))
    blind = 0
    samples = int(math.hypot(there[0] - here[0], there[1] - here[1]) / (CELL / 2)) + 1
    for sample in range(1, samples + 1):
        share = sample / samples
        forward = here[0] + share * (there[0] - here[0])
        right = here[1] + share * (there[1] - here[1])
        row, column, _ = index_of(origin, (forward, right, ground))
        found, ground = footing(voxels, origin, row, column, ground, gait.climb, blind)
        blind = 0 if found == SOLID else blind + 1
        if found == BLOCKED or room_at(voxels, origin, row, column, ground, gait.climb) < needed:
            return math.nan
    return ground
