"""Means with 95% intervals that respect the grouping of episodes in scenes.

Episodes of one scene are alike, so they say less than as many independent ones. The standard error
is the jackknife's over whole scenes, with Student's t on one fewer degrees of freedom than scenes.
With a single scene there is nothing to compare it to, and episodes count as independent.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from onav.evaluation.results import Estimate

_NO_SPREAD = 1e-12


def _error_and_t(values: np.ndarray, scenes: Sequence[str]) -> tuple[float, float]:
    _, group = np.unique(scenes, return_inverse=True)
    group = group if group.max() else np.arange(len(values))
    sums, sizes = np.bincount(group, values), np.bincount(group)
    without_each = (values.sum() - sums) / (len(values) - sizes)
    variance = (len(sums) - 1) * np.mean((without_each - values.mean()) ** 2)
    return math.sqrt(variance), float(stdtrit(len(sums) - 1, 0.975))


def mean_of(
    values: Sequence[float],
    scenes: Sequence[str],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate:
    array = np.asarray(values, float)
    mean = float(array.mean())
    if len(array) < 2:
        return Estimate(mean)
    error, t = _error_and_t(array, scenes)
    if error < _NO_SPREAD:  # An interval of no width would claim certainty.
        return Estimate(mean)
    return Estimate(mean, max(bounds[0], mean - t * error), min(bounds[1], mean + t * error))


def proportion_of(values: Sequence[float], scenes: Sequence[str]) -> Estimate:
    """Wilson's interval at the effective sample size, so that 0% and 100% are not certainties."""
    array = np.asarray(values, float)
    share = float(array.mean())
    if len(array) < 2:
        return Estimate(share)
    error, t = _error_and_t(array, scenes)
    effective = (
        min(len(array), share * (1 - share) / error**2) if error > _NO_SPREAD else len(array)
    )
    spread = t * t / effective
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half)))
