"""From episodes to scores. Every metric of a group has that group's count as its denominator."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
from scipy.special import stdtrit

from onav.evaluation.failures import count_endings, count_sights, count_wrong_stops
from onav.formats.evaluation import EpisodeResult, Estimate, Group
from onav.sim.navmesh_check import count_off_navmesh
from onav.spec.goal_names import GoalNames, distinct_goals

_HEADLINES = ("success", "spl", "soft_spl")
_METRICS = (*_HEADLINES, "distance_to_goal", "oracle_success", "steps", "collisions")
TASK_FRACTIONS = ("ndtw", "sdtw")
"""These scores of a task run from 0 to 1, and tables show them in percent."""
_UNPLAYED = ("unreachable", "crashed")
_DISTANCE_BANDS = {
    "0-2.5 m": 2.5,
    "2.5-5 m": 5.0,
    "5-10 m": 10.0,
    "10-20 m": 20.0,
    "20+ m": math.inf,
}
_NO_SPREAD = 1e-12


def summarise(results: Sequence[EpisodeResult], unseen_goals: Sequence[str] = ()) -> dict[str, Any]:
    """Return the fields of a Summary that follow from the episodes."""
    everything = _group(results)
    reachable = [result for result in results if result.ending not in _UNPLAYED]
    causes = Counter(result.cause for result in results if result.cause)
    by_goal = sorted(results, key=lambda result: result.goal)
    goals = GoalNames(distinct_goals(result.goal for result in by_goal))
    nearest_first = sorted(results, key=lambda r: (r.start_distance is None, r.start_distance or 0))
    fields: dict[str, Any] = {
        "episodes": len(results),
        "all": everything,
        "reachable_only": _group(reachable) if reachable else None,
        "off_navmesh": count_off_navmesh(result.off_navmesh for result in results),
        "endings": count_endings(results),
        "sight_by_ending": count_sights(results),
        "wrong_stops": count_wrong_stops(results),
        "causes": dict(causes.most_common()),
        "by_goal": _breakdown(by_goal, lambda result: goals.spelling(result.goal)),
        "by_scene": _breakdown(results, lambda result: result.scene),
        "by_start_distance": _breakdown(nearest_first, _distance_band),
    }
    for name in _HEADLINES:
        fields[name] = everything.metrics[name].mean
    for ending in _UNPLAYED:
        fields[ending] = [f"{r.scene}/{r.episode_id}" for r in results if r.ending == ending]
    if any(result.language for result in results):
        fields["by_language"] = dict(sorted(_breakdown(results, language_of).items()))
    if unseen_goals:
        unseen = set(unseen_goals)
        by_novelty = _breakdown(results, lambda result: novelty(result, unseen))
        fields["unseen_goals"] = list(unseen_goals)
        fields["by_novelty"] = dict(sorted(by_novelty.items()))
    return fields


def novelty(result: EpisodeResult, unseen_goals: Collection[str]) -> str:
    if result.goal in unseen_goals:
        return "unseen"
    return "seen"


def language_of(result: EpisodeResult) -> str:
    return result.language or "unknown"


def _distance_band(result: EpisodeResult) -> str:
    if result.start_distance is None:
        return "unknown"
    return next(name for name, end in _DISTANCE_BANDS.items() if result.start_distance < end)


def _breakdown(
    results: Sequence[EpisodeResult], key: Callable[[EpisodeResult], str]
) -> dict[str, Group]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return {name: _group(members) for name, members in groups.items()}


def _group(results: Sequence[EpisodeResult]) -> Group:
    scenes = [result.scene for result in results]
    metrics = {}
    for name in _METRICS:
        metrics[name] = estimate(name, [getattr(result, name) for result in results], scenes)
    task_scores = [result.task_scores or {} for result in results]
    for name in sorted(set().union(*task_scores)):
        if all(name in scores for scores in task_scores):
            metrics[name] = mean_of([scores[name] for scores in task_scores], scenes)
        else:  # An episode that was not played has none.
            metrics[name] = Estimate(None)
    return Group(len(results), len(set(scenes)), metrics)


def estimate(metric: str, values: Sequence[float | None], scenes: Sequence[str]) -> Estimate:
    """Estimate a metric. An undefined score counts as 0, but an undefined amount leaves no mean."""
    filled = [value or 0.0 for value in values]
    if metric in ("success", "oracle_success"):
        return proportion_of(filled, scenes)
    if metric in ("spl", "soft_spl", *TASK_FRACTIONS):
        return mean_of(filled, scenes, (0, 1))
    if None in values:
        return Estimate(None)
    return mean_of(filled, scenes, (0, math.inf))


def mean_of(
    values: Sequence[float],
    scenes: Sequence[str],
    bounds: tuple[float, float] = (-math.inf, math.inf),
) -> Estimate:
    """Return the mean with Student's 95% interval over scenes, which stays within `bounds`."""
    array = np.asarray(values, float)
    mean = float(array.mean())
    if len(set(scenes)) < 2:
        return Estimate(mean)
    error, t = _jackknife(array, scenes)
    if error < _NO_SPREAD:  # An interval of no width would claim certainty.
        return Estimate(mean)
    return Estimate(mean, max(bounds[0], mean - t * error), min(bounds[1], mean + t * error))


def proportion_of(values: Sequence[float], scenes: Sequence[str]) -> Estimate:
    """Return Wilson's interval at the effective sample size, so 0% and 100% are not certainties."""
    array = np.asarray(values, float)
    share = float(array.mean())
    if len(set(scenes)) < 2:
        return Estimate(share)
    error, t = _jackknife(array, scenes)
    effective_size: float = len(array)
    if error > _NO_SPREAD:
        effective_size = min(effective_size, share * (1 - share) / error**2)
    spread = t * t / effective_size
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half)))


def _jackknife(values: np.ndarray, scenes: Sequence[str]) -> tuple[float, float]:
    """Return the mean's standard error, from leaving out each scene, and Student's t for 95%."""
    _, scene_numbers = np.unique(scenes, return_inverse=True)
    sums = np.bincount(scene_numbers, values)
    sizes = np.bincount(scene_numbers)
    without_each = (values.sum() - sums) / (len(values) - sizes)
    variance = (len(sums) - 1) * np.mean((without_each - values.mean()) ** 2)
    return math.sqrt(variance), float(stdtrit(len(sums) - 1, 0.975))
