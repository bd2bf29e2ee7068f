"""Whether code that came with a folder may run. `stored_code` says which code that is."""

import functools
import os
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")

_VARIABLE = "_ONAV_INSIDE_A_TRUSTING_CALL"
"""The choice lives in the environment, so that a call's threads, workers and ranks all share it."""

ONLY_IF_TRUSTED = "That needs --trust_code, which is for code that you have read and trust."
"""Every refusal ends with this sentence, and offers nothing else."""


def is_trusting() -> bool:
    """Return True inside a call that was given `trust_code=True`, and in its child processes."""
    return _VARIABLE in os.environ


def honours_trust_code(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function's `trust_code` hold for everything that it opens."""

    @functools.wraps(function)
    def honouring(*arguments: P.args, **options: P.kwargs) -> R:
        if is_trusting() or not options.get("trust_code"):
            return function(*arguments, **options)
        os.environ[_VARIABLE] = "1"
        try:
            return function(*arguments, **options)
        finally:
            os.environ.pop(_VARIABLE, None)

    return honouring
