"""The ground that a path itself shows, where there is no navmesh."""

import numpy as np

DECIMALS = 3
_SMALLEST_CLIMB = 0.45
"""A path whose heights span fewer metres may only have begun off the navmesh, or crossed bumps."""
_STRIP_WIDTH = 0.8
"""A staircase's navmesh is about so many metres wide."""


def ground_along(positions: np.ndarray) -> np.ndarray | None:
    """Return a strip along a path [T, 3] to stand for a navmesh, or None if the path is level."""
    if np.ptp(positions[:, 1]) < _SMALLEST_CLIMB:
        return None
    has_moved = np.diff(positions, axis=0).any(axis=1)
    starts = positions[:-1][has_moved]
    ends = positions[1:][has_moved]
    across = np.cross(ends - starts, (0, 1, 0))
    lengths = np.linalg.norm(across, axis=1, keepdims=True)
    aside = across / np.where(lengths > 0, lengths, 1) * _STRIP_WIDTH / 2
    left_halves = np.stack([starts - aside, ends - aside, ends + aside], axis=1)
    right_halves = np.stack([starts - aside, ends + aside, starts + aside], axis=1)
    return np.asarray(np.concatenate([left_halves, right_halves]).round(DECIMALS))
