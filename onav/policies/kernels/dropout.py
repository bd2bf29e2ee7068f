"""Dropout that is cheap on a CPU, where drawing torch's masks takes a fifth of a training step.

Whether an element is kept is a hash of its position and of a seed from torch's generator. So the
mask is never stored, and recomputing a chunk draws the same one.
"""

from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.switch import use_fast_kernels

_FEWEST_WORTH_IT = 4096
"""For a tensor with fewer elements, torch's own dropout is used."""


@numba.njit(cache=True, nogil=True)
def _keep(values: np.ndarray, out: np.ndarray, seed: int, threshold: int, scale: Any) -> None:
    u32 = np.uint32
    start = u32(seed)
    lowest = u32(threshold)
    for index in range(len(values)):
        # The hash is MurmurHash3's finaliser.
        bits = u32(u32(u32(index) * u32(0x9E3779B9)) + start)
        bits = u32(u32(bits ^ u32(bits >> u32(16))) * u32(0x85EBCA6B))
        bits = u32(u32(bits ^ u32(bits >> u32(13))) * u32(0xC2B2AE35))
        out[index] = values[index] * scale if bits >= lowest else 0


def _masked(x: Tensor, seed: int, p: float) -> Tensor:
    x = x.detach().contiguous()
    threshold = int(p * 2**32)
    out = torch.empty_like(x)
    if x.dtype == torch.float32:
        _keep(x.numpy().ravel(), out.numpy().ravel(), seed, threshold, np.float32(1 / (1 - p)))
        return out
    # NumPy has no bf16, but zeroing its bits needs none.
    bits = x.view(torch.int16).numpy().ravel()
    _keep(bits, out.view(torch.int16).numpy().ravel(), seed, threshold, np.int16(1))
    return out.div_(1 - p)


class _Drop(torch.autograd.Function):
    """Applies one mask to the values and then to their gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, seed: int, p: float) -> Tensor:
        ctx.mask = (seed, p)
        return _masked(x, seed, p)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _masked(gradients[0], *ctx.mask), None, None


def has_fast_dropout(x: Tensor) -> bool:
    is_supported = x.device.type == "cpu" and x.dtype in (torch.float32, torch.bfloat16)
    return is_supported and use_fast_kernels() and x.numel() >= _FEWEST_WORTH_IT


def drop(x: Tensor, p: float) -> Tensor:
    if p and has_fast_dropout(x):
        return _Drop.apply(x, int(torch.randint(2**32, ())), p)
    return F.dropout(x, p)


class Dropout(nn.Dropout):
    """torch's dropout layer, with the cheaper masks on a CPU."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        return drop(input, self.p)
