"""One model, as a library or a table lists it."""

import math
from pathlib import Path
from typing import NamedTuple

UPRIGHT = (1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0)


class Entry(NamedTuple):
    """A model's file and what is known of it. All the fields but the first are in a fingerprint.

    Attributes:
        source: The library, or the folder that the table is in.
        file: The model's path inside `source`.
        rotation: A matrix by rows, after which Y is up and the front faces +z.
        size: The width, height and depth in metres to which the model is stretched.
        height: The height to which it is scaled evenly. With neither, the file is in metres.
        splits: The splits that the user wants it in.
        problem: The reason why it cannot be used, if its listing shows one.
    """

    source: Path
    file: str
    name: str
    category: str
    creator: str
    license: str
    rotation: tuple[float, ...] = UPRIGHT
    size: tuple[float, float, float] | None = None
    height: float | None = None
    splits: tuple[str, ...] = ()
    problem: str | None = None

    @property
    def is_from_table(self) -> bool:
        """Return True for a model of the user's own. A library gives every model a size."""
        return self.size is None


def as_length(number: float) -> float:
    """Return `number`, or raise ValueError unless it is positive and finite."""
    if not 0 < number < math.inf:
        raise ValueError(number)
    return number
