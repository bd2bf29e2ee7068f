"""nDTW, the normalised dynamic time warping between two paths (Ilharco et al., 2019)."""

import math
from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from onav.tasks.file_schema import Position

_Pair = tuple[int, int]
"""A pair holds the index of a point on each path."""
_START = (-1, -1)
_MARGIN = 1
"""FastDTW searches so many pairs around a coarser alignment. VLN-CE keeps this default."""


def ndtw(
    path: Sequence[Position], reference: Sequence[Position], radius: float, fast: bool = False
) -> float:
    """Return the nDTW of the cheapest alignment, or with `fast` of the one that FastDTW finds."""
    cost, _ = _align(np.array(path, float), np.array(reference, float), fast)
    return math.exp(-cost / (len(reference) * radius))


def _align(first: np.ndarray, second: np.ndarray, fast: bool) -> tuple[float, list[_Pair]]:
    """Return an alignment's cost and its pairs. FastDTW refines that of paths half as long."""
    allowed = np.ones((len(first), len(second)), bool)
    if fast and min(allowed.shape) >= _MARGIN + 2:
        _, coarse = _align(_halved(first), _halved(second), fast)
        allowed.fill(False)
        for row, column in coarse:
            allowed[_around(row), _around(column)] = True
    return _cheapest(cdist(first, second), allowed)


def _halved(points: np.ndarray) -> np.ndarray:
    """Return the middle of each two points. An odd last one is dropped."""
    return np.asarray((points[:-1:2] + points[1::2]) / 2)


def _around(coarse: int) -> slice:
    """Return the points that a point of the halved path and its neighbours stand for."""
    return slice(max(0, 2 * (coarse - _MARGIN)), 2 * (coarse + _MARGIN + 1))


def _cheapest(gaps: np.ndarray, allowed: np.ndarray) -> tuple[float, list[_Pair]]:
    """Return the cost and the pairs of the cheapest alignment that has only allowed pairs."""
    costs = {_START: 0.0}
    came_from = {}
    cells = zip(np.argwhere(allowed).tolist(), gaps[allowed].tolist(), strict=True)
    for (row, column), gap in cells:
        earlier = ((row - 1, column), (row, column - 1), (row - 1, column - 1))
        totals = [costs.get(pair, math.inf) + gap for pair in earlier]
        costs[row, column] = min(totals)
        came_from[row, column] = earlier[totals.index(min(totals))]

    pairs = [(gaps.shape[0] - 1, gaps.shape[1] - 1)]
    while came_from[pairs[-1]] != _START:
        pairs.append(came_from[pairs[-1]])
    return costs[pairs[0]], pairs
