"""What is done to frames before torch sees them: resizing, cropping and the lossy codecs.

`onav export` copies this code into the agent that it writes. So it runs on Python 3.9 without onav,
and imports Pillow and simplejpeg only for the operations that need them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

Operation = Mapping[str, Any]
"""An operation names one of the functions below as `do`, beside that function's arguments."""


def prepare(frames: np.ndarray, operations: Sequence[Operation]) -> np.ndarray:
    """Return frames [N, H, W] or [N, H, W, C] after each of the operations in turn."""
    for operation in operations:
        arguments = dict(operation)
        name = arguments.pop("do", None)
        if name not in _OPERATIONS:
            raise ValueError(f"An operation's `do` is one of {', '.join(_OPERATIONS)}, not {name}.")
        frames = _OPERATIONS[name](frames, **arguments)
    return frames


def resize(frames: np.ndarray, width: int, height: int, method: str) -> np.ndarray:
    """Resize frames with one of Pillow's filters, such as `bilinear`."""
    count, old_height, old_width, *channels = frames.shape
    if (old_width, old_height) == (width, height):
        return frames
    if method == "nearest":
        return frames.take(_nearest(old_height, height), 1).take(_nearest(old_width, width), 2)
    if method != "box" or old_height % height:
        return np.array([_resized_picture(frame, width, height, method) for frame in frames])

    # Each box covers whole rows of one frame, so all are resized as one tall picture.
    tall = frames.reshape(count * old_height, old_width, *channels)
    if (old_width, old_height) == (2 * width, 2 * height):
        small = _halved_picture(tall)
    else:
        small = _resized_picture(tall, width, count * height, method)
    return small.reshape(count, height, width, *channels)


def _resized_picture(picture: np.ndarray, width: int, height: int, method: str) -> np.ndarray:
    """Resize the width and then the height. Pillow 13 would choose that order by the sizes."""
    from PIL import Image

    resampling = Image.Resampling[method.upper()]
    narrowed = Image.fromarray(picture).resize((width, len(picture)), resampling)
    return np.array(narrowed.resize((width, height), resampling))


def _halved_picture(picture: np.ndarray) -> np.ndarray:
    """Return the pixels of the box filter, in about half of its time."""
    from PIL import Image

    if picture.dtype == np.float32:
        narrowed = (picture[:, 0::2] + picture[:, 1::2]) / 2
        return np.asarray((narrowed[0::2] + narrowed[1::2]) / 2)
    return np.array(Image.fromarray(picture).reduce((2, 1)).reduce((1, 2)))


@cache
def _nearest(old: int, new: int) -> np.ndarray:
    """Return which of `old` pixels in a line Pillow keeps."""
    line = np.arange(old, dtype=np.int32)[None]
    return _resized_picture(line, new, 1, "nearest")[0]


def sample(frames: np.ndarray, width: int, height: int) -> np.ndarray:
    """Cut each frame into so many equal parts, and keep the pixel in the middle of each."""
    rows = (2 * np.arange(height) + 1) * frames.shape[1] // (2 * height)
    columns = (2 * np.arange(width) + 1) * frames.shape[2] // (2 * width)
    return frames[:, rows[:, None], columns]


def crop(frames: np.ndarray, top: int, left: int, height: int, width: int) -> np.ndarray:
    return frames[:, top : top + height, left : left + width]


def pad(
    frames: np.ndarray, top: int, left: int, height: int, width: int, colour: Sequence[int]
) -> np.ndarray:
    """Put each frame at `top` and `left` of a picture of that size and colour."""
    count, old_height, old_width, channels = frames.shape
    padded = np.full((count, height, width, channels), colour, frames.dtype)
    padded[:, top : top + old_height, left : left + old_width] = frames
    return padded


def as_jpeg(frame: np.ndarray, quality: int) -> bytes:
    """Compress a frame with libjpeg's fast transform, for which Pillow has no switch."""
    import simplejpeg

    return bytes(simplejpeg.encode_jpeg(np.ascontiguousarray(frame), quality, "RGB", "420"))


def jpeg(frames: np.ndarray, quality: int) -> np.ndarray:
    """Compress colour frames, and decompress them again."""
    import simplejpeg

    return np.array([simplejpeg.decode_jpeg(as_jpeg(frame, quality)) for frame in frames])


def quantise(frames: np.ndarray, levels: int) -> np.ndarray:
    """Round depth to multiples of 1 / `levels`."""
    return np.asarray(np.rint(frames * levels).astype(np.float32) / levels)


def to_bytes(frames: np.ndarray, channels: int) -> np.ndarray:
    """Turn depth from 0 to 1 into uint8 [N, H, W, channels]."""
    grey = (frames * 255 + 0.5).astype(np.uint8)[..., None]
    if channels == 1:
        return grey
    return grey.repeat(channels, axis=-1)


def from_bytes(frames: np.ndarray) -> np.ndarray:
    """Turn uint8 [N, H, W, 1] into depth from 0 to 1."""
    return np.asarray(frames[..., 0] / np.float32(255))


_OPERATIONS: dict[str, Callable[..., np.ndarray]] = {
    function.__name__: function
    for function in (resize, sample, crop, pad, jpeg, quantise, to_bytes, from_bytes)
}


def digest_of_pixels(blank: np.ndarray, operations: Sequence[Operation]) -> str:
    """Return a digest of what the installed libraries make of a test pattern like `blank`."""
    pattern: np.ndarray = np.arange(blank.size, dtype=np.int64).reshape(1, *blank.shape) ** 2 % 251
    if blank.dtype.kind == "f":
        pattern = pattern / 255
    prepared = prepare(pattern.astype(blank.dtype), operations)
    return hashlib.sha256(prepared.tobytes()).hexdigest()[:16]
