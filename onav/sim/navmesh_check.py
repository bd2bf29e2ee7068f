"""Finding episodes that were made for another navmesh. They would otherwise just fail."""

import math
import statistics
from collections.abc import Iterable

import msgspec
import numpy as np

from onav.sim.scene_files import IF_ON_ITS_SIDE
from onav.sim.simulator import Simulator
from onav.spec.episode import Episode
from onav.support.errors import log

_TOLERANCE = 0.095
"""A view point that is 0.1 m off, as one voxel of a navmesh can be, is out of reach."""
_SLIGHT = 0.15
_BEYOND_ANY_BODY = 0.5
_NEARLY = 0.95
USUAL_SHARE = 0.2
"""Real splits have some that are off even their own navmesh."""
_MOST_VIEW_POINTS = 200


class Offsets(msgspec.Struct, frozen=True):
    """The metres from the navmesh to an episode's start, and to its goal's median view point."""

    start: float
    view_points: float


class OffNavmesh(msgspec.Struct, frozen=True):
    """The number of episodes that are off the navmesh, with their median offsets."""

    episodes: int
    start: float
    view_points: float

    def __str__(self) -> str:
        offsets = {"starts": self.start, "view points": self.view_points}
        return " and ".join(f"{what} by {m:.2f} m" for what, m in offsets.items() if m >= 0.005)


class NavmeshCheck:
    """A check of episodes against the navmesh of the scene that is loaded now."""

    def __init__(self, simulator: Simulator) -> None:
        self._simulator = simulator
        self._by_goal: dict[str, float] = {}
        self._nearest: dict[str, float] = {}

    def offsets(self, episode: Episode) -> Offsets | None:
        """Return how far the episode is off the navmesh, or None if it fits."""
        measure = self._simulator.navmesh_offsets
        goal = episode.goal
        if goal.digest not in self._by_goal and len(goal.view_points) and not goal.is_inserted:
            stride = math.ceil(len(goal.view_points) / _MOST_VIEW_POINTS)
            self._by_goal[goal.digest] = float(np.median(measure(goal.view_points[::stride])))
        start = float(measure(np.array([episode.start.position]))[0])
        view_points = self._by_goal.get(goal.digest, 0.0)
        if goal.is_point and view_points < self._simulator.protocol.success_distance / 2:
            view_points = 0.0  # It is well within reach all the same.
        if max(start, view_points) < _TOLERANCE:
            return None
        return Offsets(round(start, 3), round(view_points, 3))

    def is_hopeless(self, episode: Episode, offsets: Offsets) -> bool:
        """Return True if it starts far from the navmesh, or no view point is within reach of it."""
        if offsets.start > _BEYOND_ANY_BODY:
            return True
        goal = episode.goal
        reach = _NEARLY * self._simulator.protocol.success_distance
        if offsets.view_points < reach:
            return False
        if goal.digest not in self._nearest:
            distances = self._simulator.navmesh_offsets(goal.view_points)
            self._nearest[goal.digest] = float(distances.min())
        return self._nearest[goal.digest] >= reach


def count_off_navmesh(episodes: Iterable[Offsets | None]) -> OffNavmesh | None:
    off = [offsets for offsets in episodes if offsets]
    if not off:
        return None
    start = statistics.median(each.start for each in off)
    view_points = statistics.median(each.view_points for each in off)
    return OffNavmesh(len(off), round(start, 3), round(view_points, 3))


def warn_off_navmesh(stored: object, total: int, most_succeed: bool = False) -> None:
    """Report `stored`, which is an OffNavmesh as a result's file holds it, or None."""
    if stored is None:
        return
    off = msgspec.convert(stored, OffNavmesh)
    offset = max(off.start, off.view_points)
    if off.episodes <= USUAL_SHARE * total or (most_succeed and offset < _SLIGHT):
        log.info(f"{off.episodes:,} of {total:,} episodes are off the navmesh: {off}.")
        return
    log.warning(
        f"{off.episodes:,} OF {total:,} EPISODES ARE OFF THE NAVMESH: {off}. {likely_cause(off)}"
    )


def likely_cause(off: OffNavmesh) -> str:
    if max(off.start, off.view_points) > _BEYOND_ANY_BODY:
        return (
            "The likely cause is a mesh on its side, or other scenes of the same name. "
            + IF_ON_ITS_SIDE
        )
    return (
        "They were made for another body or navmesh than the protocol's, or for another version of "
        "the scenes. Try the benchmark's protocol, or one with `navmesh: shipped`."
    )
