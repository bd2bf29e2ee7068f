"""ROS's image messages as pictures."""

import struct
from typing import Any

import av
import numpy as np

from onav.ingest.importing.image_files import MILLIMETRE, colour_in, depth_in
from onav.ingest.importing.source import Picture
from onav.support.limits import check_frame

IMAGE_TYPES = ("sensor_msgs/msg/CompressedImage", "sensor_msgs/msg/Image")

_DEPTH_TYPES = {"16uc1": "u2", "mono16": "u2", "32fc1": "f4"}
_RED_GREEN_BLUE = {
    "rgb8": (3, [0, 1, 2]),
    "rgba8": (4, [0, 1, 2]),
    "bgr8": (3, [2, 1, 0]),
    "bgra8": (4, [2, 1, 0]),
    "8uc3": (3, [2, 1, 0]),
    "8uc4": (4, [2, 1, 0]),
    "mono8": (1, [0, 0, 0]),
    "8uc1": (1, [0, 0, 0]),
}
"""Each encoding has so many channels, with the colours at these places."""
_LUMA_FIRST = {"yuv422_yuy2": True, "yuyv": True, "yuv422": False, "uyvy": False}
_BAYER = ("bayer_rggb8", "bayer_bggr8", "bayer_gbrg8", "bayer_grbg8")
_DEPTH_HEADER = struct.Struct("<iff")
"""Before its PNG, compressed depth has a format's number and the two terms of its quantisation."""


def encoding_of(message: Any) -> str:
    return str(message.format if hasattr(message, "format") else message.encoding)


def is_depth(message: Any) -> bool:
    return encoding_of(message).lower().startswith(tuple(_DEPTH_TYPES))


def picture_in(message: Any, as_depth: bool) -> Picture:
    """Return a message's colour or depth. A compressed colour image stays a file."""
    encoding = encoding_of(message).lower()
    if hasattr(message, "format"):
        data = message.data.tobytes()
        return _compressed_depth(data, encoding) if as_depth else _compressed_colour(data, encoding)
    check_frame(message.width, message.height, "a frame")
    if as_depth:
        if encoding not in _DEPTH_TYPES:
            raise ValueError(f"depth must be 16UC1 or 32FC1, and this is {message.encoding}")
        order = ">" if message.is_bigendian else "<"
        kind = np.dtype(order + _DEPTH_TYPES[encoding])
        values = _pixels(message, kind.itemsize).view(kind)[..., 0].astype(np.float32)
        return values if kind.kind == "f" else values * np.float32(MILLIMETRE)
    return _raw_colour(message, encoding)


def _pixels(message: Any, size: int) -> np.ndarray:
    """Return the bytes of each pixel as [H, W, size], without what pads the rows."""
    rows = message.data.reshape(message.height, -1)[:, : message.width * size]
    return np.ascontiguousarray(rows).reshape(message.height, message.width, size)


def _raw_colour(message: Any, encoding: str) -> np.ndarray:
    if encoding in _RED_GREEN_BLUE:
        channels, places = _RED_GREEN_BLUE[encoding]
        return _pixels(message, channels)[..., places]
    if encoding in _LUMA_FIRST:
        pairs = _pixels(message, 2)
        if not _LUMA_FIRST[encoding]:
            pairs = np.ascontiguousarray(pairs[..., ::-1])
        frame = av.VideoFrame.from_ndarray(pairs, "yuyv422")
    elif encoding in _BAYER:
        frame = av.VideoFrame.from_ndarray(_pixels(message, 1)[..., 0], encoding)
    else:
        known = ", ".join([*_RED_GREEN_BLUE, *_LUMA_FIRST, *_BAYER])
        raise ValueError(f"its colour is {message.encoding}, and onav reads {known}")
    return frame.to_ndarray(format="rgb24")


def _compressed_colour(data: bytes, encoding: str) -> Picture:
    if "compressed rgb" in encoding:  # Its publisher gave RGB to an encoder that takes BGR.
        return colour_in(data)[..., ::-1]
    return data


def _compressed_depth(data: bytes, encoding: str) -> np.ndarray:
    if "compresseddepth" not in encoding:
        return depth_in(data)
    if encoding.endswith("rvl"):
        raise ValueError("its depth is compressed as RVL, and onav reads only PNG")
    image = data[_DEPTH_HEADER.size :]
    if not encoding.startswith("32fc1"):
        return depth_in(image)
    _, numerator, offset = _DEPTH_HEADER.unpack_from(data)
    inverse = depth_in(image, 1)
    return np.divide(numerator, inverse - offset, out=np.zeros_like(inverse), where=inverse > 0)
