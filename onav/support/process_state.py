"""What every public function does: it shows progress, and leaves the process as it was."""

import functools
import logging
import os
import random
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

from onav.support.errors import showing_progress

P = ParamSpec("P")
R = TypeVar("R")


def public_function(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function show its progress as a command does, and leave the process as it was.

    That covers the random generators, warning filters, log levels, environment variables,
    `sys.path` and torch's number of threads.
    """

    @functools.wraps(function)
    def restoring(*arguments: P.args, **options: P.kwargs) -> R:
        with (
            warnings.catch_warnings(),
            _settings_restored(),
            _generators_restored(),
            _torch_restored(),
            showing_progress(),
        ):
            return function(*arguments, **options)

    return restoring


@contextmanager
def _settings_restored() -> Iterator[None]:
    path = list(sys.path)
    variables = dict(os.environ)
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    levels = {each: each.level for each in loggers if isinstance(each, logging.Logger)}
    try:
        yield
    finally:
        sys.path[:] = path
        for name in os.environ.keys() - variables.keys():
            del os.environ[name]
        os.environ.update({k: v for k, v in variables.items() if os.environ.get(k) != v})
        for logger, level in levels.items():
            if logger.level != level:
                logger.setLevel(level)


@contextmanager
def _generators_restored() -> Iterator[None]:
    import numpy as np

    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)


@contextmanager
def _torch_restored() -> Iterator[None]:
    """Restore torch's state without importing torch, which many commands do not need."""
    torch = sys.modules.get("torch")
    if torch is None:
        try:
            yield
        finally:
            if sys.modules.get("torch"):
                sys.modules["torch"].seed()  # A fresh import would be unseeded too.
        return
    seed = torch.initial_seed()
    state = torch.get_rng_state()
    threads = torch.get_num_threads()
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    try:
        yield
    finally:
        torch.manual_seed(seed)  # This also seeds GPUs that the caller has not used yet.
        torch.set_rng_state(state)
        torch.cuda.set_rng_state_all(on_gpus)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
