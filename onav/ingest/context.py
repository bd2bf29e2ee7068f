"""What is stored beside frames, so that sensors and losses can later do without the simulator."""

import gzip
import io
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
from numpy.typing import ArrayLike

from onav.mapping.walked_ground import ground_along
from onav.spec.episode import Episode, Goal, GoalObject, GoalView, InsertedObject
from onav.spec.pose import Pose, Vector
from onav.spec.sensors import Frames, State
from onav.support.errors import OnavError
from onav.support.json_files import gunzip

# These are the columns of `Context.steps`.
_POSITION = slice(0, 3)
_ROTATION = slice(3, 7)
_TILT = 7
_GPS = slice(8, 10)
_COMPASS = 10
_DISTANCE = 11
_BLOCKED = 12


class _Goal(msgspec.Struct, omit_defaults=True):
    category: str
    view_points: list[list[float]]
    objects: tuple[GoalObject, ...]
    is_inserted: bool
    details: Any
    is_point: bool = False
    told: str | None = None
    text: str | None = None
    view: GoalView | None = None
    route: tuple[Vector, ...] = ()


class _Episode(msgspec.Struct):
    episode_id: str
    scene_id: str
    scene_config: str | None
    start: Pose
    goal: _Goal
    has_inserted_objects: bool
    inserted_objects: tuple[InsertedObject, ...]


class _Lasting(msgspec.Struct, omit_defaults=True):
    episode: _Episode | None
    goal_ids: tuple[int, ...]
    category_ids: list[tuple[int, ...] | None]
    """It is empty in a scene without annotations."""
    ground: list[tuple[Vector, Vector, Vector]] | None = None
    """Without these triangles, the path itself shows where the ground is."""


def step_row(state: State) -> list[float]:
    """Return the position, rotation, tilt, GPS, compass and distance to the goal."""
    distance = state.distance_to_goal if state.measure else math.nan
    pose = state.pose
    return [*pose.position, *pose.rotation, pose.tilt, *state.gps, state.compass, distance]


def _fields_of(source: object, like: type[msgspec.Struct], **others: Any) -> dict[str, Any]:
    """Return the attributes of `source` that `like` has fields for, with `others` replaced."""
    return {name: getattr(source, name) for name in like.__struct_fields__} | others


@dataclass(frozen=True)
class Context:
    """All of a demonstration's states but their frames."""

    steps: np.ndarray
    """float64 [T, 13]: `step_row`, and whether the step was blocked."""
    lasting: bytes
    """Gzipped JSON of what never changes."""

    @classmethod
    def of(cls, rows: ArrayLike, blocked: np.ndarray, state: State) -> "Context":
        """Make it from the `step_row` of each step, and from any one of the states."""
        lasting = _Lasting(None, state.goal_ids, list(state.category_ids))
        if state.episode:
            view_points = state.episode.goal.view_points.tolist()
            goal = _Goal(**_fields_of(state.episode.goal, _Goal, view_points=view_points))
            lasting.episode = _Episode(**_fields_of(state.episode, _Episode, goal=goal))
        if state.ground is not None:
            lasting.ground = state.ground.tolist()
        steps = np.column_stack([np.array(rows, float), blocked])
        return cls(steps, gzip.compress(msgspec.json.encode(lasting), mtime=0))

    @property
    def blocked(self) -> np.ndarray:
        return self.steps[:, _BLOCKED].astype(bool)

    def only(self, kept: np.ndarray) -> "Context":
        return replace(self, steps=self.steps[kept])

    def states(self, frames: Iterable[Frames], crop: tuple[slice, slice]) -> Iterator[State]:
        """Give each step's state in turn, as packing would. `frames` has those of each step."""
        unpacked = gunzip(io.BytesIO(self.lasting), "a demonstration's context")
        lasting = msgspec.json.decode(unpacked, type=_Lasting)
        episode = None
        if lasting.episode:
            goal = Goal(**_fields_of(lasting.episode.goal, _Goal))
            episode = Episode(**_fields_of(lasting.episode, _Episode, goal=goal))
        if lasting.ground is None:
            ground = ground_along(self.steps[:, _POSITION])
        else:
            ground = np.array(lasting.ground)
        rows = self.steps.tolist()
        distances = {tuple(row[_POSITION]): row[_DISTANCE] for row in rows}
        memory: dict[object, object] = {}

        def measure(position: Vector) -> float:
            if tuple(position) not in distances:
                raise OnavError("without a simulator, distances are known only along the path")
            return float(distances[tuple(position)])

        for step, (row, seen) in enumerate(zip(rows, frames, strict=True)):
            yield State(
                step=step,
                frames=seen,
                gps=tuple(row[_GPS]),
                compass=row[_COMPASS],
                pose=Pose(tuple(row[_POSITION]), tuple(row[_ROTATION]), row[_TILT]),
                memory=memory,
                episode=episode,
                goal_ids=lasting.goal_ids,
                category_ids=lasting.category_ids,
                path=self.steps[:, _GPS],
                ground=ground,
                crop=crop,
                measure=None if math.isnan(row[_DISTANCE]) else measure,
            )
