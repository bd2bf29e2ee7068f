"""A run in a few figures: how far it has come, on which data, and its best scores."""

import statistics
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec

from onav.formats import run as stored
from onav.inspection.policy import overview_of_policy
from onav.support.files import is_locked
from onav.support.json_files import read_json

_RECENT_STEPS = 20
_VALIDATION_SCORES = ("action_loss", "accuracy", "waypoint_error")


class _Line(msgspec.Struct):
    """The part of a line of metrics.jsonl that is summarised."""

    step: int
    loss: float
    seconds: float
    validation: dict[str, Any] | None = None


def overview_of_run(run: Path) -> dict[str, Any]:
    """Describe a run, which may be training now, and its newest policy."""
    lines = _metrics_of(run)
    overview: dict[str, Any] = {
        "kind": "run",
        "state": _state_of(run),
        "step": lines[-1].step if lines else 0,
        "last_step": None,
        "checkpoint_step": stored.step_reached(run) or None,
        "training_time": str(timedelta(seconds=round(sum(line.seconds for line in lines)))),
    }
    if (run / stored.EXTENT_FILE).is_file():  # Releases 1 and 2 wrote none.
        overview |= msgspec.structs.asdict(read_json(run / stored.EXTENT_FILE, stored.Extent))
    if overview["state"] == "finished" and overview["step"] < (overview["last_step"] or 0):
        overview["state"] = "stopped before the end of its schedule"
    if lines:
        overview["recent_loss"] = statistics.fmean(line.loss for line in lines[-_RECENT_STEPS:])
    overview["snapshots"] = len(stored.snapshots_of(run)) or None
    overview["best_validation"] = _best_validation(lines)
    overview["best_snapshot"] = _best_snapshot(run)

    newest = _newest_policy(run)
    if newest:
        of_policy = overview_of_policy(newest)
        overview |= {name: value for name, value in of_policy.items() if name not in overview}
    return overview


def scores_at(run: Path, step: int) -> dict[str, Any]:
    """Return what a run knows of its policy at a step: any validation, and any scores."""
    lines = [line for line in _metrics_of(run) if line.step == step]
    scored = [each for each in stored.scores_in(run / stored.SCORES_FOLDER) if each.step == step]
    return {
        "validation": _best_validation(lines),
        "scores": _as_shown(scored[0]) if scored else None,
    }


def _metrics_of(run: Path) -> list[_Line]:
    lines = []
    for line in (run / "metrics.jsonl").read_bytes().splitlines():
        with suppress(ValueError):  # The run is writing it, or a kill cut it short.
            lines.append(msgspec.json.decode(line, type=_Line))
    return lines


def _state_of(run: Path) -> str:
    lock = run / stored.LIVE_LOCK
    with suppress(PermissionError):  # The lock of another user's run cannot be tried.
        if lock.exists() and is_locked(lock):
            return "training"
    if stored.has_finished(run):
        return "finished"
    return "unfinished"


def _best_validation(lines: list[_Line]) -> dict[str, Any] | None:
    """Return the validation with the lowest action loss, whose policy is the run's best/."""
    validations = [
        {"step": line.step} | {name: line.validation.get(name) for name in _VALIDATION_SCORES}
        for line in lines
        if line.validation and line.validation.get("action_loss") is not None
    ]
    return min(validations, key=lambda scores: scores["action_loss"] or 0.0, default=None)


def _best_snapshot(run: Path) -> dict[str, Any] | None:
    best = [each for each in stored.scores_in(run / stored.SCORES_FOLDER) if each.best]
    return _as_shown(best[0]) if best else None


def _as_shown(scores: stored.SnapshotScores) -> dict[str, Any]:
    return {name: getattr(scores, name) for name in ("step", "success", "spl", "episodes")}


def _newest_policy(run: Path) -> Path | None:
    """Return a policy's folder, which is quick to read, or else the newest checkpoint."""
    folders = [run / "policy", *reversed(stored.snapshots_of(run).values()), run / "best"]
    policies = [folder for folder in folders if (folder / "config.json").is_file()]
    checkpoints = [path for _, path in stored.checkpoints_of(run)]
    return next(iter([*policies, *checkpoints]), None)
