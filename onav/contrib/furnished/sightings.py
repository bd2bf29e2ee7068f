"""Where the goal seems to be, from everything that a segmenter has said in an episode.

Each voxel averages the goal's probability over the views of it, so a closer look can take back a
guess from afar.
"""

import math

import numba
import numpy as np

from onav.mapping.grid import CELL, SIZE, Point, cell_of

_LAYER, _LAYERS, _LOWEST = 0.25, 10, -0.3
_MOST_VOXELS, _MOST_SIGHTINGS, _MOST_TARGETS = 1 << 18, 8, 24
_FAINTEST = 0.08
_DOUBT = 0.25
"""Of a view, which counts against every voxel, so that one glimpse is no certainty."""
_SPREAD = 0.8
"""Metres from the likeliest voxel within which others belong to the same sighting."""
_VIEWS, _EVIDENCE, _FORWARD, _RIGHT, _EYE_FORWARD, _EYE_RIGHT, _EYE_RANGE = range(7)
_NEAR_RANGES = (0.7, 0.85, 1.0, 1.5, math.inf)
IN_VIEW = len(_NEAR_RANGES)


class Sightings:
    def __init__(self, block_angle: float, depth_range: tuple[float, float]) -> None:
        """`block_angle` is the width of a segmenter's block, in radians."""
        self._optics = (block_angle, *depth_range)
        self._rows = np.zeros((SIZE, SIZE, _LAYERS), np.int32)
        self._voxels = np.zeros((_MOST_VOXELS, 7), np.float32)
        self._marked = np.empty(_MOST_VOXELS, np.int32)
        self._counts = np.array([1, 0])  # Of voxels, whose row 0 means none, and of marked ones.

    def add(
        self, points: np.ndarray, depth: np.ndarray, marks: np.ndarray, goal: int, eye: Point
    ) -> np.ndarray:
        """`marks` are the segmenter's. Returns how much of the goal they show at each range."""
        memory = (self._rows, self._voxels, self._marked, self._counts)
        _add(*memory, points, depth, marks, goal, eye, self._optics, in_view := np.zeros(IN_VIEW))
        return in_view

    def likeliest(self) -> tuple[np.ndarray, np.ndarray]:
        """The strengths [K] of K sightings, and their targets.

        A strength is about 1 for a whole piece that is plainly the goal. Targets
        [K, _MOST_TARGETS, 4] are places, each with the nearest that it was seen from. A sighting
        with fewer repeats them.
        """
        marked = self._marked[: self._counts[1]]
        beliefs = self._voxels[marked, _EVIDENCE] / (self._voxels[marked, _VIEWS] + _DOUBT)
        strengths = np.empty(_MOST_SIGHTINGS)
        targets, kept = np.empty((_MOST_SIGHTINGS, _MOST_TARGETS, 4)), beliefs > _FAINTEST
        found = _cluster(self._voxels, marked[kept], beliefs[kept], strengths, targets)
        return strengths[:found], targets[:found]


@numba.njit(cache=True, nogil=True)
def _add(
    rows: np.ndarray,
    voxels: np.ndarray,
    marked: np.ndarray,
    counts: np.ndarray,
    points: np.ndarray,
    depth: np.ndarray,
    marks: np.ndarray,
    goal: int,
    eye: Point,
    optics: tuple[float, float, float],
    in_view: np.ndarray,
) -> None:
    block_angle, nearest, farthest = optics
    guesses = marks.shape[2] // 2
    for i, j in np.ndindex(marks.shape[:2]):
        row, column = 2 * i, 2 * j
        for down, across in ((0, 1), (1, 0), (1, 1)):
            if depth[2 * i + down, 2 * j + across] < depth[row, column]:
                row, column = 2 * i + down, 2 * j + across
        if depth[row, column] >= 1:
            continue
        chance = 0.0
        for guess in range(guesses):
            chance += (marks[i, j, guess] == goal) * marks[i, j, guesses + guess] / 255
        forward, right, height = (
            points[row, column, 0],
            points[row, column, 1],
            points[row, column, 2],
        )
        layer = min(_LAYERS - 1, max(0, int((height - _LOWEST) / _LAYER)))
        place = (cell_of(forward), cell_of(right), layer)
        if rows[place] == 0 and counts[0] < len(voxels):
            rows[place] = counts[0]
            counts[0] += 1
        # Near blocks are small, and many of them make one view of a voxel.
        side = block_angle * (nearest + depth[row, column] * (farthest - nearest))
        share, at = min(1.0, side / CELL) * min(1.0, side / _LAYER), rows[place]
        voxels[at, _VIEWS] += share
        if chance < _FAINTEST / 2 or at == 0:
            continue
        metres = math.hypot(forward - eye[0], right - eye[1])
        for band in range(IN_VIEW):
            in_view[band] += chance**2 * (metres < _NEAR_RANGES[band])
        if voxels[at, _EVIDENCE] == 0:
            marked[counts[1]], voxels[at, _EYE_RANGE] = at, np.inf
            counts[1] += 1
        voxels[at, _EVIDENCE] += share * chance
        if metres < voxels[at, _EYE_RANGE]:
            voxels[at, _FORWARD], voxels[at, _RIGHT] = forward, right
            voxels[at, _EYE_FORWARD], voxels[at, _EYE_RIGHT] = eye
            voxels[at, _EYE_RANGE] = metres


@numba.njit(cache=True, nogil=True)
def _cluster(
    voxels: np.ndarray,
    marked: np.ndarray,
    beliefs: np.ndarray,
    strengths: np.ndarray,
    targets: np.ndarray,
) -> int:
    """Fills `strengths` and `targets`, and returns how many sightings there are."""
    strong = marked.copy()
    for found in range(_MOST_SIGHTINGS):
        seed, peak, squares, cubes, count = 0, 0.0, 0.0, 0.0, 0
        for n, at in enumerate(marked):
            if beliefs[n] > peak:
                seed, peak = at, beliefs[n]
        if peak == 0:
            return found
        for n, at in enumerate(marked):
            ahead = voxels[at, _FORWARD] - voxels[seed, _FORWARD]
            aside = voxels[at, _RIGHT] - voxels[seed, _RIGHT]
            if ahead * ahead + aside * aside < _SPREAD * _SPREAD:
                squares, cubes = squares + beliefs[n] ** 2, cubes + beliefs[n] ** 3
                strong[count] = at
                count += beliefs[n] > 0.7 * peak
                beliefs[n] = 0
        confidence, extent = cubes / (squares + 0.3), math.log1p(squares) / 3
        strengths[found] = math.sqrt(confidence * extent)
        for n in range(_MOST_TARGETS):
            for part in range(4):
                targets[found, n, part] = voxels[
                    strong[n * count // _MOST_TARGETS], _FORWARD + part
                ]
    return _MOST_SIGHTINGS
