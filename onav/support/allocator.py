"""Keeping freed memory for the next training step."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_FROM_HEAP = 32 << 20  # glibc's limit, to which it also raises the threshold by itself.


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """glibc would hand each step's activations back, and fault every page in again for the next."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, _LARGEST_FROM_HEAP)
    libc.mallopt(_M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(_M_TRIM_THRESHOLD, 2 * _LARGEST_FROM_HEAP)
        libc.malloc_trim(0)
