"""Routes: which way unseen places and likely goals lie, on a map of what the agent has seen.

Like the trail, this is geometry that a small policy is slow to learn. What to make of it, whether
to believe a sighting and when to stop are left to the policy.
"""

import hashlib
import math
from collections.abc import Callable, Mapping
from functools import partial

import msgspec
import numba
import numpy as np

from onav.data.route_search import (
    DIRECTIONS,
    Search,
    approach,
    flood,
    mark_way,
)
from onav.data.sightings import IN_VIEW, MEASURES, Sightings
from onav.data.transforms import Transform
from onav.scenes.furnished.categories import GOALS
from onav.spec.actions import Action
from onav.spec.grid import CELL, COMFORT, SIZE, Point, cell_of, is_clear, stamp, sweep
from onav.spec.grid_search import UNREACHED, bearing_of
from onav.spec.pose import tilt_change, wrap_angle
from onav.spec.projection import Projector, obstacles_among
from onav.spec.protocol import Protocol
from onav.spec.streams import Arrays, DataSpec, Stream
from onav.support.errors import OnavError

_SHOWN = 2
_OF_A_SIGHTING = DIRECTIONS + MEASURES + 7
_OF_THE_WAYS = 3 * DIRECTIONS + 2
_OF_THE_MAP = _OF_THE_WAYS + _SHOWN * _OF_A_SIGHTING
_WIDTH = _OF_THE_MAP + IN_VIEW + 2
_MOST_QUEUED, _MOST_BYTES_KEPT = 1 << 17, 256 << 20


class Routes(Transform):
    """Maps obstacles and sightings of the goal, and gives the way to each as the stream `routes`.

    It reads a `Segmenter`'s stream as `rgb`, and `depth` as small frames of 64 by 48. For each of
    12 directions it says whether a step is clear and how near an unseen place lies that way. For
    the two likeliest sightings it gives the way there, the distance and the evidence.

    Args:
        spec: The streams so far, and the protocol.
        categories: Those of the segmenter.
    """

    remembers = True
    reads = ("rgb", "depth", "gps", "compass", "goal", "previous_action")
    writes: Mapping[str, Stream] = {"routes": Stream("float32", (_WIDTH,), "vector")}

    def __init__(self, spec: DataSpec, *, categories: tuple[str, ...] = GOALS) -> None:
        super().__init__(spec)
        shapes = [spec.streams[name].shape for name in ("rgb", "depth") if name in spec.streams]
        if shapes != [(24, 32, 4), (48, 64, 1)]:
            raise OnavError(
                "Routes needs a Segmenter as encoders.rgb, and SmallFrames of 64 by 48 as "
                "encoders.depth."
            )
        self._kept, self._kept_bytes = dict[bytes, np.ndarray](), 0
        self._classes = {
            row: categories.index(name)
            for row, name in enumerate(spec.categories)
            if name in categories
        }

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        # Mapping costs more than a small policy's update, so later epochs reuse its results.
        digest = hashlib.sha256()
        for name in self.reads:
            digest.update(np.ascontiguousarray(arrays[name]).data)
        if (made := self._kept.get(digest.digest())) is None:
            made = self._stepper(random)(arrays)["routes"]
            if self._kept_bytes < _MOST_BYTES_KEPT:
                self._kept[digest.digest()] = made
                self._kept_bytes += made.nbytes
        return {"routes": made.copy()}

    def _stepper(self, random: np.random.Generator) -> Callable[[Arrays], Arrays]:
        mapper = _Mapper(self.spec.protocol)

        def advance(arrays: Arrays) -> Arrays:
            goal = self._classes.get(int(arrays["goal"][0]), -1)
            depths, routes = arrays["depth"][..., 0] / np.float32(255), []
            marks = np.array(arrays["rgb"])  # Numba would compile again for a read-only array.
            for t, (forward, right) in enumerate(arrays["gps"].tolist()):
                pose, action = (
                    ((forward, right), arrays["compass"].item(t)),
                    arrays["previous_action"].item(t) - 1,
                )
                routes.append(mapper.step(marks[t], depths[t], goal, *pose, action))
            return {"routes": np.array(routes, np.float32)}

        return advance


class _Mapper:
    """One episode's map."""

    def __init__(self, protocol: Protocol) -> None:
        camera = msgspec.structs.replace(protocol.camera, width=64, height=48)
        self._protocol, self._projector = protocol, Projector(camera)
        self._sightings = Sightings(2 / camera.focal_length, (camera.min_depth, camera.max_depth))
        self._clearance = np.full((SIZE, SIZE), COMFORT, np.float32)
        self._felt, self._seen, self._ever_seen = np.zeros((3, SIZE, SIZE), np.bool_)
        self._cost = np.full((SIZE, SIZE), UNREACHED, np.int32)
        self._parent = np.empty(SIZE * SIZE, np.int32)
        self._queue = np.empty((_MOST_QUEUED, 3), np.int32)
        self._blocked_headings: set[float] = set()
        self._margins = (protocol.body.radius + 0.02, protocol.body.radius + 0.06)
        self._last_place, self._tilt, self._steps, self._sweeps = (0.0, 0.0), 0.0, 0, 0

    def step(
        self,
        marks: np.ndarray,
        depth: np.ndarray,
        goal: int,
        here: Point,
        compass: float,
        action: int,
    ) -> np.ndarray:
        """[_WIDTH], about -1 to 1. `action` is the one that led here."""
        protocol = self._protocol
        self._tilt = wrap_angle(self._tilt + tilt_change(action, protocol.tilt_degrees))
        if math.dist(here, self._last_place) >= 0.01:
            self._blocked_headings.clear()
        elif action == Action.MOVE_FORWARD:
            self._feel(here, compass)
        self._last_place, self._steps = here, self._steps + 1
        points = self._projector.points(depth, here, compass, self._tilt)
        stamp(
            self._clearance, points, obstacles_among(points, depth, protocol.body.height), COMFORT
        )
        in_view = np.zeros(IN_VIEW)
        if abs(self._tilt) < 0.01:  # The segmenter knows only level views.
            in_view = self._sightings.add(points, depth, marks, goal, here)
            for seen in (self._seen, self._ever_seen):
                sweep(seen, here, points[len(points) // 2 - 1])
        out, (least, margin) = np.zeros(_WIDTH), self._margins
        maps = (self._felt, self._seen, self._ever_seen)
        search = (self._clearance, self._cost, self._parent, here, compass)
        unseen, queued = flood(maps, search, self._queue, least, margin)
        _describe_ways(out, search, unseen, margin, protocol.forward_step)
        for heading in self._blocked_headings:
            out[DIRECTIONS + round((heading - compass) * DIRECTIONS / math.tau) % DIRECTIONS] = -1
        rows = out[_OF_THE_WAYS:_OF_THE_MAP].reshape(_SHOWN, -1)
        _describe_sightings(rows, search, *self._sightings.likeliest(), margin)
        self._cost.ravel()[self._queue[:queued, 0]] = UNREACHED
        if unseen.max() < 0:  # The goal was overlooked, so everywhere is unseen again.
            self._seen[:], self._sweeps = False, self._sweeps + 1
        progress = (min(self._sweeps, 2) / 2, 2 * self._steps / protocol.max_steps)
        out[_OF_THE_MAP:] = (*np.log1p(in_view) / 3, *progress)
        return out

    def _feel(self, here: Point, compass: float) -> None:
        """A blocked step that the map does not explain shows an obstacle that the camera missed."""
        self._blocked_headings.add(compass)
        is_explained = self._clearance[cell_of(here[0]), cell_of(here[1])] < self._margins[1] + CELL
        if len(self._blocked_headings) > 2 or not is_explained:
            row = cell_of(here[0] + 2 * CELL * math.cos(compass))
            column = cell_of(here[1] - 2 * CELL * math.sin(compass))
            self._felt[row - 1 : row + 2, column - 1 : column + 2] = True


@numba.njit(cache=True, nogil=True)
def _describe_ways(
    out: np.ndarray, search: Search, unseen: np.ndarray, margin: float, stride: float
) -> None:
    """Fills `out` [_OF_THE_WAYS]: the ways to unseen places, and the room for a step each way."""
    (clearance, cost, _, here, compass), nearest = search, UNREACHED
    for end in unseen:
        nearest = min(nearest, cost[end // SIZE, end % SIZE]) if end >= 0 else nearest
    for direction, end in enumerate(unseen):
        if end >= 0:
            mark_way(
                out, search, end, margin, math.exp((nearest - cost[end // SIZE, end % SIZE]) / 150)
            )
        heading = compass + direction * math.tau / DIRECTIONS
        there = (here[0] + stride * math.cos(heading), here[1] - stride * math.sin(heading))
        room = clearance[cell_of(there[0]), cell_of(there[1])]
        out[DIRECTIONS + direction] = is_clear(clearance, here, there, margin) - 0.5
        out[2 * DIRECTIONS + direction] = 3 * (room - margin)
    out[3 * DIRECTIONS] = 1 / (1 + nearest / 300)
    out[3 * DIRECTIONS + 1] = 3 * (clearance[cell_of(here[0]), cell_of(here[1])] - margin)


def _describe_sightings(
    out: np.ndarray, search: Search, measures: np.ndarray, targets: np.ndarray, margin: float
) -> None:
    """Fills the rows of `out` [_SHOWN, _OF_A_SIGHTING], the best first."""
    (_, cost, _, here, compass), ranked = search, []
    for number, confidence in enumerate(measures[:, 0].tolist()):
        end, gap = approach(cost, targets[number])
        if end >= 0:  # Of two that are about as likely, the nearer is better.
            rank = cost.item(end) / 10_000 + gap / 10 - confidence
            ranked.append((rank, number, end, gap))
    for row, (_, number, end, gap) in zip(out, sorted(ranked), strict=False):
        nearest = min(targets[number, :, :2].tolist(), key=partial(math.dist, here))
        metres, bearing = math.dist(here, nearest), bearing_of(tuple(nearest), here, compass)
        mark_way(row, search, end, margin, measures[number, 0])
        row[DIRECTIONS:] = (
            *(2 * measures[number]),
            *(1 / (1 + cost.item(end) / 300), 1 / (1 + cost.item(end) / 50), min(gap, 1.5)),
            *(1 / (0.5 + metres), min(2, max(0, 5 * (1.05 - metres)))),
            *(math.cos(bearing), math.sin(bearing)),
        )
