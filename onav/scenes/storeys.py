"""A box house of one or more floors: what is in it, and how far its places are from each other."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import shapely

from onav.scenes.episodes import FEWEST_STARTS, GOAL_TABLE, BoxFloor, far_enough
from onav.scenes.house import STOREY_HEIGHT, Thing, furnish
from onav.scenes.house_files import as_mesh
from onav.scenes.layout import Layout, draw_layout, draw_storeys
from onav.scenes.stairs import Stairwell, build_stairwell, draw_stairwell
from onav.sim.builtin.walkable import find_walkable
from onav.spec.protocol import Body

_FEWEST_VIEW_POINTS = 20


class Storeys(NamedTuple):
    """A whole house. Its floors are listed from the ground up, and stairwell N leaves floor N."""

    things: list[Thing]
    floors: list[BoxFloor]
    stairwells: list[Stairwell]

    def floor_of(self, thing: Thing) -> BoxFloor:
        return next(floor for floor in self.floors if thing.room in floor.rooms)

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
            if len(found[category]) < FEWEST_STARTS:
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
    random: np.random.Generator, rooms: tuple[int, int], floor_count: int, body: Body
) -> tuple[Storeys, dict[str, np.ndarray]]:
    """Draw houses until one has every goal within reach. Return it, with each goal's starts."""
    room_count = int(random.integers(*rooms, endpoint=True))
    while True:
        plans = _draw_plans(random, room_count, floor_count)
        if plans is None:
            continue
        house = _build(random, *plans, body)
        if house is None:
            continue
        starts = house.starts_by_category()
        if starts is not None:
            return house, starts


def _draw_plans(
    random: np.random.Generator, room_count: int, floor_count: int
) -> tuple[list[Layout], list[Stairwell]] | None:
    if floor_count == 1:
        layout = draw_layout(random, room_count)
        if layout is None:
            return None
        return [layout], []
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


def _build(
    random: np.random.Generator, layouts: list[Layout], stairwells: list[Stairwell], body: Body
) -> Storeys | None:
    """Furnish the plans. Return None if a goal is lacking, or a room or a stair is out of reach."""
    furnished = [furnish(random, layout) for layout in layouts]
    categories = {thing.category for things in furnished for thing in things}
    if not categories.issuperset(GOAL_TABLE):
        return None
    house = Storeys([], [], stairwells)
    rooms_so_far = 0
    for level, layout in enumerate(layouts):
        lifted = [thing.lifted(level * STOREY_HEIGHT, rooms_so_far) for thing in furnished[level]]
        floor = BoxFloor(find_walkable(as_mesh(lifted).triangles, body), layout, rooms_so_far)
        if not floor.reaches_every_room():
            return None
        house.things.extend(lifted)
        house.floors.append(floor)
        rooms_so_far += len(layout.rooms)
    for level, stairwell in enumerate(stairwells):
        for floor, threshold in zip(house.floors[level:], stairwell.thresholds, strict=False):
            if not shapely.contains_xy(floor.roomy, threshold).all():
                return None
        things = build_stairwell(random, stairwell, room=rooms_so_far + level)
        house.things.extend(thing.lifted(level * STOREY_HEIGHT) for thing in things)
    return house
