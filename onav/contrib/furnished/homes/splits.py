"""Dealing models out to the splits, so that no shape of the test homes is in any other."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np
from scipy.cluster.hierarchy import DisjointSet
from scipy.spatial import cKDTree

from onav.contrib.furnished.homes.baking import spread_over
from onav.contrib.furnished.homes.entry import Entry
from onav.contrib.furnished.homes.models import Model
from onav.support.errors import OnavError

_SHARES = {"train": 0.62, "test": 0.24, "val": 0.14}
_ALIKE = 0.03

Splits = tuple[str, ...]


class Dealer:
    """Deals each category by itself into `splits`. Models keep any splits that the user chose."""

    def __init__(self, models: Mapping[str, Model], entries: Mapping[str, Entry]) -> None:
        self._entries = entries
        self.splits: dict[str, Splits] = {key: entries[key].splits for key in models}
        self._kin = DisjointSet(models)
        undecided: dict[str, list[Model]] = defaultdict(list)
        for model in models.values():
            if not self.splits[model.key]:
                undecided[model.category].append(model)
        self._families = {name: self._families_of(each) for name, each in undecided.items()}
        for families in self._families.values():
            self._deal(families)

    def _deal(self, families: Sequence[Sequence[Model]]) -> None:
        """Give each family to the split that is furthest below its share."""
        counts = dict.fromkeys(_SHARES, 0)
        for number, family in enumerate(families):
            split = min(counts, key=lambda name: counts[name] / _SHARES[name])
            counts[split] += len(family)
            splits: Splits = (split,)
            # With too few to go round, tuning shares with training. Testing never does.
            if number == 0 and len(families) < len(_SHARES):
                splits = (split, "val")
            for model in family:
                self.splits[model.key] = splits
                self._kin.merge(model.key, family[0].key)

    def _families_of(self, models: Sequence[Model]) -> list[list[Model]]:
        """Group one creator's models of nearly one shape, such as a sofa in two lengths.

        The families come in order of height, so that every split gets low ones and high ones.
        """
        shapes = {model.key: _shape_of(model) for model in models}

        def gap(a: Model, b: Model) -> float:
            return float(shapes[a.key].query(shapes[b.key].data[::7])[0].mean())

        def are_alike(a: Model, b: Model) -> bool:
            is_one_creators = self._entries[a.key].creator == self._entries[b.key].creator
            return is_one_creators and gap(a, b) < _ALIKE and gap(b, a) < _ALIKE

        families: list[list[Model]] = []
        for model in models:
            kin: list[Model] = []
            others = []
            for family in families:
                if any(are_alike(model, other) for other in family):
                    kin += family
                else:
                    others.append(family)
            families = [*others, [*kin, model]]
        return sorted(families, key=lambda family: (-round(family[0].size[1], 2), family[0].key))

    def unite(self, twins: Sequence[Sequence[str]]) -> set[str]:
        """Bring each group of `twins` and their families into one split. Return those that moved.

        No other model moves, unless its category would be left with nothing for a split.
        """
        for group in twins:
            self._refuse_chosen_leak(group)
            for key in group:
                self._kin.merge(key, group[0])
        before = dict(self.splits)
        for kin in self._kin.subsets():
            undecided = [key for key in sorted(kin) if not self._entries[key].splits]
            chosen = [key for key in sorted(kin) if self._entries[key].splits]
            if undecided:
                self._refuse_chosen_leak(chosen)
                offered = (self.splits[key] for key in chosen or undecided)
                self.splits |= dict.fromkeys(undecided, max(offered, key=_precedence))
        for families in self._families.values():
            keys = [family[0].key for family in families]
            if any(self.splits[key] != before[key] for key in keys):
                self._refill(keys)
        return {key for key in before if self.splits[key] != before[key]}

    def _refuse_chosen_leak(self, keys: Sequence[str]) -> None:
        chosen = [self._entries[key] for key in keys if self._entries[key].splits]
        for tested, other in permutations(chosen, 2):
            if "test" in tested.splits and set(other.splits) != set(tested.splits):
                raise OnavError(
                    f"{tested.file} and {other.file} have one shape, and their splits are "
                    f"{' '.join(tested.splits)} and {' '.join(other.splits)}. Give them the same "
                    "split; then choose another --out, or delete it."
                )

    def _refill(self, keys: Sequence[str]) -> None:
        """Find test and val a model again. `keys` has one model of each family of a category."""
        if not any("test" in self.splits[key] for key in keys):
            self._move_one(keys, ("val",), ("test",))
        if not any("val" in self.splits[key] for key in keys):
            self._move_one(keys, ("train",), ("train", "val"))

    def _move_one(self, keys: Sequence[str], source: Splits, target: Splits) -> None:
        """Move the first family that is in `source` and has no split of the user's choosing."""
        for key in keys:
            kin = self._kin.subset(key)
            if self.splits[key] == source and not any(self._entries[each].splits for each in kin):
                self.splits |= dict.fromkeys(kin, target)
                return


def _precedence(splits: Splits) -> tuple[bool, bool]:
    """Rank splits so that what training or tuning has had never becomes a test."""
    return "train" in splits, "val" in splits


def _shape_of(model: Model) -> cKDTree:
    """Return points on a model's surface, stretched to fill a unit cube."""
    chosen, weights = spread_over(model.triangles, 3000)
    return cKDTree(np.einsum("kc,kcd->kd", weights, model.triangles[chosen]) / model.size)
