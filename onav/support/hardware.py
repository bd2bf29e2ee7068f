"""What this process may use, found without importing torch."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from onav.support.errors import OnavError

_NO_DEVICE = 100
_DRIVER_FAULTS = {
    34: "The libcuda.so.1 that was found is the toolkit's stub, so mend LD_LIBRARY_PATH",
    802: "The node is not ready, as when its fabric manager is not running",
    803: "Its library and its kernel module are of different versions, as before a reboot",
    804: "A compatibility library was found that this GPU does not support",
    999: "The module nvidia-uvm may not be loaded, or a GPU needs a reset",
}
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_FROM_HEAP = 32 << 20
"""This is glibc's limit, to which it also raises the threshold by itself."""


def usable_cores() -> int:
    """Count this process's cores. Not every cluster binds a task to those that Slurm gave it."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return min(cores, int(os.environ.get("SLURM_CPUS_PER_TASK", cores)))


@cache
def visible_gpus() -> int:
    """Count the GPUs by asking the driver. Refuse a broken one, or the CPU would take over."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return 0
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    count = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    if status == _NO_DEVICE:
        return 0
    if status:
        cause = _DRIVER_FAULTS.get(status, "See what nvidia-smi says")
        raise OnavError(
            f"NVIDIA's driver does not start on {platform.node()} (CUDA error {status}). {cause}. "
            "Use another node, or set CUDA_VISIBLE_DEVICES= to work on the CPU."
        )
    return count.value


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """Stop glibc from handing back each step's activations, only to fault them in for the next."""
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
