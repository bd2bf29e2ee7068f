"""Transforms of frames that wait until a micro-batch is on the model's device."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from onav.data.batch import Batch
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
        read = {name for each in self.transforms for name in (*each.reads, *each.draws)}
        packed = {name: steps.packed(name) for name in read}
        for transform in self.transforms:
            packed |= _in_chunks(transform, packed)
        streams = {name: stream for name, stream in steps.streams.items() if name in self.kept}
        streams |= {name: steps.unpack(x) for name, x in packed.items() if name in self.kept}
        return replace(batch, steps=replace(steps, streams=streams))


def _in_chunks(transform: BatchedTransform, streams: dict[str, Tensor]) -> dict[str, Tensor]:
    """Call `on_device` on a few frames at a time, since it works in wider types than bytes."""
    largest = max((streams[name] for name in transform.reads), key=Tensor.numel)
    size = max(1, _VALUES_AT_ONCE[largest.device.type] // largest[0].numel())
    names = (*transform.reads, *transform.draws)
    chunks = []
    for first in range(0, len(largest), size):
        given = {name: streams[name][first : first + size] for name in names}
        chunks.append(transform.on_device(given))
    return {name: torch.cat([chunk[name] for chunk in chunks]) for name in chunks[0]}
