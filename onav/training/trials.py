"""Real training runs of one step on random frames, for the doctor to compare."""

import logging
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from lightning.pytorch import Callback, LightningModule, Trainer

from onav.formats.inputs import Inputs
from onav.formats.manifest import complete_dataset
from onav.formats.shards import Sample, step_arrays, write_shard
from onav.spec.actions import Action
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL, load_protocol
from onav.spec.recipe import load_recipe
from onav.spec.streams import Stream
from onav.support.errors import OnavError, log
from onav.training.gpu_paths import FasterPaths
from onav.training.launch.placement import Placement
from onav.training.rank import run_rank
from onav.training.request import Request

LENGTHS = (40, 17, 9, 2, 1)
_GOAL = "chair"
_STREAMS = {
    "rgb": Stream("uint8", (24, 32, 3), "color"),
    "depth": Stream("uint8", (24, 32, 1), "depth"),
}
_SETTINGS = {
    "batch_size": len(LENGTHS),
    "optimizer.clip_norm": None,
    "augmentation": {"jitter": [0.4, 0.4, 0.2, 0.05], "shift": 0.1, "crop": 0.9, "blur": 1},
}
_DROPOUT = 0.5
_RISE = 0.05
"""Weights are moved along the gradient until the loss should be so much higher."""


class Trial(NamedTuple):
    """What one policy did in one way of training."""

    gradient: np.ndarray
    """That of all weights without dropout, as one vector."""
    slope_error: float
    """With dropout, the share by which the loss rose otherwise than its gradient said."""


def write_trial_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    samples = []
    for number, steps in enumerate(LENGTHS):
        actions = np.append(random.integers(1, len(Action), steps - 1), Action.STOP)
        gps = random.normal(size=(steps, 2))
        arrays = step_arrays(actions, actions, gps, random.uniform(-3, 3, steps))
        for name, stream in _STREAMS.items():
            arrays[name] = random.integers(256, size=(steps, *stream.shape), dtype=np.uint8)
        samples.append(Sample("scene", str(number), _GOAL, arrays))
    inputs = Inputs(load_protocol(SMALL_CAMERA_PROTOCOL), _STREAMS, {}, False, False)
    shards = [write_shard(folder, "000000", samples)]
    complete_dataset(folder, inputs, {}, [_GOAL], shards, {"synthetic": True})


class _Probe(Callback):
    """Moves the weights of the policy's memory before a step, and keeps what that step found."""

    def __init__(self, move: torch.Tensor | None) -> None:
        self._move = move

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        (paths,) = (each for each in trainer.callbacks if isinstance(each, FasterPaths))  # type: ignore[attr-defined]
        for name, reason in paths.left_out.items():
            raise OnavError(f"{name} was left out: {reason}")
        self._memory = list(pl_module.policy.parameter_groups()["memory"])
        if self._move is not None:
            moves = self._move.to(pl_module.device).split([each.numel() for each in self._memory])
            for weight, move in zip(self._memory, moves, strict=True):
                weight.detach().add_(move.view_as(weight))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any
    ) -> None:
        self.gradient = _gradient_of(list(pl_module.parameters()))
        self.memory_gradient = _gradient_of(self._memory)

    def on_train_batch_end(self, trainer: Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        self.loss = float(outputs["loss"])


def _gradient_of(weights: list[torch.nn.Parameter]) -> torch.Tensor:
    gradients = [torch.zeros_like(each) if each.grad is None else each.grad for each in weights]
    return torch.cat([each.flatten() for each in gradients]).cpu()


def _train_one_step(
    recipe: str, settings: Mapping[str, Any], data: Path, move: torch.Tensor | None = None
) -> _Probe:
    probe = _Probe(move)
    with tempfile.TemporaryDirectory() as out:
        whole = load_recipe(recipe, {**_SETTINGS, **settings})
        run_rank(Request(whole, (data,), Path(out), steps=1, callbacks=(probe,)), Placement())
    return probe


def run_trial(recipe: str, settings: Mapping[str, Any], data: Path, on_cpu: bool) -> Trial:
    """Train with dropout and without. This must be a process of its own."""
    log.setLevel(logging.ERROR)
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    # Devices draw different masks. But a step's masks follow from its seed, so its loss is a
    # function of the weights, and must rise as its gradient says.
    dropping = {**settings, "policy.dropout": _DROPOUT}
    before = _train_one_step(recipe, dropping, data)
    move = before.memory_gradient * (_RISE / before.memory_gradient.square().sum())
    after = _train_one_step(recipe, dropping, data, move)
    expected_rise = float(move @ (before.memory_gradient + after.memory_gradient)) / 2
    slope_error = abs((after.loss - before.loss) / expected_rise - 1)

    exact = _train_one_step(recipe, {**settings, "policy.dropout": 0}, data)
    return Trial(exact.gradient.numpy(), slope_error)
