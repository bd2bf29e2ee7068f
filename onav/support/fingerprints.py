"""Stable digests of values and files, and the differences between two sets of settings."""

import hashlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from textwrap import shorten
from typing import Any

import msgspec


def stored_form(value: Any) -> Any:
    """Return `value` with each struct as a dictionary of the fields that are not at their defaults.

    So a field that a later release adds changes no digest and no file until it is set. A struct
    lists in `always_stored` the fields that are written even at their defaults.
    """
    if isinstance(value, msgspec.Struct):
        always = getattr(value, "always_stored", ())
        return {
            stored_name: stored_form(getattr(value, name))
            for (name, stored_name), default in _defaults(type(value)).items()
            if name in always or getattr(value, name) != default
        }
    if isinstance(value, dict):
        return {key: stored_form(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [stored_form(item) for item in value]
    return value


@cache
def _defaults(struct: type[msgspec.Struct]) -> dict[tuple[str, str], Any]:
    """Return each field's default, by its name and the name under which it is stored."""
    defaults = {}
    for field in msgspec.structs.fields(struct):
        default = field.default
        if field.default_factory is not msgspec.NODEFAULT:
            default = field.default_factory()
        defaults[field.name, field.encode_name] = default
    return defaults


def fingerprint(value: Any) -> str:
    encoded = msgspec.json.encode(stored_form(value), order="sorted")
    return hashlib.sha256(encoded).hexdigest()[:16]


def stable_seed(*parts: Any) -> int:
    """Return a 63-bit seed that is the same in every process and on every machine."""
    return int(fingerprint(parts), 16) >> 1


def file_sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def differences(first: Any, second: Any) -> list[tuple[str, Any, Any]]:
    """Return the dotted name and both values of each setting that differs."""
    as_json = [msgspec.json.decode(msgspec.json.encode(value)) for value in (first, second)]
    return list(_walk("", *as_json))


def _walk(name: str, first: Any, second: Any) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(first, dict) and isinstance(second, dict):
        for key in {**first, **second}:
            yield from _walk(f"{name}.{key}".lstrip("."), first.get(key), second.get(key))
    elif first != second:
        yield name, first, second


def list_differences(first: Any, second: Any, first_label: str, second_label: str) -> str:
    """Return an indented line with both values for each difference, or else an empty string."""
    return "".join(
        f"\n  {name}: {_shown(left)} {first_label}, {_shown(right)} {second_label}"
        for name, left, right in differences(first, second)
    )


def _shown(value: Any) -> str:
    if isinstance(value, dict):  # A section that only one side has can run to pages.
        return shorten(repr(value), 80, placeholder=" ...}")
    return repr(value)
