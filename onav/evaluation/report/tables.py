"""A report's tables, as plain cells that any format can write."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from onav.evaluation.report.comparison import Row, comparable_pairs
from onav.evaluation.results import Estimate, Summary
from onav.evaluation.summary import estimate, novelty
from onav.support.fingerprints import differences

SCORES = {"success": "Success", "spl": "SPL", "soft_spl": "Soft SPL"}


class Score(NamedTuple):
    estimate: Estimate
    spread: float | None = None
    signed: bool = False

    def __str__(self) -> str:
        """In percent: the mean, any spread between seeds, and the interval."""
        mean, low, high = (
            None if value is None else f"{100 * value:{'+' * self.signed}.1f}"
            for value in (self.estimate.mean, self.estimate.low, self.estimate.high)
        )
        spread = "" if self.spread is None else f" ± {100 * self.spread:.1f}"
        return f"{mean}{spread}" + ("" if low is None else f" [{low}, {high}]")


Cell = str | int | Score


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[Cell]]


def heuristics_of(summary: Summary) -> str:
    used = summary.heuristics
    if used is None:
        return "-"
    sampled = "sampled" + f" at {used.temperature:g}" * (used.temperature != 1)
    return (sampled if used.sample else "greedy") + ", masked" * used.mask_blocked


def simulator_of(summary: Summary) -> str:
    card = summary.simulator
    workaround = " (no-sliding workaround)" if card.no_sliding_workaround else ""
    return f"{card.name} {card.version}{workaround}{'' if card.tested else ' (untested)'}"


def _setting(summary: Summary, others: Sequence[Summary]) -> str:
    """The simulator and digests, then each of its settings that another row has otherwise."""
    digests = (summary.fingerprints[part][:4] for part in ("episodes", "protocol"))
    differing: dict[str, object] = {}
    for other in others:
        protocols = (
            msgspec.structs.asdict(each.protocol)
            | {"camera": msgspec.structs.asdict(each.protocol.camera)}
            for each in (summary, other)
        )
        differing |= {name: own for name, own, _ in differences(*protocols)}
        if summary.heuristics and other.heuristics:
            heuristics = differences(summary.heuristics, other.heuristics)
            differing |= {
                name: own
                for name, own, _ in heuristics
                if name in ("odometry_tolerance", "compress_frames")
            }
        if summary.fingerprints["episodes"] == other.fingerprints["episodes"]:
            is_kin = summary.policy.family == other.policy.family
            for name, own, theirs in differences(summary.conditions or {}, other.conditions or {}):
                if own and theirs and (is_kin or name in ("scenes", "goals")):
                    differing[name] = re.sub(r"^([0-9a-f]{4})[0-9a-f]{12}$", r"\1", own)
    named = (f"{name} {value}" for name, value in differing.items())
    return ", ".join([simulator_of(summary), "/".join(digests), *named])


def _cautions(row: Row) -> str:
    """Why its scores may not mean what they seem to."""
    summary = row.summary
    seen = {scene for each in row.evaluations for scene in each.summary.scenes_seen_in_training}
    off = summary.off_navmesh.episodes if summary.off_navmesh else 0
    chosen_on = max(each.chosen_on for each in row.evaluations)
    cautions = {
        f"chosen on {chosen_on} of these episodes": chosen_on,
        f"scored on training scenes ({len(seen)} of {summary.all.scenes})": seen,
        "not trained for this": summary.policy.untrained_for,
        f"{off} off the navmesh": off,
    }
    return "; ".join(caution for caution, applies in cautions.items() if applies)


def _task_score(row: Row, name: str) -> str:
    """A task's own metric, in its own units, averaged over the seeds."""
    means = [each.summary.all.metrics.get(name, Estimate(None)).mean for each in row.evaluations]
    known = [mean for mean in means if mean is not None]
    return f"{sum(known) / len(known):.3g}" if len(known) == len(means) else "-"


def score_table(rows: Sequence[Row]) -> Table:
    summaries, has_cautions = [row.summary for row in rows], any(map(_cautions, rows))
    results = (result for row in rows for result in row.evaluations[0].results)
    own = sorted({name for result in results for name in result.task_scores or ()})
    scores = SCORES | ({"oracle_success": "Oracle success"} if "navigation_error" in own else {})
    return Table(
        "Scores in percent, with 95% intervals over scenes and ± one standard deviation over seeds",
        ["Evaluation", "Seeds", "Episodes", *scores.values(), *own, "Actions", "Setting"]
        + ["Caution"] * has_cautions,
        [
            [
                row.name,
                len(row.evaluations),
                row.summary.episodes,
                *(Score(row.estimate(metric), row.spread(metric)) for metric in scores),
                *(_task_score(row, name) for name in own),
                heuristics_of(row.summary),
                _setting(row.summary, summaries),
                *[_cautions(row)] * has_cautions,
            ]
            for row in rows
        ],
    )


def novelty_table(rows: Sequence[Row]) -> Table:
    cells: list[list[Cell]] = []
    for row in rows:
        unseen, results = set(row.summary.unseen_goals or ()), row.evaluations[0].results
        for kind in row.summary.by_novelty or ():
            chosen = [i for i, result in enumerate(results) if novelty(result, unseen) == kind]
            scenes, scores = [results[i].scene for i in chosen], []
            for metric in SCORES:
                values = row.per_episode(metric)
                scores.append(Score(estimate(metric, [values[i] for i in chosen], scenes)))
            cells.append([row.name, kind, len(chosen), *scores])
    return Table(
        "Scores in percent, for goals that were seen in training and goals that were not",
        ["Evaluation", "Goals", "Episodes", *SCORES.values()],
        cells,
    )


def difference_table(rows: Sequence[Row]) -> Table:
    return Table(
        "Differences in points on the same episodes, with 95% intervals over scenes",
        ["Evaluation", "Minus", *SCORES.values()],
        [
            [a.name, b.name, *(Score(a.minus(b, metric), signed=True) for metric in SCORES)]
            for a, b in comparable_pairs(rows)
        ],
    )
