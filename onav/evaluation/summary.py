"""From episodes to scores. Every metric of a group has that group's count as its denominator."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy.special import stdtrit

from onav.formats.evaluation import EpisodeResult, Estimate, Group
from onav.sim.navmesh_check import count_off_navmesh
from onav.spec.goal_names import GoalNames, distinct_goals

_DISTANCE_BANDS = {
    "0-2.5 m": 2.5,
    "2.5-5 m": 5.0,
    "5-10 m": 10.0,
    "10-20 m": 20.0,
    "20+ m": math.inf,
}


def estimate(metric: str, values: Sequence[float | None], scenes: Sequence[str]) -> Estimate:
    """An undefined score counts as 0. An undefined distance or count leaves no mean at all."""
    filled = [value or 0.0 for value in values]
    if metric in ("success", "oracle_success"):
        return proportion_of(filled, scenes)
    if metric in ("spl", "soft_spl"):
        return mean_of(filled, scenes, (0, 1))
    return Estimate(None) if None in values else mean_of(filled, scenes, (0, math.inf))


def _group(results: Sequence[EpisodeResult]) -> Group:
    scenes = [result.scene for result in results]
    names = (
        "success",
        "spl",
        "soft_spl",
        "distance_to_goal",
        "oracle_success",
        "steps",
        "collisions",
    )
    metrics = {name: estimate(name, [getattr(r, name) for r in results], scenes) for name in names}
    own = [result.task_scores or {} for result in results]
    for name in sorted({name for scores in own for name in scores}):
        values = [scores[name] for scores in own if name in scores]
        is_whole = len(values) == len(results)  # An episode that was not played has none.
        metrics[name] = (
            mean_of(values, scenes, (-math.inf, math.inf)) if is_whole else Estimate(None)
        )
    return Group(len(results), len(set(scenes)), metrics)


def _breakdown(
    results: Sequence[EpisodeResult], key: Callable[[EpisodeResult], str]
) -> dict[str, Group]:
    groups = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return {name: _group(members) for name, members in groups.items()}


def _band(result: EpisodeResult) -> str:
    distance = result.start_distance
    if distance is None:
        return "unknown"
    return next(name for name, below in _DISTANCE_BANDS.items() if distance < below)


def novelty(result: EpisodeResult, unseen_goals: Collection[str]) -> str:
    return "unseen" if result.goal in unseen_goals else "seen"


def summarise(results: Sequence[EpisodeResult], unseen_goals: Sequence[str] = ()) -> dict[str, Any]:
    """The fields of a Summary that follow from the episodes."""
    split = (
        _breakdown(results, partial(novelty, unseen_goals=set(unseen_goals)))
        if unseen_goals
        else {}
    )
    by_novelty = {"unseen_goals": list(unseen_goals), "by_novelty": dict(sorted(split.items()))}
    everything = _group(results)
    by_name = sorted(results, key=lambda r: r.goal)
    goals = GoalNames(distinct_goals(result.goal for result in by_name))
    reachable = [result for result in results if result.cause not in ("unreachable", "crashed")]
    nearest_first = sorted(results, key=lambda r: (r.start_distance is None, r.start_distance or 0))
    return {
        "episodes": len(results),
        **{name: everything.metrics[name].mean for name in ("success", "spl", "soft_spl")},
        "all": everything,
        "reachable_only": _group(reachable) if reachable else None,
        **{
            cause: [f"{r.scene}/{r.episode_id}" for r in results if r.cause == cause]
            for cause in ("unreachable", "crashed")
        },
        "off_navmesh": count_off_navmesh(result.off_navmesh for result in results),
        "causes": dict(Counter(result.cause for result in results if result.cause).most_common()),
        "by_goal": _breakdown(by_name, lambda r: goals.spelling(r.goal)),
        **(by_novelty if unseen_goals else {}),
        "by_scene": _breakdown(results, lambda r: r.scene),
        "by_start_distance": _breakdown(nearest_first, _band),
    }


_NO_SPREAD = 1e-12


def _error_and_t(values: np.ndarray, scenes: Sequence[str]) -> tuple[float, float]:
    """Scenes are the independent units, so this takes at least two."""
    _, group = np.unique(scenes, return_inverse=True)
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
    if len(set(scenes)) < 2:
        return Estimate(mean)
    error, t = _error_and_t(array, scenes)
    if error < _NO_SPREAD:  # An interval of no width would claim certainty.
        return Estimate(mean)
    return Estimate(mean, max(bounds[0], mean - t * error), min(bounds[1], mean + t * error))


def proportion_of(values: Sequence[float], scenes: Sequence[str]) -> Estimate:
    """Wilson's interval at the effective sample size, so that 0% and 100% are not certainties."""
    array = np.asarray(values, float)
    share = float(array.mean())
    if len(set(scenes)) < 2:
        return Estimate(share)
    error, t = _error_and_t(array, scenes)
    effective = (
        min(len(array), share * (1 - share) / error**2) if error > _NO_SPREAD else len(array)
    )
    spread = t * t / effective
    centre = (share + spread / 2) / (1 + spread)
    half = math.sqrt(spread * share * (1 - share) + spread**2 / 4) / (1 + spread)
    return Estimate(share, max(0.0, min(share, centre - half)), min(1.0, max(share, centre + half)))
