"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

Small networks that are trained from pixels learn several times faster with it than with Adam.
torch's own takes no convolutions, and computes in bf16, which most CPUs emulate slowly.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn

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


class MuonAdamW(torch.optim.AdamW):
    """Muon for the groups that are marked `muon`, and AdamW for the others."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()  # Lightning's hooks run in it, and must see the gradients.
        for group in self.param_groups:
            if group.get("muon"):
                for weight in group["params"]:
                    self._update_by_muon(weight, group)
        super().step()
        return loss

    def _update_by_muon(self, weight: Tensor, group: dict[str, Any]) -> None:
        """Update one matrix, and clear its gradient so that AdamW passes over it."""
        if weight.grad is None:
            return
        state = self.state[weight]
        if not state:  # AdamW looks for a step in every state that it loads.
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        beta = group["betas"][0]
        momentum = state["momentum"].mul_(beta).add_(weight.grad)
        update = orthogonalised(weight.grad.add(momentum, alpha=beta).flatten(1))
        size = group["lr"] * _UPDATE_RMS * math.sqrt(max(update.shape))
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape_as(weight), alpha=size)
        weight.grad = None
