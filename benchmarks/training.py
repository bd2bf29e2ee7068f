"""Training speed and memory at the published sizes, beside onav_rim's if its checkout is given.

python -m benchmarks.training [--onav_rim CHECKOUT] [--only rim transformer gru] [--steps 3]
    [--precision float32]

Both train on the same 32 demonstrations, cut to the recipe's window, with two 2,048-wide features.
The first step warms up and is not counted.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

from benchmarks import measure, peer
from benchmarks.synthetic import log_normal_lengths, random_samples, write_dataset
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe

_WIDTH, _BATCH = 2048, 32
_BUDGETS = {"rim": (None, 768), "transformer": (None,), "gru": (None,)}


def _lengths(kind: str) -> list[int]:
    return log_normal_lengths(_BATCH, load_recipe(f"mp3d-{kind}").window)


def _their_steps(checkout: Path, kind: str, steps: int) -> None:
    """Its model, optimizer and clipping, as its training loop calls them. Loading is left out."""
    peer.load(checkout)
    from offline_bc.data.dataset import collate_fn
    from offline_bc.optim.misc import build_optimizer

    config = peer.released_config(checkout, kind)
    model = peer.build_model(config).to("cpu").train()
    optimizer = build_optimizer(model, peer.Config(config, learning_rate=3e-4))
    items = [peer.as_item(sample.arrays) for sample in random_samples(_lengths(kind), _WIDTH)]
    seconds = []
    for _ in range(steps):
        started = time.perf_counter()
        loss, _ = model(collate_fn(items), compute_loss=True)
        (loss["overall"] if isinstance(loss, dict) else loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config["grad_norm"])
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - started)
    print(sum(_lengths(kind)) / np.mean(seconds[1:]))


def compare(kind: str, checkout: Path | None, steps: int, asked: str, scratch: Path) -> None:
    theirs = None
    if checkout:
        options = ("--onav_rim", checkout, "--only", kind, "--steps", steps)
        run = measure.python("-m", "benchmarks.training", "--their_steps", *options)
        theirs = float(run.output.split()[-1])
        print(f"{kind}, onav_rim: {theirs:,.0f} steps/s, {run.peak_gib:.1f} GiB", flush=True)
    data = write_dataset(scratch / kind, random_samples(_lengths(kind), _WIDTH))
    for budget in _BUDGETS[kind]:
        out, chosen = (
            scratch / f"{kind}-{budget}",
            budget or load_recipe(f"mp3d-{kind}").step_budget,
        )
        options = ("--config", f"mp3d-{kind}", "--data", data, "--out", out, "--steps", steps)
        settings = ("--schedule.steps=9999", f"--step_budget={chosen}", f"--precision={asked}")
        run = measure.onav("train", *options, "--devices=1", *settings)
        lines = list(map(json.loads, (out / "metrics.jsonl").read_text().splitlines()))[1:]
        done, seconds, waited = (
            sum(x[k] for x in lines) for k in ("demo_steps", "seconds", "waiting_seconds")
        )
        rate = done / seconds
        precision = load_policy(out).card.training.precision
        print(
            f"{kind}, onav, {precision}, step_budget {chosen}: {rate:,.0f} steps/s"
            + (f" ({rate / theirs:.1f}x)" if theirs else "")
            + f", {run.peak_gib:.1f} GiB, {waited / seconds:.1%} waiting",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--onav_rim", type=Path)
    parser.add_argument("--only", nargs="+", choices=list(_BUDGETS), default=list(_BUDGETS))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--precision", choices=("auto", "float32"), default="auto")
    parser.add_argument("--their_steps", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.their_steps:
        _their_steps(given.onav_rim, given.only[0], given.steps)
    else:
        print(f"{measure.hardware()}, torch {torch.__version__}", flush=True)
        for name in given.only:
            with tempfile.TemporaryDirectory() as folder:
                compare(name, given.onav_rim, given.steps, given.precision, Path(folder))
