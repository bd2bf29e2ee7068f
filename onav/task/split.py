"""A split: the files behind a path, and a light list of the episodes in them."""

import glob
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onav.support.errors import OnavError, log
from onav.support.files import inside
from onav.task.episode import Episode, scene_name
from onav.task.episode_file import EpisodeFile, Source, UnusableEpisode

_SUFFIXES = (".json.gz", ".json")
_RECORDING_NOTES = ("job.json", "tally.json")


class Listed(NamedTuple):
    file: Path
    position: int
    scene_id: str
    scene_config: str | None
    category: str
    demonstration_steps: int | None
    object_templates: tuple[str, ...] | None = None
    """Of its inserted objects. None if it has none, and empty if they cannot be placed."""


class Unusable(NamedTuple):
    error: UnusableEpisode
    scene: str
    episode_id: str
    steps: int


@dataclass(frozen=True)
class Split:
    episodes: list[Listed]
    goal_table: dict[str, int]
    fingerprint: str
    """Of the episodes' content, so it is the same for every way of saving them."""
    unusable: list[Unusable]

    def warn_of_unusable(self) -> None:
        if self.unusable:
            first = self.unusable[0].error
            log.warning(
                f"{len(self.unusable):,} unusable demonstration(s) left out. First: {first}"
            )

    @property
    def goals(self) -> list[str]:
        """The table's categories in its order, then any that only episodes name."""
        unlisted = {episode.category for episode in self.episodes} - set(self.goal_table)
        return sorted(self.goal_table, key=self.goal_table.__getitem__) + sorted(unlisted)


def read_split(path: Path, limit: int | None = None, source: Source | None = None) -> Split:
    """Check and list the first `limit` episodes of a split file, its folder or a content file.

    A faulty episode is an error. Among demonstrations, from `source`, it is only set aside.
    """
    if limit is not None and limit < 1:
        raise OnavError(f"--limit must be at least 1, not {limit}.")
    listed: list[Listed] = []
    unusable: list[Unusable] = []
    goal_table: dict[str, int] = {}
    digest = hashlib.sha256()
    for file in _open_files(path):
        goal_table = file.goal_table | goal_table
        wanted = len(file) if limit is None else limit - len(listed) - len(unusable)
        for position in range(min(len(file), wanted)):
            try:
                episode = file.episode(position, source)
            except UnusableEpisode as error:
                if source is None:
                    raise
                unusable.append(_set_aside(error, file.loosely(position)))
                digest.update(error.problem.encode())
                continue
            listed.append(_listed(file.path, position, episode))
            inserted = "inserted" * episode.has_inserted_objects
            digest.update((episode.identity + episode.demonstration_digest + inserted).encode())
        if len(listed) + len(unusable) == limit:
            break
    if unusable and not listed:
        raise unusable[0].error
    if not listed:
        raise OnavError(f"{path} holds no episodes, and no content/ folder beside it does.")
    return Split(listed, goal_table, digest.hexdigest()[:16], unusable)


def _listed(file: Path, position: int, episode: Episode) -> Listed:
    shown, templates = episode.demonstration, (item.template for item in episode.inserted_objects)
    return Listed(
        file,
        position,
        episode.scene_id,
        episode.scene_config,
        episode.goal.category,
        None if shown is None else len(shown.actions),
        tuple(templates) if episode.has_inserted_objects else None,
    )


def _set_aside(error: UnusableEpisode, written: dict[str, Any]) -> Unusable:
    replay = written.get("reference_replay")
    steps = max(0, len(replay) - 1) if isinstance(replay, list) else 0
    scene, episode_id = (str(written.get(key, "unknown")) for key in ("scene_id", "episode_id"))
    return Unusable(error, scene_name(scene), episode_id, steps)


def _stem(path: Path) -> str:
    return path.name.removesuffix(".gz").removesuffix(".json")


def _json_files(folder: Path, stem_pattern: str = "*") -> list[Path]:
    """One file for each stem: people often unpack a copy beside the .gz to look at it."""
    found: dict[Path, Path] = {}
    for suffix in _SUFFIXES:
        for path in folder.glob(stem_pattern + suffix):
            if not path.name.startswith("."):
                found.setdefault(path.with_name(_stem(path)), path)
    return [found[stem] for stem in sorted(found)]


def _split_file(folder: Path) -> Path:
    candidates = [path for path in _json_files(folder) if path.name not in _RECORDING_NOTES]
    named_as_folder = [path for path in candidates if _stem(path) == folder.resolve().name]
    if len(named_as_folder or candidates) == 1:
        return (named_as_folder or candidates)[0]
    if (folder / "job.json").exists() and not candidates:
        raise OnavError(f"{folder} is not a finished recording. Run `onav record` again.")
    if candidates:
        names = ", ".join(path.name for path in candidates)
        raise OnavError(f"{folder} holds several episode files ({names}). Name one of them.")
    below = sorted(str(path.parent) for path in _json_files(folder, "*/*"))
    hint = f" Name one of: {', '.join(dict.fromkeys(below))}." if below else ""
    raise OnavError(f"{folder} holds no split file (NAME.json.gz).{hint}")


def _open_files(path: Path) -> Iterator[EpisodeFile]:
    if path.is_dir() and path.name == "content":
        yield from map(EpisodeFile, _json_files(path))
        return
    top = EpisodeFile(_split_file(path) if path.is_dir() else path)
    yield top
    folder = top.path.parent
    template = (top.content_pattern or "content/{scene}.json.gz").removeprefix("{data_path}/")
    inside(folder, template, f"{top.path}: content_scenes_path")
    stem = template.removesuffix(".gz").removesuffix(".json")
    if stem.count("{scene}") != 1:
        raise OnavError(f"{top.path}: content_scenes_path must hold {{scene}} once.")
    pattern = "*".join(glob.escape(piece) for piece in stem.split("{scene}"))
    for content in _json_files(folder, pattern):
        if content != top.path:
            yield EpisodeFile(content)
