"""`onav pack`: replay demonstrations, encode what they saw, and write shards."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from onav.data.inputs import Inputs
from onav.data.manifest import (
    INDEX_FILE,
    MANIFEST_FILE,
    WrittenShard,
    complete_dataset,
    listed_digests,
)
from onav.data.shard_writer import (
    DEMONSTRATIONS_PER_SHARD,
    Sample,
    shard_name,
    step_arrays,
    write_shard,
)
from onav.data.targets import target_streams
from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.ingest.account import ACCOUNT_FILE, PackingOutcome, draw_up, warn_about
from onav.ingest.encoding import encode_steps, sensors_for
from onav.ingest.replay import LeftOut, Refused, Replayed, replay
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Job, Unit, cut_into_units, scenes_fingerprint, sources_of
from onav.sim.navmesh_check import NavmeshCheck
from onav.sim.simulator import Simulator
from onav.spec.episode import Episode, refuse_lookalike_goals
from onav.spec.protocol import load_protocol, protocol_file
from onav.spec.recipe import PackingRules, load_recipe
from onav.spec.streams import Stream
from onav.support.errors import OnavError, log
from onav.support.files import local_path, write_json
from onav.support.json_files import read_json
from onav.support.outputs import Output, code_sources
from onav.support.settings import find_config, merge
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split

DEFAULT_RECIPE = "tiny-transformer"


class _Packed(msgspec.Struct):
    shard: WrittenShard
    outcomes: list[PackingOutcome]


@dataclass
class _PackingJob(Job):
    label, result_type = "pack", _Packed
    final_files = (ACCOUNT_FILE, INDEX_FILE, MANIFEST_FILE)
    listed_digests = staticmethod(listed_digests)

    inputs: Inputs
    rules: PackingRules
    targets: dict[str, Stream]
    categories: list[str]
    inserts_objects: bool
    out: Path

    def __post_init__(self) -> None:
        self.protocol = self.inputs.protocol
        self.sensors = sensors_for(self.inputs.streams, self.targets)

    def files(self, unit: Unit) -> list[str]:
        return [shard_name(unit.name)]

    def prepare(self, gpu: int | None) -> None:
        self._perception = Perception.stored(self.inputs, self.out).to(device_of(gpu))

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> _Packed:
        if "semantic" in self.sensors and not simulator.has_semantics:
            raise OnavError(
                f"{unit.scene.file} has no semantic annotations. Install them, or set "
                "auxiliary.categories and auxiliary.segmentation to 0."
            )
        outcomes, check = [], NavmeshCheck(simulator)

        def samples() -> Iterator[Sample]:
            for position in sorted(unit.positions + unit.crashed):
                episode = file.episode(position, self.rules.source)
                shown = episode.demonstration
                read = len(shown.actions) + shown.steps_after_stop if shown else 0
                simulator.insert(())
                offsets = None if position in unit.crashed else check.offsets(episode)
                outcome = partial(
                    PackingOutcome, unit.scene_name, episode.episode_id, read, off_navmesh=offsets
                )
                try:
                    if position in unit.crashed:
                        raise LeftOut("crashes the simulator")
                    played = replay(simulator, episode, self.rules, self.inserts_objects)
                except LeftOut as reason:
                    outcomes.append(outcome(left_out=str(reason)))
                    continue
                except Refused as error:
                    raise OnavError(f"{file.name_episode(position)}: {error}.") from None
                dropped = {reason: n for reason, n in played.dropped_steps.items() if n}
                outcomes.append(
                    outcome(len(played.actions), dropped, None, played.success, played.drift)
                )
                yield self._sample(simulator, unit, file, episode, played)

        with reproducible_inference():
            return _Packed(write_shard(self.out, unit.name, samples()), outcomes)

    def _sample(
        self,
        simulator: Simulator,
        unit: Unit,
        file: EpisodeFile,
        episode: Episode,
        played: Replayed,
    ) -> Sample:
        encoded = encode_steps(
            lambda step: simulator.observe(played.poses[step], self.sensors),
            played.gps,
            played.compass,
            [pose.tilt for pose in played.poses],
            self._perception,
            self.protocol,
            self.targets,
            self._instance_ids(simulator, file, episode) if "semantic" in self.sensors else (),
            overlap=simulator.runs_elsewhere,
        )
        arrays = step_arrays(played.actions, played.labels, played.gps, played.compass) | encoded
        names = (unit.scene_name, episode.episode_id, episode.goal.category)
        return Sample(*names, arrays, played.success, played.drift)

    def _instance_ids(
        self, simulator: Simulator, file: EpisodeFile, episode: Episode
    ) -> list[tuple[int, ...] | None]:
        """Of each category, or None where they are not known."""
        goals = file.scene_goals(episode.scene_id)
        known = {g.category: simulator.instance_ids(g) or None for g in (episode.goal, *goals)}
        for item in episode.inserted_objects:
            if item.category:
                known[item.category] = (*(known.get(item.category) or ()), item.id)
        # Without the scene's table of goals, a category that is not named may still be there.
        return [known.get(name, () if goals else None) for name in self.categories]


def pack(
    demos: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    config: str | Path = DEFAULT_RECIPE,
    overrides: Mapping[str, Any] | None = None,
    protocol: str | Path | None = None,
    limit: int | None = None,
    objects: str | Path | None = None,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Pack demonstrations with a recipe's encoders, rules and auxiliary targets.

    `objects` is the folder of the models that some of Habitat-Web's demonstrations insert.
    Returns the account of what was packed, or None while other parts are unfinished.
    """
    recipe = load_recipe(config, overrides)
    rules, chosen_protocol = recipe.packing, load_protocol(protocol or recipe.protocol)
    if objects is not None:
        if merge({}, overrides or {}).get("packing", {}).get("inserted_objects") == "leave-out":
            raise OnavError(
                "--objects inserts what --packing.inserted_objects leaves out. Drop one."
            )
        rules = msgspec.structs.replace(rules, inserted_objects="keep")
    split = read_split(local_path(demos), limit, rules.source)
    configs = [find_config("recipe", config), protocol_file(protocol or recipe.protocol)]
    output = Output(out, "pack", [*split.places, scenes, objects, *configs])
    folder = output.folder
    refuse_lookalike_goals((episode.category for episode in split.episodes), demos)
    if not any(episode.demonstration_steps for episode in split.episodes):
        raise OnavError(
            f"No episode in {demos} has a {rules.source}. Record demonstrations with `onav "
            "record`, or set --packing.source to reference_replay or shortest_paths as fits."
        )
    inserting = sum(episode.object_templates is not None for episode in split.episodes)
    if inserting and rules.inserted_objects == "leave-out":
        log.warning(
            f"{inserting:,} demonstration(s) have inserted objects, and will be left out. To pack "
            "them too, stop now, and name their models in --objects with another --out."
        )
    units = cut_into_units(split, scenes, objects, DEMONSTRATIONS_PER_SHARD)
    perception = Perception.pretrained(recipe.encoders, chosen_protocol.camera)
    inputs = perception.describe(chosen_protocol, rules.blocked_steps == "drop")
    targets = target_streams(recipe.auxiliary.active, inputs, len(split.goals))
    job = _PackingJob(inputs, rules, targets, split.goals, objects is not None, folder)
    made_by = {
        "demonstrations": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "rules": rules,
        "simulator": identify_simulator(runtime, job),
        **({} if objects is None else {"objects_inserted": True}),
    }
    settings = {**made_by, "inputs": inputs, "targets": targets, "units": len(units)}
    sources = sources_of(split, units) | code_sources(inputs.code())

    def complete(results: Iterable[_Packed]) -> None:
        done = list(results)
        unusable = [
            PackingOutcome(
                each.scene,
                each.episode_id,
                each.steps,
                left_out="unusable",
                problem=each.error.problem,
            )
            for each in split.unusable
        ]
        account = draw_up([outcome for packed in done for outcome in packed.outcomes] + unusable)
        write_json(folder / ACCOUNT_FILE, account)
        if not account["packed"]:
            warn_about(read_json(folder / ACCOUNT_FILE, dict))
            raise OnavError(
                f"Every demonstration was left out: {account['left_out']}. The recipe's `packing` "
                "settings decide that."
            )
        shards = [packed.shard for packed in done]
        complete_dataset(folder, inputs, targets, split.goals, shards, made_by)

    if not run_job(
        output,
        job,
        units,
        runtime,
        settings,
        sources,
        complete,
        partial(perception.save_weights, folder),
    ):
        return None
    account = read_json(folder / ACCOUNT_FILE, dict)
    warn_about(account)
    return account
