"""Frames kept as pixels, for a policy that learns its own encoder."""

import numpy as np
from PIL import Image

from onav.encoders.interface import Encoder
from onav.support.settings import PositiveInt
from onav.task.protocol import Camera
from onav.task.sensors import Sensor


class SmallFrames(Encoder):
    """Averages a frame down to `width` by `height`, with one byte for each channel."""

    def __init__(
        self, sensor: Sensor, camera: Camera, *, width: PositiveInt = 64, height: PositiveInt = 48
    ) -> None:
        super().__init__(sensor, camera)
        self._size = (width, height)

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        if frame.shape[1::-1] != self._size:
            frame = np.asarray(Image.fromarray(frame).resize(self._size, Image.Resampling.BOX))
        return frame if self.sensor == "rgb" else (frame * 255 + 0.5).astype(np.uint8)[..., None]
