"""Reading the map as ground: where a foot comes down, and how much room the body has there.

`climb` is the greatest difference in height between two cells that can be walked. It is None on a
flat map, whose ground is taken to be everywhere, and Numba then compiles none of the rest.
"""

import math

from onav.mapping.evidence import FLOAT
from onav.mapping.grid import CELL, Grid, Place, Point, cell_of, layer_of
from onav.support.compiling import compiled, inlined

SOLID, HOLE, UNKNOWN, OVER_GROUND, BLOCKED = range(5)
"""These are the footings that a cell can give.

SOLID ground has been seen or walked. In a HOLE, the ground is taken to be where the lowest ray
passed. A cell is OVER_GROUND if all that has been seen of it is a surface well below.
"""
OPEN = 0.35
"""A place with so much room is not along a wall."""
_STRIDE = 0.5
"""A walk may join the agent's own footsteps so far above or below itself."""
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


@inlined
def footing(
    grid: Grid, row: int, column: int, ground: float, climb: float | None, blind: int
) -> tuple[int, float]:
    """Step into a cell from ground at this height. Return what is there, and its height.

    The `blind` cells of unknown ground that came before it may have hidden a step or two.
    """
    if climb is None:
        return SOLID, ground
    voxels = grid.voxels
    own_layer = layer_of(grid, ground)
    nearby = range(max(0, own_layer - 2), min(voxels.shape[2], own_layer + 3))
    was_walked = False
    highest_rise = _HIGHEST_BARRIER
    for layer in nearby:
        walked = voxels[row, column, layer].feet - FLOAT
        if abs(walked - ground) < _STRIDE:
            was_walked = True
            highest_rise = climb
            ground = walked
    surface = -math.inf
    air = math.inf
    for layer in range(max(0, own_layer - _LAYERS_OF_A_DROP), nearby.stop):
        voxel = voxels[row, column, layer]
        air = min(air, voxel.air)
        if voxel.top < ground + highest_rise:
            surface = max(surface, voxel.top)
    if abs(surface - ground) <= climb + min(_MOST_HIDDEN_RISE, blind * CELL):
        return SOLID, surface
    if was_walked:
        return SOLID, ground
    is_hole = air < ground + CELL
    if surface > ground or (is_hole and surface > -math.inf):
        return BLOCKED, ground
    if is_hole:
        return HOLE, max(air, ground - climb)
    if surface == -math.inf:
        return UNKNOWN, ground
    return OVER_GROUND, ground


@inlined
def room_at(grid: Grid, row: int, column: int, ground: float, climb: float | None) -> float:
    """Return the distance to the nearest obstacle. The next steps of a stair are none."""
    voxels = grid.voxels
    if climb is None:
        voxel = voxels[row, column, 0]
        return float(min(voxel.clearance, voxel.felt_clearance))
    layer = min(max(0, layer_of(grid, ground)), voxels.shape[2] - 2)
    voxel = voxels[row, column, layer]
    clearance = voxel.clearance
    above_steps = voxels[row, column, layer + 1].clearance
    is_hemmed_in_low = clearance < OPEN and above_steps > clearance + CELL / 2
    if is_hemmed_in_low and _leads_up(grid, row, column, ground, climb):
        clearance = above_steps
    return float(min(clearance, voxel.felt_clearance))


@compiled
def _leads_up(grid: Grid, start_row: int, start_column: int, ground: float, climb: float) -> bool:
    """Return True if a short, straight walk from this cell climbs into the next layer."""
    rows, columns, _ = grid.voxels.shape
    layer = layer_of(grid, ground)
    own_footing, _ = footing(grid, start_row, start_column, ground, climb, 0)
    for down, across in _SIDES:
        height = ground
        blind = 0 if own_footing == SOLID else _WELL_HIDDEN
        least_height = -math.inf
        last_rise = 0
        for cells in range(1, _CELLS_ALONG_STAIRS):
            row = start_row + cells * down
            column = start_column + cells * across
            if not (0 < row < rows - 1 and 0 < column < columns - 1):
                break
            if least_height > -math.inf:
                blind = 0  # Steps may be hidden only once.
            before = height
            found, height = footing(grid, row, column, height, climb, blind)
            blind = blind_after(found, blind)
            if height > before + climb:
                # Its lowest steps are hidden, so it is a stair only if it goes on rising.
                least_height = height + _MOST_HIDDEN_RISE
            if layer_of(grid, height) <= layer:
                last_rise = cells
                is_over = cells >= _CELLS_TO_STAIRS
            else:
                if height > before + _LEAST_RISE:
                    last_rise = cells
                is_over = cells - last_rise >= _DEEPEST_TREAD
                if height > least_height and found == SOLID and is_broad(grid, row, column, height):
                    return True
            if is_over or found == BLOCKED:
                break
    return False


@inlined
def blind_after(found: int, blind: int) -> int:
    """Return for how many cells a walk has met no solid ground, after one more with `found`."""
    return 0 if found == SOLID else blind + 1


@compiled
def is_broad(grid: Grid, middle_row: int, middle_column: int, surface: float) -> bool:
    """Return True if a surface is more than the top of a rail or of a low wall."""
    count = 0
    for row in range(middle_row - 1, middle_row + 2):
        for column in range(middle_column - 1, middle_column + 2):
            for layer in range(grid.voxels.shape[2]):
                if -CELL < grid.voxels[row, column, layer].top - surface < 2.5 * CELL:
                    count += 1
                    break
    return count >= _CELLS_OF_A_TREAD


@compiled
def open_sides(grid: Grid, row: int, column: int, ground: float, climb: float) -> int:
    """Count the sides on which the ground is not known to go on, as at a stair's edge."""
    count = 0
    for down, across in _SIDES:
        found, _ = footing(grid, row + 3 * down, column + 3 * across, ground, 2 * climb, 0)
        if found != SOLID:
            count += 1
    return count


@compiled
def standing_at(grid: Grid, here: Place, climb: float | None) -> tuple[float, float]:
    """Return the height of the ground under the agent, and the room that it has there."""
    row, column = cell_of(grid, here[0], here[1])
    _, ground = footing(grid, row, column, here[2] - FLOAT, climb, 0)
    return ground, room_at(grid, row, column, ground, climb)


@compiled
def is_solid(grid: Grid, point: Point, ground: float, climb: float) -> bool:
    """Return True if a point has been seen or walked, within a step of this height."""
    row, column = cell_of(grid, point[0], point[1])
    found, _ = footing(grid, row, column, ground, climb, 0)
    return found == SOLID


@compiled
def walk(grid: Grid, here: Place, there: Point, climb: float | None, margin: float) -> float:
    """Return the ground's height at the end of a straight walk.

    It is NaN unless the walk keeps the margin, or at least loses no room.
    """
    ground, room = standing_at(grid, here, climb)
    needed = min(margin, room)
    blind = 0
    forward = there[0] - here[0]
    right = there[1] - here[1]
    samples = 1 + int(math.hypot(forward, right) / (CELL / 2))
    for sample in range(1, samples + 1):
        share = sample / samples
        row, column = cell_of(grid, here[0] + share * forward, here[1] + share * right)
        found, ground = footing(grid, row, column, ground, climb, blind)
        blind = blind_after(found, blind)
        if found == BLOCKED or room_at(grid, row, column, ground, climb) < needed:
            return math.nan
    return ground
