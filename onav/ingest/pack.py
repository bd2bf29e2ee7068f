"""`onav pack`: replay demonstrations, encode what they saw, and write shards."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD, listed_digests, shard_name
from onav.ingest.account import (
    ACCOUNT_FILE,
    CRASHED,
    FINAL_FILES,
    Packed,
    PackingOutcome,
    warn_about,
)
from onav.ingest.packer import Packer, Shown
from onav.ingest.recording import was_scripted
from onav.ingest.rules import protocol_asked_by, rules_as_begun, rules_with_objects
from onav.ingest.template import packing_inputs
from onav.jobs.outputs import Output
from onav.sim.jobs.job import identify_simulator, run_job
from onav.sim.jobs.runtime import Devices, Runtime
from onav.sim.jobs.units import (
    SimulatorJob,
    Unit,
    cut_into_units,
    refuse_unused_objects,
    scenes_fingerprint,
    sources_of,
)
from onav.sim.simulator import Simulator
from onav.spec.effects import (
    READ_BY_PACKING,
    idle_for_task,
    idle_in_packing,
    refuse_idle,
    refuse_options_but,
)
from onav.spec.protocol import load_protocol, protocol_file
from onav.spec.recipe import read_recipe
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.json_files import read_json
from onav.support.process_state import restores_process_state
from onav.support.settings import find_config
from onav.support.trust import honours_trust_code
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split

DEFAULT_RECIPE = "tiny-transformer"


@dataclass
class _PackingJob(SimulatorJob):
    label, result_type, final_files = "pack", Packed, FINAL_FILES
    listed_digests = staticmethod(listed_digests)

    packer: Packer
    inserts_objects: bool

    def __post_init__(self) -> None:
        self.protocol, self.sensors = self.packer.inputs.protocol, self.packer.needs

    def files(self, unit: Unit) -> list[str]:
        return [shard_name(unit.name)]

    def crashed(self, result: Packed) -> list[str]:
        lost = (each for each in result.outcomes if each.left_out == CRASHED)
        return [f"{each.scene}/{each.episode_id}" for each in lost]

    def prepare(self, devices: Devices) -> None:
        self.packer.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Packed:
        positions, source = sorted(unit.positions + unit.crashed), self.packer.rules.source
        shown: Iterable[Shown] = ((at, file.episode(at, source), {}) for at in positions)
        is_scripted = partial(was_scripted, file, source)
        inserts = self.inserts_objects
        return self.packer.replay_unit(simulator, unit, file, shown, inserts, is_scripted)


@restores_process_state
@honours_trust_code
def pack(
    demos: str | Path,
    scenes: str | Path,
    out: str | Path,
    *,
    config: str | Path = DEFAULT_RECIPE,
    overrides: Mapping[str, Any] | None = None,
    protocol: str | Path | None = None,
    limit: int | None = None,
    spread: bool = False,
    objects: str | Path | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Replay demonstrations into WebDataset shards, with a recipe's encoders, sensors and losses.

    Returns the account of what was packed, or None while other parts are unfinished.

    Args:
        demos: A Habitat split file, its folder, or one content file.
        scenes: The folder that scene ids are relative to.
        out: The folder to write. The same call continues in it.
        config: The recipe: a shipped name or a file. `frames` stores frames for `encode`.
        overrides: Settings of the recipe, such as {"packing.failed": "leave-out"}.
        protocol: A shipped name or a file, in place of the recipe's. A shipped recipe's
            `hm3d-small` gives way to the episodes' own protocol, or to their benchmark's.
        limit: Only so many episodes, from the first.
        spread: Take the `limit` from all the scenes instead. A larger sample holds a smaller one.
        objects: The folder of the models that Habitat-Web's episodes insert.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The simulator and its workers.
    """
    recipe, written = read_recipe(config, overrides)
    refuse_options_but(written, READ_BY_PACKING, "pack")
    refuse_idle(written, idle_in_packing(recipe))
    if protocol is not None:
        written.refuse_other_option("protocol", protocol, "--protocol")
    rules = recipe.packing
    named = protocol or protocol_asked_by(recipe, written)
    offered = None if named is None else [load_protocol(named)]
    if objects is not None:
        rules = rules_with_objects(rules, written)
    split = read_split(local_path(demos), limit, rules.source, offered, spread)
    chosen_protocol = split.protocol
    configs = [find_config("recipe", config), protocol_file(protocol or recipe.protocol)]
    output = Output(out, "pack", [*split.places, scenes, objects, *configs])
    folder = output.folder
    rules = rules_as_begun(rules, folder)
    if not any(episode.demonstration_steps for episode in split.episodes):
        raise OnavError(
            f"No episode in {demos} has a {rules.source}. Record demonstrations with `onav "
            "record`, or set --packing.source to reference_replay or shortest_paths as fits."
        )
    refuse_unused_objects(local_path(demos), split, objects)
    inserting = sum(episode.object_templates is not None for episode in split.episodes)
    if inserting and rules.inserted_objects == "leave-out":
        log.warning(
            f"{inserting:,} demonstration(s) have inserted objects, and will be left out. To pack "
            "them too, stop now, and name their models in --objects with another --out."
        )
    units = cut_into_units(split, scenes, objects, DEMONSTRATIONS_PER_SHARD)
    perception, inputs = packing_inputs(recipe, chosen_protocol, out=folder)
    perception.require_readable(split.texts)
    refuse_idle(written, idle_for_task(inputs.streams))
    packer = Packer(recipe, rules, perception, inputs, split.goals, folder)
    job = _PackingJob(packer, objects is not None)
    origin = {
        "demonstrations": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "rules": rules,
        "simulator": identify_simulator(runtime, chosen_protocol),
        **({} if objects is None else {"objects_inserted": True}),
    }
    settings = packer.settings(origin) | {"units": len(units)}
    sources = sources_of(split, units, chosen_protocol) | packer.sources
    unusable = [
        PackingOutcome(u.scene, u.episode_id, u.steps, left_out="unusable", problem=u.error.problem)
        for u in split.unusable
    ]

    def complete(results: Iterable[Packed]) -> None:
        packer.complete(list(results), origin, unusable)

    save_weights = partial(perception.save_weights, folder)
    if not run_job(output, job, units, runtime, settings, sources, complete, save_weights):
        return None
    account = read_json(folder / ACCOUNT_FILE, dict)
    warn_about(account)
    return account
