"""Products of one weight matrix with a few rows at a time, again and again.

A BLAS call rearranges the weights each time, which for few rows costs as much as multiplying.
On x86 CPUs oneDNN can rearrange them once.
"""

import platform
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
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


_ROWS_PER_PRODUCT = 1024
_ROWS_PER_MIXED_PRODUCT = 2048  # These cannot add in place, so each costs a further pass.


class _GradientAccumulator:
    """One layer's backward pass. It holds no copy of the weights before or after that."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._weight, self._bias = weight.detach(), bias.detach()
        self.dtype, self._exact = dtype, weight.dtype
        self._to_input: Linear | None = None
        self._inputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._rows = 0
        self._sums: tuple[Tensor, Tensor] | None = None

    def step(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Takes one step's input and the gradient of its output. Returns that of its input."""
        self._to_input = self._to_input or repeated_linear(self._weight.to(self.dtype).T)
        self._inputs.append(x)  # [rows, in]
        self._gradients.append(gradient)  # [rows, out]
        self._rows += len(x)
        if self._rows >= (_ROWS_PER_PRODUCT if x.dtype == self._exact else _ROWS_PER_MIXED_PRODUCT):
            self._add_up()
        return self._to_input(gradient)

    def _add_up(self) -> None:
        x, gradient = (
            p[0] if len(p) == 1 else torch.cat(p) for p in (self._inputs, self._gradients)
        )
        self._inputs, self._gradients, self._rows = [], [], 0
        if self._sums is None:
            self._sums = (torch.zeros_like(self._weight), torch.zeros_like(self._bias))
        if x.dtype == self._exact:
            self._sums[0].addmm_(gradient.T, x)
        else:
            self._sums[0].add_(gradient.T @ x)
        self._sums[1].add_(gradient.sum(0, dtype=self._exact))

    def close(self) -> tuple[Tensor | None, Tensor | None]:
        if self._rows:
            self._add_up()
        sums, self._sums, self._to_input = self._sums, None, None
        return sums or (None, None)


class _Collect(torch.autograd.Function):
    """Its output is a ticket that every step takes, so its backward runs after all of theirs."""

    @staticmethod
    def forward(
        ctx: Any, weight: Tensor, bias: Tensor, accumulator: _GradientAccumulator
    ) -> Tensor:
        ctx.accumulator = accumulator
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.accumulator.close(), None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, ticket: Tensor, accumulator: _GradientAccumulator, linear: Linear
    ) -> Tensor:
        ctx.accumulator = accumulator
        ctx.save_for_backward(x)
        return linear(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,), gradient = ctx.saved_tensors, gradients[0].flatten(0, -2)
        return ctx.accumulator.step(x.flatten(0, -2), gradient).view(x.shape), None, None, None


class SharedWeights:
    """An `ApplyLinear` for one pass through a recurrence."""

    def __init__(self) -> None:
        self._opened: dict[int, tuple[Tensor, _GradientAccumulator, Linear]] = {}

    def __call__(self, layer: nn.Linear, x: Tensor) -> Tensor:
        return self.linear(x, layer.weight, layer.bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        if not torch.is_grad_enabled():
            return F.linear(x, weight, bias)
        if id(weight) not in self._opened:
            device = x.device.type
            mixed = torch.is_autocast_enabled(device)
            accumulator = _GradientAccumulator(
                weight, bias, torch.get_autocast_dtype(device) if mixed else x.dtype
            )
            forward = repeated_linear(*(p.detach().to(accumulator.dtype) for p in (weight, bias)))
            self._opened[id(weight)] = (
                _Collect.apply(weight, bias, accumulator),
                accumulator,
                forward,
            )
        ticket, accumulator, forward = self._opened[id(weight)]
        return _Step.apply(x.to(accumulator.dtype), ticket, accumulator, forward)
