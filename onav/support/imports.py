"""Importing large libraries without the garbage collector's help.

torch and Lightning make many objects that live until the end. Python would search them for cycles
again and again, as they appear and at exit, which takes about as long as the imports themselves.
"""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_owns_process = False


def own_the_process() -> None:
    """For onav's own programs. In a caller's process, the collector is left alone."""
    global _owns_process
    _owns_process = True


@contextmanager
def importing_libraries() -> Iterator[None]:
    """If the block imports anything, what is alive after it is never searched for cycles again."""
    if not (_owns_process and gc.isenabled()):
        yield
        return
    gc.collect()  # Or earlier garbage would be kept too.
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()
