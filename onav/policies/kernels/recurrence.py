"""Helpers for recurrences that drop each episode from the batch once it has ended."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


class TimeMajor:
    """The real steps of a batch [B, T, ...], ordered by time."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._shape = (len(lengths), lengths[0])
        times, rows = np.nonzero(np.arange(lengths[0])[:, None] < np.array(lengths))
        self._live = np.bincount(times).tolist()
        self._places = torch.from_numpy(rows * lengths[0] + times).to(device, non_blocking=True)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def split(self, packed: Tensor) -> Sequence[Tensor]:
        """For each time, the rows [live, ...] of the episodes that have not ended."""
        return packed.split(self._live)

    def unpack(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self._shape[0] * self._shape[1], *packed.shape[1:])
        return zeros.index_copy_(0, self._places, packed).unflatten(0, self._shape)
