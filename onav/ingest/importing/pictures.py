"""From a source's pictures to the files that a dataset stores. A JPEG that fits is copied."""

from dataclasses import dataclass
from functools import cache
from typing import TypeGuard

import numpy as np
import simplejpeg

from onav.formats.codecs import FrameCodec
from onav.ingest.assumed_protocol import Size, has_proportions
from onav.ingest.importing.image_files import colour_in, open_image
from onav.ingest.importing.source import Picture, Unusable
from onav.spec.protocol import Camera
from onav.spec.sensors import scale_depth
from onav.support.frame_operations import as_jpeg

_JPEG_START = b"\xff\xd8"
_JPEG_END = b"\xff\xd9"
_QUALITIES = range(1, 101)


def size_of(picture: Picture) -> Size:
    if isinstance(picture, bytes):
        return Size(*open_image(picture).size)
    return Size(picture.shape[1], picture.shape[0])


def jpeg_quality(picture: Picture) -> int | None:
    """Return the quality that compresses most like a JPEG's own tables. Others have none."""
    if not (isinstance(picture, bytes) and picture.startswith(_JPEG_START)):
        return None
    table = _luminance_table(picture)
    return min(_QUALITIES, key=lambda quality: np.abs(_table_at(quality) - table).sum())


def _luminance_table(jpeg: bytes) -> np.ndarray:
    return np.array(open_image(jpeg).quantization[0])  # type: ignore[attr-defined]


@cache
def _table_at(quality: int) -> np.ndarray:
    return _luminance_table(as_jpeg(np.zeros((8, 8, 3), np.uint8), quality))


@dataclass(frozen=True)
class FrameStore:
    """Makes the stored files of one camera's pictures."""

    codec: FrameCodec
    camera: Camera
    copies_jpegs: bool
    crops: bool

    def can_copy(self, picture: Picture) -> TypeGuard[bytes]:
        """Return True for a JPEG of the stored size that is not cut short."""
        if not (self.copies_jpegs and isinstance(picture, bytes) and picture.endswith(_JPEG_END)):
            return False
        try:
            height, width, colours, _ = simplejpeg.decode_jpeg_header(picture)
        except ValueError:
            return False
        has_size = (width, height) == (self.codec.width, self.codec.height)
        return has_size and colours in ("YCbCr", "Gray")

    def encoded(self, picture: Picture) -> bytes:
        frame = self._in_proportion(colour_in(picture) if isinstance(picture, bytes) else picture)
        if self.codec.modality == "depth":
            frame = scale_depth(np.nan_to_num(frame.astype(np.float32)), self.camera)
        return self.codec.compress(frame)

    def _in_proportion(self, frame: np.ndarray) -> np.ndarray:
        size = size_of(frame)
        if has_proportions(size, self.camera):
            return frame
        if not self.crops:
            raise Unusable(
                "frames of another shape",
                f"it has a frame of {size}, and the camera's are {Size.of(self.camera)}",
            )
        aspect = self.camera.width / self.camera.height
        width = min(size.width, round(size.height * aspect))
        height = min(size.height, round(size.width / aspect))
        top = (size.height - height) // 2
        left = (size.width - width) // 2
        return frame[top : top + height, left : left + width]
