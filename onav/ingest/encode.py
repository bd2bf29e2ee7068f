"""`onav encode`: derive a recipe's dataset from stored frames, with no simulator."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from onav.data.agreement import Comparison, refuse_disagreements, rules_of
from onav.formats.codecs import CompressedFrames, resized
from onav.formats.dataset import Dataset, verify_sizes
from onav.formats.manifest import CONTEXT, TABLE, Entry, listed_digests, shard_name
from onav.formats.shards import Sample
from onav.ingest.account import ACCOUNT_FILE, FINAL_FILES, Packed, PackingOutcome
from onav.ingest.context import Context
from onav.ingest.packer import WITHOUT_INSTANCES, Packer, reads_instances
from onav.ingest.replay import LeftOut, steps_to_keep
from onav.ingest.rules import was_begun_with
from onav.ingest.template import packing_inputs
from onav.jobs.outputs import Output
from onav.sim.jobs.job import run_job
from onav.sim.jobs.runtime import Devices, Runtime
from onav.sim.jobs.units import Job, Piece
from onav.spec.effects import (
    READ_BY_PACKING,
    idle_for_task,
    idle_in_packing,
    refuse_idle,
    refuse_options_but,
)
from onav.spec.recipe import Cache, FrameFormat, PackingRules, Recipe, read_recipe
from onav.spec.sensors import Frames, Sensor, SensorSuite
from onav.spec.streams import GOAL_TEXT, as_text
from onav.spec.written import Written
from onav.support.errors import OnavError
from onav.support.fingerprints import differences, fingerprint
from onav.support.json_files import read_json
from onav.support.process_state import restores_process_state
from onav.support.settings import find_config
from onav.support.storage import Place, place_of
from onav.support.trust import honours_trust_code
from onav.tasks.task import in_words

_LATER_RULES = ("failed", "blocked_steps", "overlong")
"""What the frames kept, these can still leave out."""
_KEEPING = ("keep", "auto")
_SAID_OF_FRAMES = "recipe: what it says about the frames"


@dataclass
class _EncodingJob(Job[Piece]):
    label, result_type, final_files = "encode", Packed, FINAL_FILES
    listed_digests = staticmethod(listed_digests)

    packer: Packer
    source: Place
    cache: Cache
    copied: tuple[str, ...]
    """The sensors whose readings the frames' dataset holds."""
    needs_beyond_encoders: frozenset[str]

    def files(self, unit: Piece) -> list[str]:
        return [shard_name(unit.name)]

    def prepare(self, devices: Devices) -> None:
        self.packer.prepare(devices)
        sensors = self.packer.encoding.suite.sensors.items()
        suite = SensorSuite({name: each for name, each in sensors if name not in self.copied})
        self._encoding = replace(self.packer.encoding, suite=suite)
        self._dataset = Dataset(self.source, self.cache)

    def do(self, piece: Piece) -> Packed:
        outcomes: list[PackingOutcome] = []

        def samples() -> Iterator[Sample]:
            for entry in (self._dataset.entries[position] for position in piece.positions):
                outcome = partial(PackingOutcome, entry.scene, entry.episode_id, entry.steps)
                try:
                    sample, dropped = self._sample(entry)
                except LeftOut as reason:
                    outcomes.append(outcome(left_out=str(reason)))
                    continue
                steps = len(sample.arrays["actions"])
                outcomes.append(outcome(steps, dropped, None, entry.success, entry.drift))
                yield sample

        return self.packer.write(piece.name, samples(), outcomes)

    def _sample(self, entry: Entry) -> tuple[Sample, dict[str, int]]:
        dataset, rules, encoding = self._dataset, self.packer.rules, self._encoding
        protocol = dataset.manifest.inputs.protocol
        if entry.success is False and rules.failed == "leave-out":
            raise LeftOut("failed replay")
        stored = dataset.read(entry)
        context = Context(stored[CONTEXT], *dataset.read_files(entry, stored[CONTEXT + TABLE]))
        blocked = context.blocked
        kept, dropped = steps_to_keep(np.zeros_like(blocked), blocked, rules, protocol.max_steps)
        had = {
            name: CompressedFrames(codec, dataset.read_files(entry, stored[name + TABLE][kept]))
            for name, codec in dataset.codecs.items()
            if name in encoding.needs
        }
        readings = {name: np.asarray(stored[name])[kept] for name in self.copied}

        def frames_at(step: int) -> Frames:
            """Sensors and losses get frames of the camera's size, as in packing."""
            frames = {name: values[step] for name, values in readings.items()}
            for name in self.needs_beyond_encoders:
                (codec, files), camera = had[name], protocol.source_of(name).camera
                frames[name] = resized(codec.decompress(files[step]), camera.width, camera.height)
            return frames

        state_at = context.only(kept).states(frames_at, encoding.perception.crop())
        if reads_instances(self.needs_beyond_encoders) and not state_at(0).category_ids:
            raise OnavError(f"{entry.scene} had no semantic annotations. So {WITHOUT_INSTANCES}")
        arrays, files = encoding.encode(state_at, blocked[kept], True, had)
        own = ("actions", "labels", *(("gps", "compass") if entry.has_poses else ()))
        arrays = {name: stored[name][kept] for name in own} | arrays
        names = (entry.scene, entry.episode_id, entry.goal)
        return Sample(*names, arrays, entry.success, entry.drift, files), dropped


def _later_rules(dataset: Dataset, asked: PackingRules) -> dict[str, str]:
    """Return those of the recipe's rules that take out what the frames kept."""
    known = rules_of(dataset)
    return {
        name: getattr(asked, name)
        for name in _LATER_RULES
        if known.get(name, "keep") in _KEEPING and getattr(asked, name) not in _KEEPING
    }


def _require_agreement(
    dataset: Dataset, recipe: Recipe, written: Written, out: Path
) -> dict[str, str]:
    """Return the job's source for it, by which a folder that release 2 began still continues."""
    comparison = Comparison(recipe, written, [dataset])
    later = list(_later_rules(dataset, recipe.packing))
    found = [*comparison.protocol(), *comparison.frames(), *comparison.rules(but=later)]
    digest = fingerprint([(each.setting, each.asked) for each in found])
    if not was_begun_with(out, _SAID_OF_FRAMES, digest):
        refuse_disagreements(found)
    return {_SAID_OF_FRAMES: digest}


def _require_frames(dataset: Dataset, names: Iterable[str]) -> None:
    if missing := sorted(set(names) - dataset.codecs.keys()):
        raise OnavError(
            f"The recipe needs {' and '.join(missing)} frames, and {dataset.folder} has only "
            f"{', '.join(dataset.codecs)}. Pack frames with them, or take what reads them out of "
            "the recipe."
        )


def _require_exact_frames(dataset: Dataset, sensors: Mapping[str, Sensor]) -> None:
    """In acting, a sensor reads the camera's own frames."""
    protocol = dataset.manifest.inputs.protocol
    for name, sensor in sensors.items():
        for frame in sensor.needs:
            if dataset.codecs[frame].changes_frames_of(protocol.source_of(frame).camera):
                raise OnavError(
                    f"The sensor {name} reads {frame}, which {dataset.folder} holds resized or "
                    "lossy, so an agent would get other readings than training. Pack the frames "
                    f"with this sensor among `sensors`, or with {frame} lossless at the camera's "
                    "size."
                )


def _formats(dataset: Dataset, recipe: Recipe) -> dict[str, FrameFormat]:
    """Of the frames that are copied, and of those that acting must change for an encoder."""
    _require_frames(dataset, [*recipe.stored_frames, *recipe.encoders_ahead])
    protocol = dataset.manifest.inputs.protocol
    return {
        name: codec.settings
        for name, codec in dataset.codecs.items()
        if name in recipe.stored_frames
        or (
            name in recipe.encoders_ahead
            and codec.changes_frames_of(protocol.source_of(name).camera)
        )
    }


def _texts(dataset: Dataset) -> Iterator[str]:
    """Return what a text encoder will be given of each demonstration."""
    stream = dataset.manifest.inputs.streams.get(GOAL_TEXT)
    for entry in dataset.entries:
        if stream and stream.kind == "text":
            yield as_text(dataset.read(entry)[GOAL_TEXT][0])
        else:
            yield in_words(entry.goal)


def _pieces(dataset: Dataset) -> list[Piece]:
    """One for each shard."""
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


@restores_process_state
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
    recipe, written = read_recipe(config, overrides)
    refuse_options_but(written, (*READ_BY_PACKING, "cache"), "encode")
    # The frames' own settings are compared with the data's.
    idle = (each for each in idle_in_packing(recipe) if not each.setting.startswith("frames"))
    refuse_idle(written, idle)
    source = place_of(data)
    local = source if isinstance(source, Path) else None
    output = Output(out, "encode", [local, find_config("recipe", config)])
    dataset = Dataset(source)
    if not dataset.codecs:
        raise OnavError(f"{source} holds no frames to encode. Pack with --config frames.")
    verify_sizes(dataset)
    manifest = dataset.manifest
    agreement = _require_agreement(dataset, recipe, written, output.folder)
    of_frames = {"failed": "keep"} | rules_of(dataset)
    rules = msgspec.convert(of_frames | _later_rules(dataset, recipe.packing), PackingRules)
    recipe = msgspec.structs.replace(recipe, packing=rules)
    formats = _formats(dataset, recipe)
    perception, inputs = packing_inputs(recipe, manifest.inputs.protocol, formats, output.folder)
    if GOAL_TEXT in perception.encoders:
        perception.require_readable(_texts(dataset))
    refuse_idle(written, idle_for_task(inputs.streams))
    packer = Packer(recipe, rules, perception, inputs, manifest.categories, output.folder)
    if packer.needs_pose and not all(entry.has_poses for entry in dataset.entries):
        raise OnavError(
            f"Some of {source} has no poses. Set auxiliary.view and auxiliary.map to 0."
        )

    suite, theirs = inputs.sensor_suite(), manifest.inputs
    copied = tuple(
        name
        for name in suite.sensors
        if name in theirs.streams
        and name not in theirs.encoders
        and not differences(theirs.sensors.get(name), inputs.sensors.get(name))
    )
    computed = {name: sensor for name, sensor in suite.sensors.items() if name not in copied}
    needs = packer.needs_of_losses.union(*(sensor.needs for sensor in computed.values()))
    _require_frames(dataset, needs)
    _require_exact_frames(dataset, computed)
    job, pieces = _EncodingJob(packer, source, recipe.cache, copied, needs), _pieces(dataset)
    inherited = {k: v for k, v in manifest.made_by.items() if not k.endswith("losses")}
    origin = inherited | {"rules": rules, "frames": manifest.fingerprint}

    def complete(results: Iterable[Packed]) -> None:
        packer.complete(list(results), origin)

    settings = packer.settings(origin)
    save_weights = partial(perception.save_weights, output.folder)
    sources = packer.sources | agreement
    if not run_job(output, job, pieces, runtime, settings, sources, complete, save_weights):
        return None
    return read_json(output.folder / ACCOUNT_FILE, dict)
