"""`onav record`: scripted demonstrations, in Habitat-Web's format."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from onav.sim.environment import Environment
from onav.sim.experts.baselines import DEMONSTRATORS
from onav.sim.experts.script import ScriptActor
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import (
    Job,
    Unit,
    cut_into_units,
    require_objects,
    scenes_fingerprint,
    sources_of,
)
from onav.sim.navmesh_check import NavmeshCheck, Offsets, count_off_navmesh, warn_off_navmesh
from onav.sim.rollout import rollout
from onav.sim.simulator import Simulator
from onav.spec.actions import Action, Decision
from onav.spec.episode import file_stem
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol, protocol_file
from onav.spec.sensors import Observation
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.files import local_path, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.tasks.episode_file import EpisodeFile, write_episode_file
from onav.tasks.split import read_split
from onav.tasks.task import task_of

_EPISODES_PER_UNIT = 256
_SPLIT_FILE = "demos.json.gz"
_TALLY_FILE = "tally.json"


class Tally(msgspec.Struct):
    demonstrations: int = 0
    successes: int = 0
    steps: int = 0
    crashed: list[str] = []
    off_navmesh: list[Offsets] = []


@dataclass
class _RecordingJob(Job):
    label, result_type, final_files = "record", Tally, (_TALLY_FILE, _SPLIT_FILE)

    protocol: Protocol
    demonstrator: str
    noise: float
    seed: int
    goal_table: dict[str, int]
    out: Path

    def __post_init__(self) -> None:
        self.sensors = DEMONSTRATORS[self.demonstrator].sensors

    def files(self, unit: Unit) -> list[str]:
        return [f"content/{unit.name}-{file_stem(unit.scene_id)}.json.gz"]

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Tally:
        labels: dict[int, list[int | None]] = defaultdict(list)

        def keep_label(index: int, _: Environment, __: Observation, decision: Decision) -> None:
            labels[index].append(decision.label)

        actor = ScriptActor(DEMONSTRATORS[self.demonstrator], self.noise)
        episodes = [file.episode(position) for position in unit.positions]
        tally = Tally(crashed=[file.name_episode(position) for position in unit.crashed])
        tally.off_navmesh = list(filter(None, map(NavmeshCheck(simulator).offsets, episodes)))
        written = []
        for index, played in rollout(
            simulator, [actor], episodes, self.sensors, self.seed, keep_label
        ):
            replay = _reference_replay(played, labels.pop(index))
            written.append({**file.as_written(unit.positions[index]), "reference_replay": replay})
            tally.demonstrations += 1
            tally.successes += int(played.scores().success)
            tally.steps += len(played.actions)
        path = self.out / self.files(unit)[0]
        goals, annotations = file.goals_as_written(unit.scene_id), file.annotation_table
        write_episode_file(path, self.goal_table, written, goals, annotations)
        return tally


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
        digests.append(fingerprint([msgspec.json.decode(copied), file.annotation_table]))
    return fingerprint(digests)


@restores_process_state
def record(
    episodes: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    demonstrator: str = "frontier",
    noise: float = 0.15,
    protocol: str | Path = SMALL_CAMERA_PROTOCOL,
    seed: int = 0,
    limit: int | None = None,
    objects: str | Path | None = None,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Record a scripted demonstration of each episode.

    Returns counts of what was recorded, or None while other parts are unfinished.

    Args:
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        demonstrator: `frontier` or `shortest-path`.
        noise: About this share of the actions is random, each labelled with what the demonstrator
            would have done.
        protocol: The body, cameras and rules: a shipped name or a file.
        seed: Each episode's randomness follows from it.
        limit: Only so many episodes, from the first.
        objects: The folder of the models that Habitat-Web's episodes insert.
        runtime: The simulator and its workers.
    """
    if demonstrator not in DEMONSTRATORS:
        hint = did_you_mean(demonstrator, DEMONSTRATORS)
        raise OnavError(f"There is no demonstrator {demonstrator}. {hint}")
    if not 0 <= noise < 1:
        raise OnavError(f"--noise is a share of the actions, from 0 to below 1, not {noise}.")
    rules = load_protocol(protocol)
    split = read_split(local_path(episodes), limit, task=task_of(rules))
    output = Output(out, "record", [*split.places, scenes, objects, protocol_file(protocol)])
    folder = output.folder
    require_objects(split, objects)
    units = cut_into_units(split, scenes, objects, _EPISODES_PER_UNIT)
    job = _RecordingJob(rules, demonstrator, noise, seed, split.goal_table, folder)
    settings = {
        "episodes": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "scripted_demonstrator": demonstrator,
        "noise": noise,
        "seed": seed,
        "protocol": job.protocol,
        "simulator": identify_simulator(runtime, job),
        "units": len(units),
    }
    sources = sources_of(split, units, rules) | {
        "episodes: their other fields": _copied_digest(units)
    }

    def complete(tallies: Iterable[Tally]) -> None:
        total = Tally()
        for tally in tallies:
            total.demonstrations += tally.demonstrations
            total.successes += tally.successes
            total.steps += tally.steps
            total.crashed += tally.crashed
            total.off_navmesh += tally.off_navmesh
        for episode in total.crashed:
            log.warning(f"Not recorded, because it crashes the simulator: {episode}")
        off_navmesh = {"off_navmesh": count_off_navmesh(total.off_navmesh)}
        write_json(folder / _TALLY_FILE, msgspec.structs.asdict(total) | off_navmesh)
        write_episode_file(folder / _SPLIT_FILE, split.goal_table, [], {}, recorded_by=settings)

    if not run_job(output, job, units, runtime, settings, sources, complete):
        return None
    tally = read_json(folder / _TALLY_FILE, dict)
    warn_off_navmesh(tally.get("off_navmesh"), tally["demonstrations"])
    return tally
