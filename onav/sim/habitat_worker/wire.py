"""Messages between onav and the worker: JSON, then arrays as plain buffers.

Pickles would not do, since NumPy's differ between the two sides' versions.
"""

from __future__ import annotations

import json
import struct
from io import BufferedIOBase
from typing import Any

import numpy as np

_LENGTH = struct.Struct("<I")


def send(stream: BufferedIOBase, message: dict[str, Any]) -> None:
    arrays = {name: item for name, item in message.items() if isinstance(item, np.ndarray)}
    plain = {name: item for name, item in message.items() if name not in arrays}
    layout = [(name, array.dtype.str, array.shape) for name, array in arrays.items()]
    header = json.dumps([plain, layout]).encode()
    stream.write(_LENGTH.pack(len(header)) + header)
    for array in arrays.values():
        stream.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    stream.flush()


def receive(stream: BufferedIOBase) -> dict[str, Any]:
    """Return the next message. Raise EOFError when the other side has gone."""
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    message, layout = json.loads(_read(stream, length))
    for name, dtype, shape in layout:
        size = np.dtype(dtype).itemsize * int(np.prod(shape))
        message[name] = np.frombuffer(_read(stream, size), dtype).reshape(shape)
    return dict(message)


def _read(stream: BufferedIOBase, size: int) -> bytearray:
    data = bytearray(size)
    if stream.readinto(data) < size:
        raise EOFError
    return data
