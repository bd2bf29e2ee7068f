"""Which evaluations may be pooled, and which may be compared."""

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from onav.evaluation.summary import estimate, mean_of
from onav.formats import evaluation as stored
from onav.formats.migrate import drop_intervals_of_single_scenes
from onav.formats.run import SnapshotScores, scores_in, step_name
from onav.jobs.outputs import command_that_wrote
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.fingerprints import fingerprint
from onav.support.json_files import read_json_lines, read_versioned

_SEED_MARK = re.compile(r"(?:(?:^|[-_/. ])(?:s|seed)|[-_/. ])?[-_=]?\d*\*")
"""It matches the part of a row's name that stands for its seeds, such as -s* or /seed_*."""


@dataclass(frozen=True)
class Evaluation:
    """A finished evaluation, as its folder holds it."""

    folder: Path
    name: str
    summary: stored.Summary
    results: list[stored.EpisodeResult]
    snapshot_scores: list[SnapshotScores]
    """If `onav eval --snapshots` made it, these are the scores of all the run's snapshots."""

    @property
    def played(self) -> tuple[str, ...]:
        return tuple(result.identity for result in self.results)

    @property
    def outcomes(self) -> list[stored.EpisodeResult]:
        """Return how each episode went, without the explanations, which older results lack."""
        unexplained = {"ending": None, "sight": None, "stopped_at": None}
        return [msgspec.structs.replace(result, **unexplained) for result in self.results]

    @property
    def chosen_on(self) -> int:
        """Return how many of its episodes served to choose its policy."""
        winners = [line.policy for line in self.snapshot_scores if line.best]
        if len(self.snapshot_scores) > 1 and self.summary.policy.fingerprint in winners:
            return self.summary.episodes
        return self.summary.chosen_on_episodes or 0


@dataclass(eq=False)
class Row:
    """Evaluations that differ only in a seed."""

    evaluations: list[Evaluation]
    given_name: str | None = None

    @property
    def name(self) -> str:
        return self.given_name or self.pattern

    @property
    def plain_name(self) -> str:
        """Return the name without the mark of its seeds, such as lr1e-3 for lr1e-3-s*."""
        if self.given_name or len(self.evaluations) == 1:
            return self.name
        return _SEED_MARK.sub("", self.pattern).strip("-_/. ") or self.summary.policy.name

    @property
    def pattern(self) -> str:
        """Return what the evaluations' names share, with a star where they differ."""
        names = [evaluation.name for evaluation in self.evaluations]
        head = _shared_start(names)
        reversed_rests = [name.removeprefix(head)[::-1] for name in names]
        tail = _shared_start(reversed_rests)[::-1]
        if len(names) > 1 and (head or tail):
            return f"{head}*{tail}"
        return ", ".join(names)

    @property
    def summary(self) -> stored.Summary:
        return self.evaluations[0].summary

    @property
    def played(self) -> tuple[str, ...]:
        return self.evaluations[0].played

    @property
    def rules(self) -> str:
        """Return a digest of its protocol. Scores under different ones are no rivals."""
        return fingerprint(self.summary.protocol.for_any_episodes())

    @property
    def scenes(self) -> list[str]:
        return [result.scene for result in self.evaluations[0].results]

    def has(self, metric: str) -> bool:
        """Return True if every evaluation has a mean of this metric."""
        estimates = (each.summary.all.metrics.get(metric) for each in self.evaluations)
        return all(each and each.mean is not None for each in estimates)

    def per_episode(self, metric: str) -> np.ndarray:
        """Return a score for each episode, averaged over the seeds."""
        scores = []
        for evaluation in self.evaluations:
            scores.append([_score_of(result, metric) for result in evaluation.results])
        return np.mean(scores, axis=0)

    def estimate(self, metric: str) -> stored.Estimate:
        return estimate(metric, self.per_episode(metric).tolist(), self.scenes)

    def spread(self, metric: str) -> float | None:
        """Return the standard deviation between the seeds, if there are several."""
        means = [each.summary.all.metrics[metric].mean or 0.0 for each in self.evaluations]
        if len(means) < 2:
            return None
        return statistics.stdev(means)

    def minus(self, other: "Row", metric: str) -> stored.Estimate:
        """Return the paired difference from a row that played the same episodes."""
        differences = self.per_episode(metric) - other.per_episode(metric)
        return mean_of(differences.tolist(), self.scenes, (-1, 1))


def _score_of(result: stored.EpisodeResult, metric: str) -> float:
    if metric in stored.EpisodeResult.__struct_fields__:
        return getattr(result, metric) or 0.0
    return (result.task_scores or {})[metric]


def _shared_start(names: list[str]) -> str:
    return os.path.commonprefix(names)  # noqa: RUF071 - Letters are compared on purpose.


def read_evaluation(folder: Path, name: str = "") -> Evaluation:
    if not (folder / stored.SUMMARY_FILE).is_file():
        raise OnavError(_why_no_scores(folder))
    summary = read_versioned(
        folder / stored.SUMMARY_FILE, stored.Summary, stored.FORMAT, stored.VERSION
    )
    drop_intervals_of_single_scenes(summary)
    results = read_json_lines(folder / stored.EPISODES_FILE, stored.EpisodeResult)
    if len(results) != summary.episodes:
        raise OnavError(f"{folder / stored.EPISODES_FILE} should have {summary.episodes} lines.")
    snapshot_scores = scores_in(folder.resolve().parent)
    if folder.resolve().name not in [step_name(line.step) for line in snapshot_scores]:
        snapshot_scores = []
    return Evaluation(folder, name, summary, results, snapshot_scores)


def _why_no_scores(folder: Path) -> str:
    predictions = (stored.PREDICTIONS_FILE, stored.PREDICTION_LINES_FILE)
    if any((folder / name).is_file() for name in predictions):
        return f"{folder} has predictions and no scores, as its episodes had no goals."
    problem = f"{folder} holds no finished evaluation."
    if any(folder.glob(f"*/{stored.SUMMARY_FILE}")):
        return f"{problem} Name those in it, as {folder / '*'}."
    command = command_that_wrote(folder)
    if command == "eval":
        return f"{problem} Run its `onav eval` again to finish it."
    if command:
        return f"{problem} It is the output of `onav {command}`. Name the --out of an `onav eval`."
    return f"{problem} Check the path."


def _names_of(folders: Sequence[Path]) -> list[str]:
    """Name each folder by its path below the folder that holds them all."""
    absolute = [Path(os.path.abspath(folder)) for folder in folders]
    root = Path(os.path.commonpath([folder.parent for folder in absolute]))
    if root != root.parent:
        return [str(folder.relative_to(root)) for folder in absolute]
    # Those would be whole paths, so only the endings that tell them apart are shown.
    length = 1
    while len({folder.parts[-length:] for folder in absolute}) < len(set(absolute)):
        length += 1
    return [str(Path(*folder.parts[1:][-length:])) for folder in absolute]


def read_rows(folders: Sequence[Path]) -> list[Row]:
    if not folders:
        raise OnavError("Name at least one evaluation folder.")
    rows: list[Row] = []
    for folder, name in zip(folders, _names_of(folders), strict=True):
        _add_to_rows(read_evaluation(folder, name), rows)
    return rows


def _add_to_rows(new: Evaluation, rows: list[Row]) -> None:
    """Pool an evaluation with those of other seeds or give it a row, unless it is a repeat."""
    alike = [row for row in rows if all(_is_like(new, old) for old in row.evaluations)]
    for row in alike:
        for old in row.evaluations:
            is_same_policy = new.summary.policy.fingerprint == old.summary.policy.fingerprint
            if is_same_policy and new.outcomes == old.outcomes:
                log.warning(f"{new.folder} repeats {old.folder}, and is counted once.")
                return
    for row in alike:
        if all(_seeds_differ(new.summary, old.summary) for old in row.evaluations):
            row.evaluations.append(new)
            return
    rows.append(Row([new]))


def _is_like(first: Evaluation, second: Evaluation) -> bool:
    """Return True if all that is recorded of both is equal, but for seeds and weights."""

    def recorded(evaluation: Evaluation) -> tuple[object, ...]:
        summary = evaluation.summary
        fingerprints = summary.fingerprints | {"policy": summary.policy.family}
        return fingerprints, summary.heuristics, evaluation.played

    conditions = (first.summary.conditions, second.summary.conditions)
    if None not in conditions and conditions[0] != conditions[1]:
        return False
    return recorded(first) == recorded(second)


def _seeds_differ(first: stored.Summary, second: stored.Summary) -> bool:
    """Return True if a seed accounts for what differs between two evaluations."""
    if first.policy.fingerprint != second.policy.fingerprint:
        return first.policy.seed != second.policy.seed
    is_greedy = first.heuristics is not None and not first.heuristics.sample
    may_draw = not is_greedy or bool(first.waypoints_followed_by)
    return first.seed != second.seed and may_draw


def row_named(rows: Sequence[Row], name: str) -> Row:
    """Find a row by the name that a table shows, or by an evaluation's name or folder."""
    by_name = []
    by_folder = []
    wanted = name.rstrip("/")
    for row in rows:
        if wanted in (row.name, row.pattern, *(each.name for each in row.evaluations)):
            by_name.append(row)
        if wanted in (row.plain_name, *(str(each.folder) for each in row.evaluations)):
            by_folder.append(row)
    found = by_name or by_folder
    if not found:
        raise OnavError(f"There is no row {name}. {did_you_mean(name, (row.name for row in rows))}")
    if len(found) > 1:
        folders = " or ".join(str(row.evaluations[0].folder) for row in found)
        raise OnavError(f"{name} could be several rows. Name one by its folder: {folders}.")
    return found[0]
