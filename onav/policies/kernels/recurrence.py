"""Recurrences that drop each episode from the batch once it has ended."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

T = TypeVar("T")


class TimeMajor:
    """The real steps of a batch [B, T, ...], ordered by time.

    Attributes:
        live: The number of episodes that have not ended, at each time.
    """

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self._shape = (len(lengths), lengths[0])
        if lengths[0] == 1:  # This is acting, where a CUDA graph could not copy from the host.
            self.live = [len(lengths)]
            self._places = torch.arange(len(lengths), device=device)
            return
        times, rows = np.nonzero(np.arange(lengths[0])[:, None] < np.array(lengths))
        self.live = np.bincount(times).tolist()
        self._places = torch.from_numpy(rows * lengths[0] + times).to(device, non_blocking=True)

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._places)

    def unpack(self, packed: Tensor) -> Tensor:
        zeros = packed.new_zeros(self._shape[0] * self._shape[1], *packed.shape[1:])
        return zeros.index_copy_(0, self._places, packed).unflatten(0, self._shape)


def in_float32(network: Callable[..., T], tokens: Tensor, state: Any) -> T:
    """Run one of torch's recurrent networks without mixed precision.

    oneDNN has no bf16 LSTM on many CPUs, and cuDNN would turn bf16 into float16.
    """
    if tokens.dtype in (torch.bfloat16, torch.float16):
        tokens = tokens.float()
    if tokens.is_meta:  # That device has no autocast to switch off.
        return network(tokens, state)
    with torch.autocast(tokens.device.type, enabled=False):
        return network(tokens, state)
