"""Routes: which way unseen places and likely goals lie, on a map of what the agent has seen.

Like the trail, this is geometry that a small policy is slow to learn. Which way to take and when to
stop are left to the policy.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.route_search import DIRECTIONS, approach, direction_of, flood, mark_way
from onav.contrib.furnished.sightings import IN_VIEW, Sightings
from onav.data.transforms import Transform
from onav.mapping import evidence, terrain
from onav.mapping.grid import CELL, Point, ahead, bearing_of, cell_of
from onav.mapping.occupancy import OccupancyMap
from onav.mapping.projection import Projector, obstacles_among
from onav.mapping.search import NO_STEP, UNREACHED, Gait, Search
from onav.spec.actions import Action
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import GoalNames, goal_key
from onav.spec.pose import tilt_change, wrap_angle
from onav.spec.protocol import Protocol
from onav.spec.streams import Arrays, Stream
from onav.support.compiling import compiled
from onav.support.errors import OnavError
from onav.support.settings import NonNegative

_PER_DIRECTION = 6
_TO_UNSEEN, _CLEAR, _ROOM, REPEATS, _TO_SIGHTING, _STRAIGHT_TO_SIGHTING = range(_PER_DIRECTION)
_ABOUT_THE_SIGHTING = 6
PROSPECTS = (_ABOUT_THE_SIGHTING, 2, IN_VIEW, 1, 1)
"""So many values describe the sighting, the surroundings, the view, hesitation and lingering."""
_MAP_CELLS = 640
_LEAST_MARGIN = 0.02
_USUAL_MARGIN = 0.06
_ARRIVED = 0.85
_CLOSE = 1.5
_SHORT_WALK = 300
_LOYALTY = 0.12
"""Another sighting needs this lead, since a closer look often weakens the one that is pursued."""
_SEARCHING = 0.8
"""The bar for sightings reaches 0 at this share of the step limit."""
_PER_SWEEP = 0.2
"""The bar also drops by this part of itself whenever every place has been seen."""
_TURNS = np.arange(DIRECTIONS) * math.tau / DIRECTIONS
_MOST_BYTES_KEPT = 256 * 2**20


class Routes(Transform):
    """Maps obstacles and sightings of the goal, and gives the way to each.

    It reads a `Segmenter`'s stream as `rgb`, and `depth` as small frames of 64 by 48. The stream
    `routes` has a row for each of 12 directions, leftward from straight ahead: how near an unseen
    place lies that way, whether a step is clear or was tried before, and whether it leads to the
    best sighting. `prospects` says how far away that is, and how much of it is in view.

    Args:
        spec: The streams so far, and the protocol.
        categories: The categories of the segmenter, in its order.
        patience: The strength that a sighting needs at first, where a plain one has about 1. This
            bar falls as the search goes on, so a doubtful sighting waits until no better is found.
    """

    remembers = True
    reads = ("rgb", "depth", "gps", "compass", "goal", "previous_action")
    writes: Mapping[str, Stream] = {
        "routes": Stream("float32", (DIRECTIONS, _PER_DIRECTION), "vector"),
        "prospects": Stream("float32", (sum(PROSPECTS),), "vector"),
    }

    def __init__(
        self, spec: DataSpec, *, categories: tuple[str, ...] = GOALS, patience: NonNegative = 1.0
    ) -> None:
        super().__init__(spec)
        shapes = [spec.streams[name].shape for name in ("rgb", "depth") if name in spec.streams]
        if shapes != [(24, 32, 4), (48, 64, 1)]:
            raise OnavError(
                "Routes needs a Segmenter as encoders.rgb, and SmallFrames of 64 by 48 as "
                "encoders.depth."
            )
        self._patience = patience
        self._kept: dict[bytes, Arrays] = {}
        self._kept_bytes = 0
        classes = GoalNames(categories)
        self._classes = {row: classes.row(name) for row, name in enumerate(spec.categories)}
        self._segmented = spec.encoders.get("rgb", {}).get("categories", categories)
        self._pairs = list(zip(categories, self._segmented, strict=False))
        self.goals_in_sight = tuple(
            name for name, segmented in self._pairs if goal_key(name) == goal_key(segmented)
        )

    def check_for_training(self) -> None:
        for name, segmented in self._pairs:
            if goal_key(name) != goal_key(segmented):
                raise OnavError(
                    f"Routes would take the segmenter's {segmented} for {name}. Give it the "
                    f"segmenter's `categories`: [{', '.join(self._segmented)}]."
                )

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        # Mapping costs more than a small policy's update, so later epochs reuse its results.
        digest = hashlib.sha256()
        for name in self.reads:
            digest.update(np.ascontiguousarray(arrays[name]).data)
        made = self._kept.get(digest.digest())
        if made is None:
            made = self.stepper_for_episode(random)(arrays)
            if self._kept_bytes < _MOST_BYTES_KEPT:
                self._kept[digest.digest()] = made
                self._kept_bytes += sum(each.nbytes for each in made.values())
        return {name: each.copy() for name, each in made.items()}

    def stepper_for_episode(self, random: np.random.Generator) -> Callable[[Arrays], Arrays]:
        planner = _Planner(self.spec.protocol, self._patience)

        def advance(arrays: Arrays) -> Arrays:
            goal = self._classes.get(int(arrays["goal"][0]))
            if goal is None:
                goal = -1  # The segmenter gives no pixel this class.
            depths = arrays["depth"][..., 0] / np.float32(255)
            marks = np.array(arrays["rgb"])  # Numba would compile again for a read-only array.
            routes = np.empty((len(marks), DIRECTIONS, _PER_DIRECTION), np.float32)
            prospects = np.empty((len(marks), sum(PROSPECTS)), np.float32)
            for t, (forward, right) in enumerate(arrays["gps"].tolist()):
                action = arrays["previous_action"].item(t) - 1
                planner.follow(action, (forward, right), arrays["compass"].item(t))
                in_view = planner.look(depths[t], marks[t], goal)
                routes[t], prospects[t] = planner.describe(in_view)
            return {"routes": routes, "prospects": prospects}

        return advance


class _Way(NamedTuple):
    """A way to a sighting. The least of several is the best."""

    rank: float
    target: Point
    end: int
    """This is the search's step at which to stop."""
    gap: float
    """That step is so many metres from the sighting."""


class _Planner:
    """One episode's map and sightings. Each step calls `follow`, `look` and `describe`."""

    def __init__(self, protocol: Protocol, patience: float) -> None:
        camera = msgspec.structs.replace(protocol.camera, width=64, height=48)
        radius = protocol.body.radius
        self._protocol = protocol
        self._patience = patience
        self._projector = Projector(camera)
        self._gait = Gait(None, radius + _LEAST_MARGIN, preferred_margin=radius + _USUAL_MARGIN)
        self._map = OccupancyMap.flat(_MAP_CELLS)
        self._sightings = Sightings(self._map.grid, camera)
        self._here: Point = (0.0, 0.0)
        self._compass = 0.0
        self._tilt = 0.0
        self._tried: dict[tuple[int, int], list[float]] = defaultdict(list)
        """For each cell, this lists the heading of every step forward from it."""
        self._blocked_headings: set[float] = set()
        self._pursued: Point = (math.inf, math.inf)
        self._steps = 0
        self._steps_here = 0
        self._steps_at_sighting = 0
        self._sweeps = 0

    def follow(self, action: int, here: Point, compass: float) -> None:
        """Take in the last action, and the pose to which it led."""
        before = self._here
        self._here = here
        self._compass = compass
        self._tilt = wrap_angle(self._tilt + tilt_change(action, self._protocol.tilt_degrees))
        self._steps += 1
        self._steps_here += 1
        if action == Action.MOVE_FORWARD:
            self._tried[cell_of(self._map.grid, *before)].append(compass)
        if math.dist(here, before) >= 0.01:
            self._blocked_headings.clear()
            self._steps_here = 0
        elif action == Action.MOVE_FORWARD:
            self._feel()

    def _feel(self) -> None:
        """Map an obstacle that the camera missed, unless the map explains the blocked step."""
        self._blocked_headings.add(self._compass)
        clearance = self._map.around((*self._here, 0.0), 0)["clearance"]
        is_explained = (clearance < self._gait.preferred_margin + CELL).all()
        if len(self._blocked_headings) > 2 or not is_explained:
            obstacle = ahead(self._here, self._compass, 2 * CELL)
            self._map.around((*obstacle, 0.0), 1)["is_dear"] = True

    def look(self, depth: np.ndarray, marks: np.ndarray, goal: int) -> np.ndarray:
        """Map a frame. Return how much of the goal it shows within each range, [IN_VIEW]."""
        points = self._projector.points(depth, self._here, self._compass, self._tilt)
        is_obstacle = obstacles_among(points[..., 2], depth, self._protocol.body.height)
        evidence.add_level_obstacles(self._map.grid, points, is_obstacle)
        if abs(self._tilt) >= 0.01:  # The segmenter knows only level views.
            return np.zeros(IN_VIEW)
        self._map.add_sight((*self._here, 0.0), points, depth)
        return self._sightings.add(points, depth, marks, goal, self._here)

    def describe(self, in_view: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the routes and the prospects. Their values lie between about -1 and 2."""
        search = self._map.search((*self._here, 0.0), self._gait)
        unseen = flood(search, self._compass)
        routes = np.zeros((_PER_DIRECTION, DIRECTIONS))
        stride = self._protocol.forward_step
        surroundings = _describe_surroundings(routes, search, self._compass, unseen, stride)
        for heading in self._blocked_headings:
            routes[_CLEAR, direction_of(heading - self._compass)] = -1
        for heading in self._tried.get(cell_of(self._map.grid, *self._here), ()):
            routes[REPEATS, direction_of(heading - self._compass)] += 0.5
        sighting, metres = self._describe_sighting(routes, search)
        if unseen.max() == NO_STEP:  # The goal was overlooked, so everywhere is unseen again.
            self._map.forget_sight()
            self._sweeps += 1

        view = np.zeros(IN_VIEW)
        if metres < _CLOSE:  # Otherwise what is in view is some other thing.
            view = np.log1p(in_view) / 3
        lingering = 0.0
        if metres < _ARRIVED:
            self._steps_at_sighting += 1
            lingering = _impatience(self._steps_at_sighting)
        waiting = (_impatience(self._steps_here), lingering)
        return routes.T, np.concatenate([sighting, surroundings, view, waiting])

    def _describe_sighting(self, routes: np.ndarray, search: Search) -> tuple[np.ndarray, float]:
        """Fill the best sighting's rows of `routes`. Return its prospects and its distance.

        The distance is inf unless the walk is short too, since a wall may be between.
        """
        ways = self._ways_to_sightings(search)
        if not ways:
            return np.zeros(_ABOUT_THE_SIGHTING), math.inf
        way = min(ways)
        self._pursued = way.target
        mark_way(routes[_TO_SIGHTING], search, self._compass, way.end, 1.0)
        bearing = bearing_of(way.target, self._here, self._compass)
        routes[_STRAIGHT_TO_SIGHTING] = np.cos(bearing - _TURNS) / 2
        walk = search.queue.steps["cost"].item(way.end)
        metres = math.dist(self._here, way.target)
        on_foot = (1 / (1 + walk / 300), 1 / (1 + walk / 50), min(way.gap, 1.5))
        straight = (1 / (0.5 + metres), min(2, max(0, 5 * (1.05 - metres))))
        prospects = np.array([1, *on_foot, *straight])
        if walk >= _SHORT_WALK:
            return prospects, math.inf
        return prospects, metres

    def _ways_to_sightings(self, search: Search) -> list[_Way]:
        """Return a way to each sighting that is strong enough and can be reached."""
        # The longer a search has gone on, the less it can hope for.
        spent = self._steps / (_SEARCHING * self._protocol.max_steps) + _PER_SWEEP * self._sweeps
        bar = self._patience * (1 - spent)
        ways = []
        for strength, targets in self._sightings.likeliest():
            if strength <= bar:
                continue
            end, gap = approach(search, targets)
            if end == NO_STEP:
                continue
            nearest = min(targets[:, :2].tolist(), key=partial(math.dist, self._here))
            # Of two that are about as likely, the nearer is better.
            rank = search.queue.steps["cost"].item(end) / 10_000 + gap / 10 - strength
            if math.dist(nearest, self._pursued) < _CLOSE:
                rank -= _LOYALTY
            ways.append(_Way(rank, tuple(nearest), end, gap))
        return ways


def _impatience(steps: int) -> float:
    """Return a value that grows without a limit once the steps would make half a circle."""
    return max(0, steps / DIRECTIONS - 0.5)


@compiled
def _describe_surroundings(
    routes: np.ndarray, search: Search, compass: float, unseen: np.ndarray, stride: float
) -> tuple[float, float]:
    """Fill the rows of `routes` for unseen places, clear steps and room.

    Return how near the nearest unseen place is, and how much room the agent has.
    """
    grid, queue, here, gait, _, _ = search
    margin = gait.preferred_margin
    nearest = UNREACHED
    for end in unseen:
        if end != NO_STEP:
            nearest = min(nearest, queue.steps[end].cost)
    for direction, end in enumerate(unseen):
        if end != NO_STEP:
            nearness = math.exp((nearest - queue.steps[end].cost) / 150)
            mark_way(routes[_TO_UNSEEN], search, compass, end, nearness)
        there = ahead(here, compass + _TURNS[direction], stride)
        is_blocked = math.isnan(terrain.walk(grid, here, there, gait.climb, margin))
        routes[_CLEAR, direction] = -0.5 if is_blocked else 0.5
        row, column = cell_of(grid, there[0], there[1])
        routes[_ROOM, direction] = 3 * (grid.voxels[row, column, 0].clearance - margin)
    return 1 / (1 + nearest / 300), 3 * (queue.steps[0].room - margin)
