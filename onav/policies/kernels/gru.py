"""A GRU for training on a CPU, where torch's works through padding.

Each layer is one node for autograd. So a time step costs a few operations in place, and all that
does not depend on the next step is computed for every step at once.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from onav.policies.kernels.linear import product_dtype, repeated_linear
from onav.policies.kernels.recurrence import TimeMajor, in_float32
from onav.policies.kernels.switch import use_fast_kernels


class GRULayers(nn.GRU):
    """A GRU that skips padding. Given `lengths`, its last state may hold only the longest rows."""

    def forward(  # type: ignore[override]
        self, input: Tensor, hx: Tensor | None = None, lengths: Sequence[int] | None = None
    ) -> tuple[Tensor, Tensor]:
        is_training_on_cpu = input.is_cpu and torch.is_grad_enabled()
        if hx is None or lengths is None or not (is_training_on_cpu and use_fast_kernels()):
            return in_float32(super().forward, input, hx)
        order = TimeMajor(lengths, input.device)
        x = order.pack(input)
        last = []
        for layer, state in enumerate(hx.unbind(0)):
            weight_in, weight_state, bias_in, bias_state = (
                getattr(self, f"{kind}_l{layer}")
                for kind in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            from_input = F.linear(x, weight_in, bias_in)
            x = _Layer.apply(from_input, state, weight_state, bias_state, order.live)
            last.append(x[-order.live[-1] :])
        return order.unpack(x), torch.stack(last)


class _Layer(torch.autograd.Function):
    """From the inputs' parts of the gates [N, 3D] to the states [N, D], both ordered by time."""

    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, state: Tensor, weight: Tensor, bias: Tensor, live: list[int]
    ) -> Tensor:
        ctx.dtype = product_dtype(state)
        ctx.live = live
        product = repeated_linear(weight.to(ctx.dtype), bias.to(ctx.dtype))
        sizes = [2 * state.shape[1], state.shape[1]]
        gates, candidates = (part.to(state.dtype, copy=True) for part in from_input.split(sizes, 1))
        resets, keeps = gates.chunk(2, dim=1)
        recollections = torch.empty_like(candidates)
        states = torch.empty_like(candidates)

        before = []
        for gate, reset, keep, candidate, recollection, after in _by_time(
            live, gates, resets, keeps, candidates, recollections, states
        ):
            state = state[: len(after)]
            before.append(state)
            for_gate, for_candidate = product(state.to(ctx.dtype)).split(sizes, 1)
            gate.add_(for_gate).sigmoid_()
            candidate.addcmul_(reset, recollection.copy_(for_candidate)).tanh_()
            state = torch.lerp(candidate, state, keep, out=after)
        ctx.save_for_backward(weight, torch.cat(before), gates, candidates, recollections)
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Each `of_x` is the loss's gradient by x. Each `by_x` is a state's slope by x's sum."""
        weight, before, gates, candidates, recollections = ctx.saved_tensors
        resets, keeps = gates.chunk(2, dim=1)
        by_candidate = (1 - keeps).mul_(1 - candidates.square())
        by_recollection = by_candidate * resets
        by_reset = (1 - resets).mul_(by_recollection).mul_(recollections)
        by_keep = (before - candidates).mul_(keeps).mul_(1 - keeps)
        slopes = torch.stack([by_reset, by_keep, by_recollection], dim=1)  # [N, 3, D]

        of_states = gradients[0].clone(memory_format=torch.contiguous_format)
        of_first = of_states.new_zeros(ctx.live[0], of_states.shape[1])
        of_products = torch.empty_like(slopes, dtype=ctx.dtype)
        to_state = repeated_linear(weight.to(ctx.dtype).T)
        steps = _by_time(ctx.live, of_states, of_products, slopes, keeps)
        of_earlier = [of_first, *of_states.split(ctx.live)[:-1]]
        for of_state, of_product, slope, keep in reversed(steps):
            torch.mul(slope, of_state[:, None], out=of_product)
            of_before = of_earlier.pop()[: len(of_state)]
            of_before.addcmul_(of_state, keep).add_(to_state(of_product.flatten(1)))

        of_weight = of_products.flatten(1).T @ before.to(ctx.dtype)
        of_bias = of_products.flatten(1).sum(0)
        # The input's part of the candidate is not scaled by the reset gate.
        torch.mul(by_candidate, of_states, out=of_products[:, 2])
        return of_products.flatten(1), of_first, of_weight, of_bias, None


def _by_time(live: list[int], *packed: Tensor) -> list[tuple[Tensor, ...]]:
    """Return, for each time, the rows of each of the tensors."""
    return list(zip(*(each.split(live) for each in packed), strict=True))
