"""`onav pack`: replay demonstrations, encode what they saw, and write shards."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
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
from onav.encoders.devices import device_of, reproducible_inference
from onav.encoders.perception import Perception
from onav.ingest.account import ACCOUNT_FILE, PackingOutcome, draw_up, warn_about
from onav.ingest.encoding import Encoding
from onav.ingest.replay import LeftOut, Refused, Replayed, replay
from onav.ingest.template import packing_inputs
from onav.policies.losses.loss import build_losses, recorded_losses, stored_targets
from onav.sim.environment import GoalDistance
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Job, Unit, cut_into_units, scenes_fingerprint, sources_of
from onav.sim.navmesh_check import NavmeshCheck
from onav.sim.simulator import Simulator
from onav.spec.episode import Episode, refuse_lookalike_goals
from onav.spec.protocol import load_protocol, protocol_file
from onav.spec.recipe import PackingRules, Recipe, load_recipe
from onav.spec.sensors import State
from onav.spec.streams import DataSpec
from onav.support.errors import OnavError, log
from onav.support.files import local_path, write_json
from onav.support.json_files import read_json
from onav.support.outputs import Output, code_sources
from onav.support.process_state import restores_process_state
from onav.support.settings import find_config, merge
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import task_of

DEFAULT_RECIPE = "tiny-transformer"


class _Packed(msgspec.Struct):
    shard: WrittenShard
    outcomes: list[PackingOutcome] = msgspec.field(name="fates")  # As release 1 stored them.


@dataclass
class _PackingJob(Job):
    label, result_type = "pack", _Packed
    final_files = (ACCOUNT_FILE, INDEX_FILE, MANIFEST_FILE)
    listed_digests = staticmethod(listed_digests)

    inputs: Inputs
    recipe: Recipe
    rules: PackingRules
    categories: tuple[str, ...]
    sensors: frozenset[str]
    inserts_objects: bool
    out: Path

    def __post_init__(self) -> None:
        self.protocol = self.inputs.protocol

    @property
    def _reads_instances(self) -> bool:
        return any(name.endswith("semantic") for name in self.sensors)

    def files(self, unit: Unit) -> list[str]:
        return [shard_name(unit.name)]

    def prepare(self, gpu: int | None) -> None:
        perception = Perception.stored(self.inputs, self.out).to(device_of(gpu))
        self._encoding = _encoding(perception, self.inputs, self.recipe, self.categories)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> _Packed:
        if self._reads_instances and not simulator.has_semantics:
            raise OnavError(
                f"{unit.scene.file} has no semantic annotations. Install them, or set "
                "auxiliary.categories and auxiliary.segmentation to 0, and use no sensor that "
                "reads them."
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
        ids = self._instance_ids(simulator, file, episode) if self._reads_instances else ()
        measure = cache(lambda: GoalDistance(simulator, episode.goal))
        lasting: dict[str, Any] = {
            "memory": {},
            "episode": episode,
            "goal_ids": simulator.instance_ids(episode.goal),
            "category_ids": ids,
            "path": played.gps,
            "crop": self._encoding.crop,
            "measure": (lambda at: measure().as_scored(at)) if episode.goal.is_located else None,
        }

        def state_at(step: int) -> State:
            pose, (forward, right) = played.poses[step], played.gps[step].tolist()
            return State(
                step=step,
                frames=simulator.observe(pose, self.sensors),
                gps=(forward, right),
                compass=float(played.compass[step]),
                pose=pose,
                **lasting,
            )

        encoded = self._encoding.encode(state_at, len(played.poses), simulator.runs_elsewhere)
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


def _encoding(
    perception: Perception, inputs: Inputs, recipe: Recipe, categories: tuple[str, ...]
) -> Encoding:
    losses = build_losses(recipe, DataSpec(inputs.protocol, inputs.streams, categories))
    return Encoding(perception, inputs.sensor_suite(), losses)


@restores_process_state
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
    """Replay demonstrations into WebDataset shards, with a recipe's encoders, sensors and losses.

    Returns the account of what was packed, or None while other parts are unfinished.

    Args:
        demos: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        config: The recipe: a shipped name or a file.
        overrides: Settings of the recipe, such as {"packing.failed": "leave-out"}.
        protocol: A shipped name or a file, in place of the recipe's.
        limit: Only so many episodes, from the first.
        objects: The folder of the models that Habitat-Web's episodes insert.
        runtime: The simulator and its workers.
    """
    recipe = load_recipe(config, overrides)
    rules, chosen_protocol = recipe.packing, load_protocol(protocol or recipe.protocol)
    if objects is not None:
        if merge({}, overrides or {}).get("packing", {}).get("inserted_objects") == "leave-out":
            raise OnavError(
                "--objects inserts what --packing.inserted_objects leaves out. Drop one."
            )
        rules = msgspec.structs.replace(rules, inserted_objects="keep")
    split = read_split(local_path(demos), limit, rules.source, task_of(chosen_protocol))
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
    perception, inputs = packing_inputs(recipe, chosen_protocol)
    encoding = _encoding(perception, inputs, recipe, categories := tuple(split.goals))
    targets = stored_targets(encoding.losses)
    own_losses, loss_code = recorded_losses(recipe)
    job = _PackingJob(
        inputs, recipe, rules, categories, encoding.needs, objects is not None, folder
    )
    made_by = {
        "demonstrations": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "rules": rules,
        "simulator": identify_simulator(runtime, job),
        **({} if objects is None else {"objects_inserted": True}),
        **({"losses": own_losses} if own_losses else {}),
    }
    settings = {**made_by, "inputs": inputs, "targets": targets, "units": len(units)}
    sources = sources_of(split, units, chosen_protocol) | code_sources(inputs.code() | loss_code)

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
        code = {"code_of_losses": loss_code} if loss_code else {}
        complete_dataset(folder, inputs, targets, split.goals, shards, made_by | code)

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
