"""Writing the scores of a run's snapshots, and keeping a copy of the best."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from onav.evaluation.agents import stored_policy
from onav.formats import evaluation as stored
from onav.formats.run import SCORES_FILE, Choice, SnapshotScores, scores_in, step_name
from onav.jobs.outputs import JOB_FILE
from onav.spec.acting_options import ActingOptions
from onav.support.errors import OnavError
from onav.support.files import write_json_lines
from onav.support.json_files import read_json, read_json_lines

SCORES = ("success", "spl", "soft_spl")


class Snapshot(NamedTuple):
    """A policy's folder, and the fingerprint that the policy had when it was scored."""

    folder: Path
    fingerprint: str


def sound_summary(folder: Path) -> stored.Summary | None:
    """Return None unless the evaluation is complete, and none of its episodes crashed."""
    with suppress(OnavError, FileNotFoundError):
        summary = read_json(folder / stored.SUMMARY_FILE, stored.Summary)
        if not summary.crashed:
            return summary
    return None


def publish_scores(
    folder: Path, scored: Mapping[int, Snapshot], present: Collection[int], latest: int, by: str
) -> None:
    """Write scores.jsonl and best/. A deleted snapshot keeps its line, and any place in best/.

    Args:
        folder: The folder that holds the evaluations.
        scored: The snapshots that have been evaluated, by step.
        present: The steps of all the snapshots that the run now has.
        latest: The step that was evaluated last.
        by: The score that chooses the best.
    """
    way = _way_of_scoring(folder, latest)
    deleted = [line for line in scores_in(folder) if line.step not in present]
    lines = [line for line in deleted if _way_of_scoring(folder, line.step) == way]
    at_hand = dict(scored)
    for line in lines:
        if line.best and (folder / "best" / "config.json").exists():
            at_hand[line.step] = Snapshot(folder / "best", line.policy)

    for step, snapshot in scored.items():
        summary = sound_summary(folder / step_name(step))
        if summary:
            scores = {name: getattr(summary, name) for name in SCORES}
            digest = snapshot.fingerprint
            line = SnapshotScores(step=step, episodes=summary.episodes, policy=digest, **scores)
            lines.append(line)
    lines.sort(key=lambda line: line.step)

    candidates = [line for line in lines if line.step in at_hand]
    best = max(candidates, key=lambda line: (getattr(line, by), line.success, line.spl, line.step))
    results = folder / step_name(best.step) / stored.EPISODES_FILE
    played = [result.identity for result in read_json_lines(results, stored.EpisodeResult)]
    choice = Choice(by=by, among=[line.step for line in lines], episodes=played)
    _keep(at_hand[best.step], choice, folder / "best")
    marked = [msgspec.structs.replace(line, best=line is best) for line in lines]
    write_json_lines(folder / SCORES_FILE, marked)


def _way_of_scoring(folder: Path, step: int) -> dict[str, Any] | None:
    """Return the settings of a snapshot's evaluation, but for those that name the snapshot."""
    with suppress(OnavError, FileNotFoundError, msgspec.ValidationError):
        job = read_json(folder / step_name(step) / JOB_FILE, dict)
        # An option that the file lacks has its default.
        job["heuristics"] = msgspec.convert(job.get("heuristics"), ActingOptions)
        return {name: value for name, value in job.items() if name not in ("policy", "sources")}
    return None


def _keep(snapshot: Snapshot, choice: Choice, target: Path) -> None:
    saved = stored_policy(snapshot.folder)
    if saved.fingerprint != snapshot.fingerprint:
        return  # Training has replaced it, and it will be scored again.
    training = msgspec.structs.replace(saved.card.training, chosen=choice)
    card = msgspec.structs.replace(saved.card, training=training)
    replace(saved, card=card).save(target)
