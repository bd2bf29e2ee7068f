"""A split: the files behind a path, and a light list of the episodes in them."""

import glob
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onav.spec.episode import Episode, Source, scene_name, warn_of_lookalike_goals
from onav.spec.protocol import Protocol
from onav.spec.streams import MANY_GOALS
from onav.support.errors import OnavError, log
from onav.support.files import inside, local_path
from onav.support.fingerprints import fingerprint
from onav.support.outputs import command_that_wrote
from onav.support.progress import waiting_for
from onav.support.spread import spread_order
from onav.tasks.episode_file import GROUND_TRUTH, SUFFIXES, EpisodeFile, UnusableEpisode, stem_of
from onav.tasks.recognition import fitting_protocol, recognise, task_name
from onav.tasks.task import task_of

_RECORDING_NOTES = ("job.json", "tally.json")

_SCENE_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".navmesh")


class Listed(NamedTuple):
    file: Path
    position: int
    scene_id: str
    scene_config: str | None
    category: str
    demonstration_steps: int | None
    object_templates: tuple[str, ...] | None = None
    """Of its inserted objects. None if it has none, and empty if they cannot be placed."""
    seeks_inserted_object: bool = False
    has_unknown_actions: bool = False
    goal_name: str = ""
    is_scored: bool = True
    """Not so in a test split, which keeps its goals secret."""
    episode_id: str = ""
    identity: str = ""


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
    details: dict[str, str]
    """Digests of what the fingerprint leaves out. That must stay as release 1 stored it."""
    unusable: list[Unusable]
    places: list[Path]
    """The files that were read, and the folder in which more would be."""
    protocol: Protocol
    tasks: list[str]
    """Those that the files may be for. Empty for a task of the user's."""

    @property
    def goals(self) -> list[str]:
        """The table's categories in its order, then any that only episodes name.

        Of a large vocabulary, only the commonest.
        """
        counts = Counter(episode.goal_name for episode in self.episodes)
        names = sorted(self.goal_table, key=self.goal_table.__getitem__)
        names += sorted(counts.keys() - set(names))
        if len(names) > MANY_GOALS:
            names = sorted(names, key=lambda name: -counts[name])[:MANY_GOALS]
        return names

    def require_goals(self) -> None:
        if secret := next((episode for episode in self.episodes if not episode.is_scored), None):
            raise OnavError(
                f"{secret.file}, episodes[{secret.position}] has no goals, as in a test split. "
                "Only `onav eval` can play such episodes, with an agent that needs none."
            )


def read_split(
    path: Path,
    limit: int | None = None,
    source: Source | None = None,
    protocols: Sequence[Protocol] = (),
    spread: bool = False,
) -> Split:
    """Check and list the first `limit` episodes of a split file, its folder or a content file.

    A faulty episode is an error. Among demonstrations, from `source`, it is only set aside.
    They are read under the one of `protocols` that fits: see `fitting_protocol`. With `spread`,
    the `limit` is a sample from all the scenes.
    """
    if limit is not None and limit < 1:
        raise OnavError(f"--limit must be at least 1, not {limit}.")
    if path.suffix.lower() in _SCENE_SUFFIXES:
        raise OnavError(
            f"{path} is a scene, and not a file of episodes. Name its folder in --scenes. "
            "`onav episodes` makes episodes for any scene."
        )
    if spread and limit is None:
        raise OnavError("--spread says how --limit chooses episodes. Give a --limit.")
    listing = _list(path, None if spread else limit, source, protocols)
    listing.warn()
    if spread:
        return read_chosen(path, spread_episodes(listing.episodes)[:limit], source, protocols)
    return listing.as_split()


def read_chosen(
    path: Path, chosen: Iterable[Listed], source: Source | None, protocols: Sequence[Protocol]
) -> Split:
    """Some episodes of a split, as if it held no others."""
    positions: dict[Path, list[int]] = defaultdict(list)
    for episode in sorted(chosen, key=lambda episode: episode.position):
        positions[episode.file].append(episode.position)
    return _list(path, None, source, protocols, positions).as_split()


def spread_episodes(episodes: Sequence[Listed], seed: int = 0) -> list[Listed]:
    scenes = [scene_name(episode.scene_id) for episode in episodes]
    order = spread_order(scenes, [episode.identity for episode in episodes], seed)
    return [episodes[index] for index in order]


def _list(
    path: Path,
    limit: int | None,
    source: Source | None,
    protocols: Sequence[Protocol],
    chosen: Mapping[Path, Sequence[int]] | None = None,
) -> "_Listing":
    listing = _Listing(protocols)
    with waiting_for(f"{path} to be read"):
        for file in _open_files(local_path(path), listing.places):
            positions = range(len(file)) if chosen is None else chosen.get(file.path, ())
            wanted = None if limit is None else limit - len(listing)
            listing.add_file(file, positions[:wanted], source)
            if len(listing) == limit:
                break
    if listing.unusable and not listing.episodes:
        raise listing.unusable[0].error
    if not listing.episodes:
        raise OnavError(f"{path} holds no episodes, and no content/ folder beside it does.")
    return listing


class _Listing:
    def __init__(self, offered: Sequence[Protocol]) -> None:
        self._offered, self._tasks = offered, list[str]()
        self._protocol: Protocol | None = None
        self.episodes: list[Listed] = []
        self.unusable: list[Unusable] = []
        self.places: list[Path] = []
        self._goal_table: dict[str, int] = {}
        self._problems, self._objects = hashlib.sha256(), hashlib.sha256()
        self._first_with_content: dict[int, Listed] = {}
        self._repeats: list[tuple[Listed, Listed]] = []

    def __len__(self) -> int:
        return len(self.episodes) + len(self.unusable)

    def add_file(self, file: EpisodeFile, positions: Iterable[int], source: Source | None) -> None:
        self._goal_table = file.goal_table | self._goal_table
        if not len(file):
            return
        if self._protocol is None:
            self._protocol = fitting_protocol(file, self._offered)
            self._tasks = recognise(file) if task_name(self._protocol) else []
        file.task = task_of(self._protocol)
        self.places += filter(None, [file.ground_truth_path])
        for position in positions:
            try:
                self._add(file.path, position, file.episode(position, source))
            except UnusableEpisode as error:
                if source is None:
                    raise
                self.unusable.append(_set_aside(error, file.loosely(position)))
                self._problems.update(f"{error.problem}{self.unusable[-1][1:]}".encode())

    def _add(self, file: Path, position: int, episode: Episode) -> None:
        listed, shown = _listed(file, position, episode), episode.demonstration_digest
        self.episodes.append(listed)
        inserted = "inserted" * episode.has_inserted_objects
        self._problems.update((listed.identity + shown + inserted).encode())
        self._objects.update(f"{episode.goal.objects_digest}{episode.inserted_objects}".encode())
        task = (episode.scene_id, episode.start, listed.category, episode.inserted_objects)
        goal = episode.goal
        content = hash((*task, goal.digest, goal.text, goal.view, shown))
        if (first := self._first_with_content.setdefault(content, listed)) is not listed:
            self._repeats.append((listed, first))

    def as_split(self) -> Split:
        details = {
            "goal table": fingerprint(self._goal_table),
            "goal objects or inserted objects": self._objects.hexdigest()[:16],
        }
        digest = self._problems.hexdigest()[:16]
        assert self._protocol is not None
        read = (self.unusable, self.places, self._protocol, self._tasks)
        return Split(self.episodes, self._goal_table, digest, details, *read)

    def warn(self) -> None:
        if self.unusable:
            first = self.unusable[0].error
            log.warning(
                f"{len(self.unusable):,} unusable demonstration(s) left out. First: {first}"
            )
        if self._repeats:
            copy, original = (f"{e.file}, episodes[{e.position}]" for e in self._repeats[0])
            log.warning(
                f"{len(self._repeats):,} duplicate episode(s) count twice. First: {copy} repeats "
                f"{original}."
            )
        warn_of_lookalike_goals((episode.category for episode in self.episodes), self.places[0])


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
        episode.goal.is_inserted,
        shown is not None and bool((shown.actions < 0).any()),
        episode.goal.name,
        episode.goal.is_located or not episode.goal.is_point,
        episode.episode_id,
        episode.identity,
    )


def _set_aside(error: UnusableEpisode, written: dict[str, Any]) -> Unusable:
    replay = written.get("reference_replay")
    steps = max(0, len(replay) - 1) if isinstance(replay, list) else 0
    scene, episode_id = (str(written.get(key, "unknown")) for key in ("scene_id", "episode_id"))
    return Unusable(error, scene_name(scene), episode_id, steps)


def _json_files(folder: Path, stem_pattern: str = "*") -> list[Path]:
    """One file for each stem: people often unpack a copy beside the .gz to look at it."""
    found: dict[Path, Path] = {}
    for suffix in SUFFIXES:
        for path in folder.glob(stem_pattern + suffix):
            if not path.name.startswith("."):
                found.setdefault(path.with_name(stem_of(path)), path)
    truths = {stem.with_name(stem.name + GROUND_TRUTH) for stem in found}
    return [found[stem] for stem in sorted(found.keys() - truths)]


def _split_file(folder: Path) -> Path:
    candidates = [path for path in _json_files(folder) if path.name not in _RECORDING_NOTES]
    named_as_folder = [path for path in candidates if stem_of(path) == folder.resolve().name]
    if len(named_as_folder or candidates) == 1:
        return (named_as_folder or candidates)[0]
    if not candidates and command_that_wrote(folder) == "record":
        raise OnavError(f"{folder} is not a finished recording. Run `onav record` again.")
    if candidates:
        names = ", ".join(path.name for path in candidates)
        raise OnavError(f"{folder} holds several episode files ({names}). Name one of them.")
    below = sorted(str(path.parent) for path in _json_files(folder, "[!.]*/*"))
    hint = f" Name one of: {', '.join(dict.fromkeys(below))}." if below else ""
    raise OnavError(f"{folder} holds no split file (NAME.json.gz).{hint}")


def _has_split_beside(truth: Path) -> bool:
    stem = stem_of(truth).removesuffix(GROUND_TRUTH)
    return any(truth.with_name(stem + suffix).is_file() for suffix in SUFFIXES)


def _open_files(path: Path, places: list[Path]) -> Iterator[EpisodeFile]:
    places.append(path)
    if path.is_dir() and path.name == "content":
        yield from map(EpisodeFile, _json_files(path))
        return
    if path.is_file() and stem_of(path).endswith(GROUND_TRUTH) and _has_split_beside(path):
        raise OnavError(f"{path} holds the actions of a split. Name the split's file beside it.")
    top = EpisodeFile(_split_file(path) if path.is_dir() else path)
    folder = top.path.parent
    template = (top.content_pattern or "content/{scene}.json.gz").removeprefix("{data_path}/")
    places += [top.path, inside(folder, template, f"{top.path}: content_scenes_path").parent]
    yield top
    stem = template.removesuffix(".gz").removesuffix(".json")
    if stem.count("{scene}") != 1:
        raise OnavError(f"{top.path}: content_scenes_path must hold {{scene}} once.")
    pattern = "*".join(glob.escape(piece) for piece in stem.split("{scene}"))
    for content in _json_files(folder, pattern):
        if content != top.path:
            yield EpisodeFile(content)
