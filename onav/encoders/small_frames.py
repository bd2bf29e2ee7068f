"""Frames kept as pixels, for a policy that learns its own encoder."""

import numpy as np
import torch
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

    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        # As one tall picture. Frames end on whole rows before and after, so none bleeds.
        width, height = self._size
        tall = Image.fromarray(np.concatenate(frames))
        small = np.array(tall.resize((width, height * len(frames)), Image.Resampling.BOX))
        if self.sensor == "depth":
            small = (small * 255 + 0.5).astype(np.uint8)
        return small.reshape(len(frames), height, width, -1)
