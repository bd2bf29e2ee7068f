"""Which demonstrations a run trains on and validates on, and how often each dataset is drawn."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from onav.data.corpus import Corpus, Stored
from onav.data.corrections import corrected
from onav.data.plan import Quota
from onav.spec.goal_names import GoalNames
from onav.spec.recipe import Recipe, Subset, Validation
from onav.support.errors import OnavError, did_you_mean
from onav.support.fingerprints import fingerprint
from onav.support.spread import spread_order


class Selection(NamedTuple):
    training: list[Stored]
    validation: list[Stored]
    goals: list[str]
    """Those that pass the filter. So a policy has the same shape for every size of sample."""
    held_out: list[Stored]
    """All that validation took, before any filter."""
    quotas: list[Quota]
    """Empty unless the datasets have weights."""
    corrections: dict[str, Any]
    """What onav found in the data that must not be taught, and what it did about it."""


def select(corpus: Corpus, recipe: Recipe, corrects: bool = True) -> Selection:
    """Validation is taken first, so it has the same scenes whatever the subset.

    A run that an earlier release began never `corrects` its data, so that it keeps its plan.
    """
    subset, everything = recipe.subset, corpus.demonstrations
    scenes = {stored.entry.scene for stored in everything}
    for setting in ("scenes", "without_scenes"):
        _require_known(getattr(subset, setting) or (), scenes, f"subset.{setting}", "scene")
    for setting in ("goals", "without_goals"):
        named = map(GoalNames(corpus.goals).spelling, getattr(subset, setting) or ())
        _require_known(named, corpus.goals, f"subset.{setting}", "goal")

    def passes(stored: Stored) -> bool:
        has_failed = stored.entry.success is False
        return subset.has_goal(stored.entry.goal) and not (subset.only_successful and has_failed)

    others, held = hold_out(everything, recipe.validation)
    pool = [stored for stored in others if passes(stored) and subset.has_scene(stored.entry.scene)]
    corrections: dict[str, Any] = {}
    if corrects:
        pool, corrections = corrected(pool, held, others, recipe.learn_failed_stops)
    validation = list(filter(passes, held))
    if not pool or (held and not validation):
        raise OnavError(
            f"The subset's filters leave no demonstration to {'validate' if pool else 'train'} on, "
            f"of {len(held if pool else others):,}. Loosen them, or change what validation takes."
        )
    training, goals = _sample(pool, subset), list(filter(subset.has_goal, corpus.goals))
    quotas = _quotas(corpus, training, recipe.dataset_weights)
    return Selection(training, validation, goals, held, quotas, corrections)


def _require_known(names: Iterable[str], known: Collection[str], setting: str, kind: str) -> None:
    for name in sorted(set(names).difference(known)):
        raise OnavError(f"{setting}: no {kind} {name}. {did_you_mean(name, known)}")


def hold_out(everything: list[Stored], wanted: Validation) -> tuple[list[Stored], list[Stored]]:
    """Training and validation demonstrations. The choice depends on their names, not the seed."""
    scenes = {stored.entry.scene for stored in everything}
    if isinstance(wanted.scenes, int):
        held_scenes = set(sorted(scenes, key=fingerprint)[: wanted.scenes])
    else:
        held_scenes = set(wanted.scenes)
        _require_known(held_scenes, scenes, "validation.scenes", "scene")
    held = {i for i, stored in enumerate(everything) if stored.entry.scene in held_scenes}
    if wanted.demonstrations:

        def lot(index: int) -> str:
            entry = everything[index].entry
            return fingerprint((entry.scene, entry.episode_id, entry.crc32))

        others = sorted(set(range(len(everything))) - held)
        held.update(sorted(others, key=lot)[: wanted.demonstrations])
    if len(held) == len(everything):
        raise OnavError(
            f"Validation would hold out all {len(everything)} demonstrations of {len(scenes)} "
            "scenes. Lower validation.scenes or validation.demonstrations."
        )
    training = [stored for i, stored in enumerate(everything) if i not in held]
    return training, [everything[i] for i in sorted(held)]


def _sample(pool: list[Stored], subset: Subset) -> list[Stored]:
    """The beginning of one fixed order, so that a larger sample holds every smaller one."""
    if not (subset.fraction or subset.demonstrations or subset.steps):
        return pool
    entries = [stored.entry for stored in pool]
    names = [(entry.episode_id, entry.goal) for entry in entries]
    order = spread_order([entry.scene for entry in entries], names, subset.seed)
    steps_so_far = list(accumulate(entries[index].steps for index in order))
    for name, there_are in (("demonstrations", len(pool)), ("steps", steps_so_far[-1])):
        if (asked := getattr(subset, name)) and asked > there_are:
            raise OnavError(
                f"subset.{name} is {asked:,}, and only {there_are:,} are left to train on after "
                "validation and any filters."
            )
    if subset.steps:
        count = sum(steps <= subset.steps for steps in steps_so_far)
    else:
        count = subset.demonstrations or round((subset.fraction or 1) * len(pool))
    return [pool[index] for index in sorted(order[: max(1, count)])]


def _quotas(corpus: Corpus, training: Sequence[Stored], weights: Sequence[float]) -> list[Quota]:
    """An epoch keeps its length, and is shared out between the datasets by their weights."""
    if not weights:
        return []
    if len(weights) != len(corpus.datasets) or not math.isfinite(sum(weights)):
        raise OnavError(
            f"dataset_weights needs a finite weight for each of the {len(corpus.datasets)} "
            f"dataset(s) in --data, and is {list(weights)}."
        )
    sizes, quotas, drawn = Counter(stored.dataset for stored in training), [], 0
    for dataset, so_far in zip(corpus.datasets, accumulate(weights), strict=True):
        draws = round(len(training) * so_far / sum(weights)) - drawn
        if not sizes[dataset]:
            raise OnavError(
                f"{dataset.folder} has a weight, but validation and the subset leave nothing of "
                "it to train on."
            )
        if not draws:
            raise OnavError(
                f"The weight of {dataset.folder} gives it less than one of the {len(training):,} "
                "demonstrations of an epoch. Raise it in dataset_weights."
            )
        quotas.append(Quota(sizes[dataset], draws))
        drawn += draws
    return quotas
