"""Which demonstrations a run trains on and validates on, and how often each dataset is drawn."""

import math
from bisect import bisect_right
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
    """What a recipe takes from a corpus."""

    training: list[Stored]
    validation: list[Stored]
    goals: list[str]
    """Every goal that passes the filter is here, so a sample's size changes no policy's shape."""
    held_out: list[Stored]
    """This is all that validation took, before any filter."""
    quotas: list[Quota]
    """There are none unless the datasets have weights."""
    corrections: dict[str, Any]
    """This says what must not be taught of the data, and what was done about it."""


def select(corpus: Corpus, recipe: Recipe, corrects: bool = True) -> Selection:
    """Take validation first, so that it has the same scenes whatever the subset.

    A run that began without corrections resumes with `corrects` off, and so keeps its plan.
    """
    subset = recipe.subset
    _require_known_filters(corpus, subset)

    def passes(stored: Stored) -> bool:
        if subset.only_successful and stored.entry.success is False:
            return False
        return subset.has_goal(stored.entry.goal)

    others, held = hold_out(corpus.demonstrations, recipe.validation)
    pool = [stored for stored in others if passes(stored) and subset.has_scene(stored.entry.scene)]
    corrections: dict[str, Any] = {}
    if corrects:
        pool, corrections = corrected(pool, held, others, recipe.learn_failed_stops)
    if not pool:
        raise _nothing_left("train", others)
    validation = list(filter(passes, held))
    if held and not validation:
        raise _nothing_left("validate", held)

    training = _sample(pool, subset)
    goals = list(filter(subset.has_goal, corpus.goals))
    quotas = _quotas(corpus, training, recipe.dataset_weights)
    return Selection(training, validation, goals, held, quotas, corrections)


def _nothing_left(purpose: str, candidates: Sequence[Stored]) -> OnavError:
    return OnavError(
        f"The subset's filters leave no demonstration to {purpose} on, of {len(candidates):,}. "
        "Loosen them, or change what validation takes."
    )


def _require_known_filters(corpus: Corpus, subset: Subset) -> None:
    scenes = {stored.entry.scene for stored in corpus.demonstrations}
    for setting in ("scenes", "without_scenes"):
        _require_known(getattr(subset, setting) or (), scenes, f"subset.{setting}", "scene")
    for setting in ("goals", "without_goals"):
        named = map(GoalNames(corpus.goals).spelling, getattr(subset, setting) or ())
        _require_known(named, corpus.goals, f"subset.{setting}", "goal")


def _require_known(names: Iterable[str], known: Collection[str], setting: str, kind: str) -> None:
    unknown = sorted(set(names).difference(known))
    if unknown:
        raise OnavError(f"{setting}: no {kind} {unknown[0]}. {did_you_mean(unknown[0], known)}")


def hold_out(everything: list[Stored], wanted: Validation) -> tuple[list[Stored], list[Stored]]:
    """Return the demonstrations for training and for validation. Their names decide, not a seed."""
    scenes = {stored.entry.scene for stored in everything}
    if isinstance(wanted.scenes, int):
        held_scenes = set(sorted(scenes, key=fingerprint)[: wanted.scenes])
    else:
        held_scenes = set(wanted.scenes)
        _require_known(held_scenes, scenes, "validation.scenes", "scene")
    held = {index for index, stored in enumerate(everything) if stored.entry.scene in held_scenes}
    if wanted.demonstrations:
        others = [index for index in range(len(everything)) if index not in held]
        others.sort(key=lambda index: _lot_of(everything[index]))
        held.update(others[: wanted.demonstrations])
    if len(held) == len(everything):
        raise OnavError(
            f"Validation would hold out all {len(everything)} demonstrations of {len(scenes)} "
            "scenes. Lower validation.scenes or validation.demonstrations."
        )
    training = [stored for index, stored in enumerate(everything) if index not in held]
    return training, [everything[index] for index in sorted(held)]


def _lot_of(stored: Stored) -> str:
    return fingerprint((stored.entry.scene, stored.entry.episode_id, stored.entry.crc32))


def _sample(pool: list[Stored], subset: Subset) -> list[Stored]:
    """Take the beginning of one fixed order, so that a larger sample holds every smaller one."""
    if not (subset.fraction or subset.demonstrations or subset.steps):
        return pool
    entries = [stored.entry for stored in pool]
    names = [(entry.episode_id, entry.goal) for entry in entries]
    order = spread_order([entry.scene for entry in entries], names, subset.seed)
    steps_so_far = list(accumulate(entries[index].steps for index in order))
    for setting, available in (("demonstrations", len(pool)), ("steps", steps_so_far[-1])):
        asked = getattr(subset, setting)
        if asked and asked > available:
            raise OnavError(
                f"subset.{setting} is {asked:,}, and only {available:,} are left to train on after "
                "validation and any filters."
            )
    if subset.steps:
        count = bisect_right(steps_so_far, subset.steps)
    elif subset.fraction:
        count = round(subset.fraction * len(pool))
    else:
        count = subset.demonstrations or 0
    return [pool[index] for index in sorted(order[: max(1, count)])]


def _quotas(corpus: Corpus, training: Sequence[Stored], weights: Sequence[float]) -> list[Quota]:
    """Share an epoch out between the datasets by their weights. It keeps its length."""
    if not weights:
        return []
    if len(weights) != len(corpus.datasets) or not math.isfinite(sum(weights)):
        raise OnavError(
            f"dataset_weights needs a finite weight for each of the {len(corpus.datasets)} "
            f"dataset(s) in --data, and is {list(weights)}."
        )
    sizes = Counter(stored.dataset for stored in training)
    quotas = []
    drawn = 0
    for dataset, weight_so_far in zip(corpus.datasets, accumulate(weights), strict=True):
        draws = round(len(training) * weight_so_far / sum(weights)) - drawn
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
