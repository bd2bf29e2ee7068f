"""`onav encode`: derive a recipe's dataset from stored frames, with no simulator."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from onav.data.agreement import Comparison, refuse_disagreements, rules_of
from onav.data.corpus import Stored
from onav.formats.dataset import Dataset, verify_sizes
from onav.formats.inputs import Inputs
from onav.formats.migrate import was_begun_with
from onav.ingest.account import ACCOUNT_FILE
from onav.ingest.encode_job import EncodingJob
from onav.ingest.packer import Packer
from onav.ingest.template import packing_inputs
from onav.jobs.outputs import Output
from onav.sim.jobs.job import run_job
from onav.sim.jobs.runtime import Runtime
from onav.sim.jobs.units import Piece
from onav.spec.effects import (
    READ_BY_PACKING,
    idle_for_task,
    idle_in_packing,
    refuse_idle,
    refuse_options_but,
)
from onav.spec.recipe import FrameFormat, PackingRules, Recipe, read_recipe
from onav.spec.sensors import Sensor, SensorSuite
from onav.spec.streams import goal_streams
from onav.spec.written import Written
from onav.support.errors import OnavError
from onav.support.fingerprints import differences, fingerprint
from onav.support.json_files import read_json
from onav.support.process_state import public_function
from onav.support.settings import find_config
from onav.support.storage import place_of
from onav.support.trust import honours_trust_code

_LATER_RULES = ("failed", "blocked_steps", "overlong")
"""These rules can still leave out what the frames kept."""
_KEEPING = ("keep", "auto")
_SAID_OF_FRAMES = "recipe: what it says about the frames"


def _later_rules(dataset: Dataset, asked: PackingRules) -> dict[str, str]:
    """Return those of the recipe's rules that take out what the frames kept."""
    known = rules_of(dataset)
    return {
        name: getattr(asked, name)
        for name in _LATER_RULES
        if known.get(name, "keep") in _KEEPING and getattr(asked, name) not in _KEEPING
    }


def _rules(dataset: Dataset, asked: PackingRules) -> PackingRules:
    """Return the rules that the frames were packed by, with the recipe's later ones."""
    of_frames = {"failed": "keep"} | rules_of(dataset)
    return msgspec.convert(of_frames | _later_rules(dataset, asked), PackingRules)


def _require_agreement(
    dataset: Dataset, recipe: Recipe, written: Written, out: Path
) -> dict[str, str]:
    """Refuse a recipe that contradicts the frames, unless the job in `out` was begun with it.

    Returns the job's source that records those contradictions.
    """
    comparison = Comparison(recipe, written, [dataset])
    later = list(_later_rules(dataset, recipe.packing))
    found = [*comparison.protocol(), *comparison.frames(), *comparison.rules(but=later)]
    digest = fingerprint([(each.setting, each.asked) for each in found])
    if not was_begun_with(out, _SAID_OF_FRAMES, digest):
        refuse_disagreements(found)
    return {_SAID_OF_FRAMES: digest}


def _require_frames(dataset: Dataset, names: Iterable[str]) -> None:
    missing = sorted(set(names) - dataset.codecs.keys())
    if missing:
        raise OnavError(
            f"The recipe needs {' and '.join(missing)} frames, and {dataset.folder} has only "
            f"{', '.join(dataset.codecs)}. Pack frames with them, or take what reads them out of "
            "the recipe."
        )


def _changes_frames(dataset: Dataset, name: str) -> bool:
    """Return True if the stored frames differ from the camera's own."""
    camera = dataset.manifest.inputs.protocol.source_of(name).camera
    return dataset.codecs[name].changes_frames_of(camera)


def _require_exact_frames(dataset: Dataset, sensors: Mapping[str, Sensor]) -> None:
    """Refuse to compute a sensor from altered frames, since in acting it reads the camera's."""
    for name, sensor in sensors.items():
        for frame in sensor.needs:
            if _changes_frames(dataset, frame):
                raise OnavError(
                    f"The sensor {name} reads {frame}, which {dataset.folder} holds resized or "
                    "lossy, so an agent would get other readings than training. Pack the frames "
                    f"with this sensor among `sensors`, or with {frame} lossless at the camera's "
                    "size."
                )


def _formats(dataset: Dataset, recipe: Recipe) -> dict[str, FrameFormat]:
    """Return the formats of the copied frames, and those that acting must apply for an encoder."""
    _require_frames(dataset, [*recipe.stored_frames, *recipe.encoders_ahead])
    formats = {}
    for name, codec in dataset.codecs.items():
        is_encoded = name in recipe.encoders_ahead
        if name in recipe.stored_frames or (is_encoded and _changes_frames(dataset, name)):
            formats[name] = codec.settings
    return formats


def _copied_sensors(dataset: Dataset, inputs: Inputs) -> tuple[str, ...]:
    """Return the names of the sensors whose very readings the dataset holds."""
    theirs = dataset.manifest.inputs
    return tuple(
        name
        for name in inputs.sensor_suite().sensors
        if name in theirs.streams
        and name not in theirs.encoders
        and not differences(theirs.sensors.get(name), inputs.sensors.get(name))
    )


def _require_computable(dataset: Dataset, packer: Packer, copied: tuple[str, ...]) -> None:
    """Refuse the losses and the sensors that need more than the dataset holds."""
    if packer.needs_pose and not all(entry.has_poses for entry in dataset.entries):
        raise OnavError(
            f"Some of {dataset.folder} has no poses. Set auxiliary.view and auxiliary.map to 0."
        )
    sensors = packer.inputs.sensor_suite().sensors
    computed = {name: sensor for name, sensor in sensors.items() if name not in copied}
    _require_frames(dataset, packer.needs_of_losses | SensorSuite(computed).needs)
    _require_exact_frames(dataset, computed)


def _pieces(dataset: Dataset) -> list[Piece]:
    """Return a piece of work for each shard."""
    by_shard = defaultdict(list)
    for position, entry in enumerate(dataset.entries):
        by_shard[entry.shard].append(position)
    return [
        Piece(
            name=Path(shard).stem,
            file=dataset.storage.path(shard),
            positions=tuple(positions),
            cost=sum(dataset.entries[position].steps for position in positions),
        )
        for shard, positions in by_shard.items()
    ]


@public_function
@honours_trust_code
def encode(
    data: str | Path,
    out: str | Path,
    *,
    config: str | Path,
    overrides: Mapping[str, Any] | None = None,
    trust_code: bool = False,
    runtime: Runtime = Runtime(),
) -> dict[str, Any] | None:
    """Derive a recipe's features, tokens, small frames and targets from stored frames.

    Returns the account of what was encoded, or None while other parts are unfinished.

    Args:
        data: A dataset of frames, or its URL.
        out: The folder to write. The same call continues in it.
        config: The recipe: a shipped name or a file.
        overrides: Settings of the recipe, such as {"encoders.rgb.output": "tokens"}.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
        runtime: The workers and the part. No simulator is started.
    """
    plan = EncodingPlan(data, out, config, overrides)
    folder = plan.output.folder
    complete = partial(plan.job.packer.complete, origin=plan.origin)
    save_weights = partial(plan.perception.save_weights, folder)
    pieces = _pieces(plan.frames)
    if not run_job(
        plan.output, plan.job, pieces, runtime, plan.settings, plan.sources, complete, save_weights
    ):
        return None
    return read_json(folder / ACCOUNT_FILE, dict)


class EncodingPlan:
    """What `encode` is to do with these arguments. Making one checks them, and writes nothing."""

    def __init__(
        self,
        data: str | Path,
        out: str | Path,
        config: str | Path,
        overrides: Mapping[str, Any] | None,
    ) -> None:
        recipe, written = _read_recipe(config, overrides)
        source = place_of(data)
        local = source if isinstance(source, Path) else None
        self.output = Output(out, "encode", [local, find_config("recipe", config)])
        folder = self.output.folder
        self.frames = Dataset(source)
        if not self.frames.codecs:
            raise OnavError(f"{source} holds no frames to encode. Pack with --config frames.")
        verify_sizes(self.frames)
        manifest = self.frames.manifest
        agreement = _require_agreement(self.frames, recipe, written, folder)
        rules = _rules(self.frames, recipe.packing)
        recipe = msgspec.structs.replace(recipe, packing=rules)

        formats = _formats(self.frames, recipe)
        self.perception, inputs = packing_inputs(recipe, manifest.inputs.protocol, formats, folder)
        for name in goal_streams(inputs.streams, "text"):
            if name in inputs.encoders:
                texts = (Stored(self.frames, each).goal_text(name) for each in self.frames.entries)
                self.perception.require_readable(texts)
        refuse_idle(written, idle_for_task(inputs.streams))
        packer = Packer(recipe, rules, self.perception, inputs, manifest.categories, folder)
        copied = _copied_sensors(self.frames, inputs)
        _require_computable(self.frames, packer, copied)

        made_by = manifest.made_by.items()
        self.origin = {name: each for name, each in made_by if not name.endswith("losses")}
        self.origin |= {"rules": rules, "frames": manifest.fingerprint}
        self.settings = packer.settings(self.origin)
        self.sources = packer.sources | agreement
        self.job = EncodingJob(packer, source, recipe.cache, copied)

    def preview(self) -> Dataset:
        """Return the manifest and the index that the dataset will have. It cannot be read.

        The lengths of its demonstrations still count any steps that encoding will drop.
        """
        packer = self.job.packer
        preview = copy.copy(self.frames)
        preview.folder = self.output.folder
        preview.codecs = packer.inputs.stored_codecs()
        preview.manifest = msgspec.structs.replace(
            self.frames.manifest,
            inputs=packer.inputs,
            targets=packer.targets,
            made_by=msgspec.to_builtins(packer.made_by(self.origin)),
        )
        if packer.rules.failed == "leave-out":
            preview.entries = [each for each in preview.entries if each.success is not False]
        return preview


def _read_recipe(config: str | Path, overrides: Mapping[str, Any] | None) -> tuple[Recipe, Written]:
    """Read the recipe, and refuse any setting of the user's that encoding would ignore."""
    recipe, written = read_recipe(config, overrides)
    refuse_options_but(written, (*READ_BY_PACKING, "cache"), "encode")
    # The settings of frames are not idle here, since they are compared with the data's.
    idle = (each for each in idle_in_packing(recipe) if not each.setting.startswith("frames"))
    refuse_idle(written, idle)
    return recipe, written
