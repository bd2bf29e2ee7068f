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
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from onav.policies.kernels.switch import use_fast_kernels

_Product = Callable[[Tensor], Tensor]
ApplyLinear = Callable[[nn.Linear, Tensor], Tensor]

_ROWS_PER_PRODUCT = 1024
_ROWS_PER_MIXED_PRODUCT = 2048  # These cannot add in place, so each costs a further pass.
_FEWEST_WORTH_IT = 2**17
"""A weight matrix with fewer elements is not rearranged."""
_OPERATORS = ("_reorder_linear_weight", "_linear_pointwise", "_is_mkldnn_bf16_supported")
_CAN_PACK = (
    platform.machine() == "x86_64"
    and torch.backends.mkldnn.is_available()
    # These are the compiler's operators, and torch does not promise to keep them.
    and all(hasattr(torch.ops.mkldnn, op) for op in _OPERATORS)
)


def can_pack(dtype: torch.dtype) -> bool:
    """Return True if oneDNN can rearrange weights of this type on this machine."""
    if _CAN_PACK and dtype == torch.bfloat16:
        return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())
    return _CAN_PACK and dtype == torch.float32


def product_dtype(x: Tensor) -> torch.dtype:
    """Return the type in which a linear layer would compute on `x`."""
    if not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return x.dtype


def repeated_linear(weight: Tensor, bias: Tensor | None = None) -> _Product:
    """Return `F.linear` with these weights, for use outside autograd."""
    if not (weight.is_cpu and weight.numel() >= _FEWEST_WORTH_IT and can_pack(weight.dtype)):
        return partial(F.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), None)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "none", [], "")


class _GradientAccumulator:
    """One layer's backward pass. It holds no copy of the weights before or after that."""

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype) -> None:
        self._weight = weight.detach()
        self._bias = bias.detach()
        self.dtype = dtype
        self._is_mixed = dtype != weight.dtype
        self._rows_per_product = _ROWS_PER_MIXED_PRODUCT if self._is_mixed else _ROWS_PER_PRODUCT
        self._to_input: _Product | None = None
        self._inputs: list[Tensor] = []
        self._gradients: list[Tensor] = []
        self._rows = 0
        self._sums: tuple[Tensor, Tensor] | None = None

    def step(self, x: Tensor, gradient: Tensor) -> Tensor:
        """Take one step's input and the gradient of its output, and return that of its input."""
        if self._to_input is None:
            self._to_input = repeated_linear(self._weight.to(self.dtype).T)
        self._inputs.append(x)  # [rows, in]
        self._gradients.append(gradient)  # [rows, out]
        self._rows += len(x)
        if self._rows >= self._rows_per_product:
            self._add_up()
        return self._to_input(gradient)

    def _add_up(self) -> None:
        x = _take_all(self._inputs)
        gradient = _take_all(self._gradients)
        self._rows = 0
        if self._sums is None:
            self._sums = (torch.zeros_like(self._weight), torch.zeros_like(self._bias))
        weight_sum, bias_sum = self._sums
        if self._is_mixed:
            weight_sum.add_(gradient.T @ x)
        else:
            weight_sum.addmm_(gradient.T, x)
        bias_sum.add_(gradient.sum(0, dtype=weight_sum.dtype))

    def close(self) -> tuple[Tensor | None, Tensor | None]:
        """Return the gradients of the weight and the bias, and let go of everything."""
        if self._rows:
            self._add_up()
        sums = self._sums
        self._sums = None
        self._to_input = None
        return sums or (None, None)


def _take_all(pieces: list[Tensor]) -> Tensor:
    """Empty a list of tensors, and return their rows as one. A single tensor is not copied."""
    joined = pieces[0] if len(pieces) == 1 else torch.cat(pieces)
    pieces.clear()
    return joined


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
    """A layer's product at one time step, which leaves its weights' gradients to `_Collect`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dependency: Tensor, accumulator: _GradientAccumulator, linear: _Product
    ) -> Tensor:
        ctx.accumulator = accumulator
        ctx.save_for_backward(x)
        return linear(x)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        to_input = ctx.accumulator.step(x.flatten(0, -2), gradients[0].flatten(0, -2))
        return to_input.view(x.shape), None, None, None


class _OpenLayer(NamedTuple):
    """What all the steps of one pass share of a layer."""

    dependency: Tensor
    accumulator: _GradientAccumulator
    product: _Product


def _open_layer(weight: Tensor, bias: Tensor, x: Tensor) -> _OpenLayer:
    dtype = product_dtype(x)
    accumulator = _GradientAccumulator(weight, bias, dtype)
    product = repeated_linear(weight.detach().to(dtype), bias.detach().to(dtype))
    return _OpenLayer(_Collect.apply(weight, bias, accumulator), accumulator, product)


class SharedWeights:
    """An `ApplyLinear` for one pass through a recurrence."""

    def __init__(self) -> None:
        self._opened: dict[int, _OpenLayer] = {}

    def __call__(self, layer: nn.Linear, x: Tensor) -> Tensor:
        weight = layer.weight
        bias = layer.bias
        # A computed weight, as under a parametrization, is another tensor at every step.
        is_trained = all(isinstance(p, nn.Parameter) and p.requires_grad for p in (weight, bias))
        if not (is_trained and torch.is_grad_enabled()):
            return F.linear(x, weight, bias)
        if id(weight) not in self._opened:
            self._opened[id(weight)] = _open_layer(weight, bias, x)
        opened = self._opened[id(weight)]
        return _Step.apply(x.to(opened.accumulator.dtype), *opened)


def plain_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return F.linear(x, layer.weight, layer.bias)


def recurrent_linear() -> ApplyLinear:
    """Return the way to apply linear layers in one pass through a recurrence."""
    if use_fast_kernels():
        return SharedWeights()
    return plain_linear


_apply: ContextVar[ApplyLinear] = ContextVar("apply", default=plain_linear)


@contextmanager
def applying_linear_layers(linear: ApplyLinear) -> Iterator[None]:
    token = _apply.set(linear)
    try:
        yield
    finally:
        _apply.reset(token)


class Linear(nn.Linear):
    """A layer whose product can be exchanged. It is called as any other, so adapters work."""

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return plain_linear(self, input)
        apply_linear = _apply.get()
        return apply_linear(self, input)
