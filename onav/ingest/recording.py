"""The job that plays episodes, and writes them as demonstrations in Habitat-Web's format."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from onav.formats.codecs import CompressedFrames
from onav.formats.manifest import shard_name
from onav.ingest.account import FINAL_FILES, Packed
from onav.ingest.demonstrator import Demonstrator
from onav.jobs.outputs import Output, command_that_wrote
from onav.sim.environment import Environment
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Devices, Runtime
from onav.sim.jobs.units import (
    SimulatorJob,
    Unit,
    scenes_fingerprint,
    sources_of,
)
from onav.sim.navmesh_check import NavmeshCheck, Offsets, count_off_navmesh, warn_off_navmesh
from onav.sim.rollout import Actor, rollout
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
    demonstrations: int = 0
    successes: int = 0
    steps: int = 0
    crashed: list[str] = []
    off_navmesh: list[Offsets] = []
    corrected_steps: int | msgspec.UnsetType = msgspec.UNSET
    """Where a policy acted: the steps whose label is not their action."""
    packed: Packed | msgspec.UnsetType = msgspec.UNSET


@dataclass
class _RecordingJob(SimulatorJob):
    label, result_type = "record", Tally

    protocol: Protocol
    demonstrator: Demonstrator
    seed: int
    goal_table: dict[str, int]
    out: Path
    packer: "Packer | None"
    is_sample: bool
    """A round of DAgger loses nothing by a crash, and must stay as it was trained on."""

    def __post_init__(self) -> None:
        self._codecs = self.packer.inputs.stored_codecs() if self.packer else {}
        self._observed = self.demonstrator.frames.union(self._codecs)
        self.sensors = self._observed.union(self.packer.needs if self.packer else ())
        of_dataset = [f"{RENDERED}/{name}" for name in FINAL_FILES if self.packer]
        self.final_files = (*of_dataset, _TALLY_FILE, _SPLIT_FILE)

    def files(self, unit: Unit) -> list[str]:
        content = f"content/{unit.name}-{file_stem(unit.scene_id)}.json.gz"
        return [content, *([f"{RENDERED}/{shard_name(unit.name)}"] if self.packer else [])]

    def crashed(self, result: Tally) -> list[str]:
        return [] if self.is_sample else result.crashed

    def prepare(self, devices: Devices) -> None:
        self.demonstrator.prepare(devices)
        if self.packer:
            self.packer.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Tally:
        episodes = {position: file.episode(position) for position in unit.positions}
        tally = Tally(crashed=[file.name_episode(position) for position in unit.crashed])
        offsets = map(NavmeshCheck(simulator).offsets, episodes.values())
        tally.off_navmesh, written = list(filter(None, offsets)), []

        actor, is_relabelled = self.demonstrator.actor(), self.demonstrator.is_relabelling

        def play(positions: Sequence[int]) -> Iterator["Shown"]:
            chosen = [episodes[position] for position in positions]
            for index, played, labels, frames in self._play(simulator, actor, chosen):
                entry: dict[str, Any] = file.as_written(positions[index])
                entry.pop(_RELABELLED, None)
                entry.pop(_SCRIPTED, None)
                entry["reference_replay"] = _reference_replay(played, labels)
                if is_relabelled:
                    entry[_RELABELLED] = True
                    corrected = sum(label is not None for label in labels)
                    tally.corrected_steps = (tally.corrected_steps or 0) + corrected
                else:
                    entry[_SCRIPTED] = True
                written.append(entry)
                tally.demonstrations += 1
                tally.successes += int(played.scores().success)
                tally.steps += len(played.actions)
                shown = _demonstration(played, labels, is_relabelled)
                yield positions[index], replace(played.episode, demonstration=shown), frames

        if self.packer:
            # Packing uses the simulator between groups, and a group's frames are held until then.
            # With no frames to hold, one group keeps all the lanes busy.
            is_one_group = actor.lanes > 1 and not self._codecs
            size = max(len(episodes), 1) if is_one_group else actor.lanes
            groups = (unit.positions[at : at + size] for at in range(0, len(episodes), size))
            shown = (each for group in groups for each in list(play(group)))
            tally.packed = self.packer.replay_unit(
                simulator, unit, file, shown, inserts_objects=True, is_scripted=lambda _: True
            )
        else:
            deque(play(unit.positions), maxlen=0)
        path = self.out / self.files(unit)[0]
        goals, annotations = file.goals_as_written(unit.scene_id), file.annotation_table
        tables = file.tables_read | to_state(self.protocol)
        write_episode_file(path, self.goal_table, written, goals, annotations, tables)
        return tally

    def _play(
        self, simulator: Simulator, actor: Actor, episodes: Sequence[Episode]
    ) -> Iterator[tuple[int, Environment, list[int | None], dict[str, CompressedFrames]]]:
        """Each episode with its index, its labels and its compressed frames."""
        labels: dict[int, list[int | None]] = defaultdict(list)
        files: dict[tuple[int, str], list[bytes]] = defaultdict(list)

        def watch(index: int, _: Environment, seen: Observation, decision: Decision) -> None:
            labels[index].append(decision.label)
            for name, codec in self._codecs.items():
                files[index, name].append(codec.compress(seen.frames[name]))

        with self.demonstrator.acting():
            ended = list(rollout(simulator, [actor], episodes, self._observed, self.seed, watch))
        for index, played in sorted(ended) if actor.lanes > 1 else ended:
            frames = {
                n: CompressedFrames(c, files.pop((index, n), [])) for n, c in self._codecs.items()
            }
            yield index, played, labels.pop(index, []), frames


def _demonstration(
    played: Environment, labels: list[int | None], is_relabelled: bool
) -> Demonstration:
    """As it would be read from the file."""
    to_learn = [
        a if label is None else label for a, label in zip(played.actions, labels, strict=True)
    ]
    poses = np.array([(*pose.position, *pose.rotation) for pose in played.poses[1:]])
    actions = np.array(played.actions, np.int8)
    return Demonstration(actions, np.array(to_learn, np.int8), poses, is_relabelled=is_relabelled)


def _reference_replay(played: Environment, labels: list[int | None]) -> msgspec.Raw:
    steps = []
    for action, label, pose in zip(
        [Action.STOP, *played.actions], [None, *labels], played.poses, strict=True
    ):
        state = {"position": pose.position, "rotation": pose.rotation}
        step = {"action": Action(action).name, "agent_state": state}
        steps.append(step if label is None else {**step, "label": Action(label).name})
    return msgspec.Raw(msgspec.json.encode(steps))


def _copied_digest(units: list[Unit]) -> str:
    """A recording copies its episodes whole, with the fields that onav does not read."""
    digests, open_file = [], lru_cache(maxsize=1)(EpisodeFile)
    for unit in units:
        file = open_file(unit.file)
        episodes = [file.as_written(p) | {"reference_replay": None} for p in unit.positions]
        copied = msgspec.json.encode([episodes, file.goals_as_written(unit.scene_id)])
        # Encoded again, so that neither spacing nor the order of keys counts.
        canonical = msgspec.json.encode(msgspec.json.decode(copied), order="sorted")
        digests.append(fingerprint([msgspec.Raw(canonical), file.annotation_table]))
    return fingerprint(digests)


def record_units(
    output: Output,
    split: Split,
    units: list[Unit],
    demonstrator: Demonstrator,
    seed: int,
    runtime: Runtime,
    packing: Packing | None,
    is_sample: bool = False,
) -> dict[str, Any] | None:
    """Returns the tally, or None while other parts are unfinished."""
    folder, rules = output.folder, split.protocol
    packer, save_weights = packing or (None, None)
    job = _RecordingJob(rules, demonstrator, seed, split.goal_table, folder, packer, is_sample)
    settings: dict[str, Any] = {
        "episodes": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        **demonstrator.settings,
        "seed": seed,
        "protocol": job.protocol,
        "simulator": identify_simulator(runtime, rules),
        "units": len(units),
    }
    sources = sources_of(split, units, rules) | demonstrator.sources
    sources["episodes: their other fields"] = _copied_digest(units)
    origin = {"recorded_by": settings, "rules": packer and packer.rules}

    def complete(results: Iterable[Tally]) -> None:
        total, tallies = Tally(), list(results)
        if packer:
            packer.complete([tally.packed for tally in tallies if tally.packed], origin)
        for tally in tallies:
            total.demonstrations += tally.demonstrations
            total.successes += tally.successes
            total.steps += tally.steps
            total.crashed += tally.crashed
            total.off_navmesh += tally.off_navmesh
        if demonstrator.is_relabelling:
            total.corrected_steps = sum(tally.corrected_steps or 0 for tally in tallies)
        for episode in total.crashed:
            log.warning(f"Not recorded, because it crashes the simulator: {episode}")
        off_navmesh = {"off_navmesh": count_off_navmesh(total.off_navmesh)}
        write_json(folder / _TALLY_FILE, msgspec.to_builtins(total) | off_navmesh)
        tables = {"recorded_by": shareable(settings)} | to_state(rules)
        write_episode_file(folder / _SPLIT_FILE, split.goal_table, [], {}, None, tables)

    claimed = settings
    if packer:
        claimed = settings | {RENDERED: packer.settings({"rules": packer.rules})}
        sources |= packer.sources
    if not run_job(output, job, units, runtime, claimed, sources, complete, save_weights):
        return None
    tally = read_tally(folder)
    warn_off_navmesh(tally.get("off_navmesh"), tally["demonstrations"])
    return tally


def is_recorded(folder: Path) -> bool:
    return (folder / _SPLIT_FILE).exists()


def was_scripted(file: EpisodeFile, source: Source, position: int) -> bool:
    """Return True if a script made this demonstration. Release 2 marked only its folder."""
    if source == "shortest_paths" or _SCRIPTED in file.as_written(position):
        return True
    return command_that_wrote(file.path.absolute().parent.parent) == "record"


def read_tally(folder: Path) -> dict[str, Any]:
    return read_json(folder / _TALLY_FILE, dict)
