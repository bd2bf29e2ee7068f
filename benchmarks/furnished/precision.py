"""How well a segmenter ranks the blocks of frames, for each category."""

import numpy as np
import torch

from benchmarks.furnished.frames.views import Views
from onav.contrib.furnished.homes.categories import GOALS
from onav.encoders import Segmenter
from onav.scenes.episodes import GOAL_TABLE

_BATCHES = 32
_BATCH = 128
_STRIDE = 8
"""Only one batch of so many is drawn, so that the frames come from more homes."""


@torch.no_grad()
def average_precisions(model: Segmenter, views: Views) -> dict[str, float]:
    """Return each category's average precision, and their mean over HM3D's goals.

    Blocks are weighted as in training, and one in four is scored.
    """
    odds = []
    classes = []
    weights = []
    for number in range(_BATCHES):
        batch = views.batch(_STRIDE * number, _BATCH)
        chosen = np.s_[:, number % 2 :: 2, number // 2 % 2 :: 2]
        odds.append(model.logits(torch.from_numpy(batch.frame)).softmax(-1).numpy()[chosen])
        classes.append(batch.classes[chosen])
        weights.append(batch.weights[chosen])
    all_odds = np.concatenate(odds).reshape(-1, 1 + len(GOALS))

    found = {}
    for number, name in enumerate(GOALS, start=1):
        is_it = np.ravel(classes) == number
        if is_it.any():
            found[name] = _average_precision(all_odds[:, number], is_it, np.ravel(weights))
    mean_of_six = np.mean([found[name] for name in GOAL_TABLE])
    return {"mean_of_six": round(float(mean_of_six), 3), **found}


def _average_precision(odds: np.ndarray, is_it: np.ndarray, weights: np.ndarray) -> float:
    order = np.argsort(-odds)
    hits = (weights * is_it)[order].astype(float)
    precisions = hits.cumsum() / weights[order].cumsum(dtype=float).clip(1e-9)
    return round(float(precisions @ hits / hits.sum()), 3)
