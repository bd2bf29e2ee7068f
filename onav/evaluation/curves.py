"""A run's training curve, thinned so that an evaluation can carry it."""

from collections.abc import Iterable
from pathlib import Path

import msgspec
import numpy as np

from onav.formats.run import SCORES_FOLDER, SnapshotScores, run_of, scores_in

_MOST_POINTS = 200

Curves = dict[str, list[tuple[int, float]]]


class _Validation(msgspec.Struct):
    action_loss: float | None


class _Line(msgspec.Struct):
    step: int
    action_loss: float
    validation: _Validation | None = None


def training_curves(policy_folder: Path, last_step: int | None) -> Curves:
    """Of the action loss and the snapshots' scores. Empty if the policy has left its run."""
    run = run_of(policy_folder)
    if last_step is None or not (run / "metrics.jsonl").is_file():
        return {}
    # The run may still be writing, so its last line may be incomplete.
    complete = (run / "metrics.jsonl").read_bytes().rpartition(b"\n")[0]
    try:
        lines = [
            x for x in msgspec.json.Decoder(_Line).decode_lines(complete) if x.step <= last_step
        ]
    except ValueError:
        return {}
    spans = np.array_split(np.arange(len(lines)), min(len(lines), _MOST_POINTS)) if lines else []
    return {
        "training": [
            (lines[s[-1]].step, float(np.mean([lines[i].action_loss for i in s]))) for s in spans
        ],
        "validation": [
            (x.step, x.validation.action_loss)
            for x in lines
            if x.validation and x.validation.action_loss is not None
        ],
        **score_curves(scores_in(run / SCORES_FOLDER)),
    }


def score_curves(scores: Iterable[SnapshotScores]) -> Curves:
    lines = list(scores)
    names = ("success", "spl") if lines else ()
    return {name: [(line.step, getattr(line, name)) for line in lines] for name in names}
