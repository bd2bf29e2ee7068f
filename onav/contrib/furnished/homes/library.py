"""The baked models in a folder of homes: which split has each, and whom they are by."""

import csv
import io
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onav.contrib.furnished.homes.baking import bake
from onav.contrib.furnished.homes.categories import SCENERY
from onav.contrib.furnished.homes.entry import Entry
from onav.contrib.furnished.homes.model_files import UnusableModel, read_surface
from onav.contrib.furnished.homes.models import Model, Stock
from onav.contrib.furnished.homes.splits import Dealer
from onav.contrib.furnished.homes.twins import signature_of, twins_among
from onav.contrib.furnished.homes.variants import VARIANTS
from onav.formats.migrate import read_model_signature
from onav.support.errors import OnavError, as_spreadsheet_text
from onav.support.files import atomic_file, write_bytes

_TRIANGLES = 700
_FEWER_TRIANGLES = 300
_SMALL = 0.5  # A model of fewer metres gets fewer triangles, as scenery does.
_CREDITS_COLUMNS = ("model", "name", "category", "splits", "creator", "license", "file", "note")


class _Baked(NamedTuple):
    """What a model's file holds. The signature is that of its shape before baking."""

    model: Model
    note: str
    signature: np.ndarray | None


def bake_to_file(entry: Entry, path: Path) -> None:
    """Bake a model and store it. For one that cannot be used, store only the reason."""
    note = ""
    try:
        surface, missing = read_surface(entry)
        is_minor = entry.category in SCENERY or surface.triangles.max() < _SMALL
        triangles, colours = bake(surface, _FEWER_TRIANGLES if is_minor else _TRIANGLES)
        triangles[..., 0] -= triangles[..., 0].max() / 2
        signature = signature_of(surface.triangles)
        if missing:
            note = f"{missing[0]} is missing, so some colours are plain"
    except UnusableModel as problem:
        triangles = np.empty((0, 3, 3))
        colours = np.empty((0, 3))
        signature = np.empty(0)
        note = str(problem)
    with atomic_file(path) as stream:
        np.save(stream, triangles.astype(np.float32))
        np.save(stream, (255 * colours).round().astype(np.uint8))
        np.save(stream, np.array(note))
        np.save(stream, signature)


def _read_baked(path: Path, category: str) -> _Baked:
    with path.open("rb") as stream:
        triangles, colours, note = (np.load(stream) for _ in range(3))
        signature = read_model_signature(stream)
    model = Model(category, triangles.astype(float), colours / 255, path.stem)
    return _Baked(model, str(note), signature)


class Library:
    """The models that `entries` were baked to. A model's key is the stem of its baked file.

    Attributes:
        models: The models that can be used.
        notes: The faults that baking found.
        splits: The splits whose homes may have each of `models`.
    """

    def __init__(self, entries: Mapping[Path, Entry]) -> None:
        self._entries = {path.stem: entry for path, entry in entries.items()}
        baked = {path.stem: _read_baked(path, entry.category) for path, entry in entries.items()}
        self.notes = {key: each.note for key, each in baked.items() if each.note}
        self.models = {key: each.model for key, each in baked.items() if len(each.model.triangles)}
        dealer = Dealer(self.models, self._entries)
        moved = dealer.unite(twins_among({key: self._signature(baked[key]) for key in self.models}))
        self.splits = dealer.splits
        for path in entries:
            if path.stem in moved and baked[path.stem].signature is None:
                raise OnavError(
                    f"{path.parents[1]} was begun by an earlier release, which put equal "
                    "furniture in different splits. Choose another --out, or delete it."
                )

    def _signature(self, baked: _Baked) -> np.ndarray:
        """Return a model's signature. If none was stored, read its source again."""
        if baked.signature is not None:
            return baked.signature
        try:
            surface, _ = read_surface(self._entries[baked.model.key])
        except UnusableModel:  # It is past a limit that did not exist when it was baked.
            return signature_of(baked.model.triangles)
        return signature_of(surface.triangles)

    def describe(self, key: str) -> str:
        """Name a model's file, with its fault."""
        return f"{self._entries[key].file} in {self._entries[key].source}: {self.notes[key]}"

    def stock_of(self, split: str) -> Stock:
        models = [model for key, model in self.models.items() if split in self.splits[key]]
        return Stock(models, VARIANTS if split == "train" else {})

    def write_credits(self, path: Path) -> None:
        text = io.StringIO()
        table = csv.writer(text)
        table.writerow(_CREDITS_COLUMNS)
        for key, entry in self._entries.items():
            splits = " ".join(self.splits.get(key, ()))
            fate = "Simplified and recoloured." if splits else "Left out:"
            note = f"{fate} {self.notes.get(key, '')}".strip()
            cells = (entry.name, entry.category, splits, entry.creator, entry.license, entry.file)
            table.writerow(map(as_spreadsheet_text, (key, *cells, note)))
        write_bytes(path, text.getvalue().encode("utf-8-sig"))
