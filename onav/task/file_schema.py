"""The parts of Habitat's episode files that onav reads. Everything else is skipped unparsed."""

import math
from typing import Annotated

import msgspec

from onav.task.pose import Quaternion

_Coordinate = Annotated[float, msgspec.Meta(gt=-1e6, lt=1e6)]
Position = tuple[_Coordinate, _Coordinate, _Coordinate]
WrittenAction = int | str | None


def _check_rotation(name: str, rotation: Quaternion) -> None:
    if not abs(math.hypot(*rotation) - 1) < 0.01:
        raise ValueError(f"{name} must be a unit quaternion (x, y, z, w), not {list(rotation)}")


class Place(msgspec.Struct, gc=False):
    position: Position


class ViewPoint(msgspec.Struct, gc=False):
    agent_state: Place


class GoalObject(msgspec.Struct):
    position: Position | None = None
    object_id: int | str | None = None
    object_category: str | None = None
    view_points: list[ViewPoint] | None = None


class AgentState(msgspec.Struct, gc=False):
    position: Position
    rotation: Quaternion

    def __post_init__(self) -> None:
        _check_rotation("rotation", self.rotation)


class Step(msgspec.Struct, gc=False):
    action: WrittenAction
    agent_state: AgentState | None = None
    label: WrittenAction = None


class PathPoint(msgspec.Struct, gc=False):
    action: WrittenAction


class EpisodeEntry(msgspec.Struct):
    episode_id: str | int
    scene_id: str
    start_position: Position
    start_rotation: Quaternion
    scene_dataset_config: str | None = None
    object_category: str | None = None
    goals: list[GoalObject] | None = None
    is_thda: bool | None = None
    scene_state: list[msgspec.Raw] | None = None

    def __post_init__(self) -> None:
        _check_rotation("start_rotation", self.start_rotation)


class RecordedSteps(msgspec.Struct):
    reference_replay: list[Step] | None = None


class ShortestPaths(msgspec.Struct):
    shortest_paths: list[list[PathPoint | WrittenAction]] | None = None


class Content(msgspec.Struct):
    episodes: list[msgspec.Raw]
    goals_by_category: dict[str, msgspec.Raw] | None = None
    category_to_task_category_id: dict[str, int] | None = None
    content_scenes_path: str | None = None
