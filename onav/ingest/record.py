"""`onav record`: scripted demonstrations, in Habitat-Web's format."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from onav.data.codecs import CompressedFrames
from onav.data.manifest import DEMONSTRATIONS_PER_SHARD, shard_name
from onav.ingest.account import FINAL_FILES, Packed
from onav.sim.environment import Environment
from onav.sim.experts.baselines import DEMONSTRATORS, script_named
from onav.sim.experts.script import ScriptActor
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import (
    SimulatorJob,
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
from onav.spec.episode import Demonstration, Episode, file_stem, refuse_lookalike_goals
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, Protocol, load_protocol, protocol_file
from onav.spec.recipe import load_recipe
from onav.spec.sensors import Observation
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.files import local_path, write_json
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json
from onav.support.outputs import Output
from onav.support.process_state import restores_process_state
from onav.support.settings import find_config
from onav.tasks.episode_file import EpisodeFile, write_episode_file
from onav.tasks.recognition import to_state
from onav.tasks.split import Split, read_split

if TYPE_CHECKING:
    from onav.ingest.packer import Packer, Shown

_EPISODES_PER_UNIT = 256
_SPLIT_FILE = "demos.json.gz"
_TALLY_FILE = "tally.json"
_RENDERED = "rendered"


class Tally(msgspec.Struct):
    demonstrations: int = 0
    successes: int = 0
    steps: int = 0
    crashed: list[str] = []
    off_navmesh: list[Offsets] = []
    packed: Packed | msgspec.UnsetType = msgspec.UNSET


@dataclass
class _RecordingJob(SimulatorJob):
    label, result_type = "record", Tally

    protocol: Protocol
    demonstrator: str
    noise: float
    seed: int
    goal_table: dict[str, int]
    out: Path
    packer: "Packer | None"

    def __post_init__(self) -> None:
        self._codecs = self.packer.inputs.stored_codecs() if self.packer else {}
        self._script = script_named(self.demonstrator, self.protocol)
        self._observed = self._script.frames_needed(self.protocol).union(self._codecs)
        self.sensors = self._observed.union(self.packer.needs if self.packer else ())
        of_dataset = [f"{_RENDERED}/{name}" for name in FINAL_FILES if self.packer]
        self.final_files = (*of_dataset, _TALLY_FILE, _SPLIT_FILE)

    def files(self, unit: Unit) -> list[str]:
        content = f"content/{unit.name}-{file_stem(unit.scene_id)}.json.gz"
        return [content, *([f"{_RENDERED}/{shard_name(unit.name)}"] if self.packer else [])]

    def prepare(self, gpu: int | None) -> None:
        if self.packer:
            self.packer.prepare(gpu)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Tally:
        episodes = {position: file.episode(position) for position in unit.positions}
        tally = Tally(crashed=[file.name_episode(position) for position in unit.crashed])
        offsets = map(NavmeshCheck(simulator).offsets, episodes.values())
        tally.off_navmesh, written = list(filter(None, offsets)), []

        def play(positions: Sequence[int]) -> Iterator["Shown"]:
            chosen = [episodes[position] for position in positions]
            for index, played, labels, frames in self._play(simulator, chosen):
                replay = _reference_replay(played, labels)
                written.append({**file.as_written(positions[index]), "reference_replay": replay})
                tally.demonstrations += 1
                tally.successes += int(played.scores().success)
                tally.steps += len(played.actions)
                shown = replace(played.episode, demonstration=_demonstration(played, labels))
                yield positions[index], shown, frames

        if self.packer:
            # One at a time, since packing uses the simulator between them.
            shown = (each for position in unit.positions for each in list(play([position])))
            tally.packed = self.packer.replay_unit(simulator, unit, file, shown, True)
        else:
            deque(play(unit.positions), maxlen=0)
        path = self.out / self.files(unit)[0]
        goals, annotations = file.goals_as_written(unit.scene_id), file.annotation_table
        tables = file.tables_read | to_state(self.protocol)
        write_episode_file(path, self.goal_table, written, goals, annotations, tables)
        return tally

    def _play(
        self, simulator: Simulator, episodes: Sequence[Episode]
    ) -> Iterator[tuple[int, Environment, list[int | None], dict[str, CompressedFrames]]]:
        """Each episode as it ends, with its index, its labels and its compressed frames."""
        labels: dict[int, list[int | None]] = defaultdict(list)
        files: dict[tuple[int, str], list[bytes]] = defaultdict(list)

        def watch(index: int, _: Environment, seen: Observation, decision: Decision) -> None:
            labels[index].append(decision.label)
            for name, codec in self._codecs.items():
                files[index, name].append(codec.compress(seen.frames[name]))

        actor = ScriptActor(self._script, self.noise)
        for index, played in rollout(
            simulator, [actor], episodes, self._observed, self.seed, watch
        ):
            frames = {
                n: CompressedFrames(c, files.pop((index, n), [])) for n, c in self._codecs.items()
            }
            yield index, played, labels.pop(index, []), frames


def _demonstration(played: Environment, labels: list[int | None]) -> Demonstration:
    """As it would be read from the file."""
    to_learn = [
        a if label is None else label for a, label in zip(played.actions, labels, strict=True)
    ]
    poses = np.array([(*pose.position, *pose.rotation) for pose in played.poses[1:]])
    return Demonstration(np.array(played.actions, np.int8), np.array(to_learn, np.int8), poses)


def _packing(
    config: str | Path,
    overrides: Mapping[str, Any] | None,
    protocol: Protocol,
    split: Split,
    out: Path,
) -> tuple["Packer", Callable[[], None]]:
    """The packer, and what stores its encoders' weights. Recording alone needs no torch."""
    from onav.ingest.packer import Packer
    from onav.ingest.template import packing_inputs

    recipe = load_recipe(config, overrides)
    if recipe.protocol != SMALL_CAMERA_PROTOCOL and load_protocol(recipe.protocol) != protocol:
        raise OnavError(f"The recipe is for another protocol. Add --protocol {recipe.protocol}.")
    refuse_lookalike_goals((episode.category for episode in split.episodes), "The episodes")
    # Without --objects, episodes that have any have been refused.
    has_objects = any(episode.object_templates for episode in split.episodes)
    rules = msgspec.structs.replace(
        recipe.packing, **{"inserted_objects": "keep"} if has_objects else {}
    )
    perception, inputs = packing_inputs(recipe, protocol)
    packer = Packer(recipe, rules, perception, inputs, split.goals, out / _RENDERED)
    return packer, partial(perception.save_weights, packer.out)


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
    config: str | Path | None = None,
    overrides: Mapping[str, Any] | None = None,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Record a scripted demonstration of each episode.

    Returns counts of what was recorded, or None while other parts are unfinished.

    Args:
        episodes: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        demonstrator: `frontier` searches, or follows an instruction's route. `shortest-path` and
            `reference-path` know the way.
        noise: About this share of the actions is random, each labelled with what the demonstrator
            would have done.
        protocol: The body, cameras and rules: a shipped name or a file. The default gives way to
            that of the episodes' task.
        seed: Each episode's randomness follows from it.
        limit: Only so many episodes, from the first.
        objects: The folder of the models that Habitat-Web's episodes insert.
        config: A recipe, such as `frames`, whose dataset is written to OUT/rendered on the way.
        overrides: Settings of that recipe, such as {"frames.rgb.width": 224}.
        runtime: The simulator and its workers.
    """
    if demonstrator not in DEMONSTRATORS:
        hint = did_you_mean(demonstrator, DEMONSTRATORS)
        raise OnavError(f"There is no demonstrator {demonstrator}. {hint}")
    if not 0 <= noise < 1:
        raise OnavError(f"--noise is a share of the actions, from 0 to below 1, not {noise}.")
    split = read_split(local_path(episodes), limit, protocols=[load_protocol(protocol)])
    rules = split.protocol
    split.require_goals()
    if overrides and not config:
        raise OnavError(
            f"--{next(iter(overrides))} is a setting of a recipe. Name one in --config."
        )
    configs = [protocol_file(protocol), config and find_config("recipe", config)]
    read, unused = [*split.places, scenes, objects, *configs], [] if config else [_RENDERED]
    output = Output(out, "record", read, unused)
    folder = output.folder
    require_objects(split, objects)
    units = cut_into_units(
        split, scenes, objects, DEMONSTRATIONS_PER_SHARD if config else _EPISODES_PER_UNIT
    )
    packer, save_weights = (
        _packing(config, overrides, rules, split, folder) if config else (None, None)
    )
    job = _RecordingJob(rules, demonstrator, noise, seed, split.goal_table, folder, packer)
    settings: dict[str, Any] = {
        "episodes": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "scripted_demonstrator": demonstrator,
        "noise": noise,
        "seed": seed,
        "protocol": job.protocol,
        "simulator": identify_simulator(runtime, rules),
        "units": len(units),
    }
    sources = sources_of(split, units, rules) | {
        "episodes: their other fields": _copied_digest(units)
    }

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
        for episode in total.crashed:
            log.warning(f"Not recorded, because it crashes the simulator: {episode}")
        off_navmesh = {"off_navmesh": count_off_navmesh(total.off_navmesh)}
        write_json(folder / _TALLY_FILE, msgspec.to_builtins(total) | off_navmesh)
        tables = {"recorded_by": settings} | to_state(rules)
        write_episode_file(folder / _SPLIT_FILE, split.goal_table, [], {}, None, tables)

    claimed = settings
    if packer:
        claimed = settings | {_RENDERED: packer.settings({"rules": packer.rules})}
        sources |= packer.sources
    if not run_job(output, job, units, runtime, claimed, sources, complete, save_weights):
        return None
    tally = read_json(folder / _TALLY_FILE, dict)
    warn_off_navmesh(tally.get("off_navmesh"), tally["demonstrations"])
    return tally
