"""An episode file as it is written, before a task has read its episodes."""

from pathlib import Path, PurePosixPath
from typing import Any, TypeVar, get_args

import msgspec
import numpy as np

from onav.spec.episode import Goal, GoalObject
from onav.spec.episode_rules import Role
from onav.support.json_files import explain, read_json
from onav.tasks import file_schema as schema

T = TypeVar("T")

SUFFIXES = (".json.gz", ".json")
GROUND_TRUTH = "_gt"


class _Spoken(msgspec.Struct):
    language: str | None = None


class _Instructed(msgspec.Struct):
    instruction: _Spoken


class RawFile:
    """The tables of one file, and its episodes as JSON. A task reads its goals from this.

    Episodes are decoded on demand, so that a large file takes little time and memory.
    """

    def __init__(self, path: Path) -> None:
        content: Any = read_json(path, schema.Content | list[msgspec.Raw])  # type: ignore[arg-type]
        self._is_bare_list = isinstance(content, list)  # ImageNav's files for Gibson are such.
        if self._is_bare_list:
            content = schema.Content(content)
        self.path = path
        self.goal_table: dict[str, int] = content.category_to_task_category_id or {}
        self.annotation_table: dict[str, Any] = (
            content.category_to_mp3d_category_id
            or content.category_to_scene_annotation_category_id
            or {}
        )
        self.content_pattern: str | None = content.content_scenes_path
        self.stated_protocol: dict[str, Any] | None = content.onav_protocol
        self.tables_read: dict[str, Any] = {}
        self.cache: dict[Any, Any] = {}
        self._episodes: list[msgspec.Raw] = content.episodes
        self._goal_entries: dict[str, msgspec.Raw] = content.goals_by_category or {}

    def __len__(self) -> int:
        return len(self._episodes)

    def table(self, name: str) -> Any:
        """Return a top-level entry of the file. Raise KeyError if it has none of that name."""
        if self._is_bare_list:
            raise KeyError(name)
        if name not in self.tables_read:
            entries = read_json(self.path, dict[str, msgspec.Raw])
            self.tables_read[name] = msgspec.json.decode(entries[name])
        return self.tables_read[name]

    @property
    def ground_truth_paths(self) -> list[Path]:
        """Return VLN-CE's NAME_gt.json.gz if it is beside the file, and then the other role's."""
        own = self._first_beside(ground_truth_stems(self.path))
        if own is None:
            return []
        split, _, role = stem_of(own).removesuffix(GROUND_TRUTH).rpartition("_")
        if role not in get_args(Role):
            return [own]
        others = [f"{split}_{each}{GROUND_TRUTH}" for each in get_args(Role) if each != role]
        return list(filter(None, [own, self._first_beside(others)]))

    def _first_beside(self, stems: list[str]) -> Path | None:
        paths = (self.path.with_name(stem + suffix) for stem in stems for suffix in SUFFIXES)
        return next((path for path in paths if path.is_file()), None)

    def language(self, position: int) -> str | None:
        """Return the language of an episode's instruction, which only RxR's episodes state."""
        try:
            episode = msgspec.json.decode(self._episodes[position], type=_Instructed)
        except ValueError:
            return None
        return episode.instruction.language

    def loosely(self, position: int) -> dict[str, Any]:
        """Return whatever can be read of an episode, without checking any of it."""
        try:
            return msgspec.json.decode(self._episodes[position], type=dict)
        except ValueError:
            return {}

    def name_episode(self, position: int) -> str:
        """Return the words by which a message points at an episode."""
        written = self.loosely(position)
        if "episode_id" in written:
            return f"{self.path}, episode {written['episode_id']!r} (episodes[{position}])"
        return f"{self.path}, episodes[{position}]"

    def as_written(self, position: int) -> dict[str, msgspec.Raw]:
        return msgspec.json.decode(self._episodes[position], type=dict[str, msgspec.Raw])

    def written_hashes(self) -> set[int]:
        """Hash each episode's bytes but for spacing, which is far quicker than decoding it."""
        return {hash(bytes(raw).translate(None, b" \t\r\n")) for raw in self._episodes}

    def has_goal(self, key: str) -> bool:
        return key in self._goal_entries

    def shared_goal(self, prefix: str, categories: tuple[str, ...]) -> Goal:
        """Return the first category's goal from goals_by_category, with the objects of them all."""
        if (prefix, categories) not in self.cache:
            objects = []
            for category in categories:
                key = prefix + category
                try:
                    objects += decode(self._goal_entries[key], list[schema.GoalObject])
                except ValueError as error:
                    raise ValueError(f"goals_by_category[{key!r}]: {error}") from None
            self.cache[prefix, categories] = goal_of_objects(categories[0], objects)
        return self.cache[prefix, categories]


def decode(raw: msgspec.Raw, shape: type[T]) -> T:
    """Decode part of a file. Raise ValueError, with the field at fault, if it does not fit."""
    try:
        return msgspec.json.decode(raw, type=shape, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(explain(error)) from None


def stem_of(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".json")


def role_of(path: Path) -> str | None:
    """Return the role that one of RxR's files is named after, as in val_seen_guide.json.gz."""
    role = stem_of(path).rpartition("_")[2]
    return role if role in get_args(Role) else None


def ground_truth_stems(path: Path) -> list[str]:
    """Return the stems that the file's _gt may have, nearest first.

    A variant of a split, such as val_seen_bertidx, shares the split's val_seen_gt.
    """
    words = stem_of(path).split("_")
    return ["_".join(words[:count]) + GROUND_TRUTH for count in range(len(words), 0, -1)]


def written_path(text: str) -> PurePosixPath:
    """Return a path from a file that may have been written on Windows."""
    return PurePosixPath(text.replace("\\", "/"))


def goal_prefix(scene_id: str) -> str:
    """Return how a scene's keys in goals_by_category begin."""
    return written_path(scene_id).name + "_"


def goal_of_objects(category: str, objects: list[schema.GoalObject]) -> Goal:
    points = [view.agent_state.position for item in objects for view in item.view_points or ()]
    return Goal(category, np.array(points), tuple(map(_goal_object, objects)))


def _goal_object(item: schema.GoalObject) -> GoalObject:
    number = str(item.object_id).rpartition("_")[2]  # OVON writes sofa_17.
    name = None if item.object_name is None else str(item.object_name)
    return GoalObject(int(number) if number.isdecimal() else None, name, item.position)
