"""The job that plays episodes, and writes them as demonstrations in Habitat-Web's format."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np

from onav.formats.codecs import CompressedFrames
from onav.formats.manifest import shard_name
from onav.ingest.account import FINAL_FILES, Packed
from onav.jobs.outputs import Output, command_that_wrote
from onav.sim.actor import Actor
from onav.sim.environment import Environment
from onav.sim.experts.labelling import Labelled
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Devices, Runtime
from onav.sim.jobs.units import SimulatorJob, Unit, scenes_fingerprint, sources_of
from onav.sim.navmesh_check import NavmeshCheck, Offsets, count_off_navmesh, warn_off_navmesh
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Action, Decision
from onav.spec.episode import Demonstration, Episode, Source, file_stem
from onav.spec.protocol import Protocol
from onav.spec.sensors import Observation
from onav.support.errors import log
from onav.support.files import write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.sharing import shareable
from onav.tasks.episode_file import EpisodeFile, write_episode_file
from onav.tasks.recognition import to_state
from onav.tasks.split import Split

if TYPE_CHECKING:
    from onav.ingest.packer import Packer, Shown

_SPLIT_FILE = "demos.json.gz"
_TALLY_FILE = "tally.json"
RENDERED = "rendered"
_RELABELLED = "onav_relabelled"
_SCRIPTED = "onav_scripted"

Packing = tuple["Packer", Callable[[], None]]
"""The packer of OUT/rendered, and what stores its encoders' weights there."""


class Tally(msgspec.Struct):
    """The counts of what a unit, or a whole recording, holds."""

    demonstrations: int = 0
    successes: int = 0
    steps: int = 0
    crashed: list[str] = []
    off_navmesh: list[Offsets] = []
    corrected_steps: int | msgspec.UnsetType = msgspec.UNSET
    """The number of steps whose label is not their action. It is set where a policy acted."""
    packed: Packed | msgspec.UnsetType = msgspec.UNSET


class _Played(NamedTuple):
    """An episode that has ended. A label is None where the action that was taken is right."""

    position: int
    environment: Environment
    labels: list[int | None]
    frames: dict[str, CompressedFrames]


@dataclass
class _RecordingJob(SimulatorJob):
    label = "record"
    result_type = Tally

    protocol: Protocol
    actor: Actor
    seed: int
    goal_table: dict[str, int]
    out: Path
    packer: "Packer | None"
    is_sample: bool
    """A round of DAgger loses nothing by a crash, and must stay as it was trained on."""

    def __post_init__(self) -> None:
        self._is_relabelling = isinstance(self.actor, Labelled)
        self._codecs = {}
        if self.packer:
            self._codecs = self.packer.inputs.stored_codecs()
        self._observed = self.actor.frames_needed(self.protocol).union(self._codecs)
        self.sensors = self._observed
        self.final_files = (_TALLY_FILE, _SPLIT_FILE)
        if self.packer:
            self.sensors = self._observed.union(self.packer.needs)
            of_dataset = [f"{RENDERED}/{name}" for name in FINAL_FILES]
            self.final_files = (*of_dataset, *self.final_files)

    def files(self, unit: Unit) -> list[str]:
        names = [f"content/{unit.name}-{file_stem(unit.scene_id)}.json.gz"]
        if self.packer:
            names.append(f"{RENDERED}/{shard_name(unit.name)}")
        return names

    def crashed(self, result: Tally) -> list[str]:
        return [] if self.is_sample else result.crashed

    def prepare(self, devices: Devices) -> None:
        self.actor.prepare(devices)
        if self.packer:
            self.packer.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Tally:
        episodes = {position: file.episode(position) for position in unit.positions}
        offsets = map(NavmeshCheck(simulator).offsets, episodes.values())
        tally = Tally(
            crashed=[file.name_episode(position) for position in unit.crashed],
            off_navmesh=list(filter(None, offsets)),
        )
        entries = []

        def recorded(actors: Sequence[Actor]) -> Iterator[_Played]:
            for group in self._groups(unit.positions):
                ended = self._play(simulator, actors, {at: episodes[at] for at in group})
                for played in ended:
                    entries.append(self._entry(file, played))
                    self._count(played, tally)
                yield from ended
                del ended  # Its frames are freed before the next group is played.

        with self.actor.playing() as actors:
            if self.packer:
                shown = map(self._as_shown, recorded(actors))
                tally.packed = self.packer.replay_unit(
                    simulator, unit, file, shown, inserts_objects=True, is_scripted=lambda _: True
                )
            else:
                list(recorded(actors))

        path = self.out / self.files(unit)[0]
        goals = file.goals_as_written(unit.scene_id)
        tables = file.tables_read | to_state(self.protocol)
        write_episode_file(path, self.goal_table, entries, goals, file.annotation_table, tables)
        return tally

    def complete(self, results: Iterable[Tally], settings: dict[str, Any]) -> None:
        """Write the files that mark the recording as complete."""
        tallies = list(results)
        if self.packer:
            origin = {"recorded_by": settings, "rules": self.packer.rules}
            self.packer.complete([tally.packed for tally in tallies if tally.packed], origin)
        total = Tally()
        for tally in tallies:
            total.demonstrations += tally.demonstrations
            total.successes += tally.successes
            total.steps += tally.steps
            total.crashed += tally.crashed
            total.off_navmesh += tally.off_navmesh
        if self._is_relabelling:
            total.corrected_steps = sum(tally.corrected_steps or 0 for tally in tallies)
        for episode in total.crashed:
            log.warning(f"Not recorded, because it crashes the simulator: {episode}")

        off_navmesh = {"off_navmesh": count_off_navmesh(total.off_navmesh)}
        write_json(self.out / _TALLY_FILE, msgspec.to_builtins(total) | off_navmesh)
        tables = {"recorded_by": shareable(settings)} | to_state(self.protocol)
        write_episode_file(self.out / _SPLIT_FILE, self.goal_table, [], {}, None, tables)

    def _groups(self, positions: Sequence[int]) -> list[Sequence[int]]:
        """Cut a unit into the groups of episodes that are played together.

        Packing uses the simulator between groups, and a group's frames are held until then. With
        no frames to hold, one group keeps all the lanes busy.
        """
        lanes = self.actor.lanes
        if self.packer and (self._codecs or lanes == 1):
            return [positions[start : start + lanes] for start in range(0, len(positions), lanes)]
        return [positions]

    def _play(
        self, simulator: Simulator, actors: Sequence[Actor], episodes: dict[int, Episode]
    ) -> list[_Played]:
        labels: dict[int, list[int | None]] = defaultdict(list)
        files: dict[tuple[int, str], list[bytes]] = defaultdict(list)

        def watch(index: int, _: Environment, seen: Observation, decision: Decision) -> None:
            labels[index].append(decision.label)
            for name, codec in self._codecs.items():
                files[index, name].append(codec.compress(seen.frames[name]))

        positions = list(episodes)
        ended = rollout(
            simulator, actors, list(episodes.values()), self._observed, self.seed, watch
        )
        played = []
        for index, environment in ended:
            frames = {
                name: CompressedFrames(codec, files[index, name])
                for name, codec in self._codecs.items()
            }
            played.append(_Played(positions[index], environment, labels[index], frames))
        if self.actor.lanes > 1:
            played.sort(key=lambda each: positions.index(each.position))
        return played

    def _entry(self, file: EpisodeFile, played: _Played) -> dict[str, Any]:
        """Return the episode as it was written, with what was done in it."""
        entry = file.as_written(played.position)
        entry.pop(_RELABELLED, None)
        entry.pop(_SCRIPTED, None)
        entry["reference_replay"] = _reference_replay(played.environment, played.labels)
        mark = _RELABELLED if self._is_relabelling else _SCRIPTED
        return entry | {mark: True}

    def _count(self, played: _Played, tally: Tally) -> None:
        tally.demonstrations += 1
        tally.successes += int(played.environment.scores().success)
        tally.steps += len(played.labels)
        if self._is_relabelling:
            corrected = sum(label is not None for label in played.labels)
            tally.corrected_steps = (tally.corrected_steps or 0) + corrected

    def _as_shown(self, played: _Played) -> "Shown":
        """Return the episode with its demonstration, as that would be read from the file."""
        environment = played.environment
        actions = np.array(environment.actions, np.int8)
        labels = actions.copy()
        for step, label in enumerate(played.labels):
            if label is not None:
                labels[step] = label
        poses = np.array([(*pose.position, *pose.rotation) for pose in environment.poses[1:]])
        shown = Demonstration(actions, labels, poses, is_relabelled=self._is_relabelling)
        return played.position, replace(environment.episode, demonstration=shown), played.frames


def _reference_replay(played: Environment, labels: list[int | None]) -> msgspec.Raw:
    """Return the steps in Habitat-Web's format, which begins with a dummy STOP."""
    steps = []
    actions = [Action.STOP, *played.actions]
    for action, label, pose in zip(actions, [None, *labels], played.poses, strict=True):
        state = {"position": pose.position, "rotation": pose.rotation}
        step = {"action": Action(action).name, "agent_state": state}
        if label is not None:
            step["label"] = Action(label).name
        steps.append(step)
    return msgspec.Raw(msgspec.json.encode(steps))


def _copied_digest(units: list[Unit]) -> str:
    """Return a digest of all that a recording copies, with the fields that onav does not read."""
    open_file = lru_cache(maxsize=1)(EpisodeFile)
    digests = []
    for unit in units:
        file = open_file(unit.file)
        episodes = [file.as_written(at) | {"reference_replay": None} for at in unit.positions]
        copied = msgspec.json.encode([episodes, file.goals_as_written(unit.scene_id)])
        # It is encoded again, so that neither spacing nor the order of keys counts.
        canonical = msgspec.json.encode(msgspec.json.decode(copied), order="sorted")
        digests.append(fingerprint([msgspec.Raw(canonical), file.annotation_table]))
    return fingerprint(digests)


def record_units(
    output: Output,
    split: Split,
    units: list[Unit],
    actor: Actor,
    seed: int,
    runtime: Runtime,
    packing: Packing | None,
    is_sample: bool = False,
) -> dict[str, Any] | None:
    """Record an actor's episodes. Return the tally, or None while other parts are unfinished."""
    protocol = split.protocol
    packer, save_weights = packing or (None, None)
    job = _RecordingJob(protocol, actor, seed, split.goal_table, output.folder, packer, is_sample)
    settings: dict[str, Any] = {
        "episodes": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        **actor.settings,
        "seed": seed,
        "protocol": protocol,
        "simulator": identify_simulator(runtime, protocol),
        "units": len(units),
    }
    sources = {**sources_of(split, units, protocol), **actor.sources}
    sources["episodes: their other fields"] = _copied_digest(units)
    claimed = dict(settings)
    if packer:
        claimed[RENDERED] = packer.settings({"rules": packer.rules})
        sources |= packer.sources

    complete = partial(job.complete, settings=settings)
    if not run_job(output, job, units, runtime, claimed, sources, complete, save_weights):
        return None
    tally = read_tally(output.folder)
    warn_off_navmesh(tally.get("off_navmesh"), tally["demonstrations"])
    return tally


def is_recorded(folder: Path) -> bool:
    return (folder / _SPLIT_FILE).exists()


def read_tally(folder: Path) -> dict[str, Any]:
    return read_json(folder / _TALLY_FILE, dict)


def was_scripted(file: EpisodeFile, source: Source, position: int) -> bool:
    """Return True if a script made this demonstration, by its own mark or else by its folder's."""
    if source == "shortest_paths" or _SCRIPTED in file.as_written(position):
        return True
    return command_that_wrote(file.path.absolute().parent.parent) == "record"
