"""Which places are worth a look, and what each costs beyond the walk there."""

import math

import numba
import numpy as np

from onav.mapping.grid import CELL
from onav.mapping.grid_search import bearing_of
from onav.mapping.steps import STAIRS, STOREY, Unseen
from onav.mapping.terrain import HOLE, OPEN, UNKNOWN
from onav.mapping.volume import Index, Place, centre_of

_COST_PER_RADIAN = 60
"""How much farther an unseen place ahead may be, and still win over one to the side."""
_COST_OF_A_HOLE = 900
"""A hole may be a sheer drop, which only walking to its edge can tell from a stair."""
_COST_OF_A_KNOWN_STAIR = 1500
"""What is left unseen between two storeys that it has been on is mostly the air by their stair."""
_COST_OF_THE_WRONG_FLOOR = 1000
_COST_OF_UNKNOWN_GROUND = 300
"""Beside a stair, unknown ground is mostly thin air."""
FLIGHT = 0.8
_COST_PER_METRE_SHORT = 800
"""On a stair, a place costs this much more for each metre by which it falls short of a FLIGHT."""
_ONE_STEP = 0.2


@numba.njit(cache=True, nogil=True, error_model="numpy")
def cost_of_looking(
    voxels: np.ndarray,
    origin: Index,
    steps: np.ndarray,
    number: int,
    layer_kind: int,
    here: Place,
    aim: Unseen,
) -> float:
    """Return what a step's place costs beyond its distance. It is inf if it shows nothing new."""
    step = steps[number]
    rise = step["ground"] - steps[0]["ground"]
    may_lead_down = aim.climbing < 0 and rise <= CELL and _is_untried(voxels, steps, number)
    if not (may_lead_down or _is_unseen(voxels, steps, number, layer_kind)):
        return math.inf
    lead = steps[step["lead"]]
    way = centre_of(origin, lead["row"], lead["column"])
    cost = _COST_PER_RADIAN * abs(bearing_of(way, (here[0], here[1]), aim.compass))
    wants_to_descend = aim.climbing < 0 or aim.goal_direction < 0
    if step["footing"] == HOLE and not wants_to_descend:
        cost += _COST_OF_A_HOLE
    if layer_kind != STOREY and aim.storeys[0] < step["ground"] < aim.storeys[1]:
        cost += _COST_OF_A_KNOWN_STAIR
    if aim.climbing:
        progress = aim.climbing * rise
        if may_lead_down:
            progress = max(progress, FLIGHT / 2)
        elif step["footing"] == UNKNOWN:
            cost += _COST_OF_UNKNOWN_GROUND
        cost += _COST_PER_METRE_SHORT * min(2 * FLIGHT, max(0.0, FLIGHT - progress))
    elif aim.goal_direction and aim.goal_direction * rise <= _ONE_STEP:
        cost += _COST_OF_THE_WRONG_FLOOR
    return cost


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _is_unseen(voxels: np.ndarray, steps: np.ndarray, number: int, layer_kind: int) -> bool:
    """Slivers between two glances, and along walls, are not worth a walk. Narrow stairs are."""
    step = steps[number]
    for down, across in ((0, 0), (-2, 0), (2, 0), (0, -2), (0, 2)):
        if voxels[step["row"] + down, step["column"] + across, step["layer"]]["seen"]:
            return False
    if layer_kind == STAIRS:
        return bool(step["footing"] != UNKNOWN)
    return bool(step["room"] >= OPEN)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _is_untried(voxels: np.ndarray, steps: np.ndarray, number: int) -> bool:
    """Return True for an open place in view whose ground is not, and that it has not been near.

    The way down a stair is of this kind, since the stair is below the frame.
    """
    step = steps[number]
    row = step["row"]
    column = step["column"]
    layer = step["layer"]
    is_hidden_ground = step["footing"] == UNKNOWN and voxels[row, column, layer]["seen"]
    if not (step["footing"] == HOLE or is_hidden_ground) or step["room"] < OPEN:
        return False
    for r in range(row - 4, row + 5, 2):
        for c in range(column - 4, column + 5, 2):
            for each in range(max(0, layer - 2), min(voxels.shape[2], layer + 3)):
                if voxels[r, c, each]["feet"] < math.inf:
                    return False
    return True
