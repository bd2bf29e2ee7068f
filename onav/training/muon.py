"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

Small networks trained from pixels learn several times faster with it than with Adam. torch's own
takes no convolutions, and computes in bf16, which most CPUs emulate slowly.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

_NARROWEST = 16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_UPDATE_RMS = 0.4  # Of the learning rate: about Adam's, so that one rate serves both.


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """The weights that suit Muon: not embeddings, and not the thin first and last layers."""
    layers = (m for m in model.modules() if isinstance(m, nn.Linear | nn.Conv2d | nn.RNNBase))
    weights = (p for layer in layers for p in layer.parameters() if p.ndim > 1)
    return [weight for weight in weights if min(weight.flatten(1).shape) >= _NARROWEST]


def orthogonalised(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    a, b, c = _NEWTON_SCHULZ
    x = matrix / (matrix.norm() + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonAdamW(torch.optim.AdamW):
    """Muon for the groups that are marked `muon`, and AdamW for the others."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in (group for group in self.param_groups if group.get("muon")):
            rate, beta = group["lr"], group["betas"][0]
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:  # AdamW looks for a step in every state that it loads.
                    state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
                momentum = state["momentum"].mul_(beta).add_(weight.grad)
                update = orthogonalised(weight.grad.add(momentum, alpha=beta).flatten(1))
                size = rate * _UPDATE_RMS * math.sqrt(max(update.shape))
                weight.mul_(1 - rate * group["weight_decay"]).sub_(
                    update.reshape_as(weight), alpha=size
                )
                weight.grad = None
        return super().step(closure)
