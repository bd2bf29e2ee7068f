"""`onav houses --furniture`: the models are baked, and then each split's homes get their share."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from onav.contrib.furnished.homes.catalogue import read_catalogues
from onav.contrib.furnished.homes.categories import SCENERY
from onav.contrib.furnished.homes.home import MODELS_ENDING, write_home
from onav.contrib.furnished.homes.library import Library, bake_to_file
from onav.contrib.furnished.homes.model_files import FORMATS
from onav.contrib.furnished.homes.models import Stock
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.house_kind import HouseId, HouseKind, HouseRequest
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.extras import require_extra
from onav.support.fingerprints import fingerprint

_VERSION = 1
_CREDITS = "furniture/credits.csv"
_EXTRA_MODULES = ("fast_simplification", "javaproperties", "skimage")
_PARTS_OF_MODELS = (*FORMATS, ".mtl", ".bin", ".png", ".jpg", ".jpeg", ".bmp", ".tga", ".webp")
_MOST_NAMED = 20


class FurnishedHomes(HouseKind):
    """Homes of one floor with real models in them, and ObjectNav episodes."""

    scene_endings = (*HouseKind.scene_endings, MODELS_ENDING)

    def __init__(self, request: HouseRequest) -> None:
        super().__init__(request)
        if request.floors > 1:
            raise OnavError("Homes with --furniture have one floor. Leave out that or --floors.")
        if request.task != "objectnav":
            raise OnavError(
                "--furniture makes ObjectNav episodes. For PointNav or ImageNav in those homes, "
                "run `onav episodes` on their scenes."
            )
        require_extra("furniture", "--furniture", *_EXTRA_MODULES)
        self._furniture = Furniture(request.furniture, request.out, request.splits)
        self._entries = self._furniture.entries
        but_for_sources = (entry[1:] for entry in self._entries.values())
        self.settings = {"furniture": fingerprint([_VERSION, *but_for_sources])}
        self.assets = {key: [_baked_file(key)] for key in self._entries}
        self.final_files = [_CREDITS]

    def goal_tables(self, split: str) -> dict[str, dict[str, int]]:
        goals = self._furniture.goals
        tables = {split: {name: number for number, name in enumerate(goals)}}
        if set(goals).issuperset(GOAL_TABLE):
            tables[f"{split}_hm3d"] = GOAL_TABLE
        return tables

    def asset_writer(self, name: str) -> Callable[[], None]:
        return partial(bake_to_file, self._entries[name], self.request.out / _baked_file(name))

    def house_writer(self, house: HouseId) -> Callable[[], None]:
        stock = self._furniture.stocks[house.split]
        return partial(write_home, self.request, house, stock, self.goal_tables(house.split))

    def write_final_files(self) -> None:
        self._furniture.library.write_credits(self.request.out / _CREDITS)

    def input_digests(self) -> dict[str, str]:
        """Return a digest of each library, and of each folder's models."""
        found: dict[str, list[str]] = {}
        for source in dict.fromkeys(entry.source for entry in self._entries.values()):
            digests = file_digests(self._files_in(source), "the furniture")
            found.setdefault(f"furniture: {source.resolve().name}", []).extend(digests.values())
        return {name: fingerprint(digests) for name, digests in found.items()}

    def _files_in(self, source: Path) -> list[Path]:
        if source.is_file():
            return [source]
        named = (path for path in source.rglob("[!.]*") if path.suffix.lower() in _PARTS_OF_MODELS)
        out = self.request.out.resolve()
        return sorted(p for p in named if p.is_file() and not p.resolve().is_relative_to(out))

    def check_inputs(self) -> None:
        """Check the files that tables name. A library is not the user's own to mend."""
        faults = []
        for entry in self._entries.values():
            if not entry.is_from_table:
                continue
            path = entry.source / entry.file
            if not path.is_file():
                faults.append(f"{path} is not there")
            elif path.suffix.lower() not in FORMATS:
                faults.append(f"{path} is not one of {', '.join(FORMATS)}")
        if faults:
            raise OnavError(
                f"Mend or take out {len(faults):,} line(s) of the table:{_first_lines(faults)}"
            )


class Furniture:
    """The models of some libraries and folders. `library` and `stocks` need them baked in `out`.

    Attributes:
        entries: The models by their keys.
        goals: The categories that episodes may ask for, with HM3D's first.
    """

    def __init__(self, sources: Sequence[Path], out: Path, splits: Sequence[str]) -> None:
        self._out = out
        self._splits = splits
        numbered = enumerate(read_catalogues(sources))
        self.entries = {f"model-{number:04d}": entry for number, entry in numbered}
        goals = {entry.category for entry in self.entries.values()}.difference(SCENERY)
        self.goals = [name for name in GOAL_TABLE if name in goals]
        self.goals += sorted(goals.difference(GOAL_TABLE))

    @cached_property
    def library(self) -> Library:
        library = Library({self._out / _baked_file(key): e for key, e in self.entries.items()})
        left_out = []
        plain = []
        for key in library.notes:
            if key not in library.models:
                left_out.append(library.describe(key))
            elif self.entries[key].is_from_table:
                # Libraries lack a few textures, which Sweet Home 3D passes over too.
                plain.append(library.describe(key))
        self._warn(left_out, "are left out")
        self._warn(plain, "lack a file")
        return library

    def _warn(self, models: list[str], fault: str) -> None:
        if not models:
            return
        lines = _first_lines(models)
        if len(models) > _MOST_NAMED:
            lines += f"\n  {self._out / _CREDITS} will list them all."
        log.warning(f"{len(models):,} model(s) {fault}:{lines}")

    @cached_property
    def stocks(self) -> dict[str, Stock]:
        """Return the models that each split's homes may have."""
        usable = {model.category for model in self.library.models.values()}
        self._refuse_lost_categories(usable)
        goals = [name for name in self.goals if name in usable]
        stocks = {split: self.library.stock_of(split) for split in self._splits}
        for split, stock in stocks.items():
            lacking = [name for name in goals if name not in stock.categories]
            if lacking == goals:
                raise OnavError(
                    f"No usable model of a goal is in the {split} split. A category needs two "
                    "models of different shapes before test gets one. Add models, or choose with "
                    "a `split` column in the table; then choose another --out, or delete it."
                )
            if lacking:
                log.warning(f"Too few models for the {split} homes to have: {', '.join(lacking)}.")
        return stocks

    def _refuse_lost_categories(self, usable: set[str]) -> None:
        """Refuse a category of the user's table that no home could have, unless homes are begun."""
        lost = {
            key: entry.category
            for key, entry in self.entries.items()
            if entry.is_from_table and entry.category not in usable
        }
        if lost and not (self._out / "scenes").exists():
            categories = ", ".join(sorted(set(lost.values())))
            lines = _first_lines(map(self.library.describe, lost))
            raise OnavError(
                f"No model of {categories} can be used. Mend these, or take their lines "
                f"out; then choose another --out, or delete it.{lines}"
            )


def _baked_file(key: str) -> str:
    return f"furniture/{key}.npy"


def _first_lines(items: Iterable[str]) -> str:
    return "".join(f"\n  {item}" for item in islice(items, _MOST_NAMED))
