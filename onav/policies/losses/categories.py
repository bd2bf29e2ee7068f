"""How much of a frame, or of each part of it, each goal category fills."""

from collections.abc import Sequence

import numba
import numpy as np

_MOST_INSTANCES = 1 << 20


def category_shares(
    instances: np.ndarray, object_ids: Sequence[tuple[int, ...] | None], grid: tuple[int, ...]
) -> np.ndarray:
    """From instance ids [N, H, W] to float16 [N, *grid, C]. An empty `grid` is the whole frame.

    A category whose `object_ids` are not known gets -1.
    """
    category_of = np.full(min(max(0, instances.max()), _MOST_INSTANCES) + 1, -1)
    for category, ids in enumerate(object_ids):
        category_of[[i for i in ids or () if 0 <= i < len(category_of)]] = category
    counts = np.zeros((len(instances), *(grid or (1, 1)), len(object_ids) + 1), np.float32)
    _count(instances, category_of, counts)
    shares = counts[..., :-1] / counts.sum(-1, keepdims=True).clip(min=1)
    shares[..., [ids is None for ids in object_ids]] = -1
    return shares.astype(np.float16).reshape(len(instances), *grid, -1)


@numba.njit(cache=True, nogil=True)
def _count(instances: np.ndarray, category_of: np.ndarray, counts: np.ndarray) -> None:
    frames, height, width = instances.shape
    across = np.arange(width) * counts.shape[2] // width
    for frame in range(frames):
        for row in range(height):
            cells = counts[frame, row * counts.shape[1] // height]
            for column in range(width):
                instance = instances[frame, row, column]
                category = category_of[instance] if 0 <= instance < len(category_of) else -1
                cells[across[column], category] += 1
