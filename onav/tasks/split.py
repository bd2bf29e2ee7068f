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
from onav.tasks.episode_file import EpisodeFile, UnusableEpisode
from onav.tasks.raw_file import SUFFIXES, ground_truth_stems
from onav.tasks.recognition import benchmarks_of, fitting_protocol, recognise, task_name
from onav.tasks.split_files import CopyCheck, chosen_positions, open_files
from onav.tasks.task import in_words, task_of

_SCENE_SUFFIXES = (".glb", ".gltf", ".obj", ".ply", ".navmesh")
_OTHER_LANGUAGES = "For others, give --protocol a file that sets episodes.languages."


class Listed(NamedTuple):
    """What is kept in memory of one episode, and where to find the rest."""

    file: Path
    position: int
    scene_id: str
    scene_config: str | None
    category: str
    demonstration_steps: int | None
    object_templates: tuple[str, ...] | None = None
    """These are None if it inserts no objects, and empty if its objects cannot be placed."""
    seeks_inserted_object: bool = False
    has_unknown_actions: bool = False
    goal_name: str = ""
    is_scored: bool = True
    """This is False in a test split, which keeps its goals secret."""
    episode_id: str = ""
    identity: str = ""
    text: str | None = None
    language: str | None = None
    text_id: int | None = None


class Unusable(NamedTuple):
    """A demonstration that was set aside."""

    error: UnusableEpisode
    scene: str
    episode_id: str
    steps: int


@dataclass(frozen=True)
class Split:
    """The episodes behind a path, and the protocol that they were read under."""

    episodes: list[Listed]
    goal_table: dict[str, int]
    fingerprint: str
    """This digests the episodes' content, so it is the same for every way of saving them."""
    details: dict[str, str]
    """These digest what the fingerprint leaves out. Finished folders hold both, so both stay."""
    unusable: list[Unusable]
    places: list[Path]
    """These are the files that were read, and the folder in which more would be."""
    protocol: Protocol
    tasks: list[str]
    """The files may be for any of these tasks. The list is empty for a task of the user's."""
    benchmarks: list[str]
    """Their benchmark is run under these protocols. The list is empty if they belong to none."""

    @property
    def goals(self) -> list[str]:
        """Return the table's categories in its order, and then any that only episodes name.

        Of a large vocabulary, only the commonest are returned.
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
        """Return what a policy that reads text is shown of the episodes' goals."""
        return {episode.text or in_words(episode.goal_name) for episode in self.episodes}

    def require_goals(self) -> None:
        for episode in self.episodes:
            if not episode.is_scored:
                raise OnavError(
                    f"{episode.file}, episodes[{episode.position}] has no goals, as in a test "
                    "split. Only `onav eval` can play such episodes, with an agent that needs none."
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
    """Read some episodes of a split, as if it held no others."""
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
        for file in open_files(local_path(path), listing.places, _roles_among(protocols)):
            positions = listing.begin_file(file)
            if chosen is not None:
                positions = chosen.get(file.path, ())
            if limit is not None:
                positions = positions[: limit - len(listing)]
            listing.add_file(file, positions, source)
            if len(listing) == limit:
                break
    if listing.unusable and not listing.episodes:
        raise listing.unusable[0].error
    if not listing.episodes and listing.in_other_languages:
        raise OnavError(f"{path} has no episode in the protocol's languages. {_OTHER_LANGUAGES}")
    if not listing.episodes:
        raise OnavError(f"{path} holds no episodes, and no content/ folder beside it does.")
    return listing


def _roles_among(protocols: Sequence[Protocol] | None) -> Sequence[str] | None:
    choices = (protocol.episodes for protocol in protocols or () if protocol.episodes)
    return next((choice.roles for choice in choices if choice.roles), None)


class _Listing:
    """A split while its files are being read."""

    def __init__(self, offered: Sequence[Protocol] | None) -> None:
        self._offered = offered
        self._tasks: list[str] = []
        self._benchmarks: list[str] = []
        self._protocol: Protocol | None = None
        self.episodes: list[Listed] = []
        self.unusable: list[Unusable] = []
        self.places: list[Path] = []
        self.in_other_languages = 0
        self._goal_table: dict[str, int] = {}
        self._episodes_digest = hashlib.sha256()
        self._objects_digest = hashlib.sha256()
        self._first_with_content: dict[int, Listed] = {}
        self._repeats: list[tuple[Listed, Listed]] = []
        self._copies = CopyCheck()
        self._without_truth: Path | None = None

    def __len__(self) -> int:
        return len(self.episodes) + len(self.unusable)

    def begin_file(self, file: EpisodeFile) -> Sequence[int]:
        """Give a file its task, and return the positions of the episodes that are to be played."""
        self._goal_table = file.goal_table | self._goal_table
        if not len(file):
            return ()
        protocol = self._protocol_for(file)
        file.task = task_of(protocol)
        truths = file.ground_truth_paths
        self.places += truths
        if not truths and "vln" in self._tasks:
            self._without_truth = file.path
        positions = chosen_positions(file, protocol.episodes)
        self.in_other_languages += len(file) - len(positions)
        return positions

    def add_file(self, file: EpisodeFile, positions: Iterable[int], source: Source | None) -> None:
        hashes = set()
        for position in positions:
            try:
                hashes.add(self._add(file.path, position, file.episode(position, source)))
            except UnusableEpisode as error:
                if source is None:
                    raise
                unusable = _set_aside(error, file.loosely(position))
                self.unusable.append(unusable)
                facts = (unusable.scene, unusable.episode_id, unusable.steps)
                self._episodes_digest.update(f"{error.problem}{facts}".encode())
        self._copies.add(file.path, hashes)

    def _protocol_for(self, file: EpisodeFile) -> Protocol:
        """Let the first file decide. Unless the user chose, the others must agree with it."""
        if self._protocol is None:
            self._protocol = fitting_protocol(file, self._offered)
            if task_name(self._protocol):
                self._tasks = recognise(file)
        elif self._offered is None and fitting_protocol(file, None) != self._protocol:
            raise OnavError(
                f"{file.path} is meant for another protocol than the files before it. Play them "
                "apart, or name one --protocol for all."
            )
        self._benchmarks = self._benchmarks or benchmarks_of(file, task_name(self._protocol))
        return self._protocol

    def _add(self, file: Path, position: int, episode: Episode) -> int:
        """List an episode, and return a hash of its id and content."""
        listed = _listed(file, position, episode)
        self.episodes.append(listed)
        goal = episode.goal
        shown = episode.demonstration_digest
        self._episodes_digest.update((listed.identity + shown).encode())
        if episode.has_inserted_objects:
            self._episodes_digest.update(b"inserted")
        self._objects_digest.update(f"{goal.objects_digest}{episode.inserted_objects}".encode())

        setting = (episode.scene_id, episode.start, episode.inserted_objects)
        content = hash((*setting, goal.category, goal.digest, goal.text, goal.view, shown))
        first = self._first_with_content.setdefault(content, listed)
        if first is not listed:
            self._repeats.append((listed, first))
        return hash((episode.episode_id, content))

    def as_split(self) -> Split:
        assert self._protocol is not None
        return Split(
            episodes=self.episodes,
            goal_table=self._goal_table,
            fingerprint=self._episodes_digest.hexdigest()[:16],
            details={
                "goal table": fingerprint(self._goal_table),
                "goal objects or inserted objects": self._objects_digest.hexdigest()[:16],
            },
            unusable=self.unusable,
            places=self.places,
            protocol=self._protocol,
            tasks=self._tasks,
            benchmarks=self._benchmarks,
        )

    def warn(self) -> None:
        if self.in_other_languages:
            log.info(
                f"{self.in_other_languages:,} episode(s) are not in the protocol's languages, and "
                f"are left out. {_OTHER_LANGUAGES}"
            )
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
    goal = episode.goal
    shown = episode.demonstration
    templates = None
    if episode.has_inserted_objects:
        templates = tuple(item.template for item in episode.inserted_objects)
    return Listed(
        file=file,
        position=position,
        scene_id=episode.scene_id,
        scene_config=episode.scene_config,
        category=goal.category,
        demonstration_steps=len(shown.actions) if shown else None,
        object_templates=templates,
        seeks_inserted_object=goal.is_inserted,
        has_unknown_actions=shown is not None and bool((shown.actions < 0).any()),
        goal_name=goal.name,
        is_scored=goal.is_located or not goal.is_point,
        episode_id=episode.episode_id,
        identity=episode.identity,
        text=goal.text,
        language=goal.language,
        text_id=goal.text_id,
    )


def _set_aside(error: UnusableEpisode, written: dict[str, Any]) -> Unusable:
    replay = written.get("reference_replay")
    steps = max(0, len(replay) - 1) if isinstance(replay, list) else 0
    scene = scene_name(str(written.get("scene_id", "unknown")))
    return Unusable(error, scene, str(written.get("episode_id", "unknown")), steps)
