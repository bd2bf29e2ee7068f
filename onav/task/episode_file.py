"""One episode or demonstration file. Episodes are decoded on demand, so large files stay small."""

from pathlib import Path, PurePosixPath
from typing import Literal, TypeVar

import msgspec
import numpy as np

from onav.support.errors import OnavError
from onav.support.json_files import explain, read_json
from onav.task import file_schema as schema
from onav.task.actions import Action, action_code
from onav.task.episode import Demonstration, Episode, Goal
from onav.task.pose import Pose

T = TypeVar("T")

MAX_DEMONSTRATION_STEPS = 50_000

Source = Literal["reference_replay", "shortest_paths"]
"""The field that demonstrations are taken from."""


class EpisodeFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._content = read_json(path, schema.Content)
        self._goals: dict[str, Goal] = {}

    def __len__(self) -> int:
        return len(self._content.episodes)

    @property
    def goal_table(self) -> dict[str, int]:
        return self._content.category_to_task_category_id or {}

    @property
    def content_pattern(self) -> str | None:
        return self._content.content_scenes_path

    def episode(self, position: int, source: Source | None = None) -> Episode:
        """The episode at `position`, with its demonstration if `source` has one."""
        raw = self._content.episodes[position]
        try:
            entry = _decode(raw, schema.EpisodeEntry)
            scene_id = _under_scenes_folder(entry.scene_id)
            config = entry.scene_dataset_config
            return Episode(
                episode_id=str(entry.episode_id),
                scene_id=scene_id,
                scene_config=_under_scenes_folder(config)
                if config and config != "default"
                else None,
                start=Pose(entry.start_position, entry.start_rotation),
                goal=self._goal_of(entry, scene_id),
                has_inserted_objects=bool(entry.is_thda or entry.scene_state),
                demonstration=_read_demonstration(raw, source) if source else None,
            )
        except ValueError as error:
            raise OnavError(f"{self.name_episode(position)}: {error}.") from None

    def name_episode(self, position: int) -> str:
        """How a message points at an episode, even at one that cannot be decoded."""
        try:
            written = msgspec.json.decode(self._content.episodes[position])["episode_id"]
            return f"{self.path}, episode {written!r} (episodes[{position}])"
        except (TypeError, KeyError, ValueError):
            return f"{self.path}, episodes[{position}]"

    def as_written(self, position: int) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self._content.episodes[position], type=dict[str, msgspec.Raw])

    def goals_as_written(self, scene_id: str) -> dict[str, msgspec.Raw]:
        prefix = _goal_prefix(scene_id)
        table = self._content.goals_by_category or {}
        return {key: raw for key, raw in table.items() if key.startswith(prefix)}

    def scene_goals(self, scene_id: str) -> list[Goal]:
        """Every category's objects in a scene. Early files, with inline goals, have none."""
        prefix = _goal_prefix(scene_id)
        try:
            keys = self.goals_as_written(scene_id)
            return [self._shared_goal(key, key.removeprefix(prefix)) for key in keys]
        except ValueError as error:
            raise OnavError(f"{self.path}: {error}.") from None

    def _shared_goal(self, key: str, category: str) -> Goal:
        if key not in self._goals:
            raw = (self._content.goals_by_category or {})[key]
            try:
                self._goals[key] = _make_goal(category, _decode(raw, list[schema.GoalObject]))
            except ValueError as error:
                raise ValueError(f"goals_by_category[{key!r}]: {error}") from None
        return self._goals[key]

    def _goal_of(self, entry: schema.EpisodeEntry, scene_id: str) -> Goal:
        inline = entry.goals or []
        category = entry.object_category
        if category is None:
            named = {goal.object_category for goal in inline if goal.object_category}
            if len(named) != 1:
                raise ValueError(
                    f"object_category is missing and its goals name {len(named)} categories, "
                    "so this is not an ObjectNav episode"
                )
            category = named.pop()
        key = _goal_prefix(scene_id) + category
        inserted = entry.is_thda or entry.scene_state
        if key in (self._content.goals_by_category or {}) and not (inserted and inline):
            goal = self._shared_goal(key, category)
        elif inline or inserted:
            goal = _make_goal(category, inline)
        else:
            raise ValueError(f"goals is empty and goals_by_category has no {key!r}")
        if not len(goal.view_points) and not inserted:
            raise ValueError(f"goals: no {category} has view_points, which ObjectNav needs")
        return goal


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
    names = [str(item.object_id) for item in objects]
    return Goal(
        category,
        tuple(dict.fromkeys(int(name) for name in names if name.isdecimal())),
        tuple(item.position for item in objects if item.position),
        np.array(points, np.float32).reshape(-1, 3),
    )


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
        states = [step.agent_state for step in steps if step.agent_state]
        if steps and len(states) == len(steps):
            poses = np.array([state.position + state.rotation for state in states])
    stops = np.flatnonzero(actions == Action.STOP)
    end = int(stops[0]) + 1 if len(stops) else len(actions)
    return Demonstration(
        actions[:end], labels[:end], None if poses is None else poses[:end], len(actions) - end
    )
