"""Dijkstra's search over the ground of every floor, outward from the agent.

A caller says where to stop: it calls `begin`, then takes the cheapest step with `pop`, and calls
`expand` on those from which paths go on. Costs are whole centimetres, stretched where walking is
risky, so that buckets can order them.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from onav.mapping import terrain
from onav.mapping.evidence import COMFORT
from onav.mapping.grid import (
    Grid,
    Index,
    Place,
    Point,
    bearing_of,
    cell_of,
    centre_of,
    filled_with,
    layer_of,
    record_of,
)
from onav.mapping.terrain import BLOCKED, HOLE, OVER_GROUND, SOLID, UNKNOWN
from onav.support.compiling import compiled, inlined

STEP = np.dtype(
    [
        ("ground", np.float64),
        ("room", np.float32),
        ("row", np.int32),
        ("column", np.int32),
        ("layer", np.int16),
        ("footing", np.int16),
        ("blind", np.int32),  # For so many cells, its path has met no solid ground.
        ("cost", np.int32),
        ("parent", np.int32),  # The step before it.
        ("lead", np.int32),  # The step by which its path leaves the agent's surroundings.
        ("next", np.int32),  # The next step in its bucket.
    ],
    align=True,
)
"""A step is the end of a path from the agent. Steps refer to each other by their numbers."""
Step = Any
_COUNTS = np.dtype([(name, np.int64) for name in ("stored", "queued", "popped", "cost")])

NO_STEP = -1
UNREACHED = 2**30
"""This is the cost of a place to which no path leads."""
_NO_ENTRY = record_of({"number": np.int32(NO_STEP), "cost": np.int32(UNREACHED)})
STAIRS, UNDERFOOT, STOREY = range(3)
"""These are the kinds of layer. Unknown ground is taken to go on in all but STAIRS."""
FLIGHT = 0.8
"""A flight of stairs rises by at least so many metres."""
NEAREST_FRONTIER = 30
"""An unseen place that costs no more than this is too near to walk to."""

_BUCKETS = 256  # This is more than the dearest single step.
_SURROUNDINGS = 100
_EDGE = 7
"""No path comes within so many cells of the grid's sides."""
_WIDEST_GAP = 4
"""On a stair, a path crosses so many cells of unknown ground, as the treads hide each other."""
_COST_OF_A_TIGHT_PLACE = 40
_COST_OF_A_DEAR_PLACE = 120
_COST_PER_OPEN_SIDE = 15
_COST_OF_OPEN_AIR = 60
"""A stair that cannot be seen is likelier to run along a wall than through the middle of a hole."""
_COST_OF_A_SUSPECTED_WALL = 60
_LOOK_AHEAD = 1.5
_LOOK_AHEAD_ON_STAIRS = 0.8
_NEAREST_WAYPOINT = 0.35
_COMFORTABLE_MARGIN = 0.08


class Gait(NamedTuple):
    """How a body may walk."""

    climb: float | None
    """It walks between cells whose heights differ by so much. This is None on a flat map."""
    margin: float
    """It keeps this distance from obstacles, unless it is nearer already."""
    preferred_margin: float = 0.0
    """A place with less room than this costs more."""


class Queue(NamedTuple):
    """The steps that a search has found. Each search of one grid reuses the same memory."""

    steps: np.ndarray
    step_at: np.ndarray
    """This has the `number` and `cost` of each voxel's cheapest step, or NO_STEP and UNREACHED."""
    buckets: np.ndarray
    """This has the first waiting step of each cost, modulo the number of buckets."""
    counts: Any
    """This record counts the steps that were stored, queued and popped, and has the last cost."""


class Search(NamedTuple):
    """One search from where the agent stands."""

    grid: Grid
    queue: Queue
    here: Place
    gait: Gait
    layer_kinds: np.ndarray
    is_wary: bool
    """A wary agent keeps running into unseen things, and heeds the walls that it only suspects."""


def empty_queue(shape: Index) -> Queue:
    """Return a queue for a grid of this shape."""
    return Queue(
        steps=np.empty(math.prod(shape), STEP),
        step_at=filled_with(_NO_ENTRY, shape),
        buckets=np.empty(_BUCKETS, np.int32),
        counts=np.zeros(1, _COUNTS)[0],
    )


@compiled
def begin(search: Search) -> None:
    """Forget the last search, and queue the agent's own place as step 0."""
    steps, step_at, buckets, counts = search.queue
    for step in steps[: counts.stored]:
        _enter(step_at, step, NO_STEP, UNREACHED)
    buckets.fill(NO_STEP)
    counts.stored = counts.queued = counts.popped = counts.cost = 0

    first = steps[0]
    first.ground, first.room = terrain.standing_at(search.grid, search.here, search.gait.climb)
    first.row, first.column = cell_of(search.grid, search.here[0], search.here[1])
    first.layer = layer_of(search.grid, first.ground)
    first.footing = SOLID
    first.blind = first.cost = first.lead = 0
    first.parent = NO_STEP
    _store(search.queue, first)


@inlined
def pop(queue: Queue) -> int:
    """Take the cheapest step out of the queue. Return its number, or NO_STEP if none is left."""
    steps, step_at, buckets, counts = queue
    while counts.popped < counts.queued and counts.stored < len(steps) - 8:
        bucket = counts.cost % _BUCKETS
        number: int = buckets[bucket]
        if number == NO_STEP:
            counts.cost += 1
            continue
        step = steps[number]
        buckets[bucket] = step.next
        counts.popped += 1
        if step_at[step.row, step.column, step.layer].number == number:
            return number  # No cheaper path has been found since it was queued.
    return NO_STEP


@inlined
def expand(search: Search, number: int) -> None:
    """Queue a step's neighbours that keep the margin or lose no room.

    A neighbour with too little room is stored as UNREACHED, so that it is examined only once.
    """
    gait = search.gait
    steps, step_at, _, counts = search.queue
    step = steps[number]
    # These are read once, since the compiler cannot know that no write changes them.
    own_row = step.row
    own_column = step.column
    layer = step.layer
    so_far = step.cost
    needed = min(gait.margin, step.room)
    rows, columns, _ = step_at.shape
    for row in range(max(_EDGE, own_row - 1), min(rows - _EDGE, own_row + 2)):
        for column in range(max(_EDGE, own_column - 1), min(columns - _EDGE, own_column + 2)):
            length = 14 if row != own_row and column != own_column else 10
            known = step_at[row, column, layer]
            if known.cost <= so_far + length:
                continue
            if known.number != NO_STEP:
                room = steps[known.number].room
                if room < needed or known.cost <= so_far + _cost_of_walking(length, room, gait):
                    continue
            onward = steps[counts.stored]
            onward.row = row
            onward.column = column
            risk = _set_foot(search, step, onward, gait.climb)
            if risk == UNREACHED:
                continue
            onward.room = terrain.room_at(search.grid, row, column, onward.ground, gait.climb)
            onward.cost = so_far + _cost_of_walking(length, onward.room, gait) + risk
            if onward.room < needed:
                onward.cost = UNREACHED
            onward.parent = number
            onward.lead = counts.stored if so_far < _SURROUNDINGS else step.lead
            rival = step_at[row, column, onward.layer]
            if rival.number == NO_STEP or onward.cost < rival.cost:
                _store(search.queue, onward)


@inlined
def _store(queue: Queue, step: Step) -> None:
    """Keep the step that was written after the stored ones, and queue it if it can be reached."""
    _, step_at, buckets, counts = queue
    if step.cost != UNREACHED:
        step.next = buckets[step.cost % _BUCKETS]
        buckets[step.cost % _BUCKETS] = counts.stored
        counts.queued += 1
    _enter(step_at, step, counts.stored, step.cost)
    counts.stored += 1


@inlined
def _enter(step_at: np.ndarray, step: Step, number: int, cost: int) -> None:
    entry = step_at[step.row, step.column, step.layer]
    entry.number = number
    entry.cost = cost


@inlined
def _cost_of_walking(length: int, room: float, gait: Gait) -> int:
    cost = int(length * (1 + 6 * (COMFORT - room)))
    if room < gait.preferred_margin:
        cost += _COST_OF_A_TIGHT_PLACE
    return cost


@inlined
def _set_foot(search: Search, before: Step, step: Step, climb: float | None) -> int:
    """Find the ground in a step's cell. Return what its risks cost, or UNREACHED if barred."""
    grid = search.grid
    step.footing, step.ground = terrain.footing(
        grid, step.row, step.column, before.ground, climb, before.blind
    )
    step.blind = terrain.blind_after(step.footing, before.blind)
    if climb is None:
        step.layer = 0
        voxel = grid.voxels[step.row, step.column, 0]
        if voxel.is_dear:
            return _COST_OF_A_DEAR_PLACE
        if search.is_wary and voxel.is_suspect:
            return _COST_OF_A_SUSPECTED_WALL
        return 0
    step.layer = layer_of(grid, step.ground)
    if step.footing == BLOCKED or not 0 <= step.layer < grid.voxels.shape[2] - 1:
        return UNREACHED
    stays_on_storey = step.layer == before.layer and search.layer_kinds[step.layer] == STOREY
    is_taken_for_floor = step.footing == SOLID or (step.footing == UNKNOWN and not search.is_wary)
    if stays_on_storey and is_taken_for_floor and step.ground <= before.ground + climb:
        return 0
    if not _is_believable(grid, search.layer_kinds, before, step, climb):
        return UNREACHED
    is_on_stairs = search.layer_kinds[step.layer] != STOREY
    return _cost_of_risks(grid, step, climb, is_on_stairs, search.is_wary)


@compiled
def _is_believable(
    grid: Grid, layer_kinds: np.ndarray, before: Step, step: Step, climb: float
) -> bool:
    """Return False for a step into thin air, or onto the top of a low wall."""
    kind = layer_kinds[step.layer]
    if step.footing == OVER_GROUND and kind != STOREY:
        return False
    if step.footing == UNKNOWN and kind == STAIRS and step.blind > _WIDEST_GAP:
        return False
    leaves_a_storey = step.layer > before.layer and layer_kinds[before.layer] == STOREY
    is_a_leap = step.ground > before.ground + climb
    was_walked = grid.voxels[step.row, step.column, step.layer].feet < math.inf
    if was_walked or not (leaves_a_storey or is_a_leap):
        return True
    return terrain.is_broad(grid, step.row, step.column, step.ground)


@compiled
def _cost_of_risks(grid: Grid, step: Step, climb: float, is_on_stairs: bool, is_wary: bool) -> int:
    if step.footing == SOLID:
        if not is_on_stairs:
            return 0
        open_sides = terrain.open_sides(grid, step.row, step.column, step.ground, climb)
        return _COST_PER_OPEN_SIDE * open_sides
    voxel = grid.voxels[step.row, step.column, step.layer]
    cost = 0
    if (is_on_stairs or step.footing == HOLE) and voxel.clearance >= COMFORT:
        cost += _COST_OF_OPEN_AIR
    if is_wary and voxel.is_suspect:
        cost += _COST_OF_A_SUSPECTED_WALL
    return cost


@inlined
def is_unseen(seen: np.ndarray, step: Step) -> bool:
    """Return True if a step's place is not `seen`, and is more than a sliver between glances."""
    for down, across in ((0, 0), (-2, 0), (2, 0), (0, -2), (0, 2)):
        if seen[step.row + down, step.column + across, step.layer]:
            return False
    return True


@inlined
def first_turn(search: Search, step: Step, compass: float) -> float:
    """Return the turn towards the place where a step's path leaves the agent's surroundings."""
    lead = search.queue.steps[step.lead]
    return bearing_of(centre_of(search.grid, lead.row, lead.column), search.here, compass)


@compiled
def waypoint_to(search: Search, end: int) -> Point:
    """Return the farthest point of the path to step `end` that an easy, straight walk reaches."""
    grid, queue, here, gait, layer_kinds, _ = search
    start = queue.steps[0]
    margin = max(gait.margin, gait.preferred_margin) + _COMFORTABLE_MARGIN
    look_ahead = _LOOK_AHEAD
    if layer_kinds[start.layer] != STOREY:
        look_ahead = _LOOK_AHEAD_ON_STAIRS
    step = queue.steps[end]
    while step.parent != NO_STEP:
        point = centre_of(grid, step.row, step.column)
        gap = math.hypot(point[0] - here[0], point[1] - here[1])
        # Heights are compared, since a later part of the path may be right above or below.
        if gap < _NEAREST_WAYPOINT and abs(step.ground - start.ground) < FLIGHT:
            break
        if gap < look_ahead:
            reached = terrain.walk(grid, here, point, gait.climb, margin)
            if abs(reached - step.ground) < FLIGHT / 2:
                break
        step = queue.steps[step.parent]
    return centre_of(grid, step.row, step.column)
