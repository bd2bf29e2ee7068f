"""What onav asks of an encoder."""

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from onav.spec.protocol import Camera
from onav.spec.sensors import Sensor
from onav.support.settings import PositiveInt


class Encoder(nn.Module):
    """A frozen function of one sensor's frames. Its options are keyword-only arguments."""

    def __init__(self, sensor: Sensor, camera: Camera) -> None:
        super().__init__()
        self.sensor, self.camera = sensor, camera

    def load_pretrained(self) -> None:
        """Fetch the weights. This happens once; datasets and policies then hold a copy.

        An option named `weights` may say where from. It is not stored.
        """

    def crop(self) -> tuple[slice, slice]:
        """The rows and columns of the camera's frame that the encoder sees."""
        return slice(None), slice(None)

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        """Takes uint8 [H, W, 3] for rgb, or float32 [H, W] from 0 to 1 for depth."""
        return frame

    def forward(self, batch: Tensor) -> Tensor:
        """From preprocessed frames to features [N, F], or to uint8 frames [N, h, w, C]."""
        return batch

    @torch.no_grad()
    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        """Features are rounded to float16 here, so that acting sees what training saw."""
        batch = torch.from_numpy(np.stack([self.preprocess(frame) for frame in frames]))
        encoded: Tensor = self(batch.to(device))
        return (encoded if encoded.dtype == torch.uint8 else encoded.half()).cpu().numpy()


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
