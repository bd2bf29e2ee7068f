"""The job that plays episodes, and writes them as demonstrations in Habitat-Web's format."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from onav.formats.codecs import CompressedFrames
from onav.formats.manifest import shard_name
from onav.ingest.account import FINAL_FILES, Packed
from onav.ingest.played import Played
from onav.jobs.outputs import Output, command_that_wrote
from onav.sim.actor import Actor
from onav.sim.environment import Environment
from onav.sim.experts.labelling import Labelled
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Devices, Runtime
from onav.sim.jobs.units import SimulatorJob, Unit, scenes_fingerprint, sources_of
from onav.sim.navmesh_check import NavmeshCheck, Offsets, count_off_navmesh, warn_off_navmesh
from onav.sim.rewards import Judge
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Decision
from onav.spec.episode import Episode, Source, file_stem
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
_BY_POLICY = "onav_by_policy"
_REWARD = "onav_reward"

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
    mean_reward: float | msgspec.UnsetType = msgspec.UNSET
    packed: Packed | msgspec.UnsetType = msgspec.UNSET


class Rollouts(NamedTuple):
    """How often each episode is played, and who gives each play its reward."""

    times: int
    judge: Judge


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
    """A round loses nothing by a crash, and must stay as it was trained on."""
    rollouts: Rollouts | None

    def __post_init__(self) -> None:
        self._is_relabelling = isinstance(self.actor, Labelled)
        self._times = self.rollouts.times if self.rollouts else 1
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
        rewards = []

        def recorded(actors: Sequence[Actor]) -> Iterator[Played]:
            for group in self._groups(unit.positions):
                ended = self._play(simulator, actors, {at: episodes[at] for at in group})
                for played in ended:
                    entries.append(self._entry(file, played))
                    rewards.append(played.reward or 0.0)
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

        if self.rollouts and rewards:
            tally.mean_reward = fmean(rewards)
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
        if self.rollouts:
            rewards = sum((tally.mean_reward or 0) * tally.demonstrations for tally in tallies)
            total.mean_reward = rewards / max(1, total.demonstrations)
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
            size = max(1, lanes // self._times)
            return [positions[start : start + size] for start in range(0, len(positions), size)]
        return [positions]

    def _play(
        self, simulator: Simulator, actors: Sequence[Actor], episodes: dict[int, Episode]
    ) -> list[Played]:
        plays = [self._new_play(position) for position in episodes for _ in range(self._times)]

        def watch(index: int, now: Environment, seen: Observation, decision: Decision) -> None:
            plays[index].decisions.append(decision)
            if self.rollouts:
                plays[index].distances.append(now.distance())
            for name, (codec, files) in plays[index].frames.items():
                files.append(codec.compress(seen.frames[name]))

        listed = [episodes[played.position] for played in plays]
        attempts = [*range(self._times)] * len(episodes) if self.rollouts else []
        in_order_of_ending = []
        for index, environment in rollout(
            simulator, actors, listed, self._observed, self.seed, watch, attempts=attempts
        ):
            plays[index].environment = environment
            if self.rollouts:
                plays[index].reward = self.rollouts.judge.reward_of(environment)
            in_order_of_ending.append(plays[index])
        return plays if self.actor.lanes > 1 else in_order_of_ending

    def _new_play(self, position: int) -> Played:
        frames = {name: CompressedFrames(codec, []) for name, codec in self._codecs.items()}
        return Played(position, frames)

    def _entry(self, file: EpisodeFile, played: Played) -> dict[str, Any]:
        """Return the episode as it was written, with what was done in it and by whom."""
        entry: dict[str, Any] = file.as_written(played.position)
        for mark in (_RELABELLED, _SCRIPTED, _BY_POLICY, _REWARD):
            entry.pop(mark, None)
        entry |= played.as_written()
        if self._is_relabelling:
            return entry | {_RELABELLED: True}
        if played.reward is not None:
            entry[_REWARD] = played.reward
        return entry | {_BY_POLICY if self.actor.is_trained else _SCRIPTED: True}

    def _count(self, played: Played, tally: Tally) -> None:
        tally.demonstrations += 1
        tally.successes += int(played.environment.scores().success)
        tally.steps += len(played.decisions)
        if self._is_relabelling:
            tally.corrected_steps = (tally.corrected_steps or 0) + played.corrected_steps

    def _as_shown(self, played: Played) -> "Shown":
        return played.position, played.as_episode(self._is_relabelling), played.frames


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
    rollouts: Rollouts | None = None,
) -> dict[str, Any] | None:
    """Record an actor's episodes. Return the tally, or None while other parts are unfinished."""
    protocol = split.protocol
    packer, save_weights = packing or (None, None)
    job = _RecordingJob(
        protocol, actor, seed, split.goal_table, output.folder, packer, is_sample, rollouts
    )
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
    if rollouts:
        settings |= {
            "policy": actor.identity,
            "rollouts": rollouts.times,
            "reward": rollouts.judge.identity,
        }
        sources |= rollouts.judge.sources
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
    """Return True if a program made this demonstration, by its own mark or else its folder's."""
    if source == "shortest_paths" or file.as_written(position).keys() & {_SCRIPTED, _BY_POLICY}:
        return True
    return command_that_wrote(file.path.absolute().parent.parent) == "record"
