"""Telling from a building's shape which way is up.

Each of the six directions is tried as up. With the right one, a person can walk from room to room
under a ceiling of a usual height, and furniture stands on the floor instead of hanging in the air.
"""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from onav.scenes.voxels import Direction, View, Voxels

_COARSEST_CELL = 0.3
_STEP = 0.3
_PERSON = 1.8
_USUAL_CEILINGS = (2.25, 3.55)
_HIGHEST_CEILING = 4.5
_SMALLEST_FLOOR = 3.0
"""All areas here are in square metres."""

_LOWEST_TOP = 0.3
_HIGHEST_TOP = 1.35
_NARROWEST_TOP = 0.4
"""A lintel, a beam or a stair's tread is narrower."""
_LONGEST_TOP = 3.2
_LARGEST_TOP = 6.0
_STRAY_AREA = 2.5
_STRAY_SHARE = 0.05
"""So much area, or so much of a floor's, may be lamps and the like, and proves little."""
_CLEAR_SUPPORT = 0.3
_SLIGHT_SUPPORT = 0.1

_FAR_MORE_FLOOR = 2.5
_MORE_FLOOR = 1.5
_A_LITTLE_MORE_FLOOR = 1.15
_AS_MUCH_FLOOR = 0.9


class _Evidence(NamedTuple):
    """What a mesh is like with some direction as up."""

    floor: float
    """The largest area indoors that a person can walk all over."""
    ceiling: float | None
    """The median height above that floor, if most of it is covered."""
    resting: float
    """The area of furniture's tops, at their usual heights above a floor."""
    hanging: float
    """The area of furniture's undersides, far above any floor."""

    @property
    def support(self) -> float:
        """Return from -1 if all furniture hangs in the air, to 1 if it all rests on a floor."""
        stray = max(_STRAY_AREA, _STRAY_SHARE * self.floor)
        return (self.resting - self.hanging) / (self.resting + self.hanging + stray)

    @property
    def room(self) -> float:
        """Return the area of the floor, with what furniture covers of it."""
        return self.floor + max(0.0, self.resting - self.hanging)

    @property
    def is_too_high(self) -> bool:
        return self.ceiling is not None and self.ceiling > _HIGHEST_CEILING

    @property
    def has_usual_height(self) -> bool:
        """Return True under a usual ceiling, or none: a scan without one may be of any height."""
        lowest, highest = _USUAL_CEILINGS
        return self.ceiling is None or lowest <= self.ceiling <= highest

    @property
    def is_furnished(self) -> bool:
        return self.support >= _CLEAR_SUPPORT


def true_up(triangles: np.ndarray, assumed: Direction) -> Direction:
    """Return the direction that is up in `triangles` [N, 3, 3]. In doubt, that is `assumed`."""
    voxels = Voxels(triangles)
    if voxels.cell > _COARSEST_CELL:
        return assumed
    directions = [Direction(axis, sign) for axis in range(3) for sign in (1, -1)]
    evidence = {up: _measure(voxels, up) for up in directions}
    better = [up for up in directions if _refutes(evidence[up], evidence[assumed])]
    if not better:
        return assumed

    def merit(up: Direction) -> tuple[int, float]:
        defeats = sum(_refutes(evidence[other], evidence[up]) for other in better)
        return -defeats, evidence[up].room

    best = max(better, key=merit)
    rivals = (evidence[up].room for up in better if up.axis != best.axis)
    is_tied = max(rivals, default=0.0) > _AS_MUCH_FLOOR * evidence[best].room
    if is_tied and not evidence[best].is_furnished:
        return assumed  # A square tower could lie on any of its sides.
    # An empty room is the same both ways round, and files are rarely made upside down.
    usual = Direction(best.axis, 1)
    if usual in better and not _refutes(evidence[usual.opposite], evidence[usual]):
        return usual
    return best


def _refutes(other: _Evidence, assumed: _Evidence) -> bool:
    """Return True if `other` is plainly more like an upright building than `assumed` is."""
    if other.floor < _SMALLEST_FLOOR:
        return False
    if other.is_furnished and assumed.support <= -_CLEAR_SUPPORT:
        return assumed.floor < _MORE_FLOOR * other.room
    if other.is_too_high or (assumed.is_furnished and other.support < _SLIGHT_SUPPORT):
        return False
    if other.has_usual_height and other.is_furnished and assumed.support < 0:
        return other.room >= _A_LITTLE_MORE_FLOOR * assumed.room
    is_better_furnished = other.is_furnished and other.support > assumed.support
    if other.has_usual_height and (assumed.is_too_high or is_better_furnished):
        return other.room >= _MORE_FLOOR * assumed.room
    return other.floor >= _FAR_MORE_FLOOR * assumed.room


def _measure(voxels: Voxels, up: Direction) -> _Evidence:
    view = voxels.view(up)
    step = voxels.cells(_STEP)
    indoors = _enclosed(view.occupied)
    clear_above = _shifted(indoors, step + 1) & ~_any_above(view.occupied, step, step + 2)
    clear_below = _shifted(indoors, -2) & ~_any_above(view.occupied, -step - 1, -2)
    floor, ceiling = _largest_floor(voxels, view, view.faces_up & clear_above)
    tops, levels = _patches(voxels, view.faces_up & clear_above)
    if tops and not levels:  # The floor of a very small room is of furniture's size.
        levels = [min(top.height for top in tops)]
    undersides, ceilings = _patches(voxels, view.faces_down & clear_below)
    # A small room's ceiling is of furniture's size, but as high as the larger ones.
    undersides = [each for each in undersides if not _is_level_with(each, ceilings)]

    def is_above_a_level(patch: _Patch, lowest: float) -> bool:
        return any(lowest <= patch.height - level <= _HIGHEST_TOP for level in levels)

    resting = sum(top.area for top in tops if is_above_a_level(top, _LOWEST_TOP))
    hanging = sum(each.area for each in undersides if not is_above_a_level(each, -_STEP))
    return _Evidence(floor, ceiling, resting, hanging)


def _shifted(cells: np.ndarray, layers: int) -> np.ndarray:
    """Give each cell the value of the one that is so many layers above it."""
    shifted = np.zeros_like(cells)
    kept = max(0, len(cells) - abs(layers))
    if layers >= 0:
        shifted[:kept] = cells[layers:]
    else:
        shifted[-layers:] = cells[:kept]
    return shifted


def _any_above(cells: np.ndarray, first: int, last: int) -> np.ndarray:
    """Mark the cells that have a marked one from `first` to `last` layers above them."""
    found = np.zeros_like(cells)
    for layers in range(first, last + 1):
        found |= _shifted(cells, layers)
    return found


def _enclosed(occupied: np.ndarray) -> np.ndarray:
    """Mark the cells that have a surface on most of their four sides and above them."""
    sides = np.zeros(occupied.shape, np.uint8)
    for axis in range(3):
        sides += np.flip(np.logical_or.accumulate(np.flip(occupied, axis), axis), axis)
    for axis in (1, 2):
        sides += np.logical_or.accumulate(occupied, axis)
    return sides >= 3


def _largest_floor(voxels: Voxels, view: View, surfaces: np.ndarray) -> tuple[float, float | None]:
    """Return the area of the largest floor among `surfaces`, and the height of its ceiling."""
    step = voxels.cells(_STEP)
    standing = surfaces & ~_any_above(view.occupied, step, voxels.cells(_PERSON))
    if not standing.any():
        return 0.0, None
    floors, _ = ndimage.label(_any_above(standing, 1 - step, 0))
    largest = np.bincount(floors[standing]).argmax()
    layers, rows, columns = np.nonzero(standing & (floors == largest))
    area = len(layers) * voxels.cell**2
    rises = np.arange(len(standing))[:, None] - layers
    overhead = view.occupied[:, rows, columns] & (rises > step)
    is_covered = overhead.any(axis=0)
    if is_covered.mean() < 0.5:
        return area, None
    return area, float(np.median((overhead.argmax(axis=0) - layers)[is_covered])) * voxels.cell


class _Patch(NamedTuple):
    """A level surface."""

    height: float
    area: float


def _is_level_with(patch: _Patch, heights: list[float]) -> bool:
    return any(abs(patch.height - height) < _STEP / 2 for height in heights)


def _patches(voxels: Voxels, surfaces: np.ndarray) -> tuple[list[_Patch], list[float]]:
    """Return the level surfaces that are of furniture's size, and the heights of larger ones."""
    side = voxels.cells(_NARROWEST_TOP)
    labels, _ = ndimage.label(surfaces, np.ones((3, 3, 3)))
    small = []
    levels = []
    for number, box in enumerate(ndimage.find_objects(labels), start=1):
        cells = labels[box] == number
        if min(cells.shape[1:]) < side:
            continue
        plan = ndimage.binary_opening(cells.any(axis=0), np.ones((side, side)))
        area = plan.sum() * voxels.cell**2
        height = (box[0].start + float(np.median(np.nonzero(cells)[0]))) * voxels.cell
        if area > _LARGEST_TOP or max(plan.shape) * voxels.cell > _LONGEST_TOP:
            levels.append(height)
        elif area:
            small.append(_Patch(height, area))
    return small, levels
