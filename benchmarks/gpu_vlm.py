"""`r2r-vlm` at its real size on one GPU: python -m benchmarks.gpu_vlm [--model NAME]

The weights are random, which take as long as the pretrained ones, so only the model's small files
are read. Each episode pans over a photograph, and is about as long as one of R2R's.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import skimage.data
import torch
import transformers
from lightning.pytorch import Callback
from PIL import Image

import onav
from benchmarks.frames import pan
from onav.spec.recipe import load_recipe

_RECIPE = "r2r-vlm"
_WAYS = [
    {"policy.tune": "language", "step_budget": 16},
    {"policy.tune": "lora", "step_budget": 64},
]
_INSTRUCTION = (
    "Walk past the dining table and turn left into the hall. Go through the second door on your "
    "right, and wait in the bedroom beside the foot of the bed."
)
_WARM_UP_STEPS = 2
_TIMED_STEPS = 5


class _Enough(Exception):
    """Ends a run before it writes a checkpoint, which would take longer than the run."""


class _Stop(Callback):
    def on_train_batch_start(self, trainer, *_) -> None:
        if trainer.global_step == _WARM_UP_STEPS + _TIMED_STEPS:
            raise _Enough


def write_model(name: str, folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    transformers.AutoProcessor.from_pretrained(name).save_pretrained(folder)


def write_episodes(folder: Path, model: Path) -> None:
    photograph = folder.with_suffix(".png")
    Image.fromarray(skimage.data.astronaut()).save(photograph)
    lengths = np.random.default_rng(0).normal(58, 18, 64).round().clip(20).astype(int)
    recipe = folder.with_suffix(".yaml")
    recipe.write_text(f"base: {_RECIPE}\npolicy: {{model: {model}}}")
    with onav.DemonstrationWriter(folder, like=recipe) as writer:
        for steps in lengths:
            actions = ["move_forward"] * (steps - 1) + ["stop"]
            writer.add(goal=_INSTRUCTION, actions=actions, rgb=pan(photograph, steps))


def time_training(scratch: Path, way: int) -> str:
    run = scratch / f"run-{way}"
    settings = {"policy.model": str(scratch / "model"), "schedule.epochs": 9, **_WAYS[way]}
    with suppress(_Enough):
        onav.train(
            _RECIPE, scratch / "data", run, overrides=settings, devices=1, callbacks=[_Stop()]
        )
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    lines = lines[_WARM_UP_STEPS:]
    rates = [line["steps_per_second"] for line in lines]
    return (
        f"{np.median(rates):.1f} steps/s ({min(rates):.1f} to {max(rates):.1f}), "
        f"{lines[-1].get('peak_gpu_memory_gib', 0):.1f} GiB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=load_recipe(_RECIPE).policy["model"])
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.row:
        print(f"  {time_training(Path(given.row[0]), int(given.row[1]))}")
    else:
        with tempfile.TemporaryDirectory() as scratch:
            write_model(given.model, Path(scratch) / "model")
            torch.cuda.empty_cache()
            write_episodes(Path(scratch) / "data", Path(scratch) / "model")
            for number, way in enumerate(_WAYS):
                print(f"{_RECIPE}, {way}:", flush=True)
                row = ["-m", "benchmarks.gpu_vlm", "--row", scratch, str(number)]
                subprocess.run([sys.executable, *row], check=True)
