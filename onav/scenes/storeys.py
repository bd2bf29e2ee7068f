"""A box house of one or more floors: what is in it, and how far its places are from each other."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from onav.scenes.episodes import GOAL_TABLE, BoxFloor, far_enough, has_enough_starts
from onav.scenes.house import STOREY_HEIGHT, Thing, furnish
from onav.scenes.house_files import as_mesh
from onav.scenes.layout import Layout, draw_layout, draw_storeys
from onav.scenes.stairs import Stairwell, build_stairwell, draw_stairwell
from onav.sim.builtin.walkable import find_walkable
from onav.spec.protocol import Body

_FEWEST_VIEW_POINTS = 20


class Storeys(NamedTuple):
    things: list[Thing]
    floors: list[BoxFloor]
    """From the ground up."""
    stairwells: list[Stairwell]
    """Each leads from the floor of its own index to the next."""

    def floor_of(self, thing: Thing) -> BoxFloor:
        return next(floor for floor in self.floors if floor.holds(thing))

    def starts_far_from(self, targets: Mapping[BoxFloor, np.ndarray]) -> np.ndarray:
        """Return the starts, on any floor, that are well away from all the `targets` [N, 2]."""
        distances = [self._distances(floor, points) for floor, points in targets.items()]
        starts = np.concatenate([floor.starts for floor in self.floors])
        return far_enough(starts, np.min(distances, axis=0))

    def starts_by_category(self) -> dict[str, np.ndarray] | None:
        """Return each goal's starts, or None if a goal is hard to get to or is near everywhere."""
        found = {}
        for category in GOAL_TABLE:
            views: dict[BoxFloor, list[np.ndarray]] = {}
            for thing in self.things:
                if thing.category != category:
                    continue
                floor = self.floor_of(thing)
                points = floor.view_points(thing)
                if len(points) < _FEWEST_VIEW_POINTS:
                    return None
                views.setdefault(floor, []).append(points)
            targets = {floor: np.concatenate(points) for floor, points in views.items()}
            found[category] = self.starts_far_from(targets)
            if not has_enough_starts(found[category]):
                return None
        return found

    def _distances(self, goal_floor: BoxFloor, targets: np.ndarray) -> np.ndarray:
        """Return how far each start of the house is from the nearest of one floor's `targets`."""
        goal_level = self.floors.index(goal_floor)
        distances = []
        for start_level, start_floor in enumerate(self.floors):
            ends = targets
            walked = 0.0
            step = 1 if start_level > goal_level else -1
            for level in range(goal_level, start_level, step):
                stairwell = self.stairwells[min(level, level + step)]
                entrance, exit_ = stairwell.thresholds[::step]
                walked += self.floors[level].distances(ends, entrance).item()
                walked += stairwell.walking_length
                ends = exit_
            distances.append(walked + start_floor.distances(ends, start_floor.starts[:, ::2]))
        return np.concatenate(distances)


def draw_house(
    random: np.random.Generator, room_count: int, floor_count: int, body: Body
) -> Storeys | None:
    """Return None if this draw lacks a goal or has a room that cannot be reached."""
    plans = _draw_plans(random, room_count, floor_count)
    if plans is None:
        return None
    layouts, stairwells = plans
    furnished = [furnish(random, layout) for layout in layouts]
    if not {thing.category for things in furnished for thing in things} >= GOAL_TABLE.keys():
        return None
    house = Storeys([], [], stairwells)
    for level, (layout, things) in enumerate(zip(layouts, furnished, strict=True)):
        first_room = level * room_count
        lifted = [thing.lifted(level * STOREY_HEIGHT, first_room) for thing in things]
        floor = BoxFloor(find_walkable(as_mesh(lifted).triangles, body), layout, first_room)
        if not floor.reaches_every_room:
            return None
        house.things.extend(lifted)
        house.floors.append(floor)
    for level, stairwell in enumerate(stairwells):
        for floor, threshold in zip(house.floors[level:], stairwell.thresholds, strict=False):
            if not floor.has_room_at(threshold):
                return None
        things = build_stairwell(random, stairwell, room=floor_count * room_count + level)
        house.things.extend(thing.lifted(level * STOREY_HEIGHT) for thing in things)
    return house


def _draw_plans(
    random: np.random.Generator, room_count: int, floor_count: int
) -> tuple[list[Layout], list[Stairwell]] | None:
    if floor_count == 1:
        layout = draw_layout(random, room_count)
        return None if layout is None else ([layout], [])
    layouts = draw_storeys(random, room_count, floor_count)
    if layouts is None:
        return None
    stairwells = []
    first_side = int(random.integers(4))
    for level, (lower, upper) in enumerate(pairwise(layouts)):
        # Stairwells on opposite sides cannot run into each other.
        stairwell = draw_stairwell(random, lower, upper, side=(first_side + 2 * level) % 4)
        if stairwell is None:
            return None
        lower_door, upper_door = stairwell.doors
        lower.doors.append(lower_door)
        upper.doors.append(upper_door)
        stairwells.append(stairwell)
    return layouts, stairwells
