"""The rule that nothing runs that came with a folder. docs/deploy.md states it for users.

Whatever opens a stored folder passes its settings to `require_own_code`, before anything is built
from them. So a name that is refused cannot pass into a run that was trained on that folder.
"""

import os
import re
import site
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onav.support.errors import OnavError
from onav.support.model_settings import require_no_fetched_code
from onav.support.module_search import (
    is_in_working_folder,
    may_be_a_component,
    modules_along,
    places_of_module,
)
from onav.support.trust import ONLY_IF_TRUSTED, is_trusting

_MARKS = {
    "config.json": rb'"format":\s*"onav-policy"',
    "manifest.json": rb'"format":\s*"onav-dataset"',
    "summary.json": rb'"format":\s*"onav-evaluation"',
    "job.json": rb'"command":\s*"(train|dagger|reinforce)"',
}
"""These files say this near their beginning, in a policy, a dataset, an evaluation or a run."""
_BEGINNING = 256


def _says(file: Path, mark: bytes) -> bool:
    if not (os.path.isfile(file) and os.access(file, os.R_OK)):
        return False
    with file.open("rb") as stream:
        return re.search(mark, stream.read(_BEGINNING)) is not None


def _is_stored_folder(folder: Path) -> bool:
    if any(_says(folder / name, mark) for name, mark in _MARKS.items()):
        return True
    # A run may lack its job.json.
    return _says(folder / "config.yaml", b"^# Data: ") and (folder / "metrics.jsonl").exists()


def _spellings(path: Path) -> list[Path]:
    """Return a path as written and as resolved, since a link can lead into a folder or out."""
    return [Path(os.path.abspath(path)), path.resolve()]


def _is_within(inner: Path, outer: Path) -> bool:
    return any(a.is_relative_to(b) for a in _spellings(inner) for b in _spellings(outer))


def _stored_folder_around(path: Path) -> Path | None:
    for spelling in _spellings(path):
        for folder in (spelling, *spelling.parents):
            if _is_stored_folder(folder):
                return folder
    return None


def _is_installed(place: Path) -> bool:
    libraries = [*site.getsitepackages(), site.getusersitepackages(), os.path.dirname(os.__file__)]
    return any(place.is_relative_to(folder) for folder in libraries)


def _values_of(content: Any, setting: str) -> Iterator[Any]:
    """Yield the values of a setting at any depth. A recipe may also write it as a dotted key."""
    if isinstance(content, list | tuple):
        for item in content:
            yield from _values_of(item, setting)
    elif isinstance(content, dict):
        for key, value in content.items():
            if str(key).rpartition(".")[2] == setting:
                yield value
            yield from _values_of(value, setting)


def class_paths_in(content: Any) -> list[str]:
    """Return every class that settings name, as a `class_path` or as an `expert`."""
    paths = {str(path) for path in _values_of(content, "class_path")}
    for expert in _values_of(content, "expert"):
        if isinstance(expert, str) and "." in expert:
            paths.add(expert)
    return sorted(paths)


def is_onavs(class_path: str) -> bool:
    """Return True for a path through onav's public modules, none of which is a program."""
    return re.fullmatch(r"onav(\.[a-zA-Z]\w*)+", class_path) is not None


def _where_it_came_with(class_path: str, opened: Path | None) -> str | None:
    """Say how a class's code came with a folder, or return None if it is the user's own."""
    modules = modules_along(class_path)
    places = [place for module in modules for place in places_of_module(module)]
    for place in places:
        if _is_installed(place):
            continue
        if opened and _is_within(place, opened):
            return f"lies inside {opened}"
        folder = _stored_folder_around(place)
        if folder:
            return f"lies inside {folder}"
        if opened and _is_within(opened, place) and is_in_working_folder(class_path):
            return f"lies in {place}, together with {opened}"
    return None


def _is_for_importing(class_path: str) -> bool:
    """Return False if importing the class's module might start a program."""
    module = class_path.rpartition(".")[0]
    if module in sys.modules:
        return True
    if "__main__" in module.split("."):
        return False
    has_code = any(spec.origin for spec in modules_along(class_path))
    return not has_code or may_be_a_component(class_path)


def require_outside_stored_folders(class_path: str) -> None:
    """Refuse to import from a stored folder, whoever names the class."""
    if is_trusting() or is_onavs(class_path) or class_path.rpartition(".")[0] in sys.modules:
        return
    where = _where_it_came_with(class_path, None)
    if where:
        raise OnavError(f"The code of {class_path} {where}, and would run. {ONLY_IF_TRUSTED}")


def require_own_code(content: Any, source: object, opened: Path | None = None) -> None:
    """Refuse stored settings that would run any code but onav's and the user's own.

    Args:
        content: The settings, as plain values.
        source: The file that they were read from.
        opened: The local folder or file that the user named, if there is one.
    """
    if is_trusting():
        return
    for architecture in _values_of(content, "architecture"):
        if any(_values_of(architecture, "model_type")):  # A user's class may have that option too.
            require_no_fetched_code(architecture, source)
    for class_path in class_paths_in(content):
        if is_onavs(class_path):
            continue
        where = _where_it_came_with(class_path, opened)
        if where:
            raise OnavError(
                f"{source} would run {class_path}, whose code {where}. {ONLY_IF_TRUSTED}"
            )
        if not _is_for_importing(class_path):
            raise OnavError(
                f"{source} would import {class_path}, but its module shows no such class for onav, "
                f"and may be a program. {ONLY_IF_TRUSTED}"
            )
    if opened:
        _require_no_package(opened)


def _require_no_package(opened: Path) -> None:
    """Refuse a folder that a library would import, if it sought a package of that name."""
    for folder in filter(None, [Path(os.path.abspath(opened)), _stored_folder_around(opened)]):
        if folder.parent == Path.cwd() and any(folder.glob("__init__.*")):
            raise OnavError(
                f"{folder} is also a Python package, which any library could import from the "
                f"working folder. {ONLY_IF_TRUSTED}"
            )


def require_own_code_in_config(content: dict[str, Any], file: Path) -> None:
    """Apply the rule to a recipe or a protocol that lies in a stored folder, such as a run's."""
    folder = _stored_folder_around(file.parent)
    if folder is None or is_trusting():
        return
    require_own_code(content, file, folder)
    own_programs = (None, sys.executable, os.environ.get("ONAV_HABITAT_PYTHON"))
    for program in _values_of(content, "habitat_python"):
        if program not in own_programs:
            raise OnavError(f"{file} would run the program {program}. {ONLY_IF_TRUSTED}")
