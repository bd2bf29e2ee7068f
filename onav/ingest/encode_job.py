"""The work of `onav encode`: each shard of frames becomes a shard of a recipe's streams."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace

import numpy as np

from onav.formats.codecs import CompressedFrames, resized
from onav.formats.dataset import Dataset
from onav.formats.manifest import CONTEXT, TABLE, Entry
from onav.formats.shards import Sample, open_shard
from onav.ingest.account import Packed, PackingOutcome
from onav.ingest.context import Context
from onav.ingest.dataset_job import DatasetJob
from onav.ingest.encoding import SampleBuilder, inference
from onav.ingest.packer import WITHOUT_INSTANCES, Packer
from onav.ingest.rendering import reads_instances
from onav.ingest.rules import FAILED_REPLAY, LeftOut, require_own_end, steps_to_keep
from onav.sim.jobs.runtime import Devices
from onav.sim.jobs.units import Piece
from onav.spec.recipe import Cache
from onav.spec.sensors import Frames, SensorSuite
from onav.spec.streams import LABEL_STREAMS, POSE_STREAMS, VELOCITIES, Arrays
from onav.support.errors import OnavError
from onav.support.storage import Place


@dataclass
class EncodingJob(DatasetJob[Piece]):
    """Encodes each shard of frames into a shard with the same name."""

    label = "encode"
    result_type = Packed

    packer: Packer
    source: Place
    cache: Cache
    copied: tuple[str, ...]
    """The sensors whose readings the dataset of frames holds already."""

    def prepare(self, devices: Devices) -> None:
        self.packer.prepare(devices)
        sensors = self.packer.encoding.suite.sensors
        computed = {name: sensor for name, sensor in sensors.items() if name not in self.copied}
        self._encoding = replace(self.packer.encoding, suite=SensorSuite(computed))
        self._dataset = Dataset(self.source, self.cache)
        self._protocol = self._dataset.manifest.inputs.protocol

    def do(self, piece: Piece) -> Packed:
        outcomes = []
        with inference(overlap=True) as thread, open_shard(self.packer.out, piece.name) as shard:
            for position in piece.positions:
                entry = self._dataset.entries[position]
                outcome = PackingOutcome(entry.scene, entry.episode_id, entry.steps)
                outcomes.append(outcome)
                try:
                    sample, dropped = self._encode(entry, thread)
                except LeftOut as reason:
                    outcome.left_out = str(reason)
                    continue
                outcome.mark_packed(sample, dropped)
                shard.add(sample)
        return Packed(shard.written, outcomes)

    def _encode(self, entry: Entry, thread: Executor | None) -> tuple[Sample, dict[str, int]]:
        """Return a demonstration's new sample, and the steps that were dropped for each reason."""
        dataset = self._dataset
        rules = self.packer.rules
        if entry.success is False and rules.failed == "leave-out":
            raise LeftOut(FAILED_REPLAY)
        stored = dataset.read(entry)
        (lasting,) = dataset.read_files(entry, stored[CONTEXT + TABLE])
        context = Context(stored[CONTEXT], lasting)
        kept, dropped = steps_to_keep(rules, self._protocol.max_steps, context.blocked)
        if not entry.has_actions:
            require_own_end(entry.goal, dropped)
        context = context.only(kept)
        compressed = {
            name: CompressedFrames(codec, dataset.read_files(entry, stored[name + TABLE][kept]))
            for name, codec in dataset.codecs.items()
            if name in self._encoding.needs
        }
        readings = {name: np.asarray(stored[name])[kept] for name in self.copied}

        builder = SampleBuilder(self._encoding, thread, compressed)
        frames = self._frames(len(kept), compressed, readings)
        needs_instances = reads_instances(self._encoding.needs_beyond_encoders)
        for state in context.states(frames, self._encoding.perception.crop()):
            if needs_instances and not state.category_ids:
                raise OnavError(
                    f"{entry.scene} had no semantic annotations. So {WITHOUT_INSTANCES}"
                )
            builder.add(state)

        unchanged = list(LABEL_STREAMS) if entry.has_actions else []
        if entry.has_poses:
            unchanged += POSE_STREAMS
        if VELOCITIES in stored:
            unchanged.append(VELOCITIES)
        arrays = {name: stored[name][kept] for name in unchanged}
        sample = Sample(
            entry.scene,
            entry.episode_id,
            entry.goal,
            arrays,
            entry.success,
            entry.drift,
            shares_files="imported" in dataset.manifest.made_by,
        )
        return builder.finish(sample, context.blocked), dropped

    def _frames(
        self, steps: int, compressed: Mapping[str, CompressedFrames], readings: Arrays
    ) -> Iterator[Frames]:
        """Give what sensors and losses read at each step, at the camera's size as in packing."""
        names = self._encoding.needs_beyond_encoders
        for step in range(steps):
            frames = {name: values[step] for name, values in readings.items()}
            for name in names:
                codec, files = compressed[name]
                camera = self._protocol.source_of(name).camera
                frames[name] = resized(codec.decompress(files[step]), camera.width, camera.height)
            yield frames
