"""Transforms of frames that wait until a micro-batch is on the model's device."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from onav.data.batch import Batch, Steps
from onav.data.transforms import Transform
from onav.spec.streams import Arrays

_VALUES_AT_ONCE = {"cpu": 2**19, "cuda": 2**25}
"""Frames are changed in chunks of this size. A CPU's fit its cache, and a GPU's keep it busy."""


class BatchedTransform(Transform):
    """A transform that can also run on many frames at once, on any device.

    Its `apply` must give what `draw` and then `on_device` give. The loader calls `apply` where a
    later transform, or a target, needs the result on the host.
    """

    reads_lazily = True
    can_wait = True
    """An instance sets this to false if `on_device` cannot do its work."""
    draws: tuple[str, ...] = ()
    """The names of the arrays that `draw` returns."""

    def draw(self, steps: int, random: np.random.Generator) -> Arrays:
        """Return a demonstration's random numbers, [T, ...] each."""
        return {}

    def on_device(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the streams that it changes or adds, given its `reads` and `draws` [N, ...]."""
        raise NotImplementedError


@dataclass(frozen=True)
class DeviceWork:
    """What remains to be done to a collated micro-batch, before a policy can read it."""

    transforms: Sequence[BatchedTransform] = ()
    kept: Collection[str] = ()
    """The streams that the policy reads."""

    def __call__(self, batch: Batch) -> Batch:
        if not self.transforms:
            return batch
        steps = batch.steps
        changed: dict[str, Tensor] = {}
        for rows, times in self._chunks_of(steps):
            for name, frames in self._changed(steps, rows, times).items():
                if name not in changed:
                    changed[name] = frames.new_zeros(*steps.index.shape, *frames.shape[1:])
                changed[name][rows, times] = frames
        streams = {name: stream for name, stream in steps.streams.items() if name in self.kept}
        return replace(batch, steps=replace(steps, streams=streams | changed))

    def _chunks_of(self, steps: Steps) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the rows and times of a few real steps, since transforms work in wide types."""
        device = steps.index.device
        largest = max(stream[0, 0].numel() for stream in steps.streams.values())
        size = max(1, _VALUES_AT_ONCE[device.type] // largest)
        rows, length = steps.index.shape
        places = steps.pack(torch.arange(rows * length, device=device).view(rows, length))
        for chunk in places.split(size):
            yield chunk // length, chunk % length

    def _changed(self, steps: Steps, rows: Tensor, times: Tensor) -> dict[str, Tensor]:
        """Return what the transforms make of some steps, as far as the policy reads it."""
        made: dict[str, Tensor] = {}
        for transform in self.transforms:
            given = {
                name: made[name] if name in made else steps.streams[name][rows, times]
                for name in (*transform.reads, *transform.draws)
            }
            made |= transform.on_device(given)
        return {name: frames for name, frames in made.items() if name in self.kept}
