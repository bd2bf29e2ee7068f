"""The parts of Habitat's episode files that onav reads. Everything else is skipped unparsed."""

import math
from typing import Annotated, Any

import msgspec

from onav.spec.pose import Quaternion

_Coordinate = Annotated[float, msgspec.Meta(gt=-1e6, lt=1e6)]
Position = tuple[_Coordinate, _Coordinate, _Coordinate]
WrittenAction = int | str | None


def check_rotation(name: str, rotation: Quaternion) -> None:
    if not abs(math.hypot(*rotation) - 1) < 0.01:
        raise ValueError(f"{name} must be a unit quaternion (x, y, z, w), not {list(rotation)}")


class Place(msgspec.Struct, gc=False):
    """The state of an agent at a view point."""

    position: Position


class ViewPoint(msgspec.Struct, gc=False):
    """A place from which a goal can be seen."""

    agent_state: Place


class GoalObject(msgspec.Struct):
    """One object of a goal."""

    position: Position | None = None
    object_id: int | str | None = None
    object_name: str | int | None = None
    object_category: str | None = None
    view_points: list[ViewPoint] | None = None


class Placement(msgspec.Struct, gc=False):
    """A pose. In Habitat-Web's and PIRLNav's own types both fields default to null."""

    position: Position | None = None
    rotation: Quaternion | None = None

    def __post_init__(self) -> None:
        if self.rotation is not None:
            check_rotation("rotation", self.rotation)


class ObjectInScene(Placement):
    """An object that Habitat-Web inserts."""

    object_id: int | None = None
    object_template: str | None = None
    semantic_category_id: int | None = None
    scale: Annotated[float, msgspec.Meta(ge=0, lt=1e6)] | None = None


class SceneState(msgspec.Struct):
    """The objects that one episode inserts."""

    objects: list[ObjectInScene] | None = None


class Step(msgspec.Struct, gc=False):
    """One entry of a `reference_replay`."""

    action: WrittenAction
    agent_state: Placement | None = None
    label: WrittenAction = None


class PathPoint(msgspec.Struct, gc=False):
    """One entry of a shortest path, where that is not just a number."""

    action: WrittenAction


class EpisodeEntry(msgspec.Struct):
    """What episodes have in every task."""

    episode_id: str | int
    scene_id: str
    start_position: Position
    start_rotation: Quaternion
    scene_dataset_config: str | None = None
    is_thda: bool | None = None
    scene_state: SceneState | list[SceneState] | None = None
    """Habitat-Web released this as an object, and its loader saves it again as a list of one."""

    def __post_init__(self) -> None:
        check_rotation("start_rotation", self.start_rotation)

    @property
    def objects_in_scene(self) -> list[ObjectInScene]:
        state = self.scene_state
        if isinstance(state, list):
            state = next(iter(state), None)
        if state is None:
            return []
        return state.objects or []


class RecordedSteps(msgspec.Struct):
    """The fields of an episode that hold its recorded demonstration."""

    reference_replay: list[Step] | None = None
    onav_relabelled: bool = False


class ShortestPaths(msgspec.Struct):
    """The field of an episode that holds habitat-lab's own paths."""

    shortest_paths: list[list[PathPoint | WrittenAction]] | None = None


class Content(msgspec.Struct):
    """The top level of a file."""

    episodes: list[msgspec.Raw]
    goals_by_category: dict[str, msgspec.Raw] | None = None
    category_to_task_category_id: dict[str, int] | None = None
    category_to_mp3d_category_id: dict[str, Any] | None = None
    category_to_scene_annotation_category_id: dict[str, Any] | None = None
    content_scenes_path: str | None = None
    onav_protocol: dict[str, Any] | None = None
