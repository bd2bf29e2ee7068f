"""What a voxel of the occupancy map holds, and how sights and footsteps are written into it.

A voxel says what a body would meet if it stood on a surface within that voxel's layer.
"""

import math

import numpy as np

from onav.mapping.grid import (
    CELL,
    LAYER,
    STEP_OVER,
    Grid,
    Place,
    cell_of,
    centre_of,
    layer_of,
    record_of,
)
from onav.mapping.projection import HEADROOM
from onav.support.compiling import compiled, inlined

COMFORT = 0.5
"""An obstacle that is farther than so many metres from a cell does not matter there."""
FLOAT = 0.1
"""A navmesh floats above the floor, and so do the feet, by 0 to twice this much."""

_OF_EVERY_MAP = {
    "clearance": np.float32(COMFORT),  # The distance to the nearest seen obstacle, up to COMFORT.
    "felt_clearance": np.float32(COMFORT),  # The same for obstacles that were only run into.
    "seen": np.False_,  # It was in view since the map last forgot its sight.
    "ever_seen": np.False_,
    "is_suspect": np.False_,  # There may be a wall that the camera cannot measure.
    "is_dear": np.False_,  # On a flat map, a way through it costs more, but is never closed.
}
_OF_A_MAP_WITH_FLOORS = {
    "top": np.float32(-np.inf),  # The height of the highest point that was seen in it.
    "air": np.float32(np.inf),  # The lowest height at which a ray passed down through it.
    "feet": np.float32(np.inf),  # The height at which the agent walked through it.
    "goal_distance": np.float32(np.inf),
}
BLANK_FLAT_VOXEL = record_of(_OF_EVERY_MAP)
BLANK_VOXEL = record_of(_OF_EVERY_MAP | _OF_A_MAP_WITH_FLOORS)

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


@inlined
def layers_underfoot(grid: Grid, feet: float) -> tuple[int, int]:
    """Return the first and the last layer that the floor under feet at this height may be in."""
    return layer_of(grid, feet - 2.4 * FLOAT), layer_of(grid, feet + 0.5 * FLOAT)


@compiled
def stamp(grid: Grid, distances: np.ndarray, point: Place, metres: float, leeway: float) -> None:
    """Lower `distances` within `metres` of the point to their distance from it, plus `leeway`.

    `distances` [rows, columns] is one field of one layer of the grid.
    """
    middle_row, middle_column = cell_of(grid, point[0], point[1])
    reach = math.ceil(metres / CELL)
    for row in range(middle_row - reach, middle_row + reach + 1):
        for column in range(middle_column - reach, middle_column + reach + 1):
            forward, right = centre_of(grid, row, column)
            gap = math.sqrt((forward - point[0]) ** 2 + (right - point[1]) ** 2)
            distances[row, column] = min(distances[row, column], gap + leeway)


@compiled
def add_level_obstacles(grid: Grid, points: np.ndarray, is_obstacle: np.ndarray) -> None:
    """Add those of `points` [h, w, 3] that are obstacles to a flat map."""
    clearance = grid.voxels["clearance"][:, :, 0]
    for i, j in np.ndindex(is_obstacle.shape):
        point = (points[i, j, 0], points[i, j, 1], points[i, j, 2])
        if is_obstacle[i, j] and clearance[cell_of(grid, point[0], point[1])] >= _HALF_A_DIAGONAL:
            stamp(grid, clearance, point, COMFORT, 0.0)


@compiled
def add_level_frame(
    grid: Grid, points: np.ndarray, depth: np.ndarray, feet: float, body_height: float
) -> None:
    """Add the floor and the obstacles among `points` [h, w, 3] to a flat map that has `top`."""
    clearance = grid.voxels["clearance"][:, :, 0]
    for i in range(depth.shape[0]):
        for j in range(depth.shape[1]):
            point = (points[i, j, 0], points[i, j, 1], points[i, j, 2])
            if not 0 < depth[i, j] < 1 or point[2] >= feet + body_height + HEADROOM:
                continue
            row, column = cell_of(grid, point[0], point[1])
            voxel = grid.voxels[row, column, 0]
            voxel.top = max(voxel.top, point[2])
            if point[2] > feet + STEP_OVER and voxel.clearance >= _HALF_A_DIAGONAL:
                stamp(grid, clearance, point, COMFORT, 0.0)


@compiled
def add_frame(
    grid: Grid, points: np.ndarray, depth: np.ndarray, feet: float, eye: Place, body_height: float
) -> None:
    """Add the surfaces, obstacles and holes among `points` [h, w, 3], which project `depth`."""
    voxels = grid.voxels
    clearance = voxels["clearance"]
    lowest = layer_of(grid, feet - MAPPED_BELOW)
    highest = layer_of(grid, feet + MAPPED_ABOVE)
    for i, j in np.ndindex(depth.shape):
        point = (points[i, j, 0], points[i, j, 1], points[i, j, 2])
        height = point[2]
        is_below_the_floor = height < feet - _UNDER_THE_FLOOR
        if is_below_the_floor and depth[i, j] > 0:
            _add_air(grid, point, feet, eye)
        if not 0 < depth[i, j] < 1:
            continue
        row, column = cell_of(grid, point[0], point[1])
        own_layer = layer_of(grid, height)
        if feet - MAPPED_BELOW < height < eye[2]:  # What is above the eye may be a ceiling.
            voxel = voxels[row, column, own_layer]
            voxel.top = max(voxel.top, height)
        if not is_below_the_floor and height <= feet + STEP_OVER:
            continue  # This is the floor.
        # It is an obstacle in the layers below its own, down to where a body passes under it.
        passing_under = math.floor((height - body_height - HEADROOM) / LAYER) + grid.origin[2]
        for layer in range(max(lowest, passing_under + 1), min(highest + 1, own_layer)):
            if clearance[row, column, layer] >= _HALF_A_DIAGONAL:
                stamp(grid, clearance[:, :, layer], point, COMFORT, 0.0)


@compiled
def _add_air(grid: Grid, point: Place, feet: float, eye: Place) -> None:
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
        row, column = cell_of(grid, eye[0] + share * forward, eye[1] + share * right)
        height = eye[2] - share * drop
        voxel = grid.voxels[row, column, layer_of(grid, height)]
        voxel.air = min(voxel.air, height)
        share += 0.7 * CELL / length


@compiled
def add_goal(
    grid: Grid, points: np.ndarray, reach: float, feet: float, this_floor: tuple[float, float]
) -> None:
    """Stamp each of `points` [N, 3] into the layers from which it counts as reached.

    Those include the agent's own, if the point is between the heights of `this_floor`.
    """
    distances = grid.voxels["goal_distance"]
    for number in range(len(points)):
        point = (points[number, 0], points[number, 1], points[number, 2])
        row, column = cell_of(grid, point[0], point[1])
        lowest = layer_of(grid, point[2] - GOAL_ABOVE)
        if this_floor[0] < point[2] < this_floor[1]:
            lowest = min(lowest, layers_underfoot(grid, feet)[0])
        for layer in range(lowest, layer_of(grid, point[2] + GOAL_BELOW - 2 * FLOAT) + 1):
            if distances[row, column, layer] >= _HALF_A_DIAGONAL:
                stamp(grid, distances[:, :, layer], point, reach, 0.0)


@compiled
def add_sight(grid: Grid, here: Place, horizon: np.ndarray, depth: np.ndarray) -> None:
    """Mark the fan between the agent and the points of `horizon` [N, 3] as seen on its floor.

    Where `depth` [N] is 0, something is too near to measure, and a wall is suspected.
    """
    voxels = grid.voxels
    first, last = layers_underfoot(grid, here[2])
    for number in range(len(horizon)):
        forward = horizon[number, 0] - here[0]
        right = horizon[number, 1] - here[1]
        samples = 1 + int(math.sqrt(forward**2 + right**2) / (0.7 * CELL))
        forward /= samples
        right /= samples
        first_suspected = samples - _CELLS_SUSPECTED if depth[number] == 0 else samples
        for layer in range(first, last + 1):
            for sample in range(samples):
                row, column = cell_of(grid, here[0] + forward * sample, here[1] + right * sample)
                voxel = voxels[row, column, layer]
                if sample >= first_suspected and not voxel.seen:
                    voxel.is_suspect = True
                voxel.seen = True
                voxel.ever_seen = True


@compiled
def add_footsteps(grid: Grid, before: Place, here: Place) -> None:
    """Mark the way from `before` to `here`, and the cells beside it, as walked."""
    samples = 1 + int(math.hypot(here[0] - before[0], here[1] - before[1]) / (CELL / 2))
    for sample in range(1, samples + 1):
        share = sample / samples
        forward = before[0] + share * (here[0] - before[0])
        right = before[1] + share * (here[1] - before[1])
        feet = before[2] + share * (here[2] - before[2])
        middle_row, middle_column = cell_of(grid, forward, right)
        layer = layer_of(grid, feet - FLOAT)
        for row in range(middle_row - 1, middle_row + 2):
            for column in range(middle_column - 1, middle_column + 2):
                grid.voxels[row, column, layer].feet = feet


@compiled
def extent(points: np.ndarray) -> tuple[Place, Place]:
    """Return the lower and the upper corner of the box around `points` [h, w, 3]."""
    lower = upper = (points[0, 0, 0], points[0, 0, 1], points[0, 0, 2])
    for row in range(points.shape[0]):
        for column in range(points.shape[1]):
            forward = points[row, column, 0]
            right = points[row, column, 1]
            height = points[row, column, 2]
            lower = (min(lower[0], forward), min(lower[1], right), min(lower[2], height))
            upper = (max(upper[0], forward), max(upper[1], right), max(upper[2], height))
    return lower, upper
