"""Reading the episodes of one file under a task, and writing such files."""

import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from onav.spec.actions import Action
from onav.spec.episode import Demonstration, Episode, Goal, InsertedObject, Source
from onav.spec.pose import Pose
from onav.support.errors import OnavError
from onav.support.files import write_bytes
from onav.tasks import file_schema as schema
from onav.tasks.demonstrations import read_replay, read_shortest_path
from onav.tasks.raw_file import GROUND_TRUTH as GROUND_TRUTH
from onav.tasks.raw_file import RawFile, decode, goal_prefix, written_path
from onav.tasks.task import Task, task_of

_USUAL_OBJECT_SCALE = 5.0


class UnusableEpisode(OnavError):
    """A fault in one episode. The rest of its file may be sound."""

    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.problem}."


class EpisodeFile(RawFile):
    """A file of episodes or demonstrations, with the task that reads their goals."""

    def __init__(self, path: Path, task: Task | None = None) -> None:
        super().__init__(path)
        self.task = task or task_of(None)

    def episode(self, position: int, source: Source | None = None) -> Episode:
        """Return the episode at `position`, with its demonstration if `source` has one."""
        raw = self._episodes[position]
        try:
            written = decode(raw, self.task.episode_type)
            entry = written
            if not isinstance(entry, schema.EpisodeEntry):
                entry = decode(raw, schema.EpisodeEntry)
            config = None
            if entry.scene_dataset_config not in (None, "", "default"):
                config = _under_scenes_folder(entry.scene_dataset_config)
            return Episode(
                episode_id=str(entry.episode_id),
                scene_id=_under_scenes_folder(entry.scene_id),
                scene_config=config,
                start=Pose(entry.start_position, entry.start_rotation),
                goal=self._goal(written),
                has_inserted_objects=bool(entry.is_thda or entry.objects_in_scene),
                inserted_objects=self._inserted_objects(entry.objects_in_scene),
                demonstration=self._demonstration(raw, written, source),
            )
        except ValueError as error:
            raise UnusableEpisode(self.name_episode(position), str(error)) from None

    def goals_as_written(self, scene_id: str) -> dict[str, msgspec.Raw]:
        prefix = goal_prefix(scene_id)
        return {key: raw for key, raw in self._goal_entries.items() if key.startswith(prefix)}

    def scene_goals(self, scene_id: str) -> list[Goal]:
        """Return every category's goal in a scene. Early files, with inline goals, have none."""
        prefix = goal_prefix(scene_id)
        categories = [key.removeprefix(prefix) for key in self.goals_as_written(scene_id)]
        try:
            return [self.shared_goal(prefix, (category,)) for category in categories]
        except ValueError as error:
            raise OnavError(f"{self.path}: {error}.") from None

    def _goal(self, written: Any) -> Goal:
        owner = type(self.task).__name__
        try:
            goal = self.task.goal(written, self)
        except KeyError as error:
            raise ValueError(f"{owner} needs {error}, which is missing") from None
        if not isinstance(goal, Goal):
            raise OnavError(f"{owner}.goal must return an onav.Goal.")
        return goal

    def _demonstration(
        self, raw: msgspec.Raw, written: Any, source: Source | None
    ) -> Demonstration | None:
        if source is None:
            return None
        if source == "shortest_paths":
            shown = read_shortest_path(raw)
        else:
            shown = read_replay(raw) or self.task.demonstration(written, self)
        if shown is not None and len(self.task.actions) < len(Action):
            self._refuse_other_actions(shown)
        return shown

    def _refuse_other_actions(self, shown: Demonstration) -> None:
        """Refuse the actions that the task lacks. The packing rules decide on negative codes."""
        owner = type(self.task).__name__
        for code in {*shown.actions.tolist(), *shown.labels.tolist()} - set(self.task.actions):
            if code >= 0:
                raise ValueError(f"its demonstration has {Action(code).name}, unlike {owner}")

    def _inserted_objects(self, placed: list[schema.ObjectInScene]) -> tuple[InsertedObject, ...]:
        """Return the objects, or none at all unless the file says what and where each one is."""
        inserted = []
        for item in placed:
            if item.object_id is None or not item.object_template or item.position is None:
                return ()
            table = self.annotation_table.items()
            category = next((name for name, n in table if n == item.semantic_category_id), None)
            template = written_path(item.object_template).name
            rotation = item.rotation or (0.0, 0.0, 0.0, 1.0)
            scale = item.scale or _USUAL_OBJECT_SCALE
            inserted.append(
                InsertedObject(item.object_id, template, category, scale, item.position, rotation)
            )
        return tuple(inserted)


def _under_scenes_folder(written: str) -> str:
    return str(written_path(written)).rpartition("data/scene_datasets/")[2]


def write_episode_file(
    path: Path,
    goal_table: dict[str, int],
    episodes: list[Any],
    goals_by_category: dict[str, Any],
    annotation_table: dict[str, Any] | None = None,
    further: Mapping[str, Any] = {},
) -> None:
    """Write a file in habitat-lab's format, with `further` as more top-level entries."""
    tables = {}
    if "onav_protocol" not in further:  # Only ObjectNav's files have tables of categories.
        tables = {
            "category_to_task_category_id": goal_table,
            "category_to_scene_annotation_category_id": annotation_table or goal_table,
            "goals_by_category": goals_by_category,
        }
    write_gzipped_json(path, {**tables, "episodes": episodes, **further})


def write_gzipped_json(path: Path, content: object) -> None:
    write_bytes(path, gzip.compress(msgspec.json.encode(content), compresslevel=3, mtime=0))
