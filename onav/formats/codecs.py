"""Frames as files that stock webdataset decodes.

Its image decoders reduce every picture to 8-bit channels, so depth and instance ids are spread over
those.
"""

import gzip
import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image, PngImagePlugin

from onav.formats.npy import as_npy, view_npy
from onav.spec.protocol import Camera
from onav.spec.recipe import FrameFormat
from onav.spec.streams import Modality, Stream
from onav.support.errors import OnavError, reason_of
from onav.support.frame_operations import Operation, as_jpeg, prepare
from onav.support.limits import check_frame

DEPTH_LEVELS = 255 * 16
"""Red holds depth in 8 bits, and green sixteenths of those. That is 1.1 mm in a range of 4.5 m."""
_ZLIB_LEVEL = 3  # The default of 6 takes twice as long, and saves a few percent.
_NPY_HEADER_BYTES = 1024
_GZIP = 16 + zlib.MAX_WBITS
_LOSSLESS_EXTENSIONS = {"rgb": "png", "depth": "npy.gz", "semantic": "png"}
_LOSSY_EXTENSIONS = {"rgb": "jpg", "depth": "png"}


def _resizing(width: int, height: int, is_colour: bool) -> Operation:
    """Return a resizing that blends only colour, since a mean of two depths or ids is neither."""
    method = "bilinear" if is_colour else "nearest"
    return {"do": "resize", "width": width, "height": height, "method": method}


def resized(frame: np.ndarray, width: int, height: int) -> np.ndarray:
    return prepare(frame[None], [_resizing(width, height, is_colour=frame.ndim == 3)])[0]


class FrameCodec:
    """Writes one camera's frames as files, and reads them back. `settings` must have its size."""

    def __init__(self, modality: Modality, settings: FrameFormat) -> None:
        assert settings.width and settings.height
        check_frame(settings.width, settings.height, f"a stored {modality} frame")
        self.modality = modality
        self.settings = settings
        self.width = settings.width
        self.height = settings.height
        self.is_lossless = settings.lossless or modality == "semantic"
        extensions = _LOSSLESS_EXTENSIONS if self.is_lossless else _LOSSY_EXTENSIONS
        self.extension = extensions[modality]

    def changes_frames_of(self, camera: Camera) -> bool:
        return not self.is_lossless or (self.width, self.height) != (camera.width, camera.height)

    def storing(self, compress: bool = True) -> list[Operation]:
        """Return what storing does to a camera's frame. Without `compress`, it is only resized."""
        resizing = _resizing(self.width, self.height, is_colour=self.modality == "rgb")
        if self.is_lossless or not compress:
            return [resizing]
        if self.modality == "rgb":
            return [resizing, {"do": "jpeg", "quality": self.settings.quality}]
        return [resizing, {"do": "quantise", "levels": DEPTH_LEVELS}]

    def streaming(self) -> list[Operation]:
        """Return what turns a decompressed frame into a step of `stream`."""
        if self.modality == "rgb":
            return []
        return [{"do": "to_bytes", "channels": 1}]

    @property
    def stream(self) -> Stream:
        """Return the stream of colour or depth that a policy reads with no encoder."""
        if self.modality == "rgb":
            return Stream("uint8", (self.height, self.width, 3), "color")
        return Stream("uint8", (self.height, self.width, 1), "depth")

    def compress(self, frame: np.ndarray) -> bytes:
        """Return the file of a camera's frame, which may have any size."""
        frame = np.ascontiguousarray(resized(frame, self.width, self.height))
        if self.extension == "jpg":
            return as_jpeg(frame, self.settings.quality)
        if self.extension == "npy.gz":
            return gzip.compress(as_npy(frame), _ZLIB_LEVEL, mtime=0)
        if self.modality == "depth":
            levels = np.rint(frame * DEPTH_LEVELS).astype(np.uint16)
            frame = np.dstack([levels >> 4, levels & 15, np.zeros_like(levels)])
        elif self.modality == "semantic":
            if not 0 <= frame.min() <= frame.max() < 1 << 24:
                raise OnavError("An instance id needs over 24 bits. Set frames.semantic to null.")
            frame = np.dstack([frame & 255, frame >> 8 & 255, frame >> 16])
        buffer = io.BytesIO()
        Image.fromarray(frame.astype(np.uint8)).save(buffer, "PNG", compress_level=_ZLIB_LEVEL)
        return buffer.getvalue()

    def decompress(self, data: bytes) -> np.ndarray:
        """Return a file's frame, in the type that a camera gives."""
        if self.extension == "jpg":
            return self._decode_jpeg(data, np.empty((self.height, self.width, 3), np.uint8))
        if self.extension == "npy.gz":
            return self._decode_npy(data)
        pixels = self._decode_png(data)  # [h, w, 3]
        if self.modality == "rgb":
            return pixels
        red, green, blue = np.moveaxis(pixels.astype(np.int32), 2, 0)
        if self.modality == "depth":
            return np.asarray((red << 4 | green).astype(np.float32) / DEPTH_LEVELS)
        return np.asarray(red | green << 8 | blue << 16)

    def write_step(self, data: bytes, out: np.ndarray) -> None:
        """Decode a file into one step of `stream`."""
        if self.extension == "jpg":
            self._decode_jpeg(data, out)
        else:
            out[...] = prepare(self.decompress(data)[None], self.streaming())[0]

    def _decode_jpeg(self, data: bytes, out: np.ndarray) -> np.ndarray:
        with self._noticing_damage():
            # The decoder refuses a frame that overflows `out`, so no header need be read first.
            frame = np.asarray(simplejpeg.decode_jpeg(data, buffer=out))
            self._require_own_size(frame.shape[:2])
            return frame

    def _decode_npy(self, data: bytes) -> np.ndarray:
        most = _NPY_HEADER_BYTES + self.width * self.height * np.dtype(float).itemsize
        with self._noticing_damage():
            frame = view_npy(zlib.decompressobj(wbits=_GZIP).decompress(data, most))
            self._require_own_size(frame.shape)
            return frame.copy()

    def _decode_png(self, data: bytes) -> np.ndarray:
        with self._noticing_damage():
            image = PngImagePlugin.PngImageFile(io.BytesIO(data))
            self._require_own_size((image.height, image.width))
            return np.array(image)

    def _require_own_size(self, shape: Sequence[int]) -> None:
        """A file's header says how much memory it takes, so check it before taking any."""
        if tuple(shape) != (self.height, self.width):
            raise ValueError(f"its shape is {tuple(shape)}, and not {(self.height, self.width)}")

    @contextmanager
    def _noticing_damage(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError, SyntaxError, zlib.error) as error:
            raise OnavError(
                f"A stored {self.modality} frame is damaged: {reason_of(error)}. "
                "Pack or copy the dataset again."
            ) from None


class CompressedFrames(NamedTuple):
    """One camera's frames of a demonstration, with a file for each step."""

    codec: FrameCodec
    files: list[bytes]

    def only(self, steps: np.ndarray) -> "CompressedFrames":
        return CompressedFrames(self.codec, [self.files[step] for step in steps])
