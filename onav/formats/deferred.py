"""Large streams stay unread until the collator asks for the steps of a window."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from onav.spec.streams import Stream

Fill = Callable[[int, np.ndarray], None]
"""A function that writes the steps from a given one on into an array [n, ...]."""

_STEPS_AT_ONCE = 32


@dataclass(frozen=True)
class Deferred:
    """Stands for an array [T, ...]. Slicing costs nothing, and `np.asarray` reads it."""

    fill: Fill
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    first: int = 0
    is_divisible: bool = True
    """This is True if pieces that are read apart equal the whole."""

    @classmethod
    def of(cls, fill: Fill, steps: int, stream: Stream, is_divisible: bool = True) -> Any:
        return cls(fill, (steps, *stream.shape), np.dtype(stream.dtype), 0, is_divisible)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, span: slice) -> "Deferred":
        start, stop, _ = span.indices(len(self))
        return replace(self, shape=(stop - start, *self.shape[1:]), first=self.first + start)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        out = np.empty(self.shape, self.dtype)
        self.fill(self.first, out)
        return out

    def pieces(self, out: np.ndarray) -> Iterator[Callable[[], None]]:
        """Yield calls that write it into `out`. They may run at the same time."""
        size = _STEPS_AT_ONCE if self.is_divisible else len(self)
        for start in range(0, len(self), size):
            yield partial(self.fill, self.first + start, out[start : start + size])


def mapped(
    array: Any, change: Callable[[np.ndarray, int], np.ndarray], into: Stream | None = None
) -> Any:
    """Return `change(steps, number of the first)` of a stream, and defer it if the stream is.

    Each step of the result may depend on that step alone. `into` is for another shape or type.
    """
    if not isinstance(array, Deferred):
        return change(array, 0)

    def fill(first: int, out: np.ndarray) -> None:
        out[...] = change(np.asarray(array[first : first + len(out)]), first)

    if into is None:
        return replace(array, fill=fill, first=0)
    return Deferred.of(fill, len(array), into, array.is_divisible)


def at_steps(array: Any, steps: np.ndarray) -> Any:
    """Return `array[steps]`, and defer it if the array is. The steps must never go back."""
    if not isinstance(array, Deferred):
        if array.strides[0] == 0:
            return np.broadcast_to(array[0], (len(steps), *array.shape[1:]))
        return array[steps]

    def fill(first: int, out: np.ndarray) -> None:
        wanted = steps[first : first + len(out)]
        if not array.is_divisible:
            out[...] = np.asarray(array[wanted[0] : wanted[-1] + 1])[wanted - wanted[0]]
            return
        distinct = np.unique(wanted)
        for run in np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1):
            is_in_run = np.isin(wanted, run)
            out[is_in_run] = np.asarray(array[run[0] : run[-1] + 1])[wanted[is_in_run] - run[0]]

    return replace(array, fill=fill, shape=(len(steps), *array.shape[1:]), first=0)
