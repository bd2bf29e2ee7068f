"""Whether code that came with a folder may run."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_is_trusting = ContextVar("is_trusting", default=False)


def is_trusting() -> bool:
    """Return True inside a call that was given `trust_code=True`."""
    return _is_trusting.get()


def honours_trust_code(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function's `trust_code` hold for everything that it opens."""

    @functools.wraps(function)
    def honouring(*arguments: P.args, **options: P.kwargs) -> R:
        token = _is_trusting.set(is_trusting() or bool(options.get("trust_code")))
        try:
            return function(*arguments, **options)
        finally:
            _is_trusting.reset(token)

    return honouring
