"""Importing large libraries without the garbage collector's help.

torch and Lightning make many objects that live until the end. Python would search them for cycles
again and again, as they appear and at exit, which takes about as long as the imports themselves.
"""

import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_owns_process = False


def own_the_process() -> None:
    """Mark this as one of onav's own programs. In a caller's, the collector is left alone."""
    global _owns_process
    _owns_process = True


@contextmanager
def importing_libraries() -> Iterator[None]:
    """Pause the collector. If the block imports anything, what is then alive is never searched."""
    if not (_owns_process and gc.isenabled()):
        yield
        return
    gc.collect()  # Otherwise earlier garbage would be kept too.
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()


def imported_on_first_use(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which finds each name in its module below `onav`."""

    def find(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = f"onav.{homes[name]}"
        if home not in sys.modules:
            with importing_libraries():
                importlib.import_module(home)
        return getattr(importlib.import_module(home), name)

    return find
