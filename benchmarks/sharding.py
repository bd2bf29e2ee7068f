"""A rank's memory with all of SmolVLM-256M tuned: python -m benchmarks.sharding OUT"""

import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch.distributed.tensor import DTensor

import onav
from benchmarks import measure

SETTINGS = {
    "policy.tune": "all",
    "policy.layers": None,
    "policy.vision_layers": None,
    "batch_size": 3,
    "step_budget": 16,
    "optimizer.learning_rate": 1e-5,
    "callbacks": [{"class_path": "benchmarks.sharding.Weighing"}],
}
WAYS = {
    "One rank": (1, "ddp"),
    "DDP on 2": (2, "ddp"),
    "FSDP on 2": (2, "fsdp"),
    "FSDP on 3": (3, "fsdp"),
}


def _gibibytes(tensors: Iterable[torch.Tensor]) -> float:
    """Return the memory behind these tensors in this process, with any padding."""
    local = (each.to_local() if isinstance(each, DTensor) else each for each in tensors)
    storages = {each.untyped_storage().data_ptr(): each.untyped_storage() for each in local}
    return sum(storage.nbytes() for storage in storages.values()) / 2**30


class Weighing(Callback):
    """Writes what each rank holds just before an update."""

    def on_before_optimizer_step(self, trainer: Trainer, module: LightningModule, optimizer: Any):
        weights = list(module.parameters())
        held = {
            "weights": _gibibytes(weights),
            "gradients": _gibibytes(each.grad for each in weights if each.grad is not None),
            "optimizer": _gibibytes(x for each in optimizer.state.values() for x in each.values()),
        }
        Path(trainer.default_root_dir, f"held-{trainer.global_rank}.json").write_text(
            json.dumps(held)
        )


def main(out: Path) -> None:
    houses = out / "houses"
    here = onav.Runtime(sim="builtin", workers=0)
    onav.make_houses(houses, train=1, val=0, episodes_per_house=3, task="vln")
    onav.pack(houses / "train", houses / "scenes", out / "frames", config="tiny-vlm", runtime=here)
    options = [part for name, x in SETTINGS.items() for part in (f"--{name}", json.dumps(x))]
    print(measure.hardware())
    for name, (ranks, strategy) in WAYS.items():
        run = out / name
        training = ["--config", "tiny-vlm", "--data", out / "frames", "--out", run, "--steps", 2]
        measure.onav("train", *training, *options, "--devices", ranks, "--strategy", strategy)
        of_ranks = [json.loads(path.read_text()) for path in run.glob("held-*.json")]
        held = max(of_ranks, key=lambda each: sum(each.values()))
        last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        held["peak of rank 0"] = last["peak_memory_gib"]
        parts = ", ".join(f"{part} {size:.2f}" for part, size in held.items())
        print(f"{name}: {parts} GiB; loss {last['loss']:.5f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
