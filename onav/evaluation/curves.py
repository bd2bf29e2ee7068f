"""A run's training curve, thinned so that an evaluation can carry it."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from onav.formats.run import SCORES_FOLDER, SnapshotScores, run_of, scores_in

_MOST_POINTS = 200

Curves = dict[str, list[tuple[int, float]]]


class _Validation(msgspec.Struct):
    action_loss: float | None


class _Line(msgspec.Struct):
    """The part of a line of metrics.jsonl that every policy has."""

    step: int
    action_loss: float
    validation: _Validation | None = None


def training_curves(policy_folder: Path, last_step: int | None) -> Curves:
    """Return the action loss and the snapshots' scores, or nothing if the policy left its run."""
    run = run_of(policy_folder)
    if last_step is None or not (run / "metrics.jsonl").is_file():
        return {}
    # The run may still be writing, so its last line may be incomplete.
    complete = (run / "metrics.jsonl").read_bytes().rpartition(b"\n")[0]
    try:
        lines = msgspec.json.Decoder(_Line).decode_lines(complete)
    except ValueError:
        return {}
    lines = [line for line in lines if line.step <= last_step]

    curves: Curves = {"training": [], "validation": []}
    for span in np.array_split(np.arange(len(lines)), _MOST_POINTS):
        if len(span):
            loss = np.mean([lines[index].action_loss for index in span])
            curves["training"].append((lines[span[-1]].step, float(loss)))
    for line in lines:
        if line.validation and line.validation.action_loss is not None:
            curves["validation"].append((line.step, line.validation.action_loss))
    return curves | score_curves(scores_in(run / SCORES_FOLDER))


def score_curves(scores: Sequence[SnapshotScores]) -> Curves:
    if not scores:
        return {}
    return {
        "success": [(line.step, line.success) for line in scores],
        "spl": [(line.step, line.spl) for line in scores],
    }
