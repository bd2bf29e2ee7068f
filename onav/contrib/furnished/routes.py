"""Routes: which way unseen places and likely goals lie, on a map of what the agent has seen.

Like the trail, this is geometry that a small policy is slow to learn. Which way to take and when to
stop are left to the policy.
"""

import hashlib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import msgspec
import numba
import numpy as np

from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.route_search import (
    DIRECTIONS,
    Search,
    approach,
    flood,
    mark_way,
)
from onav.contrib.furnished.sightings import IN_VIEW, Sightings
from onav.data.transforms import Transform
from onav.mapping.grid import CELL, COMFORT, SIZE, Point, cell_of, is_clear, stamp, sweep
from onav.mapping.grid_search import UNREACHED, bearing_of
from onav.mapping.projection import Projector, obstacles_among
from onav.spec.actions import Action
from onav.spec.data_spec import DataSpec
from onav.spec.goal_names import GoalNames, goal_key
from onav.spec.pose import tilt_change, wrap_angle
from onav.spec.protocol import Protocol
from onav.spec.streams import Arrays, Stream
from onav.support.errors import OnavError
from onav.support.settings import NonNegative

_PER_DIRECTION, _ABOUT_THE_SIGHTING = 6, 6
_TO_UNSEEN, _CLEAR, _ROOM, REPEATS, _TO_SIGHTING, _STRAIGHT_TO_SIGHTING = range(_PER_DIRECTION)
PROSPECTS = (_ABOUT_THE_SIGHTING, 2, IN_VIEW, 1, 1)
"""Widths: the sighting, the surroundings, the view, and the time in place and at the goal."""
_ARRIVED, _CLOSE = 0.85, 1.5
_LOYALTY = 0.12
"""The lead that another sighting needs. A closer look often weakens the one that is pursued."""
_SEARCHING, _PER_SWEEP = 0.8, 0.2
"""The bar reaches 0 at this share of the step limit, and drops by this part once all is seen."""
_TURNS = np.arange(DIRECTIONS) * math.tau / DIRECTIONS
_MOST_QUEUED, _MOST_BYTES_KEPT = 1 << 17, 256 << 20


class Routes(Transform):
    """Maps obstacles and sightings of the goal, and gives the way to each.

    It reads a `Segmenter`'s stream as `rgb`, and `depth` as small frames of 64 by 48. The stream
    `routes` has a row for each of 12 directions, leftward from straight ahead: how near an unseen
    place lies that way, whether a step is clear or was tried before, and whether it leads to the
    best sighting. `prospects` says how far away that is, and how much of it is in view.

    Args:
        spec: The streams so far, and the protocol.
        categories: Those of the segmenter.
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
        self._kept, self._kept_bytes = dict[bytes, Arrays](), 0
        classes = GoalNames(categories)
        self._classes = {
            row: position
            for row, name in enumerate(spec.categories)
            if (position := classes.row(name)) is not None
        }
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
        if (made := self._kept.get(digest.digest())) is None:
            made = self._stepper(random)(arrays)
            if self._kept_bytes < _MOST_BYTES_KEPT:
                self._kept[digest.digest()] = made
                self._kept_bytes += sum(each.nbytes for each in made.values())
        return {name: each.copy() for name, each in made.items()}

    def _stepper(self, random: np.random.Generator) -> Callable[[Arrays], Arrays]:
        mapper = _Mapper(self.spec.protocol, self._patience)

        def advance(arrays: Arrays) -> Arrays:
            goal = self._classes.get(int(arrays["goal"][0]), -1)
            depths, steps = arrays["depth"][..., 0] / np.float32(255), []
            marks = np.array(arrays["rgb"])  # Numba would compile again for a read-only array.
            for t, (forward, right) in enumerate(arrays["gps"].tolist()):
                pose, action = (
                    ((forward, right), arrays["compass"].item(t)),
                    arrays["previous_action"].item(t) - 1,
                )
                steps.append(mapper.step(marks[t], depths[t], goal, *pose, action))
            routes, prospects = (np.array(each, np.float32) for each in zip(*steps, strict=True))
            return {"routes": routes, "prospects": prospects}

        return advance


class _Mapper:
    """One episode's map."""

    def __init__(self, protocol: Protocol, patience: float) -> None:
        camera = msgspec.structs.replace(protocol.camera, width=64, height=48)
        self._protocol, self._projector, self._patience = protocol, Projector(camera), patience
        self._sightings = Sightings(2 / camera.focal_length, (camera.min_depth, camera.max_depth))
        self._clearance = np.full((SIZE, SIZE), COMFORT, np.float32)
        self._felt, self._seen, self._ever_seen = np.zeros((3, SIZE, SIZE), np.bool_)
        self._cost = np.full((SIZE, SIZE), UNREACHED, np.int32)
        self._parent = np.empty(SIZE * SIZE, np.int32)
        self._queue = np.empty((_MOST_QUEUED, 3), np.int32)
        self._tried: dict[tuple[int, int], list[float]] = defaultdict(list)
        """From each cell, the heading of every step."""
        self._blocked_headings: set[float] = set()
        self._margins = (protocol.body.radius + 0.02, protocol.body.radius + 0.06)
        self._last_place, self._tilt = (0.0, 0.0), 0.0
        self._steps = self._steps_here = self._steps_at_sighting = self._sweeps = 0
        self._pursued: Point = (math.inf, math.inf)

    def step(
        self,
        marks: np.ndarray,
        depth: np.ndarray,
        goal: int,
        here: Point,
        compass: float,
        action: int,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The routes and the prospects, about -1 to 2. `action` is the one that led here."""
        self._follow(here, compass, action)
        in_view = self._look(marks, depth, goal, here, compass)
        routes, (least, margin) = np.zeros((_PER_DIRECTION, DIRECTIONS)), self._margins
        maps = (self._felt, self._seen, self._ever_seen)
        search = (self._clearance, self._cost, self._parent, here, compass)
        unseen, queued = flood(maps, search, self._queue, least, margin)
        around = _describe_ways(routes, search, unseen, margin, self._protocol.forward_step)
        for heading in self._blocked_headings:
            routes[_CLEAR, _direction(heading - compass)] = -1
        for heading in self._tried.get(_cells(here), ()):
            routes[REPEATS, _direction(heading - compass)] += 0.5
        sighting, metres = self._describe_sighting(routes, search)
        self._cost.ravel()[self._queue[:queued, 0]] = UNREACHED
        if unseen.max() < 0:  # The goal was overlooked, so everywhere is unseen again.
            self._seen[:], self._sweeps = False, self._sweeps + 1
        in_view = np.log1p(in_view) / 3 * (metres < _CLOSE)  # Or else it is some other thing.
        self._steps_at_sighting += metres < _ARRIVED
        hesitation = max(0, self._steps_here / DIRECTIONS - 0.5)
        lingering = max(0, self._steps_at_sighting / DIRECTIONS - 0.5) * (metres < _ARRIVED)
        return routes.T, np.concatenate([sighting, around, in_view, [hesitation, lingering]])

    def _describe_sighting(self, out: np.ndarray, search: Search) -> tuple[np.ndarray, float]:
        """Fills the best one's rows of `out`. Returns [_ABOUT_THE_SIGHTING], and its distance.

        That is inf unless the walk is short too, since a wall may be between.
        """
        (_, cost, _, here, compass), ranked = search, []
        strengths, targets = self._sightings.likeliest()
        for number in np.flatnonzero(strengths > self._bar()):
            end, gap = approach(cost, targets[number])
            nearest = min(targets[number, :, :2].tolist(), key=partial(math.dist, here))
            if end >= 0:  # Of two that are about as likely, the nearer is better.
                rank = cost.item(end) / 10_000 + gap / 10 - strengths[number]
                rank -= _LOYALTY * (math.dist(nearest, self._pursued) < _CLOSE)
                ranked.append((rank, tuple(nearest), end, gap))
        if not ranked:
            return np.zeros(_ABOUT_THE_SIGHTING), math.inf
        _, self._pursued, end, gap = min(ranked)
        mark_way(out[_TO_SIGHTING], search, end, self._margins[1], 1.0)
        out[_STRAIGHT_TO_SIGHTING] = np.cos(bearing_of(self._pursued, here, compass) - _TURNS) / 2
        walk, metres = cost.item(end), math.dist(here, self._pursued)
        on_foot = (1 / (1 + walk / 300), 1 / (1 + walk / 50), min(gap, 1.5))
        straight = (1 / (0.5 + metres), min(2, max(0, 5 * (1.05 - metres))))
        return np.array([1, *on_foot, *straight]), metres if walk < 300 else math.inf

    def _bar(self) -> float:
        """The strength that a sighting needs. The longer a search, the less it can hope for."""
        spent = self._steps / (_SEARCHING * self._protocol.max_steps) + _PER_SWEEP * self._sweeps
        return self._patience * (1 - spent)

    def _follow(self, here: Point, compass: float, action: int) -> None:
        self._tilt = wrap_angle(self._tilt + tilt_change(action, self._protocol.tilt_degrees))
        self._steps, self._steps_here = self._steps + 1, self._steps_here + 1
        if action == Action.MOVE_FORWARD:
            self._tried[_cells(self._last_place)].append(compass)
        if math.dist(here, self._last_place) >= 0.01:
            self._blocked_headings.clear()
            self._steps_here = 0
        elif action == Action.MOVE_FORWARD:
            self._feel(here, compass)
        self._last_place = here

    def _look(
        self, marks: np.ndarray, depth: np.ndarray, goal: int, here: Point, compass: float
    ) -> np.ndarray:
        """Maps a frame. Returns how much of the goal it shows at each range, [IN_VIEW]."""
        points = self._projector.points(depth, here, compass, self._tilt)
        solid = obstacles_among(points, depth, self._protocol.body.height)
        stamp(self._clearance, points, solid, COMFORT)
        if abs(self._tilt) >= 0.01:  # The segmenter knows only level views.
            return np.zeros(IN_VIEW)
        for seen in (self._seen, self._ever_seen):
            sweep(seen, here, points[len(points) // 2 - 1])
        return self._sightings.add(points, depth, marks, goal, here)

    def _feel(self, here: Point, compass: float) -> None:
        """A blocked step that the map does not explain shows an obstacle that the camera missed."""
        self._blocked_headings.add(compass)
        is_explained = self._clearance[cell_of(here[0]), cell_of(here[1])] < self._margins[1] + CELL
        if len(self._blocked_headings) > 2 or not is_explained:
            row = cell_of(here[0] + 2 * CELL * math.cos(compass))
            column = cell_of(here[1] - 2 * CELL * math.sin(compass))
            self._felt[row - 1 : row + 2, column - 1 : column + 2] = True


def _cells(place: Point) -> tuple[int, int]:
    return cell_of(place[0]), cell_of(place[1])


def _direction(turn: float) -> int:
    return round(turn * DIRECTIONS / math.tau) % DIRECTIONS


@numba.njit(cache=True, nogil=True)
def _describe_ways(
    out: np.ndarray, search: Search, unseen: np.ndarray, margin: float, stride: float
) -> tuple[float, float]:
    """Fills rows of `out`. Returns how near an unseen place lies, and the room around the agent."""
    (clearance, cost, _, here, compass), nearest = search, UNREACHED
    for end in unseen:
        nearest = min(nearest, cost[end // SIZE, end % SIZE]) if end >= 0 else nearest
    for direction, end in enumerate(unseen):
        if end >= 0:
            nearness = math.exp((nearest - cost[end // SIZE, end % SIZE]) / 150)
            mark_way(out[_TO_UNSEEN], search, end, margin, nearness)
        heading = compass + direction * math.tau / DIRECTIONS
        there = (here[0] + stride * math.cos(heading), here[1] - stride * math.sin(heading))
        out[_CLEAR, direction] = is_clear(clearance, here, there, margin) - 0.5
        out[_ROOM, direction] = 3 * (clearance[cell_of(there[0]), cell_of(there[1])] - margin)
    return 1 / (1 + nearest / 300), 3 * (clearance[cell_of(here[0]), cell_of(here[1])] - margin)
