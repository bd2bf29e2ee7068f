"""Digests of files, remembered by size and time so that a rerun does not read them again."""

import ast
import hashlib
import inspect
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from onav.support.fingerprints import file_sha256
from onav.support.parallel import prefetched
from onav.support.progress import waiting_for

_SMALLEST_REMEMBERED = 1 << 16
_SETTLED_NANOSECONDS = 2 * 10**9
"""File times are coarse, so a file this new could change again without showing it."""
_READERS = 4

_Stamp = tuple[str, int, int, int]
"""A file's name, size, and times of modification and of change. Nobody can set the last back."""


class _Memory(msgspec.Struct):
    digests: dict[_Stamp, str] = {}
    bytes_read: int = 0
    """Of its file, which would otherwise be read whole for every new shard of a folder."""


_memories: dict[Path, _Memory] = {}


def _stamp(path: Path) -> _Stamp:
    status = path.stat()
    return path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _memory_file(path: Path) -> Path:
    """One for each folder. Lines are only appended, so jobs on many nodes need no lock."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(cache, "onav", "digests", hashlib.sha256(bytes(path.parent)).hexdigest()[:32])


def _recall(path: Path, stamp: _Stamp) -> str | None:
    file = _memory_file(path)
    memory = _memories.setdefault(file, _Memory())
    if stamp not in memory.digests:
        with suppress(OSError), file.open("rb") as stream:
            stream.seek(memory.bytes_read)
            for line in stream:
                with suppress(ValueError):
                    known, digest = msgspec.json.decode(line, type=tuple[_Stamp, str])
                    memory.digests[known], memory.bytes_read = digest, stream.tell()
    return memory.digests.get(stamp)


def _remember(path: Path, stamp: _Stamp, digest: str) -> None:
    file = _memory_file(path)
    _memories.setdefault(file, _Memory()).digests[stamp] = digest
    with suppress(OSError, UnicodeError):  # Without a cache, files are only read again.
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(msgspec.json.encode((stamp, digest)) + b"\n")


def file_digest(path: Path, reread: bool = False) -> str:
    """SHA-256. `reread` also finds damage that left the times alone, and corrects the memory."""
    path = path.resolve()
    stamp = _stamp(path)
    if stamp[1] < _SMALLEST_REMEMBERED:
        return file_sha256(path)
    known = _recall(path, stamp)
    if known and not reread:
        return known
    is_settled, digest = time.time_ns() - stamp[3] > _SETTLED_NANOSECONDS, file_sha256(path)
    if digest != known and (is_settled or known):
        _remember(path, stamp, digest)
    return digest


def remember_written(path: Path, digest: str) -> None:
    """For a file that this process has just written and hashed."""
    if path.stat().st_size >= _SMALLEST_REMEMBERED:
        _remember(path.resolve(), _stamp(path.resolve()), digest)


def file_digests(paths: Iterable[Path], what: str) -> dict[Path, str]:
    distinct = list(dict.fromkeys(paths))
    with waiting_for(f"checksums of {what}, which are then remembered"):
        return dict(zip(distinct, prefetched(file_digest, distinct, _READERS), strict=True))


def code_digests(classes: Iterable[type]) -> dict[str, str]:
    """By module: the source of the user's classes, their bases, and what those import beside them.

    onav's own code and installed libraries are left out, or every upgrade would change a result.
    """
    waiting: list[tuple[str, Path, Path]] = []
    for cls in classes:
        for owner in cls.__mro__:
            file = getattr(sys.modules.get(owner.__module__), "__file__", None)
            if file and not (owner is not cls and _is_installed(Path(file))):
                depth = owner.__module__.count(".") + (inspect.getmodulename(file) == "__init__")
                waiting.append((owner.__module__, Path(file), Path(file).parents[depth]))
    found: dict[str, str] = {}
    while waiting:
        module, source, root = waiting.pop()
        if module not in found and module.partition(".")[0] != "onav" and source.is_file():
            found[module] = file_digest(source)[:16]
            for name in _imports(module, source):
                if not _is_installed(source) or name.partition(".")[0] == module.partition(".")[0]:
                    path = root.joinpath(*name.split("."))
                    waiting += [(name, f, root) for f in (path / "__init__.py", Path(f"{path}.py"))]
    return dict(sorted(found.items()))


def _is_installed(file: Path) -> bool:
    in_python = file.is_relative_to(Path(os.__file__).parent)
    return in_python or not {"site-packages", "dist-packages"}.isdisjoint(file.parts)


def _imports(module: str, source: Path) -> Iterator[str]:
    """Every name that could be a module that `source` imports, also inside its functions."""
    package = module.split(".")[: None if source.stem == "__init__" else -1]
    with suppress(SyntaxError, ValueError):  # Such as a compiled extension.
        for node in ast.walk(ast.parse(source.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                base = package[: len(package) + 1 - node.level] if node.level else []
                origin = ".".join([*base, *filter(None, [node.module])])
                yield from filter(None, [origin, *(f"{origin}.{a.name}" for a in node.names)])
