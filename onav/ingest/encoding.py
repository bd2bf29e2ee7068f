"""From a demonstration's states to its sample. Every dataset that onav encodes is made this way.

with inference(overlap) as thread, open_shard(folder, number) as shard:
    builder = SampleBuilder(encoding, thread)
    for state in states:  # They may be rendered, decoded from a dataset, or a robot's.
        builder.add(state)
    shard.add(builder.finish(sample_with_actions, blocked))
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
import torch

from onav.encoders.devices import reproducible_inference
from onav.encoders.perception import Perception
from onav.formats.codecs import CompressedFrames
from onav.formats.heights import stored_heights
from onav.formats.inputs import is_stored_by_step
from onav.formats.manifest import CONTEXT
from onav.formats.npy import as_npy
from onav.formats.shards import Sample
from onav.ingest.context import Context, step_row
from onav.jobs.children import still_working
from onav.policies.losses.chosen import targets_at
from onav.policies.losses.loss import Loss
from onav.spec.sensors import Frames, SensorSuite, State
from onav.spec.streams import Stream
from onav.support.errors import OnavError

_BATCH = 32
"""Rounding varies with the batch, so batches are cut at fixed steps within a demonstration."""


@dataclass(frozen=True)
class Encoding:
    """What is computed from states: the sensors' readings, the streams and the losses' targets."""

    perception: Perception
    streams: Mapping[str, Stream]
    suite: SensorSuite
    losses: Mapping[str, Loss]

    @property
    def stored_losses(self) -> list[Loss]:
        """Return the losses whose targets are computed now, and not from a stream in training."""
        return [loss for loss in self.losses.values() if loss.source is None]

    @property
    def needs_of_losses(self) -> frozenset[str]:
        return frozenset(frame for loss in self.stored_losses for frame in loss.needs)

    @property
    def needs_beyond_encoders(self) -> frozenset[str]:
        """Return the names of the frames that readings and targets are made from."""
        return self.suite.needs | self.needs_of_losses

    @property
    def needs(self) -> frozenset[str]:
        return self.perception.frame_names | self.needs_beyond_encoders


@contextmanager
def inference(overlap: bool) -> Iterator[Executor | None]:
    """Make the encoders' results reproducible. With `overlap`, give a thread for them to run in.

    One batch is then encoded while the next one is rendered or decoded.
    """
    with reproducible_inference():
        if overlap:
            with ThreadPoolExecutor(1, initializer=_prepare_thread) as thread:
                yield thread
        else:
            yield None


def _prepare_thread() -> None:
    """Repeat the settings of `reproducible_inference` that torch keeps for each thread."""
    torch.set_num_threads(1)
    torch.set_grad_enabled(False)


class SampleBuilder:
    """Takes the states of one demonstration in order, and makes its sample.

    It holds the raw frames of at most two batches, however long the demonstration is. Sensors and
    losses may ask the simulator, so they always run in the caller's thread.

    Args:
        encoding: What to compute.
        thread: The thread for the encoders, from `inference`.
        compressed: The frames that are compressed already, with a file for each state. A state need
            not hold such a frame, unless a sensor or a loss reads it.
    """

    def __init__(
        self,
        encoding: Encoding,
        thread: Executor | None = None,
        compressed: Mapping[str, CompressedFrames] = {},
    ) -> None:
        self._encoding = encoding
        self._perception = encoding.perception
        self._thread = thread
        self._compressed = compressed

        self._batch: list[State] = []
        self._encoding_in_thread: Future[None] | None = None
        self._streams: dict[str, list[np.ndarray]] = defaultdict(list)
        self._targets: dict[str, list[np.ndarray]] = defaultdict(list)
        self._frame_files: dict[str, list[bytes]] = defaultdict(list)
        self._heights: list[float] = []
        self._context_rows: list[list[float]] = []

    def add(self, state: State) -> None:
        self._batch.append(state)
        self._last_state = state
        if len(self._batch) == _BATCH:
            self._take_batch()

    def finish(self, sample: Sample, blocked: np.ndarray) -> Sample:
        """Return `sample`, which has the actions and any poses, with all that the states gave.

        `blocked` [T] says which of the steps changed nothing.
        """
        if self._batch:
            self._take_batch()
        self._wait_for_encoders()

        arrays = sample.arrays | stored_heights(self._heights)
        files: dict[str, Sequence[bytes]] = {}
        for name, batches in self._streams.items():
            stream = self._encoding.streams[name]
            if is_stored_by_step(stream):
                files[f"{name}.npy"] = [as_npy(step) for batch in batches for step in batch]
            else:
                arrays[name] = joined(batches, stream)
        for loss in self._encoding.stored_losses:
            arrays[loss.key] = joined(self._targets[loss.key], loss.stream)
        for name, codec in self._perception.stored_frames.items():
            files[f"{name}.{codec.extension}"] = self._frame_files[name]
        if self._perception.stored_frames:
            context = Context.of(self._context_rows, blocked, self._last_state)
            arrays[CONTEXT] = context.steps
            files[f"{CONTEXT}.json.gz"] = [context.lasting]
        return replace(sample, arrays=arrays, files=files)

    def _take_batch(self) -> None:
        states = self._batch
        self._batch = []
        self._heights += [state.pose.position[1] for state in states]
        if self._perception.stored_frames:
            self._store_frames(states)
        frames = [self._frames_for_encoders(state) for state in states]
        for loss in self._encoding.stored_losses:
            self._targets[loss.key].append(targets_at(loss, states))

        self._wait_for_encoders()
        if self._thread:
            self._encoding_in_thread = self._thread.submit(self._encode, frames)
        else:
            self._encode(frames)
        still_working()

    def _store_frames(self, states: list[State]) -> None:
        self._context_rows += map(step_row, states)
        for name, codec in self._perception.stored_frames.items():
            if name in self._compressed:
                files = [self._compressed[name].files[state.step] for state in states]
            else:
                files = [codec.compress(state.frames[name]) for state in states]
            self._frame_files[name] += files

    def _frames_for_encoders(self, state: State) -> Frames:
        """Return the sensors' readings, and the frames as they would come back from storage."""
        encoded = self._perception.encoders.keys()
        frames = state.frames | self._encoding.suite.read(state)
        frames |= self._perception.as_if_stored(frames, encoded - self._compressed.keys())
        for name in encoded & self._compressed.keys():
            codec, files = self._compressed[name]
            frames[name] = codec.decompress(files[state.step])
        return frames

    def _encode(self, frames: list[Frames]) -> None:
        for name, values in self._perception.features(frames).items():
            if values.dtype.kind == "f" and not np.isfinite(values).all():
                raise OnavError(f"The {name} encoder gave values that float16 cannot hold.")
            self._streams[name].append(values)

    def _wait_for_encoders(self) -> None:
        if self._encoding_in_thread:
            self._encoding_in_thread.result()


def joined(batches: list[np.ndarray], stream: Stream) -> np.ndarray:
    """Return [T, ...], or only the first row of a stream that never changes."""
    if stream.per == "episode":
        return batches[0][:1]
    return np.concatenate(batches)
