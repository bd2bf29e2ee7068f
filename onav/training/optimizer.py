"""The optimizer with its groups, the learning-rate schedule, and the choice of precision."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from onav.policies.base import BasePolicy
from onav.spec.recipe import Recipe
from onav.support.errors import OnavError, did_you_mean
from onav.training.muon import MuonAdamW, hidden_matrices
from onav.training.objective import Objective

_BACKBONE_SLOWDOWN = 10


def make_optimizer(objective: Objective, recipe: Recipe, device: torch.device) -> torch.optim.AdamW:
    """Return the optimizer. Checkpoints hold its state by position, so its order is fixed."""
    settings = recipe.optimizer
    policy = objective.policy
    # Muon leaves out the auxiliary heads. The map's would take longer than the rest of a step.
    matrices = hidden_matrices(policy) if settings.muon else []

    named = rated_groups(policy, recipe)
    in_backbones = list(policy.backbones.parameters()) if policy.backbones else []
    apart = {*in_backbones, *(weight for weights in named.values() for weight in weights)}
    others = [weight for weight in objective.parameters() if weight not in apart]

    groups = _groups_of(others, "", settings.learning_rate, matrices)
    if tuned := [weight for weight in in_backbones if weight.requires_grad]:
        peak = recipe.backbone.learning_rate or settings.learning_rate / _BACKBONE_SLOWDOWN
        groups += _groups_of(tuned, "backbone_", peak, [])
    for name, weights in named.items():
        groups += _groups_of(weights, f"{name}_", settings.learning_rates[name], matrices)

    has_muon = any(group.get("muon") for group in groups)
    optimizer = MuonAdamW if has_muon else torch.optim.AdamW
    # Kernels that update many weights at once cannot mix sharded ones with whole ones.
    is_mixed = len({isinstance(weight, DTensor) for weight in objective.parameters()}) > 1
    fused = device.type == "cpu" or recipe.gpu_fused_adamw or None
    return optimizer(
        groups,
        weight_decay=settings.weight_decay,
        lr=settings.learning_rate,
        betas=settings.betas,
        eps=settings.epsilon,
        fused=False if is_mixed else fused,
        foreach=False if is_mixed else None,
    )


def rated_groups(policy: BasePolicy, recipe: Recipe) -> dict[str, list[Tensor]]:
    """Return those of a policy's parameter groups that the recipe gives a learning rate."""
    offered = policy.parameter_groups()
    # Backbones have a setting of their own, and a weight can be in one group only.
    taken: set[Tensor] = set(policy.backbones.parameters()) if policy.backbones else set()
    groups = {}
    for name in sorted(recipe.optimizer.learning_rates):
        setting = f"optimizer.learning_rates.{name}"
        if name not in offered:
            hint = did_you_mean(name, offered)
            raise OnavError(f"{setting}: {type(policy).__name__} has no such group. {hint}")
        weights = [each for each in offered[name] if each.requires_grad and each not in taken]
        if not weights:
            raise OnavError(f"{setting} has no effect, since no weight of that group is trained.")
        groups[name] = list[Tensor](weights)
        taken.update(weights)
    return groups


def _groups_of(
    weights: Sequence[Tensor], prefix: str, peak: float, matrices: Sequence[Tensor]
) -> list[dict[str, Any]]:
    """Split weights by how they are updated. Those among `matrices` go to Muon.

    Biases and the gains of norms, which are all one-dimensional, get no weight decay.
    """
    members = set(weights)
    for_muon = [weight for weight in matrices if weight in members]
    members -= set(for_muon)
    decayed = [weight for weight in weights if weight in members and weight.ndim > 1]
    undecayed = [weight for weight in weights if weight.ndim <= 1]
    groups: list[dict[str, Any]] = [
        {"name": f"{prefix}decayed", "params": decayed, "peak": peak},
        {"name": f"{prefix}undecayed", "params": undecayed, "peak": peak, "weight_decay": 0.0},
    ]
    if for_muon:
        groups.append({"name": f"{prefix}muon", "params": for_muon, "peak": peak, "muon": True})
    return groups


def learning_rate(recipe: Recipe, step: int, schedule_steps: int, peak: float) -> float:
    """Return the rate of the update that `step` steps have come before."""
    warmup = recipe.schedule.warmup_steps
    if step < warmup:
        return peak * (step + 1) / warmup
    left = (schedule_steps - step) / max(1, schedule_steps - warmup)
    shapes = {"linear": left, "cosine": (1 - math.cos(math.pi * left)) / 2, "none": 1.0}
    return peak * shapes[recipe.schedule.decay]


def has_bf16(device: torch.device) -> bool:
    """Return True if the hardware computes in bf16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    cpu = Path("/proc/cpuinfo")
    flags = set(cpu.read_text().split()) if cpu.exists() else set()
    return not flags.isdisjoint({"avx512_bf16", "amx_bf16", "bf16"})


def resolve_precision(asked: str, device: torch.device) -> str:
    if asked == "bf16" and device.type == "cuda" and not has_bf16(device):
        raise OnavError("This GPU has no bf16. Set precision to auto or float32.")
    if asked == "auto":
        return "bf16" if has_bf16(device) else "float32"
    return asked
