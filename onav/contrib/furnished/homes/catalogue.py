"""Listing the models of Sweet Home 3D libraries, and of folders with a table of categories."""

import zipfile
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from onav.contrib.furnished.homes.categories import category_of, plain_name
from onav.contrib.furnished.homes.entry import UPRIGHT, Entry, as_length
from onav.contrib.furnished.homes.model_limits import read_member
from onav.contrib.furnished.homes.table import TABLE, read_table
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer

_CATALOGUE = "PluginFurnitureCatalog.properties"
_LIBRARIES = "[!.]*.sh3f"

Categoriser = Callable[[str, str, float, float], str | None]
"""It takes a piece's name, section, height and elevation, and gives its category if it has one."""


def read_catalogues(sources: Sequence[Path]) -> list[Entry]:
    """List the models once each. Their order depends on neither the sources' order nor names."""
    listed = [entry for source in sources for entry in _read_source(source, sources)]
    entries: dict[tuple[str, ...], Entry] = {}
    for entry in _spelt_one_way(listed):
        key = (entry.category, entry.file, entry.name, entry.creator, str(entry.size))
        earlier = entries.setdefault(key, entry)
        if not entry.is_from_table:
            continue
        if not earlier.source.samefile(entry.source):
            entries[(*key, str(entry.source))] = entry  # Two folders may use one file name.
        elif earlier[1:] != entry[1:]:
            raise OnavError(f"Two tables in {entry.source} differ about {entry.file}. Name one.")
    return [entries[key] for key in sorted(entries)]


def _read_source(source: Path, all_sources: Sequence[Path]) -> list[Entry]:
    if not source.exists():
        raise OnavError(f"There is no furniture at {source}. Check --furniture.")
    refuse_lfs_pointer(source)
    if (source / TABLE).exists():
        _refuse_unnamed_libraries(source, all_sources)
        found = read_table(source / TABLE)
    elif source.is_dir():
        found = [each for path in _libraries_in(source) for each in read_library(path)]
    elif source.suffix.lower() == ".csv":
        found = read_table(source)
    else:
        found = read_library(source)
    if not found:
        raise OnavError(
            f"{source} has no model of a category that homes have a place for. "
            "Take it out of --furniture."
        )
    return found


def _spelt_one_way(entries: Sequence[Entry]) -> list[Entry]:
    """Give each category its last spelling in sort order, which favours small letters."""
    categories = sorted(entry.category for entry in entries)
    spellings = {plain_name(category): category for category in categories}
    return [entry._replace(category=spellings[plain_name(entry.category)]) for entry in entries]


def _refuse_unnamed_libraries(folder: Path, sources: Sequence[Path]) -> None:
    named = {source.resolve() for source in sources}
    for library in sorted(folder.glob(_LIBRARIES)):
        if library.resolve() not in named:
            raise OnavError(
                f"{folder} holds both a {TABLE} and the library {library.name}. In --furniture, "
                f"name {folder / TABLE} and each library that you want."
            )


def _libraries_in(folder: Path) -> list[Path]:
    found = sorted(folder.glob(_LIBRARIES))
    if not found:
        raise OnavError(
            f"{folder} holds no .sh3f library, and no {TABLE}. For models of your own, write that "
            "table, with the columns file and category."
        )
    return found


def read_library(path: Path, categorise: Categoriser = category_of) -> list[Entry]:
    """Read a catalogue. Its key `width#3` is the third piece's, and a bare key is the library's."""
    pieces: dict[str, dict[str, str]] = defaultdict(dict)
    for key, value in _read_properties(path).items():
        name, _, number = key.partition("#")
        pieces[number][name] = value.strip()
    library = pieces.pop("", {})
    listed = (piece for piece in pieces.values() if piece.get("ignored", "").lower() != "true")
    entries = (_library_entry(path, library, piece, categorise) for piece in listed)
    return [entry for entry in entries if entry is not None]


def _read_properties(path: Path) -> dict[str, str]:
    import javaproperties  # It comes with the extra.

    try:
        with zipfile.ZipFile(path) as archive:
            if _CATALOGUE not in archive.namelist():
                cure = "Name a .sh3f file"
                if any(name.endswith(".sh3f") for name in archive.namelist()):
                    cure = "Unzip it, and name the .sh3f file inside"
                raise OnavError(f"{path} has no {_CATALOGUE}, so it is not a library. {cure}.")
            what = f"Unpacked, the catalogue of {path}"
            text = read_member(archive, _CATALOGUE, limits.CATALOGUE_SIZE, what)
        return javaproperties.loads(text)
    except limits.PastLimit:
        raise
    except (zipfile.BadZipFile, ValueError) as error:
        raise OnavError(
            f"{path} is not a whole Sweet Home 3D library ({error}). --furniture takes .sh3f "
            f"files, and folders of models with a {TABLE}."
        ) from None


def _library_entry(
    path: Path, library: Mapping[str, str], piece: Mapping[str, str], categorise: Categoriser
) -> Entry | None:
    """Return None for a piece of no known category. A catalogue's sizes are in centimetres."""
    problem = None
    try:
        sides = (float(piece[name]) for name in ("width", "height", "depth"))
        width, height, depth = (as_length(side) / 100 for side in sides)
        elevation = float(piece.get("elevation", 0)) / 100
        rotation = tuple(map(float, piece.get("modelRotation", "").split()))
    except (KeyError, ValueError):
        problem = "its size or rotation in the catalogue is missing or wrong"
        width = height = depth = elevation = 0.0
        rotation = UPRIGHT
    name = piece.get("name", "")
    category = categorise(name, piece.get("category", ""), height, elevation)
    if category is None:
        return None
    return Entry(
        source=path,
        file=piece.get("model", "").lstrip("/"),
        name=name,
        category=category,
        creator=piece.get("creator") or library.get("provider", ""),
        license=piece.get("license") or library.get("license", ""),
        rotation=rotation if len(rotation) == 9 else UPRIGHT,
        size=(width, height, depth),
        problem=problem,
    )
