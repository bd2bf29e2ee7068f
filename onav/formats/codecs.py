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
from onav.support.limits import check_frame
from onav.support.resampling import resample

DEPTH_LEVELS = 255 * 16
"""Red holds depth in 8 bits, and green sixteenths of those. That is 1.1 mm in a range of 4.5 m."""
_EFFORT = 3  # Of zlib. Its default of 6 takes twice as long, for a few percent.
_NPY_HEADER_BYTES = 1024
_GZIP = 16 + zlib.MAX_WBITS


def resized(frame: np.ndarray, width: int, height: int) -> np.ndarray:
    """Only colour is blended: a mean of two depths or of two ids is neither."""
    method = Image.Resampling.BILINEAR if frame.ndim == 3 else Image.Resampling.NEAREST
    return resample(frame, width, height, method)


class FrameCodec:
    def __init__(self, modality: Modality, settings: FrameFormat) -> None:
        """`settings` has its size spelt out."""
        assert settings.width and settings.height
        check_frame(settings.width, settings.height, f"a stored {modality} frame")
        self.modality, self.settings = modality, settings
        self.width, self.height = settings.width, settings.height
        self.is_lossless = settings.lossless or modality == "semantic"
        exact, lossy = ("npy.gz", "png") if modality == "depth" else ("png", "jpg")
        self.extension = exact if self.is_lossless else lossy

    def changes_frames_of(self, camera: Camera) -> bool:
        return not self.is_lossless or (self.width, self.height) != (camera.width, camera.height)

    def compress(self, frame: np.ndarray) -> bytes:
        """A camera's frame, of any size."""
        frame = np.ascontiguousarray(resized(frame, self.width, self.height))
        if self.extension == "jpg":
            return bytes(simplejpeg.encode_jpeg(frame, self.settings.quality, "RGB", "420"))
        if self.extension == "npy.gz":
            return gzip.compress(as_npy(frame), _EFFORT, mtime=0)
        if self.modality == "depth":
            levels = np.rint(frame * DEPTH_LEVELS).astype(np.uint16)
            frame = np.dstack([levels >> 4, levels & 15, np.zeros_like(levels)])
        elif self.modality == "semantic":
            if not 0 <= frame.min() <= frame.max() < 1 << 24:
                raise OnavError("An instance id needs over 24 bits. Set frames.semantic to null.")
            frame = np.dstack([frame & 255, frame >> 8 & 255, frame >> 16])
        buffer = io.BytesIO()
        Image.fromarray(frame.astype(np.uint8)).save(buffer, "PNG", compress_level=_EFFORT)
        return buffer.getvalue()

    def decompress(self, data: bytes) -> np.ndarray:
        """In the type of a camera's frame."""
        if self.extension == "jpg":
            return self._decode_jpeg(data)
        if self.extension == "npy.gz":
            return self._decode_npy(data)
        pixels = self._decode_png(data)  # [h, w, 3]
        if self.modality == "rgb":
            return pixels
        red, green, blue = np.moveaxis(pixels.astype(np.int32), 2, 0)
        if self.modality == "depth":
            return np.asarray((red << 4 | green).astype(np.float32) / DEPTH_LEVELS)
        return np.asarray(red | green << 8 | blue << 16)

    def _require_own_size(self, shape: Sequence[int]) -> None:
        """A file's header says how much memory it takes, so it is checked before decoding."""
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

    def _decode_jpeg(self, data: bytes, out: np.ndarray | None = None) -> np.ndarray:
        with self._noticing_damage():
            self._require_own_size(simplejpeg.decode_jpeg_header(data)[:2])
            return np.asarray(simplejpeg.decode_jpeg(data, buffer=out))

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

    def as_if_stored(self, frame: np.ndarray, compress: bool = True) -> np.ndarray:
        if compress and not self.is_lossless:
            return self.decompress(self.compress(frame))
        return resized(frame, self.width, self.height)

    @property
    def stream(self) -> Stream:
        """Of colour or depth that a policy reads as it is."""
        if self.modality == "rgb":
            return Stream("uint8", (self.height, self.width, 3), "color")
        return Stream("uint8", (self.height, self.width, 1), "depth")

    def as_step(self, frame: np.ndarray) -> np.ndarray:
        """A decompressed frame as a step of `stream`."""
        return frame if self.modality == "rgb" else (frame * 255 + 0.5).astype(np.uint8)[..., None]

    def write_step(self, data: bytes, out: np.ndarray) -> None:
        if self.extension == "jpg":
            self._decode_jpeg(data, out)
        else:
            out[...] = self.as_step(self.decompress(data))


class CompressedFrames(NamedTuple):
    codec: FrameCodec
    files: Sequence[bytes]
    """One for each step."""

    def only(self, steps: np.ndarray) -> "CompressedFrames":
        return CompressedFrames(self.codec, [self.files[step] for step in steps])
