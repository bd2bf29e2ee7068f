"""From one demonstration's states to its streams and its losses' targets."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onav.encoders.perception import Perception
from onav.policies.losses.loss import Loss, targets_at
from onav.sim.jobs.workers import still_working
from onav.spec.sensors import WHOLE_FRAME, Frames, SensorSuite, State
from onav.spec.streams import Arrays
from onav.support.errors import OnavError
from onav.support.parallel import prefetched

_BATCH = 32
"""Rounding varies with the batch, so batches are cut at fixed steps within a demonstration."""


@dataclass(frozen=True)
class Encoding:
    perception: Perception
    suite: SensorSuite
    losses: Mapping[str, Loss]

    @property
    def _stored_losses(self) -> Sequence[Loss]:
        return [loss for loss in self.losses.values() if loss.source is None]

    @property
    def needs(self) -> frozenset[str]:
        """The frames that each state must have."""
        for_targets = (frame for loss in self._stored_losses for frame in loss.needs)
        return frozenset([*self.perception.encoders, *self.suite.needs, *for_targets])

    @property
    def crop(self) -> tuple[slice, slice]:
        encoder = self.perception.encoders.get("rgb")
        return encoder.crop() if encoder else WHOLE_FRAME

    def encode(self, state_at: Callable[[int], State], steps: int, overlap: bool = False) -> Arrays:
        """Arrays as they are stored. With `overlap`, one batch is rendered while one is encoded."""

        def observe(span: range) -> tuple[list[Frames], Arrays]:
            """Sensors and targets may ask the simulator, so they run in its thread."""
            states = [state_at(step) for step in span]
            frames = [state.frames | self.suite.read(state) for state in states]
            return frames, {loss.key: targets_at(loss, states) for loss in self._stored_losses}

        batches = [range(at, min(steps, at + _BATCH)) for at in range(0, steps, _BATCH)]
        pieces: dict[str, list[np.ndarray]] = defaultdict(list)
        for frames, targets in prefetched(observe, batches, int(overlap)):
            for name, encoded in self.perception.encode(frames).items():
                if encoded.dtype.kind == "f" and not np.isfinite(encoded).all():
                    raise OnavError(f"The {name} encoder gave values that float16 cannot hold.")
                pieces[name].append(encoded)
            for name, values in targets.items():
                pieces[name].append(values)
            still_working()
        declared = self.perception.readings | {
            each.key: each.stream for each in self._stored_losses
        }
        once = {name for name, stream in declared.items() if stream.per == "episode"}
        return {
            n: parts[0][:1] if n in once else np.concatenate(parts) for n, parts in pieces.items()
        }
