"""`onav pack`: replay demonstrations, encode what they saw, and write shards."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from onav.formats.manifest import DEMONSTRATIONS_PER_SHARD
from onav.ingest.account import (
    ACCOUNT_FILE,
    CRASHED,
    Packed,
    PackingOutcome,
    warn_about,
)
from onav.ingest.dataset_job import DatasetJob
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
from onav.spec.recipe import PackingRules, Recipe, read_recipe
from onav.spec.written import Written
from onav.support.errors import OnavError, log
from onav.support.files import local_path
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.settings import find_config
from onav.support.trust import honours_trust_code
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import Split, read_split

DEFAULT_RECIPE = "tiny-transformer"


@dataclass
class _PackingJob(SimulatorJob, DatasetJob[Unit]):
    """Packs each unit of a split's demonstrations into a shard."""

    label = "pack"
    result_type = Packed

    packer: Packer
    inserts_objects: bool

    def __post_init__(self) -> None:
        self.protocol = self.packer.inputs.protocol
        self.sensors = self.packer.needs

    def crashed(self, result: Packed) -> list[str]:
        lost = (each for each in result.outcomes if each.left_out == CRASHED)
        return [f"{each.scene}/{each.episode_id}" for each in lost]

    def prepare(self, devices: Devices) -> None:
        self.packer.prepare(devices)

    def run(self, simulator: Simulator, unit: Unit, file: EpisodeFile) -> Packed:
        source = self.packer.rules.source
        positions = sorted(unit.positions + unit.crashed)
        # Each is parsed only in its turn, since a long demonstration takes much memory.
        shown: Iterator[Shown] = ((at, file.episode(at, source), {}) for at in positions)
        is_scripted = partial(was_scripted, file, source)
        return self.packer.replay_unit(
            simulator, unit, file, shown, self.inserts_objects, is_scripted
        )


@public_function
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
    recipe, written = _read_recipe(config, overrides, protocol)
    rules = recipe.packing
    if objects is not None:
        rules = rules_with_objects(rules, written)
    named = protocol or protocol_asked_by(recipe, written)
    offered = None if named is None else [load_protocol(named)]
    split = read_split(local_path(demos), limit, rules.source, offered, spread)
    split.protocol.require_discrete_actions()
    configs = [find_config("recipe", config), protocol_file(protocol or recipe.protocol)]
    output = Output(out, "pack", [*split.places, scenes, objects, *configs])
    rules = rules_as_begun(rules, output.folder)
    _check_demonstrations(demos, split, rules, objects)
    units = cut_into_units(split, scenes, objects, DEMONSTRATIONS_PER_SHARD)

    perception, inputs = packing_inputs(recipe, split.protocol, out=output.folder)
    perception.require_readable(split.texts)
    refuse_idle(written, idle_for_task(inputs.streams))
    packer = Packer(recipe, rules, perception, inputs, split.goals, output.folder)

    origin: dict[str, Any] = {
        "demonstrations": split.fingerprint,
        "scenes": scenes_fingerprint(units),
        "rules": rules,
        "simulator": identify_simulator(runtime, split.protocol),
    }
    if objects is not None:
        origin["objects_inserted"] = True
    settings = packer.settings(origin) | {"units": len(units)}
    sources = sources_of(split, units, split.protocol) | packer.sources
    job = _PackingJob(packer, inserts_objects=objects is not None)
    complete = partial(packer.complete, origin=origin, others=_unusable(split))
    save_weights = partial(perception.save_weights, output.folder)
    if not run_job(output, job, units, runtime, settings, sources, complete, save_weights):
        return None
    account = read_json(output.folder / ACCOUNT_FILE, dict)
    warn_about(account)
    return account


def _read_recipe(
    config: str | Path, overrides: Mapping[str, Any] | None, protocol: str | Path | None
) -> tuple[Recipe, Written]:
    """Read the recipe, and refuse any setting of the user's that packing would ignore."""
    recipe, written = read_recipe(config, overrides)
    refuse_options_but(written, READ_BY_PACKING, "pack")
    refuse_idle(written, idle_in_packing(recipe))
    if protocol is not None:
        written.refuse_other_option("protocol", protocol, "--protocol")
    return recipe, written


def _check_demonstrations(
    demos: str | Path, split: Split, rules: PackingRules, objects: str | Path | None
) -> None:
    """Refuse a split with nothing to pack, and warn at once of what will be left out."""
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


def _unusable(split: Split) -> list[PackingOutcome]:
    """Return the outcomes of the demonstrations that could not even be read."""
    return [
        PackingOutcome(
            each.scene, each.episode_id, each.steps, left_out="unusable", problem=each.error.problem
        )
        for each in split.unusable
    ]
