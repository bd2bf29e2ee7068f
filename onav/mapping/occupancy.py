"""The occupancy map: the obstacles and the explored ground that depth frames have shown."""

import math
from collections.abc import Sequence
from operator import le

import numpy as np

from onav.mapping import evidence, terrain
from onav.mapping.evidence import BLANK_FLAT_VOXEL, BLANK_VOXEL, layers_underfoot
from onav.mapping.grid import Grid, Place, Point, cell_of, filled_with, grown_to_hold, inner_box
from onav.mapping.search import STAIRS, STOREY, UNDERFOOT, Gait, Search, empty_queue

_BORDER = 8
"""A map that does not grow keeps so many cells around the points that it holds."""
_ONE_STOREY = np.array([STOREY])


class OccupancyMap:
    """A grid of the voxels that `evidence` describes, and the memory for searching it."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self._queue = empty_queue(grid.voxels.shape)
        self._lowest, self._highest = inner_box(grid)

    @classmethod
    def growing(cls, is_flat: bool = False) -> "OccupancyMap":
        """Return a map for a house of any size. Call `make_room` before each write.

        A flat one is searched about three times as fast, with a `Gait` that has no climb.
        """
        return cls(Grid(filled_with(BLANK_VOXEL, (1, 1, 1)), is_flat=is_flat))

    @classmethod
    def flat(cls, cells: int) -> "OccupancyMap":
        """Return a square of one layer around the start. Its `Gait` has no climb."""
        voxels = filled_with(BLANK_FLAT_VOXEL, (cells, cells, 1))
        return cls(Grid(voxels, origin=(cells // 2, cells // 2, 0), border=_BORDER, is_flat=True))

    def make_room(self, lower: Place, upper: Place) -> None:
        """Grow, if need be, to hold the box between two corners."""
        if all(map(le, self._lowest, lower)) and all(map(le, upper, self._highest)):
            return
        grown = grown_to_hold(self.grid, lower, upper, BLANK_VOXEL)
        if grown is not self.grid:
            self.grid = grown
            self._queue = empty_queue(grown.voxels.shape)
            self._lowest, self._highest = inner_box(grown)

    def add_sight(self, here: Place, points: np.ndarray, depth: np.ndarray) -> None:
        """Mark the floor as seen as far as the middle row of a level frame shows it to be free."""
        middle = len(points) // 2 - 1
        evidence.add_sight(self.grid, here, points[middle], depth[middle])

    def forget_sight(self) -> None:
        """Take every place to be unseen again. Obstacles stay."""
        self.grid.voxels["seen"] = False

    def around(self, place: Place, cells: int) -> np.ndarray:
        """Return a view of the voxels within so many cells of a place, on its floor."""
        row, column = cell_of(self.grid, place[0], place[1])
        rows = slice(row - cells, row + cells + 1)
        columns = slice(column - cells, column + cells + 1)
        return self.grid.voxels[rows, columns, self._layers_at(place[2])]

    def is_clear(self, here: Place, there: Point, gait: Gait) -> bool:
        """Return True if a straight walk keeps the gait's margin, or at least loses no room."""
        return not math.isnan(terrain.walk(self.grid, here, there, gait.climb, gait.margin))

    def search(
        self, here: Place, gait: Gait, storeys: Sequence[float] = (0.0,), is_wary: bool = False
    ) -> Search:
        """Return a search that is yet to `begin`. `storeys` are the heights of the known floors."""
        if self.grid.is_flat:
            return Search(self.grid, self._queue, here, gait, _ONE_STOREY, is_wary)
        layer_kinds = np.full(self.grid.voxels.shape[2], STAIRS)
        layer_kinds[self._layers_at(here[2])] = UNDERFOOT
        for height in storeys:
            layer_kinds[self._layers_at(height)] = STOREY
        return Search(self.grid, self._queue, here, gait, layer_kinds, is_wary)

    def _layers_at(self, feet: float) -> slice:
        first, last = layers_underfoot(self.grid, feet)
        return slice(first, last + 1)
