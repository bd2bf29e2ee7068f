"""What `onav houses --furniture` adds to the job: models to bake, and a stock for each split."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from pathlib import Path

from onav.contrib.furnished.homes.catalogue import read_catalogues
from onav.contrib.furnished.homes.categories import SCENERY
from onav.contrib.furnished.homes.home import MODELS_ENDING, write_home
from onav.contrib.furnished.homes.library import Library, bake_to_file
from onav.contrib.furnished.homes.model_files import FORMATS
from onav.contrib.furnished.homes.models import Stock
from onav.scenes.episodes import GOAL_TABLE
from onav.spec.protocol import Body
from onav.support.digests import file_digests
from onav.support.errors import OnavError, log
from onav.support.fingerprints import fingerprint

_VERSION = 1
_PARTS_OF_MODELS = (*FORMATS, ".mtl", ".bin", ".png", ".jpg", ".jpeg", ".bmp", ".tga", ".webp")
_MOST_NAMED = 20


class Furniture:
    credits, scene_ending = "furniture/credits.csv", MODELS_ENDING

    def __init__(self, sources: Sequence[Path], out: Path, splits: Sequence[str]) -> None:
        entries, self._out, self._splits = read_catalogues(sources), out, splits
        self._entries = {f"model-{number:04d}": entry for number, entry in enumerate(entries)}
        self.files = {name: [f"furniture/{name}.npy"] for name in self._entries}
        """Of each piece of the job that bakes a model."""
        self.fingerprint = fingerprint([_VERSION, *(entry[1:] for entry in entries)])
        goals = {entry.category for entry in entries} - {*SCENERY}
        names = [*(name for name in GOAL_TABLE if name in goals), *sorted(goals - {*GOAL_TABLE})]
        self.goal_tables = {"": {name: number for number, name in enumerate(names)}}
        """By the ending of the folders that have episodes for them."""
        self.goal_tables |= {"_hm3d": GOAL_TABLE} if goals >= GOAL_TABLE.keys() else {}

    @property
    def sources(self) -> dict[str, str]:
        """A digest for each library, and for each folder's models."""
        found: dict[str, list[str]] = {}
        for source in dict.fromkeys(entry.source for entry in self._entries.values()):
            files = [source] if source.is_file() else self._model_files_in(source)
            digests = file_digests(files, "the furniture")
            found.setdefault(f"furniture: {source.resolve().name}", []).extend(digests.values())
        return {name: fingerprint(digests) for name, digests in found.items()}

    def _model_files_in(self, folder: Path) -> list[Path]:
        named = (path for path in folder.rglob("[!.]*") if path.suffix.lower() in _PARTS_OF_MODELS)
        out = self._out.resolve()
        return sorted(p for p in named if p.is_file() and not p.resolve().is_relative_to(out))

    def refuse_absent_files(self) -> None:
        """Check the files that tables name. A library is not the user's own to mend."""
        paths = [e.source / e.file for e in self._entries.values() if e.source.is_dir()]
        faults = [f"{path} is not there" for path in paths if not path.is_file()]
        faults += [
            f"{path} is not one of {', '.join(FORMATS)}"
            for path in paths
            if path.is_file() and path.suffix.lower() not in FORMATS
        ]
        if faults:
            lines = "".join(f"\n  {fault}" for fault in faults[:_MOST_NAMED])
            raise OnavError(f"Mend or take out {len(faults):,} line(s) of the table:{lines}")

    def baker(self, name: str) -> Callable[[], None]:
        return partial(bake_to_file, self._entries[name], self._out / self.files[name][0])

    @cached_property
    def _library(self) -> Library:
        library = Library({self._out / self.files[n][0]: e for n, e in self._entries.items()})
        left_out = [key for key in library.notes if key not in library.models]
        # Libraries lack a few textures, which Sweet Home 3D passes over too.
        plain = [key for key in library.notes if key in library.models]
        plain = [key for key in plain if self._entries[key].source.is_dir()]
        for keys, fault in ((left_out, "are left out"), (plain, "lack a file")):
            lines = "".join(f"\n  {library.described(key)}" for key in keys[:_MOST_NAMED])
            more = f"\n  {self._out / self.credits} will list them all." * (len(keys) > _MOST_NAMED)
            if keys:
                log.warning(f"{len(keys):,} model(s) {fault}:{lines}{more}")
        return library

    @cached_property
    def stocks(self) -> dict[str, Stock]:
        stocks = {split: self._library.stock_of(split) for split in self._splits}
        usable = {model.category for model in self._library.models.values()}
        self._refuse_lost_categories(usable)
        for split, stock in stocks.items():
            goals = [name for name in self.goal_tables[""] if name in usable]
            if len(lacking := [n for n in goals if n not in stock.categories]) == len(goals):
                raise OnavError(
                    f"No usable model of a goal is in the {split} split. A category needs two "
                    "models of different shapes before test gets one. Add models, or choose with "
                    "a `split` column in the table; then choose another --out, or delete it."
                )
            if lacking:
                log.warning(f"Too few models for the {split} homes to have: {', '.join(lacking)}.")
        return stocks

    def _refuse_lost_categories(self, usable: Collection[str]) -> None:
        """A category that the user wrote in a table would be in no home at all."""
        lost = [
            key
            for key, entry in self._entries.items()
            if entry.source.is_dir() and entry.category not in usable
        ]
        if lost and not (self._out / "scenes").exists():  # An earlier release's homes continue.
            lines = "".join(f"\n  {self._library.described(key)}" for key in lost[:_MOST_NAMED])
            categories = sorted({self._entries[key].category for key in lost})
            raise OnavError(
                f"No model of {', '.join(categories)} can be used. Mend these, or take their lines "
                f"out; then choose another --out, or delete it.{lines}"
            )

    def home_writer(
        self,
        split: str,
        body: Body,
        rooms: tuple[int, int],
        episode_count: int,
        scene_id: str,
        contents: Sequence[Path],
    ) -> Callable[[], None]:
        """Once the models are baked."""
        tables = dict(zip(contents, self.goal_tables.values(), strict=True))
        stock, scenes = self.stocks[split], self._out / "scenes"
        return partial(write_home, stock, body, rooms, episode_count, scenes, scene_id, tables)

    def write_credits(self) -> None:
        self._library.write_credits(self._out / self.credits)
