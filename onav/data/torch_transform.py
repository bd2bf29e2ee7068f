"""Transforms that are written in torch, so that an exported graph can hold them."""

from collections.abc import Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from onav.data.transforms import Stepper, Transform
from onav.spec.streams import Arrays
from onav.support.errors import OnavError

Tensors = dict[str, Tensor]
Memory = tuple[Tensor, ...]


class TorchTransform(Transform):
    """A transform whose one method, `forward`, serves the loader, acting and export.

    A subclass declares `reads` and `writes` as any transform does, and defines `forward` in place
    of `apply`. One that needs earlier steps also defines `initial_memory`. It runs on the CPU, and
    has no weights to learn.

    Args:
        spec: The streams so far, and the protocol.
    """

    def initial_memory(self) -> Memory:
        """Return the memory at an episode's start: a tuple of tensors, whose shapes never change.

        By default the tuple is empty, and each step stands alone.
        """
        return ()

    def forward(self, streams: Tensors, memory: Memory) -> tuple[Mapping[str, Tensor], Memory]:
        """Return the streams that it changes or adds, [T, ...] each, and the memory after them.

        Args:
            streams: The streams in `reads`, [T, ...] each. T is 1 in acting and export. In training
                it is a whole demonstration, or one window as for `apply`.
            memory: The memory before the first of these steps.
        """
        raise OnavError(f"{type(self).__name__} must define forward.")

    @cached_property
    def remembers(self) -> bool:  # type: ignore[override]
        return len(self.initial_memory()) > 0

    def check_for_training(self) -> None:
        if self.training_only:
            raise OnavError(
                f"{type(self).__name__} is an augmentation, and a TorchTransform is given no "
                "random generator. Make it an onav.Transform, and draw from `random` in `apply`."
            )

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        return _Episode(self)(arrays)

    def stepper_for_episode(self, random: np.random.Generator) -> Stepper:
        return _Episode(self)


def advance(
    transform: TorchTransform, streams: Tensors, memory: Memory
) -> tuple[Mapping[str, Tensor], Memory]:
    """Call a transform's `forward`, and refuse a result of another form."""
    result = transform.forward(streams, memory)
    owner = f"{type(transform).__name__}.forward"
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Mapping)):
        raise OnavError(f"{owner} must return a dictionary of streams, and then the memory.")
    written, after = result
    if _layout_of(after) != _layout_of(memory) or _layout_of(memory) is None:
        raise OnavError(
            f"{owner} and initial_memory must each give the memory as a tuple of tensors, with the "
            "same shapes and types."
        )
    return written, tuple(after)


def _layout_of(memory: object) -> list[tuple[torch.Size, torch.dtype]] | None:
    if isinstance(memory, tuple | list) and all(isinstance(part, Tensor) for part in memory):
        return [(part.shape, part.dtype) for part in memory]
    return None


class _Episode:
    """Passes one episode's arrays through a transform in order, and keeps the memory between."""

    def __init__(self, transform: TorchTransform) -> None:
        self._transform = transform
        self._memory = transform.initial_memory()

    def __call__(self, arrays: Arrays) -> Arrays:
        # They are copied, since stored arrays are read-only and torch has no such tensors.
        streams = {name: torch.from_numpy(array.copy()) for name, array in arrays.items()}
        with torch.inference_mode():
            written, self._memory = advance(self._transform, streams, self._memory)
        return {name: np.asarray(tensor) for name, tensor in written.items()}
