"""Products of one weight matrix with a few rows at a time, again and again.

A BLAS call rearranges the weights each time, which for few rows costs as much as multiplying.
On x86 CPUs oneDNN can rearrange them once.
"""

import platform
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

Linear = Callable[[Tensor], Tensor]

_FEWEST_WORTH_IT = 2**17
_CAN_PACK = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    # These are the compiler's operators, and torch does not promise to keep them.
    and all(hasattr(torch.ops.mkldnn, op) for op in ("_reorder_linear_weight", "_linear_pointwise"))
)


def repeated_linear(weight: Tensor, bias: Tensor | None = None) -> Linear:
    """`F.linear` with these weights, for use outside autograd."""
    suits = weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _FEWEST_WORTH_IT
    if not (_CAN_PACK and suits):
        return partial(F.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")
