"""One episode or demonstration file. Episodes are decoded on demand, so large files stay small."""

import gzip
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

T = TypeVar("T")

_USUAL_OBJECT_SCALE = 5.0
_GIBSON_CATEGORIES = {"couch": "sofa", "tv": "tv_monitor", "potted plant": "plant"}
"""Habitat-Web and PIRLNav give Gibson's goals MP3D's names."""


class UnusableEpisode(OnavError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(place, problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]}: {self.problem}."


class EpisodeFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = read_json(path, schema.Content)
        self._goal_entries = self._content.goals_by_category or {}
        self._goals: dict[tuple[str, tuple[str, ...]], Goal] = {}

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

    def episode(self, position: int, source: Source | None = None) -> Episode:
        """The episode at `position`, with its demonstration if `source` has one."""
        raw = self._content.episodes[position]
        try:
            entry = _decode(raw, schema.EpisodeEntry)
            scene_id = _under_scenes_folder(entry.scene_id)
            config, placed = entry.scene_dataset_config, _objects_in_scene(entry)
            return Episode(
                episode_id=str(entry.episode_id),
                scene_id=scene_id,
                scene_config=_under_scenes_folder(config)
                if config and config != "default"
                else None,
                start=Pose(entry.start_position, entry.start_rotation),
                goal=self._goal_of(entry, scene_id),
                has_inserted_objects=bool(entry.is_thda or placed),
                inserted_objects=self._inserted_objects(placed),
                demonstration=_read_demonstration(raw, source) if source else None,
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

    def goals_as_written(self, scene_id: str) -> dict[str, msgspec.Raw]:
        prefix = _goal_prefix(scene_id)
        return {key: raw for key, raw in self._goal_entries.items() if key.startswith(prefix)}

    def scene_goals(self, scene_id: str) -> list[Goal]:
        """Every category's objects in a scene. Early files, with inline goals, have none."""
        prefix = _goal_prefix(scene_id)
        try:
            keys = self.goals_as_written(scene_id)
            return [self._shared_goal(prefix, (key.removeprefix(prefix),)) for key in keys]
        except ValueError as error:
            raise OnavError(f"{self.path}: {error}.") from None

    def _shared_goal(self, prefix: str, categories: tuple[str, ...]) -> Goal:
        """The first category's goal, with the objects of all."""
        if (prefix, categories) not in self._goals:
            objects = []
            for key in (prefix + category for category in categories):
                try:
                    objects += _decode(self._goal_entries[key], list[schema.GoalObject])
                except ValueError as error:
                    raise ValueError(f"goals_by_category[{key!r}]: {error}") from None
            self._goals[prefix, categories] = _make_goal(categories[0], objects)
        return self._goals[prefix, categories]

    def _goal_of(self, entry: schema.EpisodeEntry, scene_id: str) -> Goal:
        inline, prefix = entry.goals or [], _goal_prefix(scene_id)
        category = entry.object_category
        if category is None:
            named = {goal.object_category for goal in inline if goal.object_category}
            if len(named) != 1:
                raise ValueError(
                    f"object_category is missing and its goals name {len(named)} categories, "
                    "so this is not an ObjectNav episode"
                )
            category = named.pop()
        is_shared = prefix + category in self._goal_entries
        if entry.is_thda or (inline and _objects_in_scene(entry)):
            own = inline or not is_shared
            goal = _make_goal(category, inline) if own else self._shared_goal(prefix, (category,))
            return replace(goal, is_inserted=bool(entry.is_thda))
        if is_shared:
            # As in OVON: a kind of the goal is as good as the goal, where the scene has one.
            children = entry.children_object_categories or ()
            present = (child for child in children if prefix + child in self._goal_entries)
            goal = self._shared_goal(prefix, tuple(dict.fromkeys((category, *present))))
        elif inline:
            goal = _make_goal(category, inline)
        else:
            raise ValueError(f"goals is empty and goals_by_category has no {prefix + category!r}")
        if not goal.is_located:
            raise ValueError(f"goals: no {category} has view_points, which ObjectNav needs")
        if entry.scene_dataset == "gibson" and category in _GIBSON_CATEGORIES:
            return replace(goal, category=_GIBSON_CATEGORIES[category])
        return goal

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


def _objects_in_scene(entry: schema.EpisodeEntry) -> list[schema.ObjectInScene]:
    state = entry.scene_state
    if isinstance(state, list):
        state = state[0] if state else None
    return (state.objects or []) if state else []


def _decode(raw: msgspec.Raw, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(raw, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error)) from None


def _under_scenes_folder(written: str) -> str:
    return str(PurePosixPath(written.replace("\\", "/"))).rpartition("data/scene_datasets/")[2]


def _goal_prefix(scene_id: str) -> str:
    return scene_id.rpartition("/")[2] + "_"


def _make_goal(category: str, objects: list[schema.GoalObject]) -> Goal:
    points = [view.agent_state.position for item in objects for view in item.view_points or ()]
    return Goal(
        category, tuple(map(_goal_object, objects)), np.array(points, np.float32).reshape(-1, 3)
    )


def _goal_object(item: schema.GoalObject) -> GoalObject:
    number = str(item.object_id).rpartition("_")[2]  # OVON writes sofa_17.
    name = None if item.object_name is None else str(item.object_name)
    return GoalObject(int(number) if number.isdecimal() else None, name, item.position)


def _codes(field: str, written: list[schema.WrittenAction]) -> np.ndarray:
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
    poses = None
    if source == "shortest_paths":
        paths = _decode(raw, schema.ShortestPaths).shortest_paths
        if not paths:
            return None
        written = [item.action if isinstance(item, schema.PathPoint) else item for item in paths[0]]
        actions = labels = _codes(source, written)
    else:
        replay = _decode(raw, schema.RecordedSteps).reference_replay
        if not replay:
            return None
        if _codes(source, [replay[0].action])[0] != Action.STOP:
            raise ValueError(
                f"reference_replay[0].action is {replay[0].action!r}, but Habitat-Web's format "
                "begins with a placeholder STOP. If this is the first action, put a STOP before it"
            )
        steps = replay[1:]
        actions = _codes(source, [step.action for step in steps])
        labels = _codes(source, [s.action if s.label is None else s.label for s in steps])
        states = (step.agent_state for step in steps if step.agent_state)
        rows = [s.position + s.rotation for s in states if s.position and s.rotation]
        if steps and len(rows) == len(steps):
            poses = np.array(rows)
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
    **provenance: Any,
) -> None:
    content = {
        "category_to_task_category_id": goal_table,
        "category_to_scene_annotation_category_id": annotation_table or goal_table,
        "goals_by_category": goals_by_category,
        "episodes": episodes,
        **provenance,
    }
    write_bytes(path, gzip.compress(msgspec.json.encode(content), compresslevel=3, mtime=0))
