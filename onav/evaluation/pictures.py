"""Episodes seen from above, floor by floor."""

from bisect import bisect
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import Any

import msgspec
import numpy as np
from PIL import Image

from onav.evaluation.floors import (
    FLOOR_GREY,
    WALL_GREY,
    as_plan,
    borders_of,
    crossings,
    draw_plan,
    floor_heights,
)
from onav.formats.evaluation import Floor, Plan, Prediction, Trace, actions_as_text
from onav.mapping.ground import Navmesh, is_level, straight_walk
from onav.sim.environment import Environment
from onav.sim.simulator import PLAN_CELL, Simulator
from onav.spec.episode import Episode, Goal
from onav.spec.pose import Vector, rotate
from onav.support.errors import OnavError

_IN_SIGHT = 2.5
"""An object's view points lie within so many metres of its centre, seen from above."""
_UNDERFOOT = 0.5
"""A navmesh may lie so many metres above the centre of an object that stands on its floor."""
_OUT_OF_REACH = 2.0
"""A goal so many metres above or below a floor is on another, to which no stairs may lead."""


@dataclass(frozen=True)
class House:
    """The floors that can be reached from an episode's start, lowest first."""

    heights: list[float]
    keys: list[str]
    plans: list[Plan]
    ground: np.ndarray | None = None
    """A house that is not level has the triangles of its ground here."""

    def floor_at(self, height: float) -> int:
        return bisect(borders_of(self.heights), height)

    def with_stairs(self, corners: Sequence[Vector]) -> list[Vector]:
        """Add to the corners of a shortest path the points at which it changes floor."""
        line = list(corners[:1])
        for start, end in pairwise(corners):
            if self.ground is not None and self.floor_at(start[1]) != self.floor_at(end[1]):
                walk = [start, *straight_walk(self.ground, start, end), end]
                for here, there in pairwise(walk):
                    if self.floor_at(here[1]) != self.floor_at(there[1]):
                        line += [here, there]
            line.append(end)
        return line

    def stretches_on(self, floor: int, line: Sequence[Vector]) -> list[list[Vector]]:
        """Return the parts of a line that are on one floor. It is cut halfway up the stairs."""
        borders = borders_of(self.heights)
        points = list(line[:1])
        for start, end in pairwise(line):
            if self.floor_at(start[1]) != self.floor_at(end[1]):
                cuts = crossings(np.array(start), np.array(end), borders)
                points += [tuple(cut.tolist()) for cut in cuts]
            points.append(end)
        stretches = []
        # The first point comes twice, so that a line of one point has a segment too.
        for on_floor, group in groupby(pairwise([*line[:1], *points]), self._floor_of_segment):
            if on_floor == floor:
                starts, ends = zip(*group, strict=True)
                stretches.append([starts[0], *ends])
        return stretches

    def _floor_of_segment(self, segment: tuple[Vector, Vector]) -> int:
        start, end = segment
        return self.floor_at((start[1] + end[1]) / 2)

    def goals_on(self, floor: int, goal: Goal) -> list[Vector]:
        on_floor = []
        for position in goal.positions:
            height = _height_of_ground(position, goal.view_points)
            if self.floor_at(height) == floor and abs(height - self.heights[floor]) < _OUT_OF_REACH:
                on_floor.append(position)
        return on_floor


def _height_of_ground(position: Vector, view_points: np.ndarray) -> float:
    """Return the height from which an object is seen. Its own would put a high one upstairs."""
    offsets = np.reshape(view_points, (-1, 3)) - position
    is_near = np.hypot(offsets[:, 0], offsets[:, 2]) < _IN_SIGHT
    rises = offsets[is_near & (offsets[:, 1] < _UNDERFOOT), 1]
    if not len(rises):
        return position[1]
    return position[1] + float(rises.max())


class FloorPlans:
    """A scene's navigable area, drawn once for each floor that episodes can reach."""

    def __init__(self, simulator: Simulator, scene: str) -> None:
        self._simulator = simulator
        self._scene = scene
        self._navmesh = Navmesh(simulator.navmesh_triangles())
        self._with_stairs: dict[int, House | None] = {}
        self.drawn: dict[str, Plan] = {}

    def house_of(self, episode: Episode) -> House:
        island = self._navmesh.island_under(np.array(episode.start.position))
        if island not in self._with_stairs:
            self._with_stairs[island] = self._draw_with_stairs(island)
        return self._with_stairs[island] or self._draw_flat(episode.start.position[1])

    def _draw_with_stairs(self, island: int) -> House | None:
        """Draw each floor of an island, or return None if it is level."""
        ground = self._navmesh.triangles_of([island])
        if is_level(ground):
            return None
        heights = floor_heights(ground)
        floors = range(len(heights))
        keys = [f"{self._scene}, island {island}, floor {floor + 1}" for floor in floors]
        plans = [draw_plan(self._navmesh.triangles, ground, heights, floor) for floor in floors]
        self.drawn.update(zip(keys, plans, strict=True))
        return House(heights, keys, plans, ground)

    def _draw_flat(self, start_height: float) -> House:
        height = round(2 * start_height) / 2
        key = f"{self._scene} at {height:g} m"
        if key not in self.drawn:
            navigable, origin = self._simulator.floor_plan(height)
            greys = np.where(navigable, FLOOR_GREY, WALL_GREY).astype(np.uint8)
            self.drawn[key] = as_plan(Image.fromarray(greys), origin, PLAN_CELL)
        return House([start_height], [key], [self.drawn[key]])


def from_above(positions: Iterable[Vector]) -> list[tuple[float, float]]:
    """Return (x, z) to the centimetre, without the points that repeat the one before."""
    points = [(round(x, 2), round(z, 2)) for x, _, z in positions]
    return [point for point, _ in groupby(points)]


def require_same_path(played: Environment, trace: Trace) -> None:
    """Refuse a replay of stored actions that has left the stored path."""
    if from_above(pose.position for pose in played.poses) != trace.path:
        raise OnavError(
            f"The actions of {played.episode.scene}/{played.episode.episode_id} now lead "
            "elsewhere. Use the scenes and the simulator's version that were evaluated."
        )


def prediction_of(played: Environment, house: House, waypoints: np.ndarray) -> Prediction:
    """Return the waypoints [K, 3] that the last action began to follow, as seen from above."""
    pose = played.poses[-2]
    places = [pose.position]
    for ahead, left, _ in waypoints.tolist():
        x, y, z = np.add(pose.position, rotate(pose.rotation, (-left, 0, -ahead))).tolist()
        places.append((x, y, z))
    floor = house.floor_at(pose.position[1]) + 1
    return Prediction(len(played.actions) - 1, floor, from_above(places))


def trace_of(
    played: Environment,
    house: House,
    shortest: list[Vector],
    video: str | None,
    predicted: list[Prediction],
) -> Trace:
    path = [pose.position for pose in played.poses]
    goal = played.episode.goal
    first = house.floor_at(path[0][1])
    last = house.floor_at(path[-1][1])
    best_way = house.with_stairs(shortest)
    floors = []
    for floor, key in enumerate(house.keys):
        walked = list(map(from_above, house.stretches_on(floor, path)))
        best = list(map(from_above, house.stretches_on(floor, best_way)))
        if walked or best:
            goals = from_above(house.goals_on(floor, goal))
            floors.append(Floor(floor + 1, key, walked, goals, best, floor == first, floor == last))
    actions: dict[str, Any] = {}
    if played.simulator.protocol.velocity_control:
        actions["velocities"] = [velocity[:4] for velocity in played.actions]
    else:
        actions["actions"] = actions_as_text(played.actions)
    return Trace(
        plan=house.keys[first],
        path=from_above(path),
        goals=from_above(house.goals_on(first, goal)),
        shortest=from_above(shortest),
        **actions,
        predicted=predicted or msgspec.UNSET,
        video=video or msgspec.UNSET,
        floors=floors if len(floors) > 1 else msgspec.UNSET,
    )
