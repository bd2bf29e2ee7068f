"""Which evaluations may be pooled, and which may be compared."""

import os
import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, takewhile
from pathlib import Path

import numpy as np

from onav.evaluation.summary import estimate, mean_of
from onav.formats import evaluation as stored
from onav.formats.evaluation import EpisodeResult, Estimate, Summary
from onav.formats.run import SnapshotScores, scores_in, step_name
from onav.jobs.outputs import command_that_wrote
from onav.support.errors import OnavError, did_you_mean, log
from onav.support.json_files import read_json_lines, read_versioned


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    name: str
    summary: Summary
    results: list[EpisodeResult]
    of_its_run: list[SnapshotScores]
    """If `onav eval --snapshots` made it, the scores of all those snapshots."""

    @property
    def chosen_on(self) -> int:
        """How many of its episodes served to choose its policy."""
        own, lines = self.summary.policy.fingerprint, self.of_its_run
        has_won = len(lines) > 1 and any(line.best and line.policy == own for line in lines)
        return self.summary.episodes if has_won else self.summary.chosen_on_episodes or 0


@dataclass(frozen=True)
class Row:
    """Evaluations that differ only in a seed."""

    evaluations: list[Evaluation]
    given_name: str | None = None

    @property
    def name(self) -> str:
        return self.given_name or self.pattern

    @property
    def plain_name(self) -> str:
        """Without the mark of its seeds, as in lr1e-3 for lr1e-3-s*."""
        if self.given_name or len(self.evaluations) == 1:
            return self.name
        plain = re.sub(r"(?:(?:^|[-_/. ])(?:s|seed)|[-_/. ])?[-_=]?\d*\*", "", self.pattern)
        return plain.strip("-_/. ") or self.summary.policy.name

    @property
    def played(self) -> list[str]:
        return _played(self.evaluations[0])

    @property
    def pattern(self) -> str:
        names = [evaluation.name for evaluation in self.evaluations]
        if len(names) == 1:
            return names[0]
        head = _shared_start(names)
        tail = _shared_start([name[len(head) :][::-1] for name in names])[::-1]
        return f"{head}*{tail}" if head or tail else ", ".join(names)

    @property
    def summary(self) -> Summary:
        return self.evaluations[0].summary

    @property
    def scenes(self) -> list[str]:
        return [result.scene for result in self.evaluations[0].results]

    def per_episode(self, metric: str) -> list[float]:
        """A score for each episode, averaged over the seeds."""
        scores = [[getattr(r, metric) or 0.0 for r in each.results] for each in self.evaluations]
        return list(np.mean(scores, axis=0).tolist())

    def estimate(self, metric: str) -> Estimate:
        return estimate(metric, self.per_episode(metric), self.scenes)

    def spread(self, metric: str) -> float | None:
        """The standard deviation between the seeds."""
        means = [each.summary.all.metrics[metric].mean or 0.0 for each in self.evaluations]
        return statistics.stdev(means) if len(means) > 1 else None

    def minus(self, other: "Row", metric: str) -> Estimate:
        differences = np.subtract(self.per_episode(metric), other.per_episode(metric))
        return mean_of(differences.tolist(), self.scenes, (-1, 1))


def _shared_start(names: list[str]) -> str:
    agreeing = takewhile(lambda letters: len(set(letters)) == 1, zip(*names, strict=False))
    return "".join(letters[0] for letters in agreeing)


def read_evaluation(folder: Path, name: str = "") -> Evaluation:
    if not (folder / stored.SUMMARY_FILE).is_file():
        if (folder / stored.PREDICTIONS_FILE).is_file():
            raise OnavError(
                f"{folder} has predictions and no scores, as its episodes had no goals."
            )
        cure = "Check the path"
        if any(folder.glob(f"*/{stored.SUMMARY_FILE}")):
            cure = f"Name those in it, as {folder / '*'}"
        elif (command := command_that_wrote(folder)) == "eval":
            cure = "Run its `onav eval` again to finish it"
        elif command:
            cure = f"It is the output of `onav {command}`. Name the --out of an `onav eval`"
        raise OnavError(f"{folder} holds no finished evaluation. {cure}.")
    summary = read_versioned(folder / stored.SUMMARY_FILE, Summary, stored.FORMAT, stored.VERSION)
    results = read_json_lines(folder / stored.EPISODES_FILE, EpisodeResult)
    if len(results) != summary.episodes:
        raise OnavError(f"{folder / stored.EPISODES_FILE} should have {summary.episodes} lines.")
    lines = scores_in(folder.resolve().parent)
    is_among_them = any(step_name(line.step) == folder.resolve().name for line in lines)
    return Evaluation(folder, name, summary, results, lines if is_among_them else [])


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
    evaluations = list(map(read_evaluation, folders, _names_of(folders)))
    rows: list[Row] = []
    for evaluation in evaluations:
        alike = [row for row in rows if all(_is_like(evaluation, each) for each in row.evaluations)]
        others = (each for row in alike for each in row.evaluations)
        if repeated := next((each for each in others if _repeats(evaluation, each)), None):
            log.warning(f"{evaluation.folder} repeats {repeated.folder}, and is counted once.")
        elif row := next(
            (r for r in alike if all(_seeds_differ(evaluation, e) for e in r.evaluations)), None
        ):
            row.evaluations.append(evaluation)
        else:
            rows.append(Row([evaluation]))
    return rows


def _is_like(first: Evaluation, second: Evaluation) -> bool:
    """Whether all that is recorded of them is equal, but for seeds and weights."""
    a, b = first.summary, second.summary
    recorded = [({**s.fingerprints, "policy": s.policy.family}, s.heuristics) for s in (a, b)]
    further = None in (a.conditions, b.conditions) or a.conditions == b.conditions
    return recorded[0] == recorded[1] and further and _played(first) == _played(second)


def _repeats(first: Evaluation, second: Evaluation) -> bool:
    same_policy = first.summary.policy.fingerprint == second.summary.policy.fingerprint
    return same_policy and first.results == second.results


def _seeds_differ(first: Evaluation, second: Evaluation) -> bool:
    """Whether a seed accounts for what differs between them."""
    a, b = first.summary, second.summary
    if a.policy.fingerprint != b.policy.fingerprint:
        return a.policy.seed != b.policy.seed
    is_greedy = a.heuristics is not None and not a.heuristics.sample
    return a.seed != b.seed and not is_greedy


def _played(evaluation: Evaluation) -> list[str]:
    return [result.identity for result in evaluation.results]


def comparable_pairs(rows: Sequence[Row]) -> list[tuple[Row, Row]]:
    """(later, earlier) for the rows that played the same episodes."""
    pairs = combinations(rows, 2)
    return [(b, a) for a, b in pairs if a.played == b.played]


def row_named(rows: Sequence[Row], name: str) -> Row:
    """By the name that a table shows, or by one of its evaluations' names or folders."""
    for names_of in (
        lambda row: (row.name, row.pattern, *(each.name for each in row.evaluations)),
        lambda row: (row.plain_name, *(str(each.folder) for each in row.evaluations)),
    ):
        found = [row for row in rows if name.rstrip("/") in names_of(row)]
        if len(found) > 1:
            folders = " or ".join(str(row.evaluations[0].folder) for row in found)
            raise OnavError(f"{name} could be several rows. Name one by its folder: {folders}.")
        if found:
            return found[0]
    raise OnavError(f"There is no row {name}. {did_you_mean(name, (row.name for row in rows))}")
