"""Resizing and the lossy codecs as tensor operations, so that an exported graph holds them.

They give the pixels that Pillow and libjpeg-turbo give. Integers are held in float64, which is
exact for them and which onnxruntime multiplies quickly.
"""

import io

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from PIL.Image import Resampling
from torch import Tensor

from onav.formats.codecs import DEPTH_LEVELS, FrameCodec
from onav.support.errors import OnavError
from onav.support.resampling import FILTERS, FRACTION_BITS, taps

_HALF_DCT = np.array(
    [
        [8192, 8192, 8192, 8192],
        [11363, 9633, 6437, 2260],
        [10703, 4433, -4433, -10703],
        [9633, -2259, -11362, -6436],
        [8192, -8192, -8192, 8192],
        [6437, -11362, 2261, 9633],
        [4433, -10704, 10704, -4433],
        [2260, -6436, 9633, -11363],
    ]
)
_DCT = np.hstack([_HALF_DCT, _HALF_DCT[:, ::-1] * (-1) ** np.arange(8)[:, None]])
"""libjpeg's accurate integer transform as a matrix, in units of 2 ** -13."""
_GAINS = np.append(1, np.sqrt(2) * np.cos(np.arange(1, 8) * np.pi / 16))
_FAST_GAINS = np.rint(2**14 * np.outer(_GAINS, _GAINS))
_ACCURATE_FROM = 96
"""Below this quality, simplejpeg's encoder uses the fast transform."""
_TO_YCC = [[19595, 38470, 7471], [-11059, -21709, 32768], [32768, -27439, -5329]]
_TO_RGB = [[65536, 0, 91881], [65536, -22554, -46802], [65536, 116130, 0]]


def _constant(values: object) -> Tensor:
    return torch.from_numpy(np.array(values, np.float64))


def _shifted(x: Tensor, bits: int) -> Tensor:
    """Divided by 2 ** bits, with halves rounded up."""
    return (x * 2.0**-bits + 0.5).floor()


def _rows(x: Tensor, rows: np.ndarray) -> Tensor:
    """Those beyond an edge repeat it."""
    return x.index_select(0, torch.from_numpy(rows.clip(0, len(x) - 1)))


def _resample_rows(frame: Tensor, rows: int, method: Resampling) -> Tensor:
    if len(frame) == rows:
        return frame
    blend, is_bytes = taps(len(frame), rows, method), frame.dtype == torch.uint8
    if method == Resampling.NEAREST:
        return _rows(frame, blend.sources[:, 0])
    weights = blend.fixed_point if is_bytes else blend.weights
    blended, *others = (
        _rows(frame, sources).flatten(1).double() * _constant(weight[:, None])
        for sources, weight in zip(blend.sources.T, weights.T, strict=True)
    )
    blended = sum(others, blended)
    if is_bytes:
        blended = _shifted(blended, FRACTION_BITS).float().clamp(0, 255)
    return blended.to(frame.dtype).reshape(rows, *frame.shape[1:])


def resample(frame: Tensor, width: int, height: int, method: Resampling) -> Tensor:
    """A frame [H, W] or [H, W, 3]."""
    if method != Resampling.NEAREST and method not in FILTERS:
        raise OnavError(f"it resizes with the {method.name.lower()} filter")
    narrow = _resample_rows(frame.transpose(0, 1), width, method).transpose(0, 1)
    return _resample_rows(narrow, height, method)


def as_bytes(depth: Tensor) -> Tensor:
    """From 0 to 1, to uint8 with a last axis of 1."""
    return (depth * 255 + 0.5).to(torch.uint8)[..., None]


def _padded(plane: Tensor, rows: int, columns: int) -> Tensor:
    """To multiples of these, by repeating the edges."""
    height, width = plane.shape
    tall = _rows(plane, np.arange(height + -height % rows))
    return _rows(tall.T, np.arange(width + -width % columns)).T


def _fast_dct(x: Tensor) -> Tensor:
    """Arai, Agui and Nakajima's, along the last axis of 8. Products are cut to 8 bits."""

    def times(value: Tensor, factor: int) -> Tensor:
        return (value * (factor / 256)).floor()

    front, back = x[..., :4], x[..., 4:].flip(-1)
    (s0, s1, s2, s3), (d0, d1, d2, d3) = (front + back).unbind(-1), (front - back).unbind(-1)
    outer, inner, even = s0 + s3, s1 + s2, times(s0 + s1 - s2 - s3, 181)
    shared, odd = times(d3 + d2 - d1 - d0, 98), times(d1 + d2, 181)
    low, high = times(d1 + d0, 334) + shared, times(d3 + d2, 139) + shared
    first = [outer + inner, d0 + odd + low, s0 - s3 + even, d0 - odd - high]
    second = [outer - inner, d0 - odd + high, s0 - s3 - even, d0 + odd - low]
    return torch.stack([*first, *second], -1)


def _quantised(plane: Tensor, table: list[int], is_fast: bool) -> Tensor:
    """A plane [H, W] around 0, after the transform, the rounding and the inverse transform."""
    blocks = rearrange(_padded(plane, 8, 8), "(h y) (w x) -> h w y x", y=8, x=8)
    dct, steps = _constant(_DCT), _constant(table).view(8, 8)
    if is_fast:
        spectrum = _fast_dct(_fast_dct(blocks).mT).mT
        divisors = np.floor(np.reshape(table, (8, 8)) * _FAST_GAINS / 2048 + 0.5)
    else:
        spectrum = _shifted(dct @ _shifted(blocks @ dct.T, 11), 15)
        divisors = 8 * np.reshape(table, (8, 8))
    levels = ((spectrum.abs() + _constant(divisors // 2)) / _constant(divisors)).floor()
    kept = spectrum.sign() * levels * steps
    blocks = _shifted(_shifted(dct.T @ kept, 11) @ dct, 18).float().clamp(-128, 127).double()
    return rearrange(blocks, "h w y x -> (h y) (w x)")[: len(plane), : plane.shape[1]]


def _doubled_rows(plane: Tensor, rows: int) -> Tensor:
    """Each is 3 of the nearest row and 1 of the next."""
    row = np.arange(rows)
    return 3 * _rows(plane, row // 2) + _rows(plane, row // 2 + 2 * (row % 2) - 1)


def _through_half_size(chroma: Tensor, table: list[int], is_fast: bool) -> Tensor:
    """The biases that alternate by column are libjpeg's."""
    height, width = chroma.shape
    sums = rearrange(_padded(chroma, 2, 16), "(h y) (w x) -> h w (y x)", y=2, x=2).sum(2)
    small = ((sums + _constant(1 + np.arange(sums.shape[1]) % 2)) / 4).floor()
    small = _quantised(small, table, is_fast)[:, : (width + 1) // 2]
    large = _doubled_rows(_doubled_rows(small, height).T, width).T
    return ((large + _constant(8 - np.arange(width) % 2)) / 16).floor()


def _through_jpeg(frame: Tensor, codec: FrameCodec) -> Tensor:
    sample = Image.open(io.BytesIO(codec.compress(np.zeros(frame.shape, np.uint8))))
    for_luma, for_chroma = sample.quantization.values()  # type: ignore[attr-defined]
    ycc = _shifted(frame.double() @ _constant(_TO_YCC).T - _constant([128 << 16, 1, 1]), 16)
    luma, *chromas = ycc.unbind(2)
    is_fast = codec.settings.quality < _ACCURATE_FROM
    planes = [_quantised(luma, for_luma, is_fast)]
    planes += [_through_half_size(chroma, for_chroma, is_fast) for chroma in chromas]
    rgb = _shifted(torch.stack(planes, 2) @ _constant(_TO_RGB).T, 16) + 128
    return rgb.float().clamp(0, 255).to(torch.uint8)


def as_if_stored(frame: Tensor, codec: FrameCodec, compress: bool) -> Tensor:
    is_colour = codec.modality == "rgb"
    method = Resampling.BILINEAR if is_colour else Resampling.NEAREST
    frame = resample(frame, codec.width, codec.height, method)
    if codec.is_lossless or not compress:
        return frame
    if is_colour:
        return _through_jpeg(frame, codec)
    return (frame * DEPTH_LEVELS).round() / DEPTH_LEVELS
