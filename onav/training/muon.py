"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

Small networks that are trained from pixels learn several times faster with it than with Adam.
torch's own takes no convolutions, and computes in bf16, which most CPUs emulate slowly.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from onav.support.parallel import balance
from onav.training.sharding import sliced_like, whole

_NARROWEST = 16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_UPDATE_RMS = 0.4
"""The size of an update over the learning rate. It is about Adam's, so one rate serves both."""


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """Return the weights that suit Muon: not embeddings, and not the thin first and last layers."""
    layers = [
        each for each in model.modules() if isinstance(each, nn.Linear | nn.Conv2d | nn.RNNBase)
    ]
    matrices = [weight for layer in layers for weight in layer.parameters() if weight.ndim > 1]
    return [weight for weight in matrices if min(weight.flatten(1).shape) >= _NARROWEST]


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return the matrix with its singular values near 1, by Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def orthogonalised_by_all_ranks(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Return `orthogonalised` of each. Every rank has them all, and computes only its share."""
    sizes = [matrix.numel() for matrix in matrices]
    flat = matrices[0].new_zeros(sum(sizes))
    results = [part.view_as(each) for part, each in zip(flat.split(sizes), matrices, strict=True)]
    costs = [min(each.shape) ** 2 * (min(each.shape) + 2 * max(each.shape)) for each in matrices]
    for number in balance(costs, dist.get_world_size())[dist.get_rank()]:
        results[number].copy_(orthogonalised(matrices[number]))
    dist.all_reduce(flat)  # The other ranks add zeros, which changes no bit.
    return results


class MuonAdamW(torch.optim.AdamW):
    """Muon for the groups that are marked `muon`, and AdamW for the others.

    If it `is_shared`, every rank must step it together, with the same gradients.
    """

    is_shared = False

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()  # Lightning's hooks run in it, and must see the gradients.
        for group in self.param_groups:
            if group.get("muon"):
                self._update_by_muon(group)
        super().step()
        return loss

    def _update_by_muon(self, group: dict[str, Any]) -> None:
        """Update a group's matrices, and clear their gradients so that AdamW passes over them."""
        weights = [weight for weight in group["params"] if weight.grad is not None]
        directions = [self._direction(weight, group["betas"][0]) for weight in weights]
        updates: Iterable[Tensor]
        if self.is_shared and directions:
            updates = orthogonalised_by_all_ranks([each.flatten(1) for each in directions])
        else:  # A rank gathers one sharded matrix at a time.
            updates = (orthogonalised(whole(each).flatten(1)) for each in directions)
        for weight, update in zip(weights, updates, strict=True):
            size = group["lr"] * _UPDATE_RMS * math.sqrt(max(update.shape))
            weight.mul_(1 - group["lr"] * group["weight_decay"])
            weight.sub_(sliced_like(weight, update.reshape(weight.shape)), alpha=size)
            weight.grad = None

    def _direction(self, weight: Tensor, beta: float) -> Tensor:
        """Add a weight's gradient to its momentum, and return Nesterov's direction."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:  # AdamW looks for a step in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].mul_(beta).add_(weight.grad)
        return weight.grad.add(momentum, alpha=beta)
