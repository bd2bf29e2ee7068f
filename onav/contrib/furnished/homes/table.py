"""Reading furniture.csv, as people type it and as spreadsheets save it."""

import csv
import io
import math
import posixpath
import re
from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path

from onav.contrib.furnished.homes.categories import GOALS, SCENERY, plain_name
from onav.contrib.furnished.homes.entry import UPRIGHT, Entry, as_length
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.files import inside
from onav.support.json_files import read_text

TABLE = "furniture.csv"
_SPLITS = ("train", "val", "test")
_UP_AXES = {"y": UPRIGHT, "z": (1.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, -1.0, 0.0)}
_COLUMNS = ("file", "category", "creator", "license", "height", "up", "turn", "split")
_SPELLINGS = {"licence": "license"}
_PARTS_OF_A_HOME = ("floor", "wall", "ceiling", "door", "window")
_KNOWN_CATEGORIES = {plain_name(category): category for category in (*GOALS, *SCENERY)}


def read_table(path: Path) -> list[Entry]:
    text = read_text(path, limits.CATALOGUE_SIZE)
    text = re.sub(r"\Asep=.", "", text)  # Excel may begin with this hint at the separator.
    first_line = text.lstrip().partition("\n")[0]
    separator = max(",;\t", key=first_line.count)
    rows = csv.reader(io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True)
    filled_rows = (row for row in rows if "".join(row).strip())
    entries: dict[str, Entry] = {}
    try:
        header = _header(path, next(filled_rows, []))
        for row in filled_rows:
            where = f"{path}, line {rows.line_num}"
            if "".join(row[len(header) :]).strip():
                raise OnavError(f"{where} has too many cells. Put quotes round any with a comma.")
            entry = _entry(path, where, dict(zip(header, map(str.strip, row), strict=False)))
            file = posixpath.normpath(entry.file)
            if file in entries:
                raise OnavError(f"{where} lists {entry.file} again.")
            entries[file] = entry
    except csv.Error as error:
        raise OnavError(f"{path}, line {rows.line_num} is not CSV ({error}).") from None
    return list(entries.values())


def _header(path: Path, cells: Sequence[str]) -> list[str]:
    """Name the columns. The user's own are passed over, unless they may be meant for onav's."""
    header = [cell.strip().lower() for cell in cells]
    header = [_SPELLINGS.get(name, name) for name in header]
    named = [name for name in header if _may_be_meant(name, header)]
    has_repeats = len(set(named)) < len(named)
    if has_repeats or not {"file", "category"} <= set(named) <= set(_COLUMNS):
        raise OnavError(
            f"The first line of {path} is {','.join(header)[:200]!r}. It must name the columns "
            f"file and category, and may name {', '.join(_COLUMNS[2:])}."
        )
    return header


def _may_be_meant(name: str, header: Sequence[str]) -> bool:
    """Return True for one of onav's columns, a misspelling of one, or the like of `height (m)`."""
    first_word = re.split(r"[\W_]", name)[0]
    if first_word in _COLUMNS and first_word not in header:
        return True
    return bool(get_close_matches(name, _COLUMNS, cutoff=0.75))


def _category(written: str, where: str) -> str:
    if not written or not written.isprintable() or "," in written or '"' in written:
        raise OnavError(f"{where} needs a category, with no comma or quote in it.")
    name = plain_name(written)
    if name in _PARTS_OF_A_HOME:
        raise OnavError(f"{where}: the {name}s of a home are onav's own. Take the line out.")
    return _KNOWN_CATEGORIES.get(name, written)


def _number(text: str) -> float:
    """Read a number. No height or turn is in the thousands, so a comma is a decimal one."""
    return float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))


def _rotation(up: str, turn_degrees: float) -> tuple[float, ...]:
    """Return the matrix, by rows, that stands a model up and then turns it."""
    sin = round(math.sin(math.radians(turn_degrees)), 9)
    cos = round(math.cos(math.radians(turn_degrees)), 9)
    x, y, z = (_UP_AXES[up][first : first + 3] for first in (0, 3, 6))
    turned_x = (cos * a + sin * b for a, b in zip(x, z, strict=True))
    turned_z = (cos * b - sin * a for a, b in zip(x, z, strict=True))
    return (*turned_x, *y, *turned_z)


def _entry(path: Path, where: str, row: Mapping[str, str]) -> Entry:
    file = row.get("file", "").replace("\\", "/")
    row = {name: cell.replace("\N{NO-BREAK SPACE}", " ") for name, cell in row.items()}
    if not file:
        raise OnavError(f"{where} needs a file.")
    inside(path.parent, file, where)
    splits = tuple(row.get("split", "").lower().replace(",", " ").split())
    up = row.get("up", "").lower() or "y"
    if not set(splits) <= set(_SPLITS) or up not in _UP_AXES:
        raise OnavError(f"{where}: split is any of {', '.join(_SPLITS)}, and up is y or z.")
    try:
        height = None
        if row.get("height"):
            height = as_length(_number(row["height"]))
        turn = _number(row.get("turn") or "0")
        if not math.isfinite(turn):
            raise ValueError(turn)
    except ValueError:
        given = " and ".join(repr(row[name]) for name in ("height", "turn") if row.get(name))
        raise OnavError(
            f"{where}: height is in metres, such as 0.9, and turn in degrees. It has {given}."
        ) from None
    return Entry(
        source=path.parent,
        file=file,
        name=Path(file).stem,
        category=_category(row.get("category", ""), where),
        creator=row.get("creator", ""),
        license=row.get("license", ""),
        rotation=_rotation(up, turn),
        height=height,
        splits=splits,
    )
