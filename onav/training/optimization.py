"""The optimizer, the learning-rate schedule and the choice of precision."""

import math
from pathlib import Path
from typing import Any

import torch

from onav.policies.objective import Objective
from onav.recipe import Recipe
from onav.support.errors import OnavError
from onav.training.muon import MuonAdamW, hidden_matrices


def make_optimizer(model: Objective, recipe: Recipe, device: torch.device) -> torch.optim.AdamW:
    """Biases and the gains of norms, which are all one-dimensional, get no weight decay."""
    settings = recipe.optimizer
    # Not the auxiliary heads: orthogonalising the map's would take longer than the rest of a step.
    for_muon = hidden_matrices(model.policy) if settings.muon else []
    others = [p for p in model.parameters() if all(p is not matrix for matrix in for_muon)]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in others if p.ndim > 1]},
        {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
        {"params": for_muon, "muon": True},
    ]
    return MuonAdamW(
        groups,
        weight_decay=settings.weight_decay,
        lr=settings.learning_rate,
        betas=settings.betas,
        eps=settings.epsilon,
        fused=device.type == "cpu" or recipe.gpu_fused_adamw or None,
    )


def learning_rate(recipe: Recipe, step: int, schedule_steps: int) -> float:
    """For the update that `step` steps have come before."""
    warmup, peak = recipe.schedule.warmup_steps, recipe.optimizer.learning_rate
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
