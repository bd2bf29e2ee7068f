"""A demonstration's heights above its start, which tell its floors apart."""

from collections.abc import Sequence

import numpy as np

from onav.formats.manifest import CONTEXT
from onav.spec.streams import FLOOR_GAP, HEIGHT, Arrays


def _above_start(heights: Sequence[float] | np.ndarray) -> np.ndarray:
    return np.subtract(heights, heights[0]).astype(np.float32)


def stored_heights(heights_in_scene: Sequence[float] | np.ndarray) -> Arrays:
    """Return the array that a sample stores, or none if it keeps to one floor."""
    heights = _above_start(heights_in_scene)
    if np.ptp(heights) > FLOOR_GAP:
        return {HEIGHT: heights}
    return {}


def heights_of(sample: Arrays) -> np.ndarray:
    """Return float32 [T]: the stored heights, or those of the poses beside frames, or zeros."""
    if HEIGHT in sample:
        return sample[HEIGHT]
    if CONTEXT in sample:
        return _above_start(sample[CONTEXT][:, 1])
    return np.zeros(len(sample["actions"]), np.float32)
