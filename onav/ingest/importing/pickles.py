"""Reading numbers from a pickle without letting it run anything.

Not even NumPy is called with what the file says. Its names lead to classes that only keep their
arguments, and arrays are made from those afterwards.
"""

import io
import pickle
import pickletools
import re
from pathlib import Path
from typing import Any

import numpy as np

from onav.support import limits
from onav.support.files import refuse_lfs_pointer

_DEEPEST = 3
"""Rows of arrays of single numbers are as deep as poses get."""


class _Kept:
    """Stands for a NumPy object, and keeps what the pickle would have made that from."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Type(_Kept):
    def of_numbers(self) -> np.dtype[Any]:
        name = self.arguments[0]
        order = self.state[1]
        if not re.fullmatch(r"[<>|=][fiu][1248]", f"{order}{name}"):
            raise ValueError("it holds an array that is not of numbers")
        return np.dtype(f"{order}{name}")


def _array(data: bytes | str, kind: _Type, shape: tuple[int, ...], order: Any) -> np.ndarray:
    if isinstance(data, str):  # Python 2 wrote bytes as text.
        data = data.encode("latin1")
    return np.frombuffer(data, kind.of_numbers()).reshape(shape, order=order)


class _Array(_Kept):
    def content(self) -> Any:
        *_, shape, kind, is_fortran, data = self.state
        if isinstance(data, list):  # Its type is `object`, and these are its items row by row.
            return _Items(data, shape)
        return _array(data, kind, shape, "F" if is_fortran else "C")


class _Scalar(_Kept):
    def content(self) -> np.ndarray:
        kind, data = self.arguments
        return _array(data, kind, (), "C")


class _Buffer(_Kept):
    def content(self) -> np.ndarray:
        return _array(*self.arguments[:4])


class _Items:
    def __init__(self, items: list[Any], shape: tuple[int, ...]) -> None:
        self.items = items
        self.shape = shape


def _as_bytes(text: str, encoding: str) -> bytes:
    return text.encode("latin1")


_STAND_INS: dict[str, Any] = {
    "numpy.dtype": _Type,
    "numpy.ndarray": _Kept,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": _Scalar,
    "numpy.core.numeric._frombuffer": _Buffer,
    "_codecs.encode": _as_bytes,
    "collections.OrderedDict": dict,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if path not in _STAND_INS:
            raise ValueError(
                f"its pickle would run {module}.{name}, and may hold only lists and NumPy's arrays"
            )
        stand_in = _STAND_INS[path]
        # A pickle can set attributes of what it is given, so it never gets a class itself.
        return lambda *arguments: stand_in(*arguments)


def read_numbers(path: Path, names: tuple[str, ...]) -> list[np.ndarray]:
    """Return these entries of a pickled dictionary, each as an array of floats."""
    limits.PICKLE_SIZE.check(path.stat().st_size / limits.MEBIBYTE, path)
    refuse_lfs_pointer(path)
    data = path.read_bytes()
    # The unpickler takes memory for any length or index that a file claims, so it is read first.
    for operation, argument, _ in pickletools.genops(data):
        if operation.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError("its pickle claims to be far larger than its file")
    content = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    if not isinstance(content, dict):
        raise ValueError("its pickle does not hold a dictionary")
    return [_numbers(content[name], limits.PICKLED_NUMBERS.most, _DEEPEST) for name in names]


def _numbers(value: Any, most: int, depth: int) -> np.ndarray:
    """Return an array of at most so many numbers. A small pickle can repeat a list without end."""
    if isinstance(value, _Array | _Scalar | _Buffer):
        value = value.content()
    if isinstance(value, _Items):
        items = _numbers(value.items, most, depth)
        return items.reshape(*value.shape, *items.shape[1:])
    if isinstance(value, list | tuple) and depth and len(value) <= most:
        return np.array([_numbers(item, most // len(value), depth - 1) for item in value])
    if isinstance(value, int | float | np.ndarray) and np.size(value) <= most:
        return np.asarray(value, float)
    raise ValueError(f"its pickle must hold rows of up to {limits.PICKLED_NUMBERS.most:,} numbers")
