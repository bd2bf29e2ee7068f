"""One episode or demonstration file. Episodes are decoded on demand, so large files stay small."""

import gzip
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, TypeVar

import msgspec
import numpy as np

from onav.spec.actions import Action, action_code
from onav.spec.episode import (
    MAX_DEMONSTRATION_STEPS,
    Demonstration,
    Episode,
    Goal,
    GoalObject,
    InsertedObject,
    Source,
)
from onav.spec.pose import Pose
from onav.support.errors import OnavError
from onav.support.files import write_bytes
from onav.support.json_files import explain, read_json
from onav.tasks import file_schema as schema
from onav.tasks.task import Task, task_of

T = TypeVar("T")

SUFFIXES = (".json.gz", ".json")
GROUND_TRUTH = "_gt"
_USUAL_OBJECT_SCALE = 5.0


class UnusableEpisode(OnavError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.problem}."


class EpisodeFile:
    def __init__(self, path: Path, task: Task | None = None) -> None:
        self.path, self.task = path, task or task_of(None)
        content: Any = read_json(path, schema.Content | list[msgspec.Raw])  # type: ignore[arg-type]
        self._is_bare_list = isinstance(content, list)  # As ImageNav's files for Gibson are.
        self._content: schema.Content = schema.Content(content) if self._is_bare_list else content
        self.stated_protocol = self._content.onav_protocol
        self.tables_read: dict[str, Any] = {}
        self._goal_entries = self._content.goals_by_category or {}
        self.cache: dict[Any, Any] = {}

    def __len__(self) -> int:
        return len(self._content.episodes)

    @property
    def goal_table(self) -> dict[str, int]:
        return self._content.category_to_task_category_id or {}

    @property
    def content_pattern(self) -> str | None:
        return self._content.content_scenes_path

    @property
    def annotation_table(self) -> dict[str, Any]:
        content = self._content
        table = content.category_to_mp3d_category_id
        return table or content.category_to_scene_annotation_category_id or {}

    def table(self, name: str) -> Any:
        """A top-level entry of the file."""
        if name not in self.tables_read:
            entries = {} if self._is_bare_list else read_json(self.path, dict[str, msgspec.Raw])
            self.tables_read[name] = msgspec.json.decode(entries[name])
        return self.tables_read[name]

    @property
    def ground_truth_path(self) -> Path | None:
        """VLN-CE's NAME_gt.json.gz, if it is beside the file."""
        names = (stem + suffix for stem in ground_truth_stems(self.path) for suffix in SUFFIXES)
        return next((path for path in map(self.path.with_name, names) if path.is_file()), None)

    def episode(self, position: int, source: Source | None = None) -> Episode:
        """The episode at `position`, with its demonstration if `source` has one."""
        raw = self._content.episodes[position]
        try:
            entry = written = _decode(raw, self.task.episode_type)
            if not isinstance(entry, schema.EpisodeEntry):
                entry = _decode(raw, schema.EpisodeEntry)
            scene_id = _under_scenes_folder(entry.scene_id)
            config, placed = entry.scene_dataset_config, entry.objects_in_scene
            return Episode(
                episode_id=str(entry.episode_id),
                scene_id=scene_id,
                scene_config=_under_scenes_folder(config)
                if config and config != "default"
                else None,
                start=Pose(entry.start_position, entry.start_rotation),
                goal=self._goal(written),
                has_inserted_objects=bool(entry.is_thda or placed),
                inserted_objects=self._inserted_objects(placed),
                demonstration=self._demonstration(raw, written, source) if source else None,
            )
        except ValueError as error:
            raise UnusableEpisode(self.name_episode(position), str(error)) from None

    def loosely(self, position: int) -> dict[str, Any]:
        """Whatever can be read of an episode that cannot be decoded."""
        try:
            return msgspec.json.decode(self._content.episodes[position], type=dict)
        except ValueError:
            return {}

    def name_episode(self, position: int) -> str:
        """How a message points at an episode."""
        written = self.loosely(position)
        if "episode_id" in written:
            return f"{self.path}, episode {written['episode_id']!r} (episodes[{position}])"
        return f"{self.path}, episodes[{position}]"

    def as_written(self, position: int) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self._content.episodes[position], type=dict[str, msgspec.Raw])

    def written_hashes(self) -> set[int]:
        """Hash each episode's bytes but for spacing, which is far quicker than decoding it."""
        return {hash(bytes(raw).translate(None, b" \t\r\n")) for raw in self._content.episodes}

    def goals_as_written(self, scene_id: str) -> dict[str, msgspec.Raw]:
        prefix = goal_prefix(scene_id)
        return {key: raw for key, raw in self._goal_entries.items() if key.startswith(prefix)}

    def scene_goals(self, scene_id: str) -> list[Goal]:
        """Every category's objects in a scene. Early files, with inline goals, have none."""
        prefix = goal_prefix(scene_id)
        try:
            keys = self.goals_as_written(scene_id)
            return [self.shared_goal(prefix, (key.removeprefix(prefix),)) for key in keys]
        except ValueError as error:
            raise OnavError(f"{self.path}: {error}.") from None

    def has_goal(self, key: str) -> bool:
        return key in self._goal_entries

    def shared_goal(self, prefix: str, categories: tuple[str, ...]) -> Goal:
        """From goals_by_category: the first category's goal, with the objects of all."""
        if (prefix, categories) not in self.cache:
            objects = []
            for key in (prefix + category for category in categories):
                try:
                    objects += _decode(self._goal_entries[key], list[schema.GoalObject])
                except ValueError as error:
                    raise ValueError(f"goals_by_category[{key!r}]: {error}") from None
            self.cache[prefix, categories] = goal_of_objects(categories[0], objects)
        goal: Goal = self.cache[prefix, categories]
        return goal

    def _goal(self, written: Any) -> Goal:
        try:
            goal = self.task.goal(written, self)
        except KeyError as error:
            raise ValueError(
                f"{type(self.task).__name__} needs {error}, which is missing"
            ) from None
        if not isinstance(goal, Goal):
            raise OnavError(f"{type(self.task).__name__}.goal must return an onav.Goal.")
        return goal

    def _demonstration(
        self, raw: msgspec.Raw, written: Any, source: Source
    ) -> Demonstration | None:
        shown, allowed = _read_demonstration(raw, source), self.task.actions
        if shown is None and source == "reference_replay":
            shown = self.task.demonstration(written, self)
        if shown is not None and len(allowed) < len(Action):
            for code in {*shown.actions.tolist(), *shown.labels.tolist()} - set(allowed):
                if code >= 0:
                    task = type(self.task).__name__
                    raise ValueError(f"its demonstration has {Action(code).name}, unlike {task}")
        return shown

    def _inserted_objects(self, placed: list[schema.ObjectInScene]) -> tuple[InsertedObject, ...]:
        inserted = []
        for item in placed:
            if item.object_id is None or not item.object_template or item.position is None:
                return ()
            table = self.annotation_table.items()
            category = next((name for name, n in table if n == item.semantic_category_id), None)
            template = PurePosixPath(item.object_template.replace("\\", "/")).name
            rotation = item.rotation or (0.0, 0.0, 0.0, 1.0)
            scale = item.scale or _USUAL_OBJECT_SCALE
            inserted.append(
                InsertedObject(item.object_id, template, category, scale, item.position, rotation)
            )
        return tuple(inserted)


def stem_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".json")


def ground_truth_stems(path: Path) -> list[str]:
    """Return the stems that the file's _gt may have, nearest first.

    A variant of a split, such as val_seen_bertidx, shares the split's val_seen_gt.
    """
    words = stem_of(path).split("_")
    return ["_".join(words[:count]) + GROUND_TRUTH for count in range(len(words), 0, -1)]


def _decode(raw: msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error)) from None


def _under_scenes_folder(written: str) -> str:
    return str(PurePosixPath(written.replace("\\", "/"))).rpartition("data/scene_datasets/")[2]


def goal_prefix(scene_id: str) -> str:
    return PurePosixPath(scene_id.replace("\\", "/")).name + "_"


def goal_of_objects(category: str, objects: list[schema.GoalObject]) -> Goal:
    points = [view.agent_state.position for item in objects for view in item.view_points or ()]
    return Goal(category, np.array(points), tuple(map(_goal_object, objects)))


def _goal_object(item: schema.GoalObject) -> GoalObject:
    number = str(item.object_id).rpartition("_")[2]  # OVON writes sofa_17.
    name = None if item.object_name is None else str(item.object_name)
    return GoalObject(int(number) if number.isdecimal() else None, name, item.position)


def action_codes(field: str, written: list[schema.WrittenAction]) -> np.ndarray:
    if len(written) > MAX_DEMONSTRATION_STEPS:
        raise ValueError(
            f"{field} has {len(written):,} steps, over the limit of {MAX_DEMONSTRATION_STEPS:,}"
        )
    try:
        # Habitat writes the STOP that ends a path as null.
        return np.array([0 if item is None else action_code(item) for item in written], np.int8)
    except ValueError as error:
        raise ValueError(f"{field}: {error}") from None


def _read_demonstration(raw: msgspec.Raw, source: Source) -> Demonstration | None:
    poses, is_relabelled = None, False
    if source == "shortest_paths":
        paths = _decode(raw, schema.ShortestPaths).shortest_paths
        if not paths:
            return None
        written = [item.action if isinstance(item, schema.PathPoint) else item for item in paths[0]]
        actions = labels = action_codes(source, written)
    else:
        recorded = _decode(raw, schema.RecordedSteps)
        replay, is_relabelled = recorded.reference_replay, recorded.onav_relabelled
        if not replay:
            return None
        if action_codes(source, [replay[0].action])[0] != Action.STOP:
            raise ValueError(
                f"reference_replay[0].action is {replay[0].action!r}, but Habitat-Web's format "
                "begins with a placeholder STOP. If this is the first action, put a STOP before it"
            )
        steps = replay[1:]
        actions = action_codes(source, [step.action for step in steps])
        labels = action_codes(source, [s.action if s.label is None else s.label for s in steps])
        states = (step.agent_state for step in steps if step.agent_state)
        rows = [s.position + s.rotation for s in states if s.position and s.rotation]
        if steps and len(rows) == len(steps):
            poses = np.array(rows)
    return replace(demonstration_of(actions, labels, poses), is_relabelled=is_relabelled)


def demonstration_of(
    actions: np.ndarray, labels: np.ndarray, poses: np.ndarray | None
) -> Demonstration:
    """Up to the first STOP."""
    stops = np.flatnonzero(actions == Action.STOP)
    end = int(stops[0]) + 1 if len(stops) else len(actions)
    return Demonstration(
        actions[:end], labels[:end], None if poses is None else poses[:end], len(actions) - end
    )


def write_episode_file(
    path: Path,
    goal_table: dict[str, int],
    episodes: list[Any],
    goals_by_category: dict[str, Any],
    annotation_table: dict[str, Any] | None = None,
    further: Mapping[str, Any] = {},
) -> None:
    """`further` are more top-level entries. Only ObjectNav's files have tables of categories."""
    tables = {
        "category_to_task_category_id": goal_table,
        "category_to_scene_annotation_category_id": annotation_table or goal_table,
        "goals_by_category": goals_by_category,
    }
    is_of_categories = "onav_protocol" not in further
    write_gzipped_json(
        path, {**(tables if is_of_categories else {}), "episodes": episodes, **further}
    )


def write_gzipped_json(path: Path, content: object) -> None:
    write_bytes(path, gzip.compress(msgspec.json.encode(content), compresslevel=3, mtime=0))
