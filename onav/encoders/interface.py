"""What onav asks of an encoder."""

import numpy as np
import torch
from torch import Tensor, nn

from onav.task.protocol import Camera
from onav.task.sensors import Sensor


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
