"""Pillow's resampling, bit for bit, as tables that a fast kernel and an exported graph share.

Pretrained backbones and stored datasets know Pillow's pixels, and faster libraries round otherwise.
Width is always resized first, as up to Pillow 12: later ones choose the order by the sizes.
"""

import math
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numba
import numpy as np
from PIL import Image
from PIL.Image import Resampling

FRACTION_BITS = 22
"""Of the weights with which 8-bit pictures are blended."""
_ROWS_AT_ONCE = 32


def _cubic(x: np.ndarray) -> np.ndarray:
    x = np.abs(x)
    far = -0.5 * (((x - 5) * x + 8) * x - 4)
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, np.where(x < 2, far, 0))


FILTERS: dict[Resampling, tuple[float, Callable[[np.ndarray], np.ndarray]]] = {
    Resampling.BOX: (0.5, lambda x: 1.0 * ((x > -0.5) & (x <= 0.5))),
    Resampling.BILINEAR: (1, lambda x: np.maximum(1 - np.abs(x), 0)),
    Resampling.BICUBIC: (2, _cubic),
}
"""Each one's reach, and its weight at a distance."""


class Taps(NamedTuple):
    """Along one side, each of the N new pixels is a blend of K old ones."""

    sources: np.ndarray  # int64 [N, K]
    weights: np.ndarray  # float64 [N, K]
    fixed_point: np.ndarray  # int32 [N, K]


@cache
def taps(old: int, new: int, method: Resampling) -> Taps:
    if method == Resampling.NEAREST:
        line = Image.fromarray(np.arange(old, dtype=np.int32)[None]).resize((new, 1), method)
        sources, weights = np.asarray(line, np.int64).T, np.ones((new, 1))
    else:
        (reach, weight_at), stretch = FILTERS[method], max(old / new, 1)
        centres = (np.arange(new)[:, None] + 0.5) * (old / new)
        first, end = (
            (centres + side * reach * stretch + 0.5).astype(int).clip(0, old) for side in (-1, 1)
        )
        sources = first + np.arange((end - first).max())
        weights = weight_at((sources - centres + 0.5) * (1 / stretch)) * (sources < end)
        weights /= weights.cumsum(1)[:, -1:]
    fixed_point = (np.ldexp(weights, FRACTION_BITS) + np.copysign(0.5, weights)).astype(np.int32)
    return Taps(np.ascontiguousarray(sources.clip(0, old - 1)), weights, fixed_point)


def resample(frame: np.ndarray, width: int, height: int, method: Resampling) -> np.ndarray:
    """What Pillow's `resize` makes of a frame [H, W] or [H, W, 3]."""
    if frame.shape[:2] == (height, width):
        return frame
    if method != Resampling.NEAREST and (frame.dtype != np.uint8 or method not in FILTERS):
        narrowed = Image.fromarray(frame).resize((width, len(frame)), method)
        return np.array(narrowed.resize((width, height), method))
    down, across = taps(frame.shape[0], height, method), taps(frame.shape[1], width, method)
    if method == Resampling.NEAREST:
        return frame.take(down.sources[:, 0], 0).take(across.sources[:, 0], 1)
    rows, channels = np.ascontiguousarray(frame).reshape(len(frame), -1), math.prod(frame.shape[2:])
    narrow = _blend_columns(rows, across.sources, across.fixed_point, channels)
    return np.asarray(_blend_rows(narrow, down.sources, down.fixed_point)).reshape(
        height, width, *frame.shape[2:]
    )


@numba.njit(cache=True, nogil=True)
def _blend_rows(rows: np.ndarray, sources: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """uint8 [old, L] to [new, L]."""
    length = rows.shape[1]
    out, sums = np.empty((len(sources), length), np.uint8), np.empty(length, np.int32)
    for new in range(len(sources)):
        sums[:] = 1 << FRACTION_BITS - 1
        for tap in range(sources.shape[1]):
            row, weight = rows[sources[new, tap]], weights[new, tap]
            if weight:
                for i in range(length):
                    sums[i] += row[i] * weight
        blended = out[new]
        for i in range(length):
            blended[i] = min(max(np.int32(sums[i] >> FRACTION_BITS), np.int32(0)), np.int32(255))
    return out


@numba.njit(cache=True, nogil=True)
def _blend_columns(
    rows: np.ndarray, sources: np.ndarray, weights: np.ndarray, channels: int
) -> np.ndarray:
    """uint8 [H, old * C] to [H, new * C]. Bands are transposed, since only rows vectorise."""
    out = np.empty((len(rows), len(sources) * channels), np.uint8)
    band = np.zeros((rows.shape[1], _ROWS_AT_ONCE), np.uint8)
    for top in range(0, len(rows), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(rows) - top)
        for y in range(count):
            row = rows[top + y]
            for i in range(len(row)):
                band[i, y] = row[i]
        columns = band.reshape(-1, channels * _ROWS_AT_ONCE)
        blended = _blend_rows(columns, sources, weights).reshape(-1, _ROWS_AT_ONCE)
        for y in range(count):
            row = out[top + y]
            for i in range(len(row)):
                row[i] = blended[i, y]
    return out
