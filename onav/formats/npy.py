"""Arrays as .npy files, which several threads can read at once, without a copy or a pickle.

NumPy's own reader will not do. It reads a header with Python's parser, which in some versions of
3.11 and 3.12 raises SystemError now and then when two threads use it (CPython's gh-106905).
"""

import io
import math
import re

import numpy as np

_HEADER = re.compile(
    rb"\x93NUMPY\x01\x00..\{'descr': '(?P<dtype>[<>|](?:[ui][1248]|f(?:[248]|16)))', "
    rb"'fortran_order': False, 'shape': \((?P<shape>[\d, ]*)\), \} *\n",
    re.DOTALL,
)


def as_npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(array), allow_pickle=False)
    return buffer.getvalue()


def view_npy(data: bytes, start: int = 0) -> np.ndarray:
    """Return a read-only view of the array whose file begins at `start`."""
    header = _HEADER.match(data, start)
    if not header:
        raise ValueError("a member is not a plain array of numbers")
    shape = [int(size) for size in header["shape"].replace(b",", b" ").split()]
    if math.prod(shape) > len(data):
        raise ValueError(f"a member is too short for its shape {shape}")
    values = np.frombuffer(data, header["dtype"].decode(), math.prod(shape), header.end())
    return values.reshape(shape)
