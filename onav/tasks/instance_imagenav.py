"""InstanceImageNav, in the form of habitat-lab's episodes for HM3D."""

from dataclasses import replace
from typing import Annotated

import msgspec

from onav.spec.episode import Goal, GoalView
from onav.spec.pose import Quaternion
from onav.spec.protocol import Degrees, Protocol
from onav.spec.sensors import Sensor, State
from onav.spec.streams import Stream
from onav.support.json_files import explain
from onav.support.settings import Count, PositiveInt
from onav.tasks.file_schema import EpisodeEntry, GoalObject, Position, check_rotation
from onav.tasks.raw_file import RawFile, goal_of_objects, written_path
from onav.tasks.task import GoalImage, Task, goal_in

_Side = Annotated[int, msgspec.Meta(ge=1, le=4096)]


class _Entry(EpisodeEntry, kw_only=True):
    goal_object_id: str | int
    goal_image_id: Count
    object_category: str | None = None


class _Camera(msgspec.Struct):
    position: Position
    rotation: Quaternion
    hfov: Degrees
    image_dimensions: tuple[_Side, _Side]

    def __post_init__(self) -> None:
        check_rotation("rotation", self.rotation)


class _Instance(GoalObject, kw_only=True):
    image_goals: list[_Camera]


class _FieldOfView(Sensor):
    stream = Stream("float32", (1,), "vector", "episode")

    def read(self, state: State) -> list[float]:
        view = goal_in(state).view
        assert view and view.hfov_degrees
        return [view.hfov_degrees]

    def mirrored(self, values: object) -> object:
        return values


class InstanceImageNav(Task):
    """Find the very object that an image shows, and stop at one of its view points.

    Agents are not told its category.

    Args:
        width: The width of the image that agents get. One that is taken at another size is resized.
        height: The height of that image.
    """

    episode_type = _Entry
    goal_name = "instance image"

    def __init__(self, *, width: PositiveInt = 512, height: PositiveInt = 512) -> None:
        self._size = (width, height)

    def goal(self, episode: _Entry, file: RawFile) -> Goal:
        scene = written_path(episode.scene_id).name
        key = f"{scene.removesuffix('.glb').removesuffix('.basis')}_{episode.goal_object_id}"
        if key not in file.cache:
            file.cache[key] = _instance(key, file)
        goal, cameras = file.cache[key]
        if episode.goal_image_id >= len(cameras):
            raise ValueError(
                f"goal_image_id is {episode.goal_image_id}, and goals[{key!r}] has only "
                f"{len(cameras)} image_goals"
            )
        view = GoalView(*msgspec.structs.astuple(cameras[episode.goal_image_id]))
        category = episode.object_category or goal.category
        return replace(goal, category=category, told=self.goal_name, view=view)

    def sensors(self, protocol: Protocol) -> dict[str, Sensor]:
        return {
            "instance_imagegoal": GoalImage(protocol, *self._size),
            "instance_imagegoal_hfov": _FieldOfView(protocol),
        }


def _instance(key: str, file: RawFile) -> tuple[Goal, list[_Camera]]:
    table = file.table("goals")
    if not isinstance(table, dict) or key not in table:
        raise ValueError(f"the file's goals have no {key!r}")
    try:
        instance = msgspec.convert(table[key], _Instance, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"goals[{key!r}]: {explain(error)}") from None
    if not instance.view_points:
        raise ValueError(f"goals[{key!r}] has no view_points")
    return goal_of_objects(instance.object_category or "object", [instance]), instance.image_goals
