"""Writing what the agent sees, and where it walks, into the volume."""

import math

import numba
import numpy as np

from onav.mapping.grid import CELL, COMFORT
from onav.mapping.projection import HEADROOM
from onav.mapping.volume import (
    FLOAT,
    LAYER,
    STEP_OVER,
    Index,
    Place,
    centre_of,
    index_of,
    layer_of,
    layers_underfoot,
)

MAPPED_BELOW = 1.2
MAPPED_ABOVE = 1.2
"""A frame maps the places that are at most so many metres below and above the agent's feet."""
GOAL_BELOW = 0.4
GOAL_ABOVE = 0.8
"""A goal is in reach of any ground that is at most so many metres above or below it."""
_UNDER_THE_FLOOR = 0.35
"""A ray that gets this far below the feet has gone down through a hole in the floor."""
_HALF_A_DIAGONAL = 0.71 * CELL
"""A cell that is nearer than this to a point holds one already, and another would add little."""
_CELLS_SUSPECTED = 3


@numba.njit(cache=True, nogil=True, error_model="numpy")
def stamp(distances: np.ndarray, origin: Index, point: Place, metres: float, leeway: float) -> None:
    """Lower each cell of one layer within `metres` of the point to its distance, plus `leeway`."""
    row, column, _ = index_of(origin, point)
    reach = math.ceil(metres / CELL)
    for r in range(row - reach, row + reach + 1):
        for c in range(column - reach, column + reach + 1):
            forward, right = centre_of(origin, r, c)
            gap = math.sqrt((forward - point[0]) ** 2 + (right - point[1]) ** 2)
            distances[r, c] = min(distances[r, c], gap + leeway)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def add_frame(
    voxels: np.ndarray,
    origin: Index,
    points: np.ndarray,
    depth: np.ndarray,
    feet: float,
    eye: Place,
    body_height: float,
) -> None:
    """Add the surfaces, obstacles and holes among `points` [h, w, 3], which project `depth`."""
    clearance = voxels["clearance"]
    lowest = layer_of(origin, feet - MAPPED_BELOW)
    highest = layer_of(origin, feet + MAPPED_ABOVE)
    for i, j in np.ndindex(depth.shape):
        point = (points[i, j, 0], points[i, j, 1], points[i, j, 2])
        is_below_the_floor = point[2] < feet - _UNDER_THE_FLOOR
        if is_below_the_floor and depth[i, j] > 0:
            _add_air(voxels, origin, point, feet, eye)
        if not 0 < depth[i, j] < 1:
            continue
        row, column, own_layer = index_of(origin, point)
        if feet - MAPPED_BELOW < point[2] < eye[2]:  # What is above the eye may be a ceiling.
            voxel = voxels[row, column, own_layer]
            voxel["top"] = max(voxel["top"], point[2])
        if not is_below_the_floor and point[2] <= feet + STEP_OVER:
            continue  # This is the floor.
        # It is an obstacle in the layers below its own, down to where a body passes under it.
        passing_under = math.floor((point[2] - body_height - HEADROOM) / LAYER) + origin[2]
        for layer in range(max(lowest, passing_under + 1), min(highest + 1, own_layer)):
            if clearance[row, column, layer] >= _HALF_A_DIAGONAL:
                stamp(clearance[:, :, layer], origin, point, COMFORT, 0.0)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _add_air(voxels: np.ndarray, origin: Index, point: Place, feet: float, eye: Place) -> None:
    """Follow the ray to a point where it is below the floor.

    A level camera cannot see stairs that go down, since they are steeper than its lowest ray.
    The air above them is all that shows them.
    """
    forward = point[0] - eye[0]
    right = point[1] - eye[1]
    drop = eye[2] - point[2]
    length = math.sqrt(forward**2 + right**2 + drop**2)
    share = (eye[2] - feet + _UNDER_THE_FLOOR) / drop
    last_share = min(1 - CELL / length, (eye[2] - feet + MAPPED_BELOW) / drop)
    while share < last_share:
        place = (eye[0] + share * forward, eye[1] + share * right, eye[2] - share * drop)
        voxel = voxels[index_of(origin, place)]
        voxel["air"] = min(voxel["air"], place[2])
        share += 0.7 * CELL / length


@numba.njit(cache=True, nogil=True, error_model="numpy")
def add_goal(
    voxels: np.ndarray,
    origin: Index,
    points: np.ndarray,
    reach: float,
    feet: float,
    this_floor: tuple[float, float],
) -> None:
    """Stamp each of `points` [N, 3] into the layers from which it counts as reached.

    Those include the agent's own, if the point is between the heights of `this_floor`.
    """
    distances = voxels["goal_distance"]
    for number in range(len(points)):
        point = (points[number, 0], points[number, 1], points[number, 2])
        row, column, _ = index_of(origin, point)
        lowest = layer_of(origin, point[2] - GOAL_ABOVE)
        if this_floor[0] < point[2] < this_floor[1]:
            lowest = min(lowest, layers_underfoot(origin, feet)[0])
        for layer in range(lowest, layer_of(origin, point[2] + GOAL_BELOW - 2 * FLOAT) + 1):
            if distances[row, column, layer] >= _HALF_A_DIAGONAL:
                stamp(distances[:, :, layer], origin, point, reach, 0.0)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def add_sight(
    voxels: np.ndarray, origin: Index, here: Place, horizon: np.ndarray, depth: np.ndarray
) -> None:
    """Mark the fan between the agent and the points of `horizon` [N, 3] as seen on its floor.

    Where `depth` [N] is 0, something is too near to measure, and a wall is suspected.
    """
    first, last = layers_underfoot(origin, here[2])
    for number in range(len(horizon)):
        forward = horizon[number, 0] - here[0]
        right = horizon[number, 1] - here[1]
        samples = 1 + int(math.sqrt(forward**2 + right**2) / (0.7 * CELL))
        forward /= samples
        right /= samples
        for sample in range(samples):
            place = (here[0] + forward * sample, here[1] + right * sample, here[2])
            row, column, _ = index_of(origin, place)
            for layer in range(first, last + 1):
                voxel = voxels[row, column, layer]
                if (
                    depth[number] == 0
                    and sample >= samples - _CELLS_SUSPECTED
                    and not voxel["seen"]
                ):
                    voxel["is_suspect"] = True
                voxel["seen"] = True


@numba.njit(cache=True, nogil=True, error_model="numpy")
def add_footsteps(voxels: np.ndarray, origin: Index, before: Place, here: Place) -> None:
    """Mark the way from `before` to `here`, and the cells beside it, as walked."""
    samples = 1 + int(math.hypot(here[0] - before[0], here[1] - before[1]) / (CELL / 2))
    for sample in range(1, samples + 1):
        share = sample / samples
        forward = before[0] + share * (here[0] - before[0])
        right = before[1] + share * (here[1] - before[1])
        feet = before[2] + share * (here[2] - before[2])
        row, column, layer = index_of(origin, (forward, right, feet - FLOAT))
        for r in range(row - 1, row + 2):
            for c in range(column - 1, column + 2):
                voxels[r, c, layer]["feet"] = feet


@numba.njit(cache=True, nogil=True, error_model="numpy")
def extent(points: np.ndarray) -> tuple[Place, Place]:
    """Return the lower and the upper corner of the box around `points` [h, w, 3]."""
    lower = points[0, 0].copy()
    upper = points[0, 0].copy()
    for row, column, axis in np.ndindex(points.shape):
        lower[axis] = min(lower[axis], points[row, column, axis])
        upper[axis] = max(upper[axis], points[row, column, axis])
    return (lower[0], lower[1], lower[2]), (upper[0], upper[1], upper[2])
