"""Linear layers that are applied at every time step of a recurrence.

Plain autograd computes a weight-sized gradient at each step and adds it to the last, which is bound
by memory traffic and, in bf16, loses precision. Here steps are gathered into large products that
add up in float32. On x86 CPUs, oneDNN also rearranges each weight matrix only once.
"""

import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.switch import use_fast_kernels

_Product = Callable[[Tensor], Tensor]
ApplyLinear = Callable[[nn.Linear, Tensor], Tensor]

_FEWEST_WORTH_IT = 2**17
_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
_CAN_PACK = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    # These are the compiler's operators, and torch does not promise to keep them.
    and all(hasattr(torch.ops.mkldnn, op) for op in _OPERATORS)
)


def can_pack(dtype: torch.dtype) -> bool:
    if _CAN_PACK and dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return _CAN_PACK and dtype == torch.float32


def repeated_linear(weight: Tensor, bias: Tensor | None = None) -> _Product:
    """`F.linear` with these weights, for use outside autograd."""
    if not (weight.is_cpu and weight.numel() >= _FEWEST_WORTH_IT and can_pack(weight.dtype)):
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
        self._to_input: _Product | None = None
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
    """Every step depends on its empty output, so its backward runs after all of theirs."""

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
        ctx: Any, x: Tensor, dependency: Tensor, accumulator: _GradientAccumulator, linear: _Product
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
        self._opened: dict[int, tuple[Tensor, _GradientAccumulator, _Product]] = {}

    def __call__(self, layer: nn.Linear, x: Tensor) -> Tensor:
        return self.linear(x, layer.weight, layer.bias)

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        # A computed weight, as under a parametrization, is another tensor at every step.
        is_trained = all(isinstance(p, nn.Parameter) and p.requires_grad for p in (weight, bias))
        if not (is_trained and torch.is_grad_enabled()):
            return F.linear(x, weight, bias)
        if id(weight) not in self._opened:
            device = x.device.type
            mixed = not x.is_meta and torch.is_autocast_enabled(device)
            accumulator = _GradientAccumulator(
                weight, bias, torch.get_autocast_dtype(device) if mixed else x.dtype
            )
            forward = repeated_linear(*(p.detach().to(accumulator.dtype) for p in (weight, bias)))
            self._opened[id(weight)] = (
                _Collect.apply(weight, bias, accumulator),
                accumulator,
                forward,
            )
        dependency, accumulator, forward = self._opened[id(weight)]
        return _Step.apply(x.to(accumulator.dtype), dependency, accumulator, forward)


def plain_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def recurrent_linear() -> ApplyLinear:
    """How to apply linear layers in one pass through a recurrence."""
    return SharedWeights() if use_fast_kernels() else plain_linear


_apply: ContextVar[ApplyLinear] = ContextVar("apply", default=plain_linear)


@contextmanager
def applying_linear_layers(linear: ApplyLinear) -> Iterator[None]:
    token = _apply.set(linear)
    try:
        yield
    finally:
        _apply.reset(token)


class Linear(nn.Linear):
    """Is called like any layer, so hooks and adapters work. Only its product may be exchanged."""

    def forward(self, input: Tensor) -> Tensor:
        linear = plain_linear if torch.compiler.is_compiling() else _apply.get()
        return linear(self, input)
