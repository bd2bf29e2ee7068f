"""Where the goal seems to be, from everything that a segmenter has said in an episode.

Each voxel averages the goal's probability over the views of it, so a closer look can take back a
guess from afar.
"""

import math
from typing import NamedTuple

import numpy as np

from onav.mapping.grid import CELL, Grid, Point, cell_of
from onav.spec.protocol import Camera
from onav.support.compiling import allocating, inlined

_LAYER = 0.25
_LAYERS = 10
_LOWEST = -0.3
_MOST_VOXELS = 2**18
_MOST_SIGHTINGS = 8
_MOST_TARGETS = 24
_FAINTEST = 0.08
_DOUBT = 0.25
"""This share of a view counts against every voxel, so that one glimpse is no certainty."""
_SPREAD = 0.8
"""Voxels within so many metres of the likeliest one belong to the same sighting."""
_NEAR_RANGES = (0.7, 0.85, 1.0, 1.5, math.inf)
IN_VIEW = len(_NEAR_RANGES)

_TALLY = np.dtype(
    [
        ("views", np.float32),
        ("evidence", np.float32),  # The sum over the views of the goal's probability.
        ("target", np.float32, 4),  # The forward and right of the voxel, and then of the eye.
        ("range", np.float32),  # The target is from the nearest view, which was this far away.
    ]
)


class _Tallies(NamedTuple):
    """A tally for each voxel that was in view. Few of a house's voxels ever are."""

    numbers: Grid
    """Each voxel holds the number of its tally. Tally 0 stands for none."""
    records: np.ndarray
    marked: np.ndarray
    """These are the numbers of the tallies that have any evidence."""
    counts: np.ndarray
    """It says how many of `records`, and how many of `marked`, are in use."""


class Sighting(NamedTuple):
    """A group of voxels that may be the goal."""

    strength: float
    """It is about 1 for a whole piece of furniture that is plainly the goal."""
    targets: np.ndarray
    """Each of these rows [N, 4] is a point of it, and the nearest point that this was seen from."""


class Sightings:
    """One episode's evidence for the goal, over the cells of a map."""

    def __init__(self, grid: Grid, camera: Camera) -> None:
        block_angle = 2 / camera.focal_length  # A segmenter's block is 2 pixels wide.
        self._optics = (block_angle, camera.min_depth, camera.max_depth)
        rows, columns, _ = grid.voxels.shape
        self._tallies = _Tallies(
            numbers=grid._replace(voxels=np.zeros((rows, columns, _LAYERS), np.int32)),
            records=np.zeros(_MOST_VOXELS, _TALLY),
            marked=np.empty(_MOST_VOXELS, np.int32),
            counts=np.array([1, 0]),
        )

    def add(
        self, points: np.ndarray, depth: np.ndarray, marks: np.ndarray, goal: int, eye: Point
    ) -> np.ndarray:
        """Add a segmenter's `marks`. Return how much of the goal they show within each range."""
        return _add(self._tallies, points, depth, marks, goal, eye, self._optics)

    def likeliest(self) -> list[Sighting]:
        """Group the voxels that may be the goal, beginning with the likeliest."""
        return [Sighting(*each) for each in _group(self._tallies)]


@allocating
def _add(
    tallies: _Tallies,
    points: np.ndarray,
    depth: np.ndarray,
    marks: np.ndarray,
    goal: int,
    eye: Point,
    optics: tuple[float, float, float],
) -> np.ndarray:
    block_angle, nearest, farthest = optics
    in_view = np.zeros(IN_VIEW)
    for i, j in np.ndindex(marks.shape[:2]):
        row, column = _nearest_pixel(depth, i, j)
        if depth[row, column] >= 1:
            continue
        forward = points[row, column, 0]
        right = points[row, column, 1]
        number = _tally_at(tallies, forward, right, points[row, column, 2])
        tally = tallies.records[number]
        # Near blocks are small, and many of them make one view of a voxel.
        side = block_angle * (nearest + depth[row, column] * (farthest - nearest))
        share = min(1.0, side / CELL) * min(1.0, side / _LAYER)
        tally.views += share
        chance = _chance_of(goal, marks, i, j)
        if chance < _FAINTEST / 2 or number == 0:
            continue
        metres = math.hypot(forward - eye[0], right - eye[1])
        for band in range(IN_VIEW):
            if metres < _NEAR_RANGES[band]:
                in_view[band] += chance**2
        if tally.evidence == 0:
            tally.range = np.inf
            tallies.marked[tallies.counts[1]] = number
            tallies.counts[1] += 1
        tally.evidence += share * chance
        if metres < tally.range:
            tally.range = metres
            for part, value in enumerate((forward, right, eye[0], eye[1])):
                tally.target[part] = value
    return in_view


@inlined
def _nearest_pixel(depth: np.ndarray, i: int, j: int) -> tuple[int, int]:
    """Return the row and the column of the nearest of a block's four pixels."""
    nearest = (2 * i, 2 * j)
    for down, across in ((0, 1), (1, 0), (1, 1)):
        pixel = (2 * i + down, 2 * j + across)
        if depth[pixel] < depth[nearest]:
            nearest = pixel
    return nearest


@inlined
def _chance_of(goal: int, marks: np.ndarray, i: int, j: int) -> float:
    """Return the goal's probability in a block, which lists classes and then their chances."""
    guesses = marks.shape[2] // 2
    chance = 0.0
    for guess in range(guesses):
        if marks[i, j, guess] == goal:
            chance += marks[i, j, guesses + guess] / 255
    return chance


@inlined
def _tally_at(tallies: _Tallies, forward: float, right: float, height: float) -> int:
    """Return the number of a place's tally, and begin one if it has none and any is free."""
    numbers = tallies.numbers.voxels
    row, column = cell_of(tallies.numbers, forward, right)
    layer = min(_LAYERS - 1, max(0, int((height - _LOWEST) / _LAYER)))
    if numbers[row, column, layer] == 0 and tallies.counts[0] < _MOST_VOXELS:
        numbers[row, column, layer] = tallies.counts[0]
        tallies.counts[0] += 1
    return int(numbers[row, column, layer])


@allocating
def _group(tallies: _Tallies) -> list[tuple[float, np.ndarray]]:
    beliefs = np.empty(tallies.counts[1], np.float32)
    targets = np.empty((len(beliefs), 4), np.float32)
    likely = 0
    for number in tallies.marked[: len(beliefs)]:
        tally = tallies.records[number]
        belief = tally.evidence / (tally.views + np.float32(_DOUBT))
        if belief > np.float32(_FAINTEST):
            beliefs[likely] = belief
            for part in range(4):
                targets[likely, part] = tally.target[part]
            likely += 1
    sightings = []
    for _ in range(_MOST_SIGHTINGS):
        if not beliefs[:likely].any():
            break
        sightings.append(_take_likeliest(targets, beliefs[:likely]))
    return sightings


@allocating
def _take_likeliest(targets: np.ndarray, beliefs: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the sighting around the likeliest voxel, and set its voxels' beliefs to 0."""
    seed = beliefs.argmax()
    peak = beliefs[seed]
    squares = 0.0
    cubes = 0.0
    strong = []
    for number in range(len(beliefs)):
        ahead = targets[number, 0] - targets[seed, 0]
        aside = targets[number, 1] - targets[seed, 1]
        if ahead * ahead + aside * aside < _SPREAD * _SPREAD:
            squares += beliefs[number] ** 2
            cubes += beliefs[number] ** 3
            if beliefs[number] > 0.7 * peak:
                strong.append(number)
            beliefs[number] = 0
    confidence = cubes / (squares + 0.3)
    extent = math.log1p(squares) / 3
    chosen = np.empty((min(len(strong), _MOST_TARGETS), 4))
    for row, part in np.ndindex(chosen.shape):
        chosen[row, part] = targets[strong[row * len(strong) // len(chosen)], part]
    return math.sqrt(confidence * extent), chosen
