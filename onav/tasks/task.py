"""Success, SPL and soft SPL, as habitat-lab computes them."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from onav.spec.pose import Pose


class Scores(NamedTuple):
    """None stands where Habitat gives inf or nan: no path leads to the goal."""

    success: float
    spl: float | None
    soft_spl: float | None
    distance_to_goal: float | None


def path_length(poses: Sequence[Pose]) -> float:
    return sum(math.dist(a.position, b.position) for a, b in pairwise(poses))


def score(
    start_distance: float, distance: float, walked: float, stopped: bool, success_distance: float
) -> Scores:
    success = float(stopped and distance < success_distance)
    known_distance = distance if math.isfinite(distance) else None
    if not math.isfinite(start_distance):
        return Scores(success, None, None, known_distance)
    if start_distance == 0:  # Habitat divides by zero here; these are its formulas' limits.
        efficiency, progress = float(walked == 0), float(distance == 0)
    else:
        efficiency = start_distance / max(start_distance, walked)
        progress = max(0.0, 1 - distance / start_distance)
    return Scores(success, success * efficiency, progress * efficiency, known_distance)
