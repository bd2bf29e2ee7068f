"""A run's auxiliary losses on its held-out houses, beside the best constant predictor's.

python -m benchmarks.auxiliary PICTURE.png RUN DATA...
"""

import sys
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from scipy.special import xlogy

from onav.policies.losses.map import MapLoss
from onav.spec.recipe import load_recipe
from onav.training import checkpoints
from onav.training.request import Request
from onav.training.setup import Setup
from onav.training.validation import score


def _cross_entropy(truth: np.ndarray, guess: np.ndarray) -> float:
    guess = guess.clip(1e-4, 1 - 1e-4)
    return float(-(xlogy(truth, guess) + xlogy(1 - truth, 1 - guess)).mean())


def constant_losses(setup: Setup) -> dict[str, float]:
    """Each constant is the training set's mean for its cell or category. For views it is chance."""

    def means(part: list) -> dict[str, np.ndarray]:  # type: ignore[type-arg]
        each = []
        for stored in part:
            arrays = stored.dataset.read(stored.entry)
            shares = arrays["target_categories"].astype(float)
            steps = {"map": np.unpackbits(arrays["target_map"], axis=-1), "seen": shares > 0}
            steps |= {"share": shares, "squared": shares**2}
            if "target_segmentation" in arrays:
                steps["segments"] = arrays["target_segmentation"].astype(float)
            each.append({name: values.mean(axis=0) for name, values in steps.items()})
        return {name: np.mean([one[name] for one in each], axis=0) for name in each[0]}

    windows = (b for share in setup.validation_loader(setup.loader(0)) for b in share.micro_batches)
    chance = sum(
        float(b.targets["shares"].sum(1).numpy() @ np.log(b.steps.lengths)) for b in windows
    )
    guess, truth = means(setup.training), means(setup.validation)
    squared_error = truth["squared"] - 2 * guess["share"] * truth["share"] + guess["share"] ** 2
    losses = {
        "view_loss": chance / len(setup.validation),
        "map_loss": _cross_entropy(truth["map"], guess["map"]),
        "categories_loss": _cross_entropy(truth["seen"], guess["seen"])
        + float(squared_error.mean()),
    }
    if "segments" in truth:
        per_goal = _cross_entropy(truth["segments"], guess["segments"])
        losses["segmentation_loss"] = per_goal * len(setup.card.goals)
    return losses


@torch.no_grad()
def _draw_maps(setup: Setup, out: Path) -> None:
    batch = setup.validation_loader(setup.loader(0)).load(0).micro_batches[0]
    # The longest window that begins its episode.
    batch = batch.row(int((batch.steps.previous_action[:, 0] == 0).int().argmax()))
    task = next(head for head in setup.objective.heads if isinstance(head, MapLoss))
    output = setup.objective.policy.eval()(task.prepare_steps(batch))
    features, _ = task.forward_arguments(output, batch, batch)
    predicted = task.draw(features).sigmoid().numpy()
    target = np.unpackbits(batch.targets[task.key][0].numpy(), axis=-1)
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(2, 5)
    for row, (name, maps) in enumerate((("target", target), ("predicted", predicted))):
        panels[row, 0].set_ylabel(name)
        for panel, step in zip(
            panels[row], np.linspace(0, len(maps) - 1, 5, dtype=int), strict=True
        ):
            obstacles, explored = maps[step].astype(float)
            panel.imshow((0.6 + 0.4 * explored) * (1 - obstacles), cmap="gray", vmin=0, vmax=1)
            panel.plot(23.5, 23.5, "^", color="tab:blue", markersize=5)
            panel.set(xticks=[], yticks=[], title="" if row else f"step {step}")
    figure.savefig(out, dpi=90)


def main(picture: Path, run: Path, *data: Path) -> None:
    setup = Setup(Request(load_recipe(run / "config.yaml"), data, run))
    checkpoint = checkpoints.find(setup.request, setup.card)  # It refuses other data.
    if checkpoint is None:
        raise SystemExit(f"{run} has no checkpoint.")
    setup.objective.load_state_dict(checkpoint.model)
    learned = score(setup.objective, setup.validation_loader(setup.loader(0)), torch.device("cpu"))
    for name, constant in constant_losses(setup).items():
        print(f"{name}: {learned[name]:.3f}, constant {constant:.3f}")
    _draw_maps(setup, picture)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
