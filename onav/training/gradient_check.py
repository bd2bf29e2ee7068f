"""Comparing a device's gradients with the CPU's plain ones, by every path of training."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from onav.data.batch import Batch
from onav.data.collator import collate
from onav.data.pipeline import assemble
from onav.encoders.devices import tf32
from onav.policies.base import BasePolicy
from onav.policies.inputs.module import PolicySpec
from onav.policies.kernels.switch import plain_kernels
from onav.spec.action_space import DiscreteActions
from onav.spec.recipe import load_recipe
from onav.spec.streams import Arrays, Stream
from onav.support.components import build
from onav.support.errors import OnavError, reason_of
from onav.training.gpu_paths import PATHS, attention_without_plans, relative_error
from onav.training.objective import Objective
from onav.training.optimizer import has_bf16

_LENGTHS = (24, 17, 9, 2, 1)
_GOALS = ("bed", "chair", "sofa")
_STREAMS = {"rgb": Stream("uint8", (48, 64, 3)), "depth": Stream("uint8", (48, 64, 1))}
_OWN_PATHS = {"gru": (), "transformer": ("packed_attention",), "rim": ("cuda_graphs",)}
_LIMITS = {False: 2e-3, True: 0.15}
"""The key says whether it is bf16."""
_WHOLE = 4096
_IN_CHUNKS = 16


def _random_batch() -> Batch:
    random = np.random.default_rng(0)
    action_count = DiscreteActions.stream.classes
    inputs = []
    targets: list[Arrays] = []
    for steps in _LENGTHS:
        frames = {
            name: random.integers(256, size=(steps, *stream.shape)).astype(np.uint8)
            for name, stream in _STREAMS.items()
        }
        gps = random.normal(size=(steps, 2))
        compass = random.uniform(-3, 3, steps)
        actions = random.integers(0, action_count, size=steps)
        inputs.append(assemble(frames, gps, compass, 0, actions) | {"index": np.arange(steps)})
        shares = np.full(steps, 1 / steps, np.float32)
        targets.append({"labels": actions[::-1], "weights": shares, "shares": shares})
    return collate(inputs, [""] * len(inputs), targets)


def _gradients(
    kind: str, device: torch.device, path: str = "", budget: int = _WHOLE, bf16: bool = False
) -> list[Tensor]:
    recipe = load_recipe(f"tiny-{kind}", {"policy.dropout": 0, "batch_size": len(_LENGTHS)})
    torch.manual_seed(0)
    policy = build(recipe.policy, BasePolicy, PolicySpec(_STREAMS, _GOALS, max(_LENGTHS))).to(
        device
    )
    objective = Objective(policy, budget)
    with tf32(False), attention_without_plans(), ExitStack() as stack:
        stack.enter_context(plain_kernels(path == "plain"))
        if path in PATHS:
            stack.enter_context(PATHS[path](policy, recipe, bf16))
        with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
            losses, _ = objective(_random_batch().to(device))
        losses.sum().backward()
    return [weight.grad for weight in policy.parameters() if weight.grad is not None]


def _compare(kind: str, device: torch.device, ways: dict[str, dict[str, Any]]) -> str:
    expected = _gradients(kind, torch.device("cpu"), "plain")
    errors = []
    for name, way in ways.items():
        try:
            error = relative_error(_gradients(kind, device, **way), expected)
        except (OnavError, RuntimeError) as failure:
            raise OnavError(
                f"{name} fails: {reason_of(failure)}. Do without it, and report this."
            ) from None
        if error > _LIMITS[way.get("bf16", False)]:
            raise OnavError(
                f"With {name}, the gradients differ from the CPU's plain ones by {error:.1%}. "
                "Do without it, and report this."
            )
        errors.append(f"{name} {error:.0e}")
    return f"relative to the CPU's plain ones, {', '.join(errors)}"


def gradient_checks(device: torch.device) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each check with its name. A check describes what it found, or raises an OnavError."""
    for kind, paths in _OWN_PATHS.items():
        ways: dict[str, dict[str, Any]] = {"plain kernels": {"path": "plain"}, "fast kernels": {}}
        if kind != "transformer":
            ways["chunks"] = {"budget": _IN_CHUNKS}
        if has_bf16(device):
            ways["bf16"] = {"bf16": True}
        yield f"{kind} gradients on {device}", partial(_compare, kind, device, ways)
        if device.type != "cuda":
            continue
        for path in paths:
            own: dict[str, dict[str, Any]] = {path: {"path": path}}
            if has_bf16(device):
                own[f"{path} in bf16"] = {"path": path, "bf16": True}
            yield f"{path} on {device}", partial(_compare, kind, device, own)
