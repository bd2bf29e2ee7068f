"""Decorators that compile a function with Numba, and keep the machine code for later processes."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.extending import register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def allocating(function: Function) -> Function:
    """Compile a function that makes new arrays or lists."""
    return _compile(function, counts_references=True)


def compiled(function: Function) -> Function:
    """Compile a function that makes no array. Counting references would take much of its time."""
    return _compile(function, counts_references=False)


def inlined(function: Function) -> Function:
    """Compile a function that makes no array into its callers. Python runs it uncompiled."""
    register_jitable(forceinline=True, error_model="numpy", _nrt=False)(function)
    return function


def _compile(function: Function, counts_references: bool) -> Function:
    # Numba gives a function its caller's options unless it has its own, so each is stated.
    options: dict[str, Any] = {
        "cache": True,
        "nogil": True,
        "error_model": "numpy",
        "forceinline": False,
        "no_cfunc_wrapper": True,
        "_nrt": counts_references,
    }
    return cast(Function, numba.njit(function, **options))
