"""Digests of files, remembered by size and time so that a rerun does not read them again."""

import ast
import hashlib
import inspect
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from onav.support.fingerprints import file_sha256
from onav.support.parallel import prefetched
from onav.support.progress import waiting_for

_SMALLEST_REMEMBERED = 1 << 16
_SETTLED_NANOSECONDS = 2 * 10**9
"""File times are coarse, so a file this new could change again without showing it."""
_READERS = 4


class _Stamp(NamedTuple):
    """What tells that a file has changed. Nobody can set its time of change back."""

    name: str
    size: int
    modified: int
    changed: int


class _Cache(msgspec.Struct):
    """The digests that have been read from one cache file, and how far it has been read."""

    digests: dict[_Stamp, str] = {}
    bytes_read: int = 0


_caches: dict[Path, _Cache] = defaultdict(_Cache)


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return _Stamp(path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def cache_folder() -> Path:
    """Return onav's folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "onav")


def _cache_file(path: Path) -> Path:
    """Return the cache of a file's folder. Lines are only appended, so it needs no lock."""
    return cache_folder() / "digests" / hashlib.sha256(bytes(path.parent)).hexdigest()[:32]


def _recall(path: Path, stamp: _Stamp) -> str | None:
    file = _cache_file(path)
    cache = _caches[file]
    if stamp not in cache.digests:
        with suppress(OSError), file.open("rb") as stream:
            stream.seek(cache.bytes_read)
            for line in stream:
                with suppress(ValueError):
                    known, digest = msgspec.json.decode(line, type=tuple[_Stamp, str])
                    cache.digests[known] = digest
                    cache.bytes_read = stream.tell()
    return cache.digests.get(stamp)


def _remember(path: Path, stamp: _Stamp, digest: str) -> None:
    file = _cache_file(path)
    _caches[file].digests[stamp] = digest
    with suppress(OSError, UnicodeError):  # Without a cache, files are only read again.
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(msgspec.json.encode((stamp, digest)) + b"\n")


def file_digest(path: Path, reread: bool = False) -> str:
    """Return a file's SHA-256. `reread` also finds damage that left the file's times alone."""
    path = path.resolve()
    stamp = _stamp(path)
    if stamp.size < _SMALLEST_REMEMBERED:
        return file_sha256(path)
    known = _recall(path, stamp)
    if known and not reread:
        return known
    is_settled = time.time_ns() - stamp.changed > _SETTLED_NANOSECONDS
    digest = file_sha256(path)
    if digest != known and (is_settled or known):
        _remember(path, stamp, digest)
    return digest


def remember_written(path: Path, digest: str) -> None:
    """Remember the digest of a file that this process has just written and hashed."""
    if path.stat().st_size >= _SMALLEST_REMEMBERED:
        _remember(path.resolve(), _stamp(path.resolve()), digest)


def file_digests(paths: Iterable[Path], what: str) -> dict[Path, str]:
    distinct = list(dict.fromkeys(paths))
    with waiting_for(f"checksums of {what}, which are then remembered"):
        return dict(zip(distinct, prefetched(file_digest, distinct, _READERS), strict=True))


def code_digests(classes: Iterable[type]) -> dict[str, str]:
    """Return a digest for each module of the user's classes, their bases and what those import.

    onav's own code and installed libraries are left out, or every upgrade would change a result.
    """
    waiting = [module for cls in classes for module in _modules_of(cls)]
    found: dict[str, str] = {}
    while waiting:
        module = waiting.pop()
        if module.name in found or _top_package(module.name) == "onav" or not module.file.is_file():
            continue
        found[module.name] = file_digest(module.file)[:16]
        waiting += _imported_beside(module)
    return dict(sorted(found.items()))


class _Module(NamedTuple):
    name: str
    file: Path
    root: Path
    """This is the folder on the path under which it was found."""


def _top_package(name: str) -> str:
    return name.partition(".")[0]


def _modules_of(cls: type) -> Iterator[_Module]:
    """Yield the module of a class, and those of its bases that are not installed libraries."""
    for owner in cls.__mro__:
        name = owner.__module__
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and (owner is cls or not _is_installed(Path(file))):
            depth = name.count(".")
            if inspect.getmodulename(file) == "__init__":
                depth += 1
            yield _Module(name, Path(file), Path(file).parents[depth])


def _imported_beside(module: _Module) -> Iterator[_Module]:
    """Yield where a module's imports would lie under its root. Most of those do not exist."""
    is_installed = _is_installed(module.file)
    for name in _imported_names(module):
        if not is_installed or _top_package(name) == _top_package(module.name):
            path = module.root.joinpath(*name.split("."))
            yield _Module(name, path / "__init__.py", module.root)
            yield _Module(name, Path(f"{path}.py"), module.root)


def _is_installed(file: Path) -> bool:
    in_python = file.is_relative_to(Path(os.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _imported_names(module: _Module) -> Iterator[str]:
    """Yield every name that could be a module that this one imports, also inside its functions."""
    package = module.name.split(".")
    if module.file.stem != "__init__":
        package.pop()
    with suppress(SyntaxError, ValueError):  # A compiled extension has no source.
        for node in ast.walk(ast.parse(module.file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                parts = []
                if node.level:
                    parts += package[: len(package) + 1 - node.level]
                if node.module:
                    parts.append(node.module)
                origin = ".".join(parts)
                if origin:
                    yield origin
                yield from (f"{origin}.{alias.name}" for alias in node.names)
