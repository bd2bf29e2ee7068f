"""Choosing a goal's image that shows something, since one of a bare wall could be of anywhere."""

import math

import numpy as np

from onav.jobs.children import still_working
from onav.mapping.projection import Projector
from onav.sim.simulator import Simulator
from onav.spec.pose import Pose, Vector, wrap_angle, yaw_rotation

_TURNS = 8
_LOWEST = 0.05
_HIGHEST = 1.9
"""Between these heights above the navmesh, a wall has neither floor nor ceiling."""
_BAND = 0.05
_BLACK = 16
_CONTRAST = 24
"""Light on a bare wall varies by less than this, of 255, in every channel."""
_RECESSED = 0.01
"""A door may be set back by this share of the range of depths."""
_MOST_BLANK = 1 / 3
_LEAST_LANDMARK = 0.05


def telling_yaw(simulator: Simulator, place: Vector, first_yaw: float) -> float | None:
    """Turn round from `first_yaw`. Return the yaw that shows most, or None if all show little."""
    shares = {}
    for turn in range(_TURNS):
        still_working()
        yaw = round(wrap_angle(first_yaw + math.tau * turn / _TURNS), 4)
        shares[yaw] = _share_in_view(simulator, place, yaw)
    best = max(shares, key=lambda yaw: shares[yaw])
    if shares[best] < _LEAST_LANDMARK:
        return None
    return best


def is_telling(simulator: Simulator, place: Vector, yaw: float) -> bool:
    """Return True if the view from there shows enough to be a goal."""
    return _share_in_view(simulator, place, yaw) >= _LEAST_LANDMARK


def _share_in_view(simulator: Simulator, place: Vector, yaw: float) -> float:
    protocol = simulator.protocol
    projector = Projector(protocol.camera)
    frames = simulator.observe(Pose(place, yaw_rotation(yaw)), ("rgb", protocol.aligned_depth))
    colours = projector.thin(frames["rgb"]).astype(int)
    depth = projector.thin(frames[protocol.aligned_depth])
    heights = projector.points(depth, (0.0, 0.0), 0.0, 0.0)[..., 2]
    return _landmark_share(colours, depth, heights)


def _landmark_share(colours: np.ndarray, depth: np.ndarray, heights: np.ndarray) -> float:
    """Return the share of an image's pixels that stand out from the walls."""
    is_blank = (depth == 0) | (colours.max(axis=2) < _BLACK)
    if is_blank.mean() > _MOST_BLANK:
        return 0.0
    is_counted = (depth > 0) & (depth < 1) & (heights > _LOWEST) & (heights < _HIGHEST)

    # A bare wall has one colour from top to bottom, or else level bands of colour.
    counted = np.ma.array(colours, mask=np.repeat(~is_counted[..., None], 3, axis=2))
    stands_out = _differs(colours, np.ma.median(counted, axis=0).filled(0))
    bands = np.floor(heights / _BAND)
    for band in np.unique(bands[is_counted]):
        in_band = is_counted & (bands == band)
        stands_out &= ~in_band | _differs(colours, np.median(colours[in_band], axis=0))

    # A door or a cupboard is as plain, but differs from what is on both sides and is no farther.
    is_between = depth < np.maximum(depth[:, :1], depth[:, -1:]) + _RECESSED
    for edge in (0, -1):
        is_between &= is_counted[:, [edge]] & _differs(colours, colours[:, [edge]])
    return float((is_counted & (stands_out | is_between)).mean())


def _differs(colours: np.ndarray, other: np.ndarray) -> np.ndarray:
    return np.asarray(abs(colours - other).max(axis=2) > _CONTRAST)
