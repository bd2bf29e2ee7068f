"""The baked models in a folder of homes: which split has each, and whom they are by."""

import csv
import io
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.spatial import cKDTree

from onav.scenes.furnished.baking import bake, spread_over
from onav.scenes.furnished.catalogue import Entry
from onav.scenes.furnished.categories import SCENERY
from onav.scenes.furnished.model_files import UnusableModel, read_surface
from onav.scenes.furnished.models import Model, Stock
from onav.scenes.furnished.variants import VARIANTS
from onav.support.errors import as_spreadsheet_text
from onav.support.files import atomic_file, write_bytes

_TRIANGLES, _FEWER_TRIANGLES, _SMALL = 700, 300, 0.5
_SHARES = {"train": 0.62, "test": 0.24, "val": 0.14}
_ALIKE = 0.03


def bake_to_file(entry: Entry, path: Path) -> None:
    """A model that cannot be used is stored as the reason."""
    try:
        surface, missing = read_surface(entry)
        is_minor = entry.category in SCENERY or surface.triangles.max() < _SMALL
        triangles, colours = bake(surface, _FEWER_TRIANGLES if is_minor else _TRIANGLES)
        triangles[..., 0] -= triangles[..., 0].max() / 2
        note = f"{missing[0]} is missing, so some colours are plain" if missing else ""
    except UnusableModel as problem:
        triangles, colours, note = np.empty((0, 3, 3)), np.empty((0, 3)), str(problem)
    with atomic_file(path) as stream:
        np.save(stream, triangles.astype(np.float32))
        np.save(stream, (255 * colours).round().astype(np.uint8))
        np.save(stream, np.array(note))


def _read(path: Path, category: str) -> tuple[Model, str]:
    with path.open("rb") as stream:
        triangles, colours, note = (np.load(stream) for _ in range(3))
    return Model(category, triangles.astype(float), colours / 255, path.stem), str(note)


class Library:
    def __init__(self, entries: Mapping[Path, Entry]) -> None:
        """`entries` are by the files that they were baked to."""
        self._entries = {path.stem: entry for path, entry in entries.items()}
        read = [_read(path, entry.category) for path, entry in entries.items()]
        self.notes = {model.key: note for model, note in read if note}
        self.models = {model.key: model for model, _ in read if len(model.triangles)}
        self.splits = {key: self._entries[key].splits for key in self.models}
        undecided: dict[str, list[Model]] = defaultdict(list)
        for model in (m for m in self.models.values() if not self.splits[m.key]):
            undecided[model.category].append(model)
        for models in undecided.values():
            self._deal(self._families(models))

    def _deal(self, families: Sequence[Sequence[Model]]) -> None:
        """Each split gets one, and then each goes to the split that is furthest below its share."""
        counts = dict.fromkeys(_SHARES, 0)
        for number, family in enumerate(families):
            split = min(counts, key=lambda name: counts[name] / _SHARES[name])
            counts[split] += len(family)
            # With too few to go round, tuning shares with training. Testing never does.
            is_shared = number == 0 and len(families) < len(_SHARES)
            self.splits |= {m.key: (split, "val") if is_shared else (split,) for m in family}

    def _families(self, models: Sequence[Model]) -> list[list[Model]]:
        """One creator's models of nearly one shape, such as a sofa in two lengths, stay together.

        They come in order of height, so that every split gets low ones and high ones.
        """
        shapes = {model.key: _shape_of(model) for model in models}

        def gap(a: Model, b: Model) -> float:
            return float(shapes[a.key].query(shapes[b.key].data[::7])[0].mean())

        def are_alike(a: Model, b: Model) -> bool:
            is_one_creators = self._entries[a.key].creator == self._entries[b.key].creator
            return is_one_creators and gap(a, b) < _ALIKE and gap(b, a) < _ALIKE

        families: list[list[Model]] = []
        for model in models:
            kin = [f for f in families if any(are_alike(model, other) for other in f)]
            families = [f for f in families if not any(f is each for each in kin)]
            families.append([*(other for family in kin for other in family), model])
        return sorted(families, key=lambda f: (-round(f[0].size[1], 2), f[0].key))

    def described(self, key: str) -> str:
        return f"{self._entries[key].file} in {self._entries[key].source}: {self.notes[key]}"

    def stock_of(self, split: str) -> Stock:
        models = [model for key, model in self.models.items() if split in self.splits[key]]
        return Stock(models, VARIANTS if split == "train" else {})

    def write_credits(self, path: Path) -> None:
        text = io.StringIO()
        table = csv.writer(text)
        table.writerow(
            ("model", "name", "category", "splits", "creator", "license", "file", "note")
        )
        for key, entry in self._entries.items():
            splits, note = " ".join(self.splits.get(key, ())), self.notes.get(key, "")
            note = f"Simplified and recoloured. {note}".strip() if splits else f"Left out: {note}"
            cells = (entry.name, entry.category, splits, entry.creator, entry.license, entry.file)
            table.writerow(map(as_spreadsheet_text, (key, *cells, note)))
        write_bytes(path, text.getvalue().encode("utf-8-sig"))


def _shape_of(model: Model) -> cKDTree:
    """Points on its surface, stretched to fill a unit cube."""
    chosen, weights = spread_over(model.triangles, 3000)
    return cKDTree(np.einsum("kc,kcd->kd", weights, model.triangles[chosen]) / model.size)
