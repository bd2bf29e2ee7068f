"""Units of work. They follow from the episodes alone, never from the number of workers."""

import zlib
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from onav.jobs.outputs import code_sources
from onav.sim.jobs.runtime import Devices
from onav.sim.scene_configs import IMPLIED_CONFIGS
from onav.sim.scene_files import SceneFiles, distinct_names, find_scenes
from onav.sim.simulator import Simulator
from onav.spec.protocol import Protocol
from onav.support.digests import file_digests
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint
from onav.support.parallel import balance
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import Listed, Split, read_split
from onav.tasks.split_files import count_episodes
from onav.tasks.task import task_code


@dataclass(frozen=True, kw_only=True)
class Piece:
    """A part of a job that one worker does whole, and that gets one receipt."""

    name: str
    file: Path | str
    positions: tuple[int, ...]
    """These are the places in `file` of its episodes or demonstrations."""
    cost: int


@dataclass(frozen=True, kw_only=True)
class Divisible(Piece):
    """A piece that can be done without those of its episodes that crash or hang a worker."""

    crashed: tuple[int, ...] = ()
    """These were taken out of `positions`, since each alone does so."""


@dataclass(frozen=True, kw_only=True)
class Unit(Divisible):
    """Some episodes of one scene and one file."""

    file: Path
    scene_id: str
    scene_name: str
    """This is unique among the job's scenes."""
    scene: SceneFiles


P = TypeVar("P", bound=Piece)


class Job(ABC, Generic[P]):
    """What to do with each piece. Every worker gets a pickled copy."""

    label: ClassVar[str]
    result_type: ClassVar[type]
    final_files: tuple[str, ...]
    """These are written from all the pieces' results. The last marks the folder as complete."""

    @abstractmethod
    def files(self, unit: P) -> list[str]:
        """Return the files that the piece may write, relative to the job's folder."""

    @staticmethod
    def listed_digests(folder: Path) -> dict[str, str]:
        """Return any digests of files that the final files hold."""
        return {}

    def crashed(self, result: Any) -> list[str]:
        """Name the episodes that a piece's result lacks because they crashed the simulator.

        The job fails while there are any, and its next run does that piece again.
        """
        return []

    def prepare(self, devices: Devices) -> None:
        """Load any models. Each worker calls this once."""

    def do(self, piece: P) -> Any:
        """Do a piece that needs no simulator, and return a result that JSON can hold."""
        raise NotImplementedError


class SimulatorJob(Job[Unit]):
    """A job whose workers each open a simulator, with these sensors under this protocol."""

    protocol: Protocol
    sensors: frozenset[str]

    @abstractmethod
    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Any:
        """Do a unit, whose scene is loaded, and return a result that JSON can hold."""


def require_objects(split: Split, objects: str | Path | None) -> None:
    """Refuse episodes whose inserted objects cannot be placed. Only packing may leave them out."""
    inserting = [episode for episode in split.episodes if episode.object_templates is not None]
    for episode in inserting:
        if objects is not None and episode.object_templates:
            continue
        place = EpisodeFile(episode.file).name_episode(episode.position)
        if objects is None:
            raise OnavError(
                f"{len(inserting):,} episode(s) have inserted objects, such as {place}. Name the "
                "folder of their models in --objects."
            )
        raise OnavError(f"{place}: scene_state must give each object's id, template and position.")


def refuse_unused_objects(path: Path, split: Split, objects: str | Path | None) -> None:
    """Refuse --objects unless an episode at `path` inserts one. `split` may be a part of those."""

    def inserts_any(episodes: list[Listed]) -> bool:
        return any(episode.object_templates is not None for episode in episodes)

    if objects is None or inserts_any(split.episodes):
        return
    is_whole = count_episodes(path, split.protocol.episodes) == len(split.episodes)
    if is_whole or not inserts_any(read_split(path, protocols=[split.protocol]).episodes):
        raise OnavError(f"--objects has no effect, since no episode of {path} inserts any.")


def cut_into_units(
    split: Split, scenes_folder: str | Path, objects: str | Path | None, most_episodes: int
) -> list[Unit]:
    """Cut a split into units of one file and one scene, with at most `most_episodes` in each."""
    if objects is not None:
        objects = Path(objects)
    scenes = find_scenes(split.episodes, Path(scenes_folder), objects)
    names = distinct_names(scenes)
    groups: dict[tuple[Path, str, str | None], list[Listed]] = defaultdict(list)
    for episode in split.episodes:
        groups[episode.file, episode.scene_id, episode.scene_config].append(episode)
    units: list[Unit] = []
    for (file, scene_id, config), episodes in groups.items():
        for start in range(0, len(episodes), most_episodes):
            chosen = episodes[start : start + most_episodes]
            unit = Unit(
                name=f"{len(units):06d}",
                file=file,
                positions=tuple(episode.position for episode in chosen),
                cost=sum(episode.demonstration_steps or 1 for episode in chosen),
                scene_id=scene_id,
                scene_name=names[scene_id, config],
                scene=scenes[scene_id, config],
            )
            units.append(unit)
    return units


def episodes_in(pieces: Iterable[Piece]) -> int:
    return sum(len(piece.positions) for piece in pieces)


def scene_label(unit: Unit) -> str:
    """Return the name that a unit's scene has among a job's sources."""
    return f"scenes: {unit.scene_name} (its mesh, annotations, configs or objects)"


def sources_of(split: Split, units: list[Unit], protocol: Protocol) -> dict[str, str]:
    """Return digests of all that the episodes and scenes bring, beyond the split's fingerprint."""
    scenes = dict.fromkeys((scene_label(unit), unit.scene) for unit in units)
    digests = file_digests((part for _, scene in scenes for part in scene.parts), "the scenes")
    by_label = defaultdict(list)
    for label, scene in scenes:
        by_label[label].append([digests[part] for part in scene.parts])
    layout = [(unit.scene_name, len(unit.positions)) for unit in units]
    return {
        **{f"episodes: their {name}": digest for name, digest in split.details.items()},
        "episodes: their division into scenes and files": fingerprint(layout),
        **{label: fingerprint(parts) for label, parts in by_label.items()},
        **code_sources(task_code(protocol)),
    }


def scenes_fingerprint(units: list[Unit]) -> str:
    """Fingerprint each mesh's size and beginning. A job.json with no sources is checked by it."""
    marks = []
    for file, config, *_ in dict.fromkeys(unit.scene for unit in units):
        names_none = config is None or config.parent == IMPLIED_CONFIGS
        with file.open("rb") as stream:
            marks.append((zlib.crc32(stream.read(1 << 16)), file.stat().st_size, names_none))
    return fingerprint(marks)


def share_of(units: list[P], part: tuple[int, int]) -> list[P]:
    """Return the units of one of several parts, which are balanced by cost."""
    index, count = part
    shares = balance([unit.cost for unit in units], count)
    return [units[place] for place in sorted(shares[index])]
