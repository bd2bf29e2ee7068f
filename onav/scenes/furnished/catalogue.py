"""Listing the models of Sweet Home 3D libraries, and of folders with a table of categories."""

import csv
import io
import math
import zipfile
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple

import javaproperties

from onav.scenes.furnished.categories import category_of
from onav.spec.episode import refuse_lookalike_goals
from onav.support.errors import OnavError, log
from onav.support.files import inside, refuse_lfs_pointer
from onav.support.json_files import as_utf8

TABLE, SPLITS = "furniture.csv", ("train", "val", "test")
_CATALOGUE = "PluginFurnitureCatalog.properties"
_UPRIGHT = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)
_UP_AXES = {"y": _UPRIGHT, "z": (1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, -1.0, 0.0)}
_COLUMNS = ("file", "category", "creator", "license", "height", "up", "turn", "split")


class Entry(NamedTuple):
    source: Path
    """A library, or the folder that the table is in."""
    file: str
    """Inside that."""
    name: str
    category: str
    creator: str
    license: str
    rotation: tuple[float, ...] = _UPRIGHT
    """A matrix by rows, after which Y is up and the front faces +z."""
    size: tuple[float, float, float] | None = None
    """Width, height and depth in metres, to which it is stretched."""
    height: float | None = None
    """Or else it is scaled evenly to this. With neither, the file is in metres."""
    splits: tuple[str, ...] = ()
    """Those that the user wants it in."""
    problem: str | None = None


def read_catalogues(sources: Sequence[Path]) -> list[Entry]:
    """In an order that depends on neither that of `sources` nor their names."""
    entries: dict[tuple[str, ...], Entry] = {}
    for source in sources:
        if not source.exists():
            raise OnavError(f"There is no furniture at {source}. Check --furniture.")
        refuse_lfs_pointer(source)
        if source.is_dir() and not (source / TABLE).exists():
            found = [each for path in _libraries_in(source) for each in _read_library(path)]
        elif source.is_dir() or source.suffix.lower() == ".csv":
            found = _read_table(source / TABLE if source.is_dir() else source)
        else:
            found = _read_library(source)
        if not found:
            log.info(f"{source} has no model of a category that homes have a place for.")
        for entry in found:
            key = (entry.category, entry.file, entry.name, entry.creator, str(entry.size))
            earlier = entries.setdefault(key, entry)
            if entry.size is None and not earlier.source.samefile(entry.source):
                entries[(*key, str(entry.source))] = entry  # Two folders may use one file name.
    if not entries:
        raise OnavError("--furniture names no model that a home could have.")
    refuse_lookalike_goals({entry.category for entry in entries.values()}, "--furniture")
    return [entries[key] for key in sorted(entries)]


def _libraries_in(folder: Path) -> list[Path]:
    if not (found := sorted(folder.glob("[!.]*.sh3f"))):
        raise OnavError(
            f"{folder} holds no .sh3f library, and no {TABLE}. For models of your own, write that "
            "table, with the columns file and category."
        )
    return found


def _read_library(path: Path) -> list[Entry]:
    try:
        with zipfile.ZipFile(path) as archive:
            if _CATALOGUE not in archive.namelist():
                held = any(name.endswith(".sh3f") for name in archive.namelist())
                cure = "Unzip it, and name the .sh3f file inside" if held else "Name a .sh3f file"
                raise OnavError(f"{path} has no {_CATALOGUE}, so it is not a library. {cure}.")
            properties = javaproperties.loads(archive.read(_CATALOGUE))
    except (zipfile.BadZipFile, ValueError) as error:
        raise OnavError(
            f"{path} is not a whole Sweet Home 3D library ({error}). --furniture takes .sh3f "
            f"files, and folders of models with a {TABLE}."
        ) from None
    pieces: dict[str, dict[str, str]] = {}
    for key, value in properties.items():
        name, _, number = key.partition("#")
        pieces.setdefault(number, {})[name] = value.strip()
    whole = pieces.pop("", {})
    listed = (piece for piece in pieces.values() if piece.get("ignored", "").lower() != "true")
    return list(filter(None, (_library_entry(path, whole, piece) for piece in listed)))


def _library_entry(path: Path, whole: Mapping[str, str], piece: Mapping[str, str]) -> Entry | None:
    """Sizes in a catalogue are in centimetres."""
    problem, rotation = None, tuple[float, ...]()
    try:
        width, height, depth = (_length(piece[name]) / 100 for name in ("width", "height", "depth"))
        elevation = float(piece.get("elevation", 0)) / 100
        rotation = tuple(map(float, piece.get("modelRotation", "").split()))
    except (KeyError, ValueError):
        problem = "its size or rotation in the catalogue is missing or wrong"
        width = height = depth = elevation = 0.0
    name = piece.get("name", "")
    if not (category := category_of(name, piece.get("category", ""), height, elevation)):
        return None
    return Entry(
        *(path, piece.get("model", "").lstrip("/"), name, category),
        creator=piece.get("creator") or whole.get("provider", ""),
        license=piece.get("license") or whole.get("license", ""),
        rotation=rotation if len(rotation) == 9 else _UPRIGHT,
        size=(width, height, depth),
        problem=problem,
    )


def _length(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def _read_table(path: Path) -> list[Entry]:
    text = as_utf8(path.read_bytes(), path).decode()
    separator = max(",;\t", key=text.partition("\n")[0].count)
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    try:
        header = [name.strip().lower() for name in next(rows, [])]
        # Columns of the user's own are passed over, but not what may be a misspelling.
        named = [name for name in header if get_close_matches(name, _COLUMNS, cutoff=0.75)]
        if not {"file", "category"} <= set(named) <= set(_COLUMNS) or len(set(named)) < len(named):
            raise OnavError(
                f"The first line of {path} is {','.join(header)[:200]!r}. It must name the columns "
                f"file and category, and may name {', '.join(_COLUMNS[2:])}."
            )
        entries: dict[str, Entry] = {}
        for row in (row for row in rows if "".join(row).strip()):
            where = f"{path}, line {rows.line_num}"
            if "".join(row[len(header) :]).strip():
                raise OnavError(f"{where} has too many cells. Put quotes round any with a comma.")
            entry = _table_entry(path, where, dict(zip(header, map(str.strip, row), strict=False)))
            if entries.setdefault(entry.file, entry) is not entry:
                raise OnavError(f"{where} lists {entry.file} again.")
    except csv.Error as error:
        raise OnavError(f"{path}, line {rows.line_num} is not CSV ({error}).") from None
    return list(entries.values())


def _table_entry(path: Path, where: str, row: Mapping[str, str]) -> Entry:
    file, category = row.get("file", "").replace("\\", "/"), row.get("category", "")
    if not file or not category.isprintable() or not category or {*category} & {*',"'}:
        raise OnavError(f"{where} needs a file, and a category with no comma or quote in it.")
    if category in ("floor", "wall", "ceiling", "door", "window"):
        raise OnavError(f"{where}: the {category}s of a home are onav's own. Take the line out.")
    inside(path.parent, file, where)
    splits, up = tuple(row.get("split", "").lower().split()), row.get("up", "").lower() or "y"
    if not set(splits) <= set(SPLITS) or up not in _UP_AXES:
        raise OnavError(f"{where}: split is any of {', '.join(SPLITS)}, and up is y or z.")
    try:
        height = _length(row["height"]) if row.get("height") else None
        turn = math.radians(float(row.get("turn") or 0))
        sin, cos = round(math.sin(turn), 9), round(math.cos(turn), 9)
    except ValueError:
        raise OnavError(
            f"{where}: height is in metres, such as 0.9, and turn in degrees."
        ) from None
    x, y, z = (_UP_AXES[up][first : first + 3] for first in (0, 3, 6))
    turned_x = (cos * a + sin * b for a, b in zip(x, z, strict=True))
    turned_z = (cos * b - sin * a for a, b in zip(x, z, strict=True))
    return Entry(
        *(path.parent, file, Path(file).stem, category),
        *(row.get("creator", ""), row.get("license", "")),
        rotation=(*turned_x, *y, *turned_z),
        height=height,
        splits=splits,
    )
