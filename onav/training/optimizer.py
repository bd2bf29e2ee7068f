"""The optimizer, with Muon as an option, the learning-rate schedule and the choice of precision."""

import math
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from onav.spec.recipe import Recipe
from onav.support.errors import OnavError

_NARROWEST = 16
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_ITERATIONS = 5
_UPDATE_RMS = 0.4  # Times the learning rate. It is about Adam's, so one rate serves both.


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
    """Muon for the groups that are marked `muon`, and AdamW for the others.

    Muon (Jordan et al., 2024) is momentum whose singular values are all brought near 1. Small
    networks trained from pixels learn several times faster with it than with Adam. torch's own
    takes no convolutions, and computes in bf16, which most CPUs emulate slowly.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()  # Lightning's hooks run in it, and must see the gradients.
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
        super().step()
        return loss


def make_optimizer(model: nn.Module, recipe: Recipe, device: torch.device) -> torch.optim.AdamW:
    """Biases and the gains of norms, which are all one-dimensional, get no weight decay."""
    settings = recipe.optimizer
    # Not the auxiliary heads: orthogonalising the map's would take longer than the rest of a step.
    policy: Any = model.get_submodule("policy")
    pretrained = list(policy.tokens.backbones.parameters()) if policy.tokens.backbones else []
    taken = set(map(id, pretrained))
    for_muon = [p for p in hidden_matrices(policy) if settings.muon and id(p) not in taken]
    taken.update(map(id, for_muon))
    others = [p for p in model.parameters() if id(p) not in taken]
    groups: list[dict[str, Any]] = [
        {"name": "decayed", "params": [p for p in others if p.ndim > 1]},
        {"name": "undecayed", "params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"name": "muon", "params": for_muon, "muon": True})
    if tuned := [p for p in pretrained if p.requires_grad]:
        matrices, vectors = ([p for p in tuned if (p.ndim > 1) == wide] for wide in (True, False))
        groups.append({"name": "backbone_decayed", "params": matrices})
        groups.append({"name": "backbone_undecayed", "params": vectors, "weight_decay": 0.0})
    return (MuonAdamW if for_muon else torch.optim.AdamW)(
        groups,
        weight_decay=settings.weight_decay,
        lr=settings.learning_rate,
        betas=settings.betas,
        eps=settings.epsilon,
        fused=device.type == "cpu" or recipe.gpu_fused_adamw or None,
    )


def learning_rate(recipe: Recipe, step: int, schedule_steps: int, group: str = "") -> float:
    """For the update that `step` steps have come before, in one of the optimizer's groups."""
    warmup, peak = recipe.schedule.warmup_steps, recipe.optimizer.learning_rate
    if group.startswith("backbone"):
        peak = recipe.backbone.learning_rate or peak / 10
    if step < warmup:
        return peak * (step + 1) / warmup
    left = (schedule_steps - step) / max(1, schedule_steps - warmup)
    shapes = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "none": 1.0}
    return peak * shapes[recipe.schedule.decay]


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware computes in bf16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and bool({"avx512_bf16", "amx_bf16", "bf16"} & set(cpu.read_text().split()))


def resolve_precision(asked: str, device: torch.device) -> str:
    if asked == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise OnavError("This GPU has no bf16. Set precision to auto or float32.")
    if asked == "auto":
        return "bf16" if has_bf16(device) else "float32"
    return asked
