"""Calling one transform on a demonstration or on a step, and checking what it returns."""

from collections.abc import Mapping
from functools import partial
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from onav.data.transforms import Transform
from onav.formats.deferred import Deferred
from onav.spec.streams import Arrays, Stream, as_stream
from onav.support.errors import OnavError


def name_of(transform: Transform) -> str:
    """Return a transform's name as the subject of a message."""
    return f"The transform {type(transform).__name__}"


def changed_by(transform: Transform) -> set[str]:
    """Return the streams that it may change. One that has `writes` changes nothing else."""
    return set(transform.writes or transform.reads)


def apply_to_demonstration(
    transform: Transform, arrays: Arrays, random: np.random.Generator
) -> Arrays:
    """Return all arrays after a transform. Compressed frames stay unread if they can."""
    given = {name: arrays[name] for name in transform.reads or arrays}
    if any(isinstance(array, Deferred) for array in given.values()):
        if transform.reads_lazily:
            return arrays | cast(Arrays, transform.apply(given, random))
        if transform.reads and not transform.remembers:
            return arrays | _apply_to_windows(transform, given, int(random.integers(1 << 62)))
    read = {name: np.asarray(array) for name, array in given.items()}
    arrays = arrays | read
    return arrays | checked_results(transform, transform.apply(read, random), arrays)


def _apply_to_windows(transform: Transform, given: Arrays, seed: int) -> Arrays:
    """Return streams that run the transform on each window as it is read, with the same draws."""

    def fill(name: str, first: int, out: np.ndarray) -> None:
        window = slice(first, first + len(out))
        read = {each: np.asarray(array[window]) for each, array in given.items()}
        results = transform.apply(dict(read), np.random.default_rng(seed))
        out[...] = (read | checked_results(transform, results, read))[name]

    streams = transform.writes or {name: _stream_of(array) for name, array in given.items()}
    return {
        name: Deferred.of(partial(fill, name), _steps_in(given), stream, is_divisible=False)
        for name, stream in streams.items()
    }


def checked_results(
    transform: Transform, results: Mapping[str, ArrayLike], before: Arrays
) -> Arrays:
    """Return a transform's results in the types of their streams, or refuse them."""
    owner = name_of(transform)
    missing = transform.writes.keys() - results.keys()
    if missing:
        raise OnavError(f"{owner} did not return {min(missing)}, which it `writes`.")
    steps = (_steps_in(before),)
    checked = {}
    for name, values in results.items():
        if name in transform.writes:
            stream = transform.writes[name]
        elif name in (transform.reads or before) and not transform.writes:
            stream = _stream_of(before[name])
        else:
            raise OnavError(f"{owner} returned {name}, which it must declare in `writes`.")
        # A missing pose is NaN, and so is whatever is made of it.
        checked[name] = as_stream(values, stream, steps, f"{owner}: {name}", allow_nan=True)
    return checked


def _steps_in(arrays: Arrays) -> int:
    return len(next(iter(arrays.values())))


def _stream_of(array: np.ndarray) -> Stream:
    return Stream(array.dtype.name, array.shape[1:])  # type: ignore[arg-type]
