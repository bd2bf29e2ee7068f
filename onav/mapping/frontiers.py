"""Where a demonstrator's search ends: by the goal, or at the place that is most worth a look."""

import math
from typing import NamedTuple

from onav.mapping.grid import CELL, Grid, Point
from onav.mapping.search import (
    FLIGHT,
    NEAREST_FRONTIER,
    NO_STEP,
    STAIRS,
    STOREY,
    Search,
    Step,
    begin,
    expand,
    first_turn,
    is_unseen,
    pop,
    waypoint_to,
)
from onav.mapping.terrain import HOLE, OPEN, UNKNOWN
from onav.support.compiling import compiled, inlined

_COST_PER_RADIAN = 60
"""An unseen place ahead may be this much farther, and still win over one to the side."""
_COST_OF_A_HOLE = 900
"""A hole may be a sheer drop, which only walking to its edge can tell from a stair."""
_COST_OF_A_KNOWN_STAIR = 1500
"""What is left unseen between two storeys that it has been on is mostly the air by their stair."""
_COST_OF_THE_WRONG_FLOOR = 1000
_COST_OF_UNKNOWN_GROUND = 300
"""Beside a stair, unknown ground is mostly thin air."""
_COST_PER_METRE_SHORT = 800
"""On a stair, a place costs this much more for each metre by which it falls short of a FLIGHT."""
_ONE_STEP = 0.2


class Approach(NamedTuple):
    """What a place by the goal must offer."""

    best_reach: float
    """The agent should get this near to the goal."""
    least_reach: float
    """This near will do, if furniture stands in the way."""
    room: float
    """The agent needs this much room to stop."""
    greatest_cost: float


class Outlook(NamedTuple):
    """What makes one unseen place better than another."""

    compass: float
    climbing: int
    """It is 1 on the way up a stair, -1 on the way down and 0 on a storey."""
    goal_direction: int
    """It is 1 or -1 if the goal is known to be on a floor above or below, and else 0."""
    lowest_storey: float
    highest_storey: float


@compiled
def waypoint_to_goal(search: Search, approach: Approach) -> Point | None:
    """Return a point in plain reach on the cheapest path to the goal, if there is a path."""
    end = _find_goal(search, approach)
    return None if end == NO_STEP else waypoint_to(search, end)


@compiled
def waypoint_to_unseen(search: Search, outlook: Outlook) -> Point | None:
    """Return a point in plain reach on the path to the best unseen place, if there is one."""
    end = _find_unseen(search, outlook)
    return None if end == NO_STEP else waypoint_to(search, end)


@inlined
def _find_goal(search: Search, approach: Approach) -> int:
    """Return the cheapest step that is in reach of the goal, or NO_STEP."""
    begin(search)
    best = NO_STEP
    while True:
        number = pop(search.queue)
        if number == NO_STEP:
            return best
        step = search.queue.steps[number]
        if step.cost >= approach.greatest_cost:
            return best
        if step.room >= approach.room:
            distance = search.grid.voxels[step.row, step.column, step.layer].goal_distance
            if distance < approach.best_reach:
                return number
            if distance < approach.least_reach and best == NO_STEP:
                best = number
        expand(search, number)


@inlined
def _find_unseen(search: Search, outlook: Outlook) -> int:
    """Return the step to the best place that has not been seen, or NO_STEP."""
    begin(search)
    best = NO_STEP
    best_total = math.inf
    while True:
        number = pop(search.queue)
        if number == NO_STEP:
            return best
        step = search.queue.steps[number]
        if step.cost >= best_total:
            return best
        is_seen = search.grid.voxels[step.row, step.column, step.layer].seen
        if step.cost > NEAREST_FRONTIER and (outlook.climbing or not is_seen):
            total = step.cost + _cost_of_looking(search, step, outlook)
            if total < best_total:
                best = number
                best_total = total
            if total < math.inf and search.layer_kinds[step.layer] == STOREY:
                continue
        expand(search, number)


@inlined
def _cost_of_looking(search: Search, step: Step, outlook: Outlook) -> float:
    """Return what a step's place costs beyond its distance. It is inf if it shows nothing new."""
    layer_kind = search.layer_kinds[step.layer]
    rise = step.ground - search.queue.steps[0].ground
    may_lead_down = outlook.climbing < 0 and rise <= CELL and _is_untried(search.grid, step)
    if not (may_lead_down or _is_worth_a_look(search.grid, step, layer_kind)):
        return math.inf
    cost = _COST_PER_RADIAN * abs(first_turn(search, step, outlook.compass))
    wants_to_descend = outlook.climbing < 0 or outlook.goal_direction < 0
    if step.footing == HOLE and not wants_to_descend:
        cost += _COST_OF_A_HOLE
    if layer_kind != STOREY and outlook.lowest_storey < step.ground < outlook.highest_storey:
        cost += _COST_OF_A_KNOWN_STAIR
    if outlook.climbing:
        progress = outlook.climbing * rise
        if may_lead_down:
            progress = max(progress, FLIGHT / 2)
        elif step.footing == UNKNOWN:
            cost += _COST_OF_UNKNOWN_GROUND
        cost += _COST_PER_METRE_SHORT * min(2 * FLIGHT, max(0.0, FLIGHT - progress))
    elif outlook.goal_direction and outlook.goal_direction * rise <= _ONE_STEP:
        cost += _COST_OF_THE_WRONG_FLOOR
    return cost


@compiled
def _is_worth_a_look(grid: Grid, step: Step, layer_kind: int) -> bool:
    """Return True for an unseen place. One along a wall counts only if it is on stairs."""
    if not is_unseen(grid.voxels["seen"], step):
        return False
    if layer_kind == STAIRS:
        return bool(step.footing != UNKNOWN)
    return bool(step.room >= OPEN)


@compiled
def _is_untried(grid: Grid, step: Step) -> bool:
    """Return True for an open place in view whose ground is not, and that it has not been near.

    The way down a stair is of this kind, since the stair is below the frame.
    """
    voxels = grid.voxels
    is_hidden_ground = step.footing == UNKNOWN and voxels[step.row, step.column, step.layer].seen
    if not (step.footing == HOLE or is_hidden_ground) or step.room < OPEN:
        return False
    for row in range(step.row - 4, step.row + 5, 2):
        for column in range(step.column - 4, step.column + 5, 2):
            for layer in range(max(0, step.layer - 2), min(voxels.shape[2], step.layer + 3)):
                if voxels[row, column, layer].feet < math.inf:
                    return False
    return True
