"""The frames of a video at given times."""

import math
from collections.abc import Iterator, Mapping
from typing import IO, Any

import av
import numpy as np

from onav.ingest.importing.source import Unusable
from onav.support.limits import check_frame

_DEPTH_CODES = 4095


def frames_at(file: IO[bytes], times: np.ndarray, tolerance: float) -> Iterator[av.VideoFrame]:
    """Yield the frame at each of some rising times, in seconds. One that is missing is a fault."""
    file.seek(0)
    # With its format given, a file cannot pose as a playlist that names other files.
    with av.open(file, "r", format="mp4") as container:
        stream = container.streams.video[0]
        check_frame(stream.width, stream.height, "a video's frame")
        assert stream.time_base
        container.seek(math.floor((times[0] - tolerance) / stream.time_base), stream=stream)
        frames = (frame for frame in container.decode(stream) if frame.pts is not None)
        for time in times.tolist():
            frame = next((each for each in frames if each.time >= time - tolerance), None)
            if frame is None or frame.time > time + tolerance:
                raise Unusable("frames and steps differ", f"its video has no frame at {time:.3f} s")
            yield frame


def metres_in(frame: av.VideoFrame, settings: Mapping[str, Any]) -> np.ndarray:
    """Undo the 12-bit codes in which LeRobot stores depth. Its lowest code is no reading."""
    nearest = settings.get("video.depth_min", 0.01)
    farthest = settings.get("video.depth_max", 10.0)
    shares = frame.to_ndarray(format="gray12le").astype(np.float32) / _DEPTH_CODES
    metres = nearest + shares * (farthest - nearest)
    if settings.get("video.use_log", True):
        shift = settings.get("video.shift", 3.5)
        metres = (nearest + shift) * ((farthest + shift) / (nearest + shift)) ** shares - shift
    return np.where(shares > 0, metres, 0).astype(np.float32)
