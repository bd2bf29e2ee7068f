"""From one demonstration's states to all that is stored of it: streams, frames and targets."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onav.encoders.perception import Perception
from onav.formats.codecs import CompressedFrames
from onav.formats.heights import stored_heights
from onav.formats.inputs import is_stored_by_step
from onav.formats.manifest import CONTEXT
from onav.formats.npy import as_npy
from onav.ingest.context import Context, step_row
from onav.policies.losses.chosen import targets_at
from onav.policies.losses.loss import Loss
from onav.sim.jobs.workers import still_working
from onav.spec.sensors import Frames, SensorSuite, State
from onav.spec.streams import Arrays, Stream
from onav.support.errors import OnavError
from onav.support.parallel import prefetched

_BATCH = 32
"""Rounding varies with the batch, so batches are cut at fixed steps within a demonstration."""


class Encoded(NamedTuple):
    arrays: Arrays
    files: dict[str, Sequence[bytes]]
    """As `Sample.files`."""


@dataclass(frozen=True)
class Encoding:
    perception: Perception
    streams: Mapping[str, Stream]
    suite: SensorSuite
    losses: Mapping[str, Loss]

    @property
    def _stored_losses(self) -> Sequence[Loss]:
        return [loss for loss in self.losses.values() if loss.source is None]

    @property
    def needs_of_losses(self) -> frozenset[str]:
        return frozenset(frame for loss in self._stored_losses for frame in loss.needs)

    @property
    def needs_beyond_encoders(self) -> frozenset[str]:
        """The frames that sensors and targets are made from."""
        return self.suite.needs | self.needs_of_losses

    @property
    def needs(self) -> frozenset[str]:
        return self.perception.frame_names | self.needs_beyond_encoders

    def encode(
        self,
        state_at: Callable[[int], State],
        blocked: np.ndarray,
        overlap: bool = False,
        compressed: Mapping[str, CompressedFrames] | None = None,
    ) -> Encoded:
        """Of the steps for which `blocked` [T] says whether they were.

        A state need not hold a frame that is `compressed` already, unless a sensor or a loss reads
        it. With `overlap`, one batch is rendered or decoded while one is encoded.
        """
        perception, had, steps = self.perception, compressed or {}, len(blocked)
        stored, rows = perception.stored_frames, list[list[float]]()
        files = {name: list(had[name].files) if name in had else [] for name in stored}
        lasting: list[State] = []
        heights: list[float] = []

        def for_encoders(state: State) -> Frames:
            seen = state.frames | self.suite.read(state)
            seen |= perception.as_if_stored(seen, perception.encoders.keys() - had.keys())
            for name in perception.encoders.keys() & had.keys():
                seen[name] = had[name].codec.decompress(had[name].files[state.step])
            return seen

        def observe(span: range) -> tuple[list[Frames], Arrays]:
            """Sensors and targets may ask the simulator, so they run in its thread."""
            states = [state_at(step) for step in span]
            heights.extend(state.pose.position[1] for state in states)
            if stored:
                rows.extend(map(step_row, states))
                lasting[:] = states[:1]
            for name in stored.keys() - had.keys():
                files[name] += [stored[name].compress(state.frames[name]) for state in states]
            frames = list(map(for_encoders, states))
            return frames, {loss.key: targets_at(loss, states) for loss in self._stored_losses}

        batches = [range(at, min(steps, at + _BATCH)) for at in range(0, steps, _BATCH)]
        pieces: dict[str, list[np.ndarray]] = defaultdict(list)
        for frames, targets in prefetched(observe, batches, int(overlap)):
            for name, encoded in perception.features(frames).items():
                if encoded.dtype.kind == "f" and not np.isfinite(encoded).all():
                    raise OnavError(f"The {name} encoder gave values that float16 cannot hold.")
                pieces[name].append(encoded)
            for name, values in targets.items():
                pieces[name].append(values)
            still_working()

        result = self._laid_out(pieces)
        result.arrays.update(stored_heights(heights))
        result.files.update({f"{name}.{stored[name].extension}": files[name] for name in stored})
        if stored:
            context = Context.of(rows, blocked, lasting[0])
            result.arrays[CONTEXT], result.files[f"{CONTEXT}.json.gz"] = (
                context.steps,
                [context.lasting],
            )
        return result

    def _laid_out(self, pieces: Mapping[str, list[np.ndarray]]) -> Encoded:
        declared = {**self.streams, **{each.key: each.stream for each in self._stored_losses}}
        result = Encoded({}, {})
        for name, parts in pieces.items():
            if name in self.streams and is_stored_by_step(declared[name]):
                result.files[f"{name}.npy"] = [as_npy(step) for part in parts for step in part]
            else:
                is_once = declared[name].per == "episode"
                result.arrays[name] = parts[0][:1] if is_once else np.concatenate(parts)
        return result
