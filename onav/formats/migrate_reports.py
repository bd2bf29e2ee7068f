"""What a report must mend in the evaluations of earlier releases."""

from typing import Any

import msgspec


def drop_intervals_of_single_scenes(summary: Any) -> None:
    """Take out the intervals that releases 1 and 2 gave a single scene, which are too narrow."""
    groups = [summary.all, summary.reachable_only]
    for breakdown in (summary.by_goal, summary.by_scene, summary.by_start_distance):
        groups += breakdown.values()
    for group in groups:
        if group is not None and group.scenes < 2:
            for name, estimate in group.metrics.items():
                group.metrics[name] = msgspec.structs.replace(estimate, low=None, high=None)
