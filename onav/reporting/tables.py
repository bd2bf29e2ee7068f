"""A report's tables, as plain cells that any format can write."""

from collections.abc import Sequence
from typing import NamedTuple

from onav.evaluation.results import Estimate, Summary
from onav.reporting.comparison import Row, comparable_pairs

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


def _setting(summary: Summary) -> str:
    """Rows with different episodes or protocols must not look alike."""
    digests = (summary.fingerprints[part][:4] for part in ("episodes", "protocol"))
    return f"{simulator_of(summary)}, {'/'.join(digests)}"


def score_table(rows: Sequence[Row]) -> Table:
    return Table(
        "Scores in percent, with 95% intervals over scenes and ± one standard deviation over seeds",
        ["Evaluation", "Seeds", "Episodes", *SCORES.values(), "Actions", "Setting"],
        [
            [
                row.name,
                len(row.evaluations),
                row.summary.episodes,
                *(Score(row.estimate(metric), row.spread(metric)) for metric in SCORES),
                heuristics_of(row.summary),
                _setting(row.summary),
            ]
            for row in rows
        ],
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
