"""Reading JSON as people save it, within limits, into typed values."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

import msgspec
import numpy as np

from onav.support import limits
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer

T = TypeVar("T")

_ALWAYS_ALLOWED_BYTES = 64 * limits.MEBIBYTE
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def _decode(data: bytes, source: object) -> str:
    """Return text without its byte-order mark, whichever Unicode encoding an editor chose."""
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        if b"\0" in data:
            raise OnavError(f"{source} holds binary data, where text is needed.") from None
        raise OnavError(f"{source} is not UTF-8 text ({error}). Save it as UTF-8.") from None


def read_text(path: Path, limit: limits.Limit) -> str:
    """Read a file that a person wrote, if it is within a `limit` in MiB."""
    limit.check(path.stat().st_size / limits.MEBIBYTE, path)
    return _decode(path.read_bytes(), path)


def _read_within_limit(path: Path) -> bytes:
    if not path.is_file():
        raise OnavError(f"There is no file {path}. Check the path.")
    refuse_lfs_pointer(path)
    limits.JSON_SIZE.check(path.stat().st_size / limits.MEBIBYTE, path)
    with path.open("rb") as file:
        is_zipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        if is_zipped:
            return gunzip(file, path)
        return file.read()


def gunzip(packed: BinaryIO, source: object) -> bytes:
    """Unpack JSON. It is judged by what has been read so far, so a refusal comes early."""
    stream = gzip.GzipFile(fileobj=packed)
    unpacked = io.BytesIO()
    what = f"Unpacked, the start of {source}"
    try:
        while block := stream.read(4 * limits.MEBIBYTE):
            unpacked.write(block)
            if unpacked.tell() > _ALWAYS_ALLOWED_BYTES:
                limits.JSON_EXPANSION.check(unpacked.tell() / packed.tell(), what)
                limits.JSON_SIZE.check(unpacked.tell() / limits.MEBIBYTE, what)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise OnavError(f"{source} is cut short or damaged ({error}). Copy it again.") from None
    return unpacked.getvalue()


def _without_escapes(data: bytes) -> bytes:
    """Return JSON in which every quotation mark begins or ends a string."""
    if b"\\" not in data:
        return data
    return data.replace(b"\\\\", b"").replace(b'\\"', b"")


def _nesting(data: bytes) -> int:
    """Return how deep the brackets outside strings go, without parsing, which would recurse."""
    structure = _without_escapes(data).translate(None, _NOT_STRUCTURE).replace(b'""', b"")
    marks = np.frombuffer(structure, np.uint8)
    outside_strings = ~np.logical_xor.accumulate(marks == ord('"'))
    opens = (marks == ord("[")) | (marks == ord("{"))
    closes = (marks == ord("]")) | (marks == ord("}"))
    change = (opens.view(np.int8) - closes.view(np.int8))[outside_strings]
    return int(np.cumsum(change, dtype=np.int32).max(initial=0))


def read_json(path: Path, shape: type[T]) -> T:
    """Read a JSON file, gzipped or not. NaN and Infinity, which Python writes, become null."""
    return parse_json(_read_within_limit(path), shape, path)


def parse_json(data: bytes, shape: type[T], path: object) -> T:
    if not data.isascii():  # Episode files are large and mostly ASCII, and are not copied.
        data = _decode(data, path).encode()
    limits.NESTING.check(_nesting(data), path)
    try:
        return _parse_with_nan(data, shape)
    except msgspec.ValidationError as error:
        raise OnavError(f"{path}: {explain(error)}.") from None
    except ValueError as error:
        raise OnavError(f"{path} is not valid JSON: {error}.") from None


def _parse_with_nan(data: bytes, shape: type[T]) -> T:
    """Parse with msgspec. It refuses NaN and Infinity, so files with those are rewritten first."""
    try:
        return msgspec.json.decode(_without_nan(data), type=shape, strict=False)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        with_nulls = msgspec.json.encode(json.loads(data, parse_constant=lambda _: None))
        return msgspec.json.decode(with_nulls, type=shape, strict=False)


def _without_nan(data: bytes) -> bytes:
    """Replace NaN outside strings. RxR's files have some, and would take gigabytes as objects."""
    first, *others = data.split(b"NaN")
    pieces = [first]
    quotes = 0
    for piece in others:
        quotes += _without_escapes(pieces[-1]).count(b'"')
        pieces += [b"NaN" if quotes % 2 else b"null", piece]
    return b"".join(pieces)


def read_json_lines(path: Path, shape: type[T]) -> list[T]:
    data = _read_within_limit(path)
    try:
        return msgspec.json.Decoder(shape).decode_lines(data)
    except (ValueError, RecursionError) as error:
        raise OnavError(f"{path} is damaged: {error}.") from None


def read_versioned(path: Path, shape: type[T], kind: str, newest: int) -> T:
    """Read one of onav's own files, after checking that this release knows its format."""
    return check_versioned(read_json(path, dict), shape, kind, newest, path)


def check_versioned(
    content: dict[str, Any], shape: type[T], kind: str, newest: int, source: object
) -> T:
    version = content.get("version")
    if content.get("format") != kind or not isinstance(version, int) or version < 1:
        raise OnavError(f"{source} is not in the {kind} format.")
    if version > newest:
        raise OnavError(
            f"{source} has {kind} version {version}, and this release reads up to {newest}. "
            "Upgrade onav."
        )
    try:
        return msgspec.convert(content, shape)
    except msgspec.ValidationError as error:
        raise OnavError(f"{source} is damaged: {explain(error)}.") from None


def explain(error: msgspec.ValidationError) -> str:
    """Return msgspec's complaint as `field: problem`."""
    problem, _, place = str(error).partition(" - at ")
    problem = problem[0].lower() + problem[1:]
    if not place:
        return problem
    field = place.strip("`").removeprefix("$").lstrip(".")
    return f"{field}: {problem}"


def strings_in(value: Any) -> Iterator[str]:
    """Yield the strings among plain values, at any depth."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


def each_json_line(data: bytes, shape: type[T], path: object) -> Iterator[T | OnavError]:
    """Yield each line's value, or else its fault, so that one bad line costs no other."""
    for number, line in enumerate(_decode(data, path).encode().splitlines(), start=1):
        if line.strip():
            try:
                yield parse_json(line, shape, f"Line {number} of {path}")
            except OnavError as error:
                yield error
