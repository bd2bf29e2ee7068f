"""Counting how episodes ended, what they saw, and what their wrong STOPs were made at."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import msgspec

from onav.formats import evaluation as stored
from onav.formats.evaluation import EpisodeResult, StoppedAt, WrongStops
from onav.formats.migrate import with_ending_and_sight
from onav.spec.goal_names import GoalNames, distinct_goals
from onav.spec.protocol import Protocol
from onav.support.json_files import read_json, read_json_lines

UNKNOWN_SIGHT = "unknown"
_KINDS_IN_WORDS = {
    "goal": "at the goal but too far",
    "same category": "at another of its category",
    "other object": "at another object",
    "nothing": "at nothing",
}


def results_in(folder: Path) -> list[EpisodeResult]:
    """Read a finished evaluation's episodes, each with its ending."""
    results = read_json_lines(folder / stored.EPISODES_FILE, EpisodeResult)
    if all(result.ending for result in results):
        return results
    summary = read_json(folder / stored.SUMMARY_FILE, stored.Summary)
    pictures = read_json(folder / stored.PICTURES_FILE, stored.Pictures)
    return explained(results, pictures.traces, summary.protocol)


def explained(
    results: Sequence[EpisodeResult], traces: Sequence[stored.Trace], protocol: Protocol
) -> list[EpisodeResult]:
    """Give an ending and a sight to those results that an earlier release stored without."""
    return [
        with_ending_and_sight(result, trace.actions or "", protocol.max_steps)
        for result, trace in zip(results, traces, strict=True)
    ]


def count_endings(results: Sequence[EpisodeResult]) -> dict[str, int]:
    """Count the episodes by their ending, from the commonest."""
    return dict(Counter(str(result.ending) for result in results).most_common())


def count_sights(results: Sequence[EpisodeResult]) -> dict[str, dict[str, int]]:
    """Count the episodes of each ending by what they saw."""
    counts = {}
    for ending in count_endings(results):
        sights = [result.sight or UNKNOWN_SIGHT for result in results if result.ending == ending]
        counts[ending] = dict(Counter(sights).most_common())
    return counts


def table_of_endings(results: Sequence[EpisodeResult]) -> list[list[str | int]]:
    """Return a header and a row for each ending. Sights have columns if any is known."""
    sights: list[str] = []
    if any(result.sight for result in results):
        sights += get_args(stored.Sight)
        if not all(result.sight for result in results):
            sights.append(UNKNOWN_SIGHT)
    table: list[list[str | int]] = [["ending", "episodes", *sights]]
    for ending, counts in count_sights(results).items():
        table.append([ending, sum(counts.values()), *(counts.get(sight, 0) for sight in sights)])
    return table


def count_wrong_stops(results: Sequence[EpisodeResult]) -> list[WrongStops]:
    """Count the wrong STOPs by goal and by what they were made at, from the commonest."""
    goals = GoalNames(distinct_goals(sorted(result.goal for result in results)))
    counts: Counter[tuple[str, StoppedAt]] = Counter()
    for result in results:
        if result.stopped_at:
            place = msgspec.structs.replace(result.stopped_at, distance=None)
            if place.kind == "goal":  # A goal's objects may have several labels.
                place = StoppedAt("goal")
            counts[goals.spelling(result.goal), place] += 1
    stops = [WrongStops(goal, at.kind, at.label, count) for (goal, at), count in counts.items()]
    return sorted(stops, key=lambda stop: (-stop.episodes, stop.goal, place_of(stop)))


def count_kinds_of_stop(results: Sequence[EpisodeResult]) -> dict[str, int]:
    """Count the wrong STOPs of each kind, under a phrase that says what the kind is."""
    kinds = Counter(result.stopped_at.kind for result in results if result.stopped_at)
    return {_KINDS_IN_WORDS[kind]: count for kind, count in kinds.most_common()}


def place_of(stop: StoppedAt | WrongStops) -> str:
    """Return the words that follow "stopped at"."""
    if stop.kind == "goal":
        return "the goal, but too far"
    if stop.kind == "same category":
        return f"another {stop.label}"
    return stop.label or "nothing"


def describe_stops(stops: WrongStops) -> str:
    return f"sought {stops.goal}, stopped at {place_of(stops)}"
