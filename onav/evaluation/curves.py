"""A run's training curve, thinned so that an evaluation can carry it."""

from pathlib import Path

import msgspec
import numpy as np

_MOST_POINTS = 200

Curves = dict[str, list[tuple[int, float]]]


class _Validation(msgspec.Struct):
    loss: float | None


class _Line(msgspec.Struct):
    step: int
    loss: float
    validation: _Validation | None = None


def training_curves(policy_folder: Path, last_step: int | None) -> Curves:
    """Empty if the policy is no longer in its run's folder."""
    runs = {"policy": policy_folder.parent, "best": policy_folder.parent}
    in_snapshots = policy_folder.parent.name == "snapshots"
    run = (
        policy_folder.parent.parent if in_snapshots else runs.get(policy_folder.name, policy_folder)
    )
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
            (lines[s[-1]].step, float(np.mean([lines[i].loss for i in s]))) for s in spans
        ],
        "validation": [
            (x.step, x.validation.loss)
            for x in lines
            if x.validation and x.validation.loss is not None
        ],
    }
