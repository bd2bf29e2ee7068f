"""Training the segmenter on independent frames, in one process or two.

python -m benchmarks.furnished.segmenter --homes HOMES --out FOLDER [--steps N]

Run it again to continue. It ends with its average precision in homes of the `val` models.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from lightning.fabric import Fabric

from benchmarks.furnished.frames.homes import VariedStock
from benchmarks.furnished.frames.unbaked import read_unbaked
from benchmarks.furnished.frames.views import PROTOCOL, Views, benchmark_scene, training_scene
from benchmarks.furnished.homes import DEBIAN
from benchmarks.furnished.precision import average_precisions
from onav.contrib.furnished.homes.job import Furniture
from onav.encoders import Segmenter
from onav.support.components import build
from onav.support.files import write_bytes, write_json
from onav.training.muon import MuonAdamW, hidden_matrices
from onav.training.optimizer import has_bf16

_BATCH = 192
_PARTS = 2
"""Each part of a batch has homes of its own, so that one process or two see the same frames."""
_RESTYLED = 0.6
"""This share of the frames gets other surfaces and light."""
_WARMUP = 60
_DECAYS = 1.5
"""The rate falls linearly over the last 1 / _DECAYS of the steps."""
_RATE = 2e-3
_PRETRAINED_RATE = 3e-4
_WEIGHT_DECAY = 0.1
_MUON = {"muon": True, "peak": 1e-3, "weight_decay": 0.4}
"""The network has no norms. With larger weights its activations grow until bf16 diverges."""
_Z_LOSS = 1e-4
"""It keeps the logits near 0, where bf16 is most precise."""
_SAVE_EVERY = 50


def make_optimizer(model: Segmenter) -> MuonAdamW:
    learning = {name: p for name, p in model.named_parameters() if p.requires_grad}
    pretrained = [learning.pop(name) for name in list(learning) if name.startswith("backbone.")]
    hidden = set(map(id, hidden_matrices(model))) - {id(model.classify.weight)}
    groups = [
        {"params": [p for p in learning.values() if id(p) in hidden], **_MUON},
        {"params": [p for p in learning.values() if id(p) not in hidden], "peak": _RATE},
        {"params": pretrained, "peak": _PRETRAINED_RATE},
    ]
    used = [group for group in groups if group["params"]]
    return MuonAdamW(used, betas=(0.9, 0.98), weight_decay=_WEIGHT_DECAY)


def train(model: Segmenter, stock: VariedStock, steps: int, fabric: Fabric, out: Path) -> float:
    """Return the seconds of this process's CPU time that it took, over all its starts."""
    wrapped, optimizer = fabric.setup(model, make_optimizer(model))
    wrapped.mark_forward_method("logits")
    checkpoint = out / "checkpoint.ckpt"
    state = {"model": wrapped, "optimizer": optimizer, "step": 0, "seconds": 0.0}
    if checkpoint.exists():
        fabric.load(checkpoint, state)
    parts = [Views(partial(training_scene, stock), (0, part), _RESTYLED) for part in range(_PARTS)]
    own = parts[fabric.global_rank :: fabric.world_size]
    began = time.process_time() - state["seconds"]
    losses = []
    for step in range(state["step"], steps):
        optimizer.zero_grad()
        for views in own:
            batch = views.batch(step, _BATCH // _PARTS)
            frames, classes, weights = (fabric.to_device(torch.from_numpy(each)) for each in batch)
            # Fabric's own mixed precision would round the depth before its slopes are taken.
            with torch.autocast(fabric.device.type, torch.bfloat16, has_bf16(fabric.device)):
                logits = wrapped.logits(frames)
            log_totals = logits.logsumexp(dim=-1)
            cross_entropy = log_totals - logits.gather(-1, classes[..., None])[..., 0]
            loss = (cross_entropy * weights).mean()
            fabric.backward((loss + _Z_LOSS * log_totals.square().mean()) / len(own))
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


def _training_stock(furniture: Furniture, out: Path) -> VariedStock:
    library = furniture.library
    models = [model for key, model in library.models.items() if "train" in library.splits[key]]
    return VariedStock(models, read_unbaked(furniture, out / "unbaked.pickle"))


def main() -> None:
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
    given.out.mkdir(parents=True, exist_ok=True)
    furniture = Furniture(given.furniture, given.homes, ["val"])
    stock = _training_stock(furniture, given.out)
    # This comes after the reading, since SciPy's k-d tree can recurse without end under it.
    torch.set_flush_denormal(True)

    fabric = Fabric(devices=given.devices)
    fabric.launch()
    torch.manual_seed(0)
    model = build(given.encoder, Segmenter, "rgb", PROTOCOL.camera).eval()
    seconds = train(model, stock, given.steps, fabric, given.out)
    if not fabric.is_global_zero:
        return

    state = {name: each.contiguous() for name, each in model.cpu().state_dict().items()}
    write_bytes(given.out / "segmenter.safetensors", safetensors.torch.save(state))
    unseen = Views(partial(benchmark_scene, furniture.stocks["val"]), (1,), restyled=0)
    scores = {"frames": given.steps * _BATCH, "minutes": round(seconds / 60, 1)}
    scores |= average_precisions(model, unseen)
    write_json(given.out / "scores.json", scores)
    print(scores)


if __name__ == "__main__":
    main()
