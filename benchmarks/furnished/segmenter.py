"""Training the segmenter on independent frames, in one process or two.

python -m benchmarks.furnished.segmenter --homes HOMES --out FOLDER [--steps N]

Run it again to continue. It ends with its average precision in homes of the `val` models.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from lightning.fabric import Fabric
from torch.nn import functional as F

from benchmarks.furnished.homes import DEBIAN
from benchmarks.furnished.views import PROTOCOL, Views, stock_of
from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.homes.models import Stock
from onav.encoders import Segmenter
from onav.scenes.episodes import GOAL_TABLE
from onav.support.components import build
from onav.support.files import write_bytes, write_json
from onav.training.muon import MuonAdamW, hidden_matrices

_BATCH, _WARMUP, _SAVE_EVERY = 192, 60, 50
_DECAYS = 1.5
"""The rate falls linearly over the last 1 / _DECAYS of the steps."""
_PARTS = 2
"""Of a batch. Each has homes of its own, so that one process or two see the same frames."""
_RATE, _PRETRAINED_RATE, _DECAY = 2e-3, 3e-4, 0.1


def make_optimizer(model: Segmenter) -> MuonAdamW:
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    pretrained = [learning.pop(name) for name in list(learning) if name.startswith("backbone.")]
    hidden = set(map(id, hidden_matrices(model))) - {id(model.classify.weight)}
    groups = [
        {"params": [p for p in learning.values() if id(p) in hidden], "muon": True, "peak": _RATE},
        {"params": [p for p in learning.values() if id(p) not in hidden], "peak": _RATE},
        {"params": pretrained, "peak": _PRETRAINED_RATE},
    ]
    return MuonAdamW([g for g in groups if g["params"]], betas=(0.9, 0.98), weight_decay=_DECAY)


def train(model: Segmenter, stock: Stock, steps: int, fabric: Fabric, checkpoint: Path) -> float:
    """Returns the seconds of this process's CPU time that it took, over all its starts."""
    wrapped, optimizer = fabric.setup(model, make_optimizer(model))
    wrapped.mark_forward_method("logits")
    state = {"model": wrapped, "optimizer": optimizer, "step": 0, "seconds": 0.0}
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    parts = [Views(stock, (0, part)) for part in range(_PARTS)]
    own = parts[fabric.global_rank :: fabric.world_size]
    began, losses = time.process_time() - state["seconds"], []
    for step in range(state["step"], steps):
        optimizer.zero_grad()
        for views in own:
            batch = views.batch(step, _BATCH // _PARTS)
            frames, classes, weights = (fabric.to_device(torch.from_numpy(each)) for each in batch)
            logits = wrapped.logits(frames).flatten(0, 2)
            each = F.cross_entropy(logits, classes.flatten(), reduction="none")
            loss = (each * weights.flatten()).mean()
            fabric.backward(loss / len(own))
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * min((step + 1) / _WARMUP, 1, _DECAYS * (1 - step / steps))
        optimizer.step()
        losses.append(loss.item())
        if (step + 1) % _SAVE_EVERY == 0 or step + 1 == steps:
            state.update(step=step + 1, seconds=time.process_time() - began)
            fabric.save(checkpoint, state)
            fabric.print(f"step {step + 1}: loss {np.mean(losses[-_SAVE_EVERY:]):.4f}", flush=True)
    return state["seconds"]


@torch.no_grad()
def average_precisions(model: Segmenter, views: Views, batches: int = 32) -> dict[str, float]:
    """Of the blocks of each category, weighted as in training."""
    odds, classes, weights = [], [], []
    for number in range(batches):
        frames, own_classes, own_weights = views.batch(8 * number, 128)
        chosen = np.s_[:, number % 2 :: 2, number // 2 % 2 :: 2]
        odds.append(model.logits(torch.from_numpy(frames)).softmax(-1).numpy()[chosen])
        classes.append(own_classes[chosen])
        weights.append(own_weights[chosen])
    flat_odds = np.concatenate(odds).reshape(-1, 1 + len(GOALS))
    flat_classes, flat_weights, found = np.ravel(classes), np.ravel(weights), {}
    for number, name in enumerate(GOALS, start=1):
        order = np.argsort(-flat_odds[:, number])
        hits = (flat_weights * (flat_classes == number))[order].astype(float)
        if hits.any():
            precisions = hits.cumsum() / flat_weights[order].cumsum(dtype=float).clip(1e-9)
            found[name] = round(float(precisions @ hits / hits.sum()), 3)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--homes", type=Path, required=True, help="from onav houses --furniture")
    parser.add_argument("--furniture", type=Path, nargs="+", default=[DEBIAN])
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument(
        "--encoder", type=json.loads, default={"class_path": "onav.encoders.Segmenter"}
    )
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--devices", type=int, choices=(1, _PARTS), default=1)
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    fabric = Fabric(devices=given.devices)
    fabric.launch()
    torch.manual_seed(0)
    model = build(given.encoder, Segmenter, "rgb", PROTOCOL.camera).eval()
    stock = stock_of(given.furniture, given.homes, "train")
    seconds = train(model, stock, given.steps, fabric, given.out / "checkpoint.ckpt")
    if fabric.is_global_zero:
        state = {name: each.contiguous() for name, each in model.cpu().state_dict().items()}
        write_bytes(given.out / "segmenter.safetensors", safetensors.torch.save(state))
        unseen = Views(stock_of(given.furniture, given.homes, "val"), (1,), box_houses=0)
        found = average_precisions(model, unseen)
        scores = {"frames": given.steps * _BATCH, "minutes": round(seconds / 60, 1)}
        scores["mean_of_six"] = round(float(np.mean([found[name] for name in GOAL_TABLE])), 3)
        write_json(given.out / "scores.json", scores | found)
        print(scores | found)
