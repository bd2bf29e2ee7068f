"""One model, as a library or a table lists it."""

import math
from pathlib import Path
from typing import NamedTuple

UPRIGHT = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class Entry(NamedTuple):
    source: Path
    """A library, or the folder that the table is in."""
    file: str
    """Inside that."""
    name: str
    category: str
    creator: str
    license: str
    rotation: tuple[float, ...] = UPRIGHT
    """A matrix by rows, after which Y is up and the front faces +z."""
    size: tuple[float, float, float] | None = None
    """Width, height and depth in metres, to which it is stretched."""
    height: float | None = None
    """Or else it is scaled evenly to this. With neither, the file is in metres."""
    splits: tuple[str, ...] = ()
    """Those that the user wants it in."""
    problem: str | None = None


def as_length(number: float) -> float:
    if not 0 < number < math.inf:
        raise ValueError(number)
    return number
