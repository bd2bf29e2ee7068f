"""Why a row's scores may not mean what they seem to. Every table shows these marks."""

from collections.abc import Iterator

from onav.evaluation.report.comparison import Row
from onav.evaluation.report.settings import follows_instructions
from onav.formats.evaluation import Estimate, Summary

_MOST_SETTINGS = 3


def cautions_of(*rows: Row) -> str:
    """Return all that holds for any evaluation of these rows, or an empty text."""
    cautions: list[str] = []
    for row in rows:
        cautions += _of_training(row)
        for evaluation in row.evaluations:
            cautions += _of_episodes(evaluation.summary)
            cautions += _of_rules(evaluation.summary)
    return "; ".join(dict.fromkeys(cautions))


def with_caution_of_protocols(cautions: str, first: Row, second: Row) -> str:
    """Add to some cautions that two rows followed instructions under different protocols."""
    if first.rules == second.rules or not follows_instructions(first.summary):
        return cautions
    return "; ".join(filter(None, ["compared across protocols", cautions]))


def _of_training(row: Row) -> Iterator[str]:
    summaries = [evaluation.summary for evaluation in row.evaluations]
    chosen_on = max(evaluation.chosen_on for evaluation in row.evaluations)
    if chosen_on:
        yield f"chosen on {chosen_on} of these episodes"
    seen = {scene for summary in summaries for scene in summary.scenes_seen_in_training}
    if seen:
        yield f"scored on training scenes ({len(seen)} of {row.summary.all.scenes})"
    if any(summary.policy.untrained_for for summary in summaries):
        yield "not trained for this"


def _of_episodes(summary: Summary) -> Iterator[str]:
    if summary.episodes_in_split:
        yield f"only {summary.episodes} of the split's {summary.episodes_in_split} episodes"
    if summary.crashed:
        yield f"{len(summary.crashed)} crashed"
    if summary.unreachable:
        yield f"{len(summary.unreachable)} unreachable"
    if summary.off_navmesh:
        yield f"{summary.off_navmesh.episodes} off the navmesh"
    has_ndtw = summary.all.metrics.get("ndtw", Estimate(None)).mean is not None
    if follows_instructions(summary) and not has_ndtw:
        yield "no nDTW"


def _of_rules(summary: Summary) -> Iterator[str]:
    departure = summary.unlike_benchmark
    if departure:
        settings = ", ".join(departure.settings[:_MOST_SETTINGS])
        if len(departure.settings) > _MOST_SETTINGS:
            settings += f" and {len(departure.settings) - _MOST_SETTINGS} more"
        yield f"not the benchmark's protocol ({departure.protocol} has another {settings})"
    if not summary.simulator.tested:
        yield "untested simulator"
    if summary.simulator.no_sliding_workaround:
        yield "no-sliding workaround"
