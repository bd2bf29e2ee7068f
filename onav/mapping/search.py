"""Dijkstra's search over the ground of every floor, outward from the agent.

Costs are whole centimetres, stretched where walking is risky, so that buckets can order them.
"""

import math
from typing import NamedTuple

import numba
import numpy as np

from onav.mapping import terrain
from onav.mapping.frontiers import FLIGHT, cost_of_looking
from onav.mapping.grid import COMFORT, Point
from onav.mapping.grid_search import UNREACHED
from onav.mapping.steps import STAIRS, STOREY, Goal, Unseen
from onav.mapping.terrain import BLOCKED, HOLE, OVER_GROUND, SOLID, UNKNOWN, Gait
from onav.mapping.volume import Index, Place, centre_of, index_of, layer_of

NO_STEP = -1
_BUCKETS = 256  # This is more than the dearest single step.
_SURROUNDINGS = 100
_NEAREST_FRONTIER = 30
_EDGE = 7
"""No path comes within so many cells of the volume's sides."""
_WIDEST_GAP = 4
"""On a stair, a path crosses so many cells of unknown ground, as the treads hide each other."""
_COST_PER_OPEN_SIDE = 15
_COST_OF_OPEN_AIR = 60
"""A stair that cannot be seen is likelier to run along a wall than through the middle of a hole."""
_COST_OF_A_SUSPECTED_WALL = 60
_LOOK_AHEAD = 1.5
_LOOK_AHEAD_ON_STAIRS = 0.8
_NEAREST_WAYPOINT = 0.35
_COMFORTABLE_MARGIN = 0.08


class Search(NamedTuple):
    voxels: np.ndarray
    origin: Index
    layer_kinds: np.ndarray
    gait: Gait
    is_wary: bool
    """Whether it keeps running into unseen things, and so heeds the walls that it only suspects."""
    steps: np.ndarray
    """Scratch space for the STEP records."""
    step_at: np.ndarray
    """Scratch space for each voxel's cheapest step. It is all NO_STEP before and after."""


@numba.njit(cache=True, nogil=True, error_model="numpy")
def next_waypoint(search: Search, here: Place, goal: Goal, unseen: Unseen) -> Point:
    """Return a point in plain reach on the way, or NaNs if there is no way.

    The way is to the goal, or to the best unseen place if the goal's reach is 0.
    """
    voxels, origin, layer_kinds, gait, _, steps, step_at = search
    buckets = np.full(_BUCKETS, NO_STEP)
    _begin(search, here)
    buckets[0] = 0
    stored = 1
    so_far = 0
    dearest = 0
    best = NO_STEP
    best_total = goal.greatest_cost
    while so_far < best_total and so_far <= dearest and stored < len(steps) - 8:
        number = buckets[so_far % _BUCKETS]
        if number == NO_STEP:
            so_far += 1
            continue
        step = steps[number]
        buckets[so_far % _BUCKETS] = step["next"]
        at = (step["row"], step["column"], step["layer"])
        if step_at[at] != number:
            continue  # A cheaper path has been found since.
        if goal.best_reach:
            distance = voxels[at]["goal_distance"] if step["room"] >= goal.room else math.inf
            if distance < goal.best_reach:
                best = number
                break
            if distance < goal.least_reach and best == NO_STEP:
                best = number
        elif so_far > _NEAREST_FRONTIER and (unseen.climbing or not voxels[at]["seen"]):
            kind = layer_kinds[step["layer"]]
            total = so_far + cost_of_looking(voxels, origin, steps, number, kind, here, unseen)
            if total < best_total:
                best = number
                best_total = total
            if total < math.inf and kind == STOREY:
                continue
        stored = _expand(search, buckets, stored, number)
        dearest = so_far + _BUCKETS
    for step in steps[:stored]:
        step_at[step["row"], step["column"], step["layer"]] = NO_STEP
    if best == NO_STEP:
        return math.nan, math.nan
    is_on_a_storey = layer_kinds[steps[0]["layer"]] == STOREY
    look_ahead = _LOOK_AHEAD if is_on_a_storey else _LOOK_AHEAD_ON_STAIRS
    return _farthest_in_reach(voxels, origin, steps, best, here, gait, look_ahead)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _begin(search: Search, here: Place) -> None:
    voxels, origin, _, gait, _, steps, step_at = search
    ground = terrain.ground_under(voxels, origin, here, gait.climb)
    row, column, layer = index_of(origin, (here[0], here[1], ground))
    step_at[row, column, layer] = 0
    first = steps[0]
    first["row"] = row
    first["column"] = column
    first["layer"] = layer
    first["ground"] = ground
    first["room"] = terrain.room_at(voxels, origin, row, column, ground, gait.climb)
    first["footing"] = SOLID
    first["blind"] = first["cost"] = first["lead"] = 0
    first["parent"] = first["next"] = NO_STEP


@numba.njit(cache=True, nogil=True, error_model="numpy", forceinline=True)
def _expand(search: Search, buckets: np.ndarray, stored: int, number: int) -> int:
    """Queue the neighbours that keep the margin or lose no room. Return how many steps are stored.

    A neighbour with too little room is stored but not queued, so that it is examined only once.
    """
    voxels, origin, layer_kinds, gait, is_wary, steps, step_at = search
    step = steps[number]
    row = step["row"]
    column = step["column"]
    needed = min(gait.margin, step["room"])
    rows, columns, layers = voxels.shape
    for r in range(max(_EDGE, row - 1), min(rows - _EDGE, row + 2)):
        for c in range(max(_EDGE, column - 1), min(columns - _EDGE, column + 2)):
            length = 14 if r != row and c != column else 10
            if step_at[r, c, step["layer"]] != NO_STEP:
                known = steps[step_at[r, c, step["layer"]]]
                cheapest = step["cost"] + _cost_of_walking(length, known["room"])
                if known["room"] < needed or cheapest >= known["cost"]:
                    continue
            found, ground = terrain.footing(
                voxels, origin, r, c, step["ground"], gait.climb, step["blind"]
            )
            layer = layer_of(origin, ground)
            if found == BLOCKED or not 0 <= layer < layers - 1:
                continue
            onward = steps[stored]
            onward["row"] = r
            onward["column"] = c
            onward["layer"] = layer
            onward["ground"] = ground
            onward["room"] = terrain.room_at(voxels, origin, r, c, ground, gait.climb)
            onward["footing"] = found
            onward["blind"] = 0 if found == SOLID else step["blind"] + 1
            onward["cost"] = step["cost"] + _cost_of_walking(length, onward["room"])
            onward["parent"] = number
            onward["lead"] = stored if step["cost"] < _SURROUNDINGS else step["lead"]
            stays_on_storey = layer == step["layer"] and layer_kinds[layer] == STOREY
            is_taken_for_floor = found == SOLID or (found == UNKNOWN and not is_wary)
            is_plain = is_taken_for_floor and ground <= step["ground"] + gait.climb
            if not (stays_on_storey and is_plain):
                if not _is_believable(search, stored):
                    continue
                onward["cost"] += _cost_of_risks(search, stored)
            if onward["room"] < needed:
                onward["cost"] = UNREACHED
            rival = step_at[r, c, layer]
            if rival != NO_STEP and steps[rival]["cost"] <= onward["cost"]:
                continue
            if onward["cost"] != UNREACHED:
                onward["next"] = buckets[onward["cost"] % _BUCKETS]
                buckets[onward["cost"] % _BUCKETS] = stored
            step_at[r, c, layer] = stored
            stored += 1
    return stored


@numba.njit(cache=True, inline="always")
def _cost_of_walking(length: int, room: float) -> int:
    return int(length * (1 + 6 * (COMFORT - room)))


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _is_believable(search: Search, number: int) -> bool:
    """Return False for a step into thin air, or onto the top of a low wall."""
    voxels, _, layer_kinds, gait, _, steps, _ = search
    step = steps[number]
    before = steps[step["parent"]]
    kind = layer_kinds[step["layer"]]
    if step["footing"] == OVER_GROUND and kind != STOREY:
        return False
    if step["footing"] == UNKNOWN and kind == STAIRS and step["blind"] > _WIDEST_GAP:
        return False
    leaves_a_storey = step["layer"] > before["layer"] and layer_kinds[before["layer"]] == STOREY
    is_a_leap = step["ground"] > before["ground"] + gait.climb
    was_walked = voxels[step["row"], step["column"], step["layer"]]["feet"] < math.inf
    if was_walked or not (leaves_a_storey or is_a_leap):
        return True
    return terrain.is_broad(voxels, step["row"], step["column"], step["ground"])


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _cost_of_risks(search: Search, number: int) -> int:
    voxels, origin, layer_kinds, gait, is_wary, steps, _ = search
    step = steps[number]
    row = step["row"]
    column = step["column"]
    is_on_stairs = layer_kinds[step["layer"]] != STOREY
    if step["footing"] == SOLID:
        if not is_on_stairs:
            return 0
        open_sides = terrain.open_sides(voxels, origin, row, column, step["ground"], gait.climb)
        return _COST_PER_OPEN_SIDE * open_sides
    voxel = voxels[row, column, step["layer"]]
    cost = 0
    if (is_on_stairs or step["footing"] == HOLE) and voxel["clearance"] >= COMFORT:
        cost += _COST_OF_OPEN_AIR
    if is_wary and voxel["is_suspect"]:
        cost += _COST_OF_A_SUSPECTED_WALL
    return cost


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _farthest_in_reach(
    voxels: np.ndarray,
    origin: Index,
    steps: np.ndarray,
    end: int,
    here: Place,
    gait: Gait,
    look_ahead: float,
) -> Point:
    """Return the farthest point of the path to `end` that a comfortable straight walk reaches."""
    comfortable = Gait(gait.climb, gait.margin + _COMFORTABLE_MARGIN)
    step = steps[end]
    while step["parent"] != NO_STEP:
        point = centre_of(origin, step["row"], step["column"])
        gap = math.hypot(point[0] - here[0], point[1] - here[1])
        # Heights are compared, since a later part of the path may be right above or below.
        if gap < _NEAREST_WAYPOINT and abs(step["ground"] - steps[0]["ground"]) < FLIGHT:
            break
        if gap < look_ahead:
            reached = terrain.walk(voxels, origin, here, point, comfortable)
            if abs(reached - step["ground"]) < FLIGHT / 2:
                break
        step = steps[step["parent"]]
    return centre_of(origin, step["row"], step["column"])
