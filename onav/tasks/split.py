"""A split: the files behind a path, and a light list of the episodes in them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from onav.spec.episode import Episode, Source, scene_name
from onav.spec.goal_names import distinct_goals, goal_key
from onav.spec.protocol import Protocol
from onav.spec.streams import MANY_GOALS
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.fingerprints import fingerprint
from onav.support.progress import waiting_for
from onav.support.spread import spread_order
from onav.tasks.episode_file import SUFFIXES, EpisodeFile, UnusableEpisode, ground_truth_stems
from onav.tasks.recognition import benchmarks_of, fitting_protocol, recognise, task_name
from onav.tasks.split_files import CopyCheck, open_files
from onav.tasks.task import in_words, task_of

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
    text: str | None = None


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
    benchmarks: list[str]
    """The protocols that their benchmark is run under. It is empty if they belong to none."""

    @property
    def goals(self) -> list[str]:
        """The table's categories in its order, then any that only episodes name.

        Of a large vocabulary, only the commonest.
        """
        counts = Counter(goal_key(episode.goal_name) for episode in self.episodes)
        names = sorted(self.goal_table, key=self.goal_table.__getitem__)
        names += sorted({episode.goal_name for episode in self.episodes})
        names = distinct_goals(names)
        if len(names) > MANY_GOALS:
            names = sorted(names, key=lambda name: -counts[goal_key(name)])[:MANY_GOALS]
        return names

    @property
    def texts(self) -> set[str]:
        """What a policy that reads text is shown of the episodes' goals."""
        return {episode.text or in_words(episode.goal_name) for episode in self.episodes}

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
    protocols: Sequence[Protocol] | None = (),
    spread: bool = False,
) -> Split:
    """Check and list the first `limit` episodes of a split file, its folder or a content file.

    A faulty episode is an error. Among demonstrations, from `source`, it is only set aside.
    They are read under the one of `protocols` that fits, or with None under their own: see
    `fitting_protocol`. With `spread`, the `limit` is a sample from all the scenes.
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
    split = listing.as_split()
    if protocols is None and split.benchmarks:
        log.info(f"{path} holds a benchmark's episodes, so the protocol is {split.benchmarks[0]}.")
    if spread:
        chosen = spread_episodes(split.episodes)[:limit]
        return read_chosen(path, chosen, source, [split.protocol])
    return split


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
    protocols: Sequence[Protocol] | None,
    chosen: Mapping[Path, Sequence[int]] | None = None,
) -> "_Listing":
    listing = _Listing(protocols)
    with waiting_for(f"{path} to be read"):
        for file in open_files(local_path(path), listing.places):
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
    def __init__(self, offered: Sequence[Protocol] | None) -> None:
        self._offered = offered
        self._tasks: list[str] = []
        self._benchmarks: list[str] = []
        self._protocol: Protocol | None = None
        self.episodes: list[Listed] = []
        self.unusable: list[Unusable] = []
        self.places: list[Path] = []
        self._goal_table: dict[str, int] = {}
        self._problems, self._objects = hashlib.sha256(), hashlib.sha256()
        self._first_with_content: dict[int, Listed] = {}
        self._repeats: list[tuple[Listed, Listed]] = []
        self._copies = CopyCheck()
        self._without_truth: Path | None = None

    def __len__(self) -> int:
        return len(self.episodes) + len(self.unusable)

    def add_file(self, file: EpisodeFile, positions: Iterable[int], source: Source | None) -> None:
        self._goal_table = file.goal_table | self._goal_table
        if not len(file):
            return
        file.task = task_of(self._protocol_for(file))
        if truth := file.ground_truth_path:
            self.places.append(truth)
        elif "vln" in self._tasks:
            self._without_truth = file.path
        hashes = set()
        for position in positions:
            try:
                hashes.add(self._add(file.path, position, file.episode(position, source)))
            except UnusableEpisode as error:
                if source is None:
                    raise
                self.unusable.append(_set_aside(error, file.loosely(position)))
                self._problems.update(f"{error.problem}{self.unusable[-1][1:]}".encode())
        self._copies.add(file.path, hashes)

    def _protocol_for(self, file: EpisodeFile) -> Protocol:
        """The first file decides. Unless the user chose, the others must agree with it."""
        if self._protocol is None:
            self._protocol = fitting_protocol(file, self._offered)
            self._tasks = recognise(file) if task_name(self._protocol) else []
        elif self._offered is None and fitting_protocol(file, None) != self._protocol:
            raise OnavError(
                f"{file.path} is meant for another protocol than the files before it. Play them "
                "apart, or name one --protocol for all."
            )
        self._benchmarks = self._benchmarks or benchmarks_of(file, task_name(self._protocol))
        return self._protocol

    def _add(self, file: Path, position: int, episode: Episode) -> int:
        """Return a hash of the episode's id and content."""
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
        return hash((episode.episode_id, content))

    def as_split(self) -> Split:
        details = {
            "goal table": fingerprint(self._goal_table),
            "goal objects or inserted objects": self._objects.hexdigest()[:16],
        }
        digest = self._problems.hexdigest()[:16]
        assert self._protocol is not None
        read = (self.unusable, self.places, self._protocol, self._tasks, self._benchmarks)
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
                f"{len(self._repeats):,} duplicate episode(s) count again, as in habitat-lab. "
                f"First: {copy} repeats {original}."
            )
        is_of_use = any(e.is_scored and not e.demonstration_steps for e in self.episodes)
        if self._without_truth and is_of_use:
            names = (stem + SUFFIXES[0] for stem in ground_truth_stems(self._without_truth))
            log.warning(
                f"There is no {' or '.join(names)} beside {self._without_truth}. Without it there "
                "is no nDTW, and no demonstration of the benchmark's."
            )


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
        episode.goal.text,
    )


def _set_aside(error: UnusableEpisode, written: dict[str, Any]) -> Unusable:
    replay = written.get("reference_replay")
    steps = max(0, len(replay) - 1) if isinstance(replay, list) else 0
    scene, episode_id = (str(written.get(key, "unknown")) for key in ("scene_id", "episode_id"))
    return Unusable(error, scene_name(scene), episode_id, steps)
