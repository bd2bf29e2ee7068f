"""What onav asks of an encoder, and the simplest one."""

from typing import ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from onav.data import traced_frames
from onav.spec.protocol import Camera
from onav.spec.streams import Kind, Modality
from onav.support.components import Component, build, import_class, with_defaults
from onav.support.fingerprints import differences
from onav.support.limits import FRAME_SIDE
from onav.support.resampling import resample
from onav.support.settings import PositiveInt


class Encoder(nn.Module):
    """A function of one sensor's frames, run ahead or inside the policy.

    Its options are keyword-only arguments. A subclass may declare the `kind` of the stream that it
    gives. If it does not, [h, w, C] is taken for an image and anything else for a vector.

    Args:
        sensor: `rgb` or `depth`.
        camera: The one that the frames come from, with its `width` and `height`.
    """

    kind: Kind | None = None
    _with_depth: ClassVar[bool] = False
    """Whether its colour frames come with their depth as a fourth channel."""

    def __init__(self, sensor: Modality, camera: Camera) -> None:
        super().__init__()
        self.sensor, self.camera = sensor, camera

    @classmethod
    def _as_stored(cls, options: Component, earlier: Component) -> Component:
        """Its options as a dataset or a policy holds them, to build it from with no network.

        `earlier` is what the policy that is being continued holds, if there is one.
        """
        return options

    @classmethod
    def _as_formerly(cls, options: Component, stored: Component) -> Component:
        """Return today's options for what releases 1 and 2 made of `options`.

        Options that a later release stored come back as they are. `stored` gives any value that
        was left to a shipped recipe or a default then.
        """
        return options

    def load_pretrained(self) -> None:
        """Fetch the weights. This happens once; datasets and policies then hold a copy.

        An option named `weights` may say where from. It is not stored.
        """

    def crop(self) -> tuple[slice, slice]:
        """The rows and columns of the camera's frame that the encoder sees."""
        return slice(None), slice(None)

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        """One frame as `forward` wants it.

        Args:
            frame: uint8 [H, W, 3] for rgb, or float32 [H, W] from 0 to 1 for depth.
        """
        return frame

    def _traced_preprocess(self, frame: Tensor) -> Tensor:
        """`preprocess` in tensor operations, for export."""
        return frame

    def _traced_encode(self, frame: Tensor) -> Tensor:
        """`encode` of one frame in tensor operations, for export."""
        encoded: Tensor = self(self._traced_preprocess(frame)[None])[0]
        return encoded if encoded.dtype == torch.uint8 else encoded.half()

    def forward(self, batch: Tensor) -> Tensor:
        """Features [N, F], tokens [N, rows, columns, F], or uint8 frames [N, h, w, C].

        Args:
            batch: N preprocessed frames.
        """
        return batch

    @torch.no_grad()
    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        """What is stored. Features are rounded to float16, so acting sees what training saw.

        Args:
            frames: As the camera gives them.
            device: Where its weights are.
        """
        batch = torch.from_numpy(np.stack([self.preprocess(frame) for frame in frames]))
        encoded: Tensor = self(batch.to(device))
        return (encoded if encoded.dtype == torch.uint8 else encoded.half()).cpu().numpy()


def stored_options(component: Component, earlier: Component | None = None) -> Component:
    """Return an encoder's options as a dataset or a policy holds them.

    `earlier` are those of the folder or the policy that is being continued. If release 1 or 2 made
    them of this very component, they stand, whatever its options have come to mean since.
    """
    options = with_defaults(component, Encoder)
    if earlier and _was_made_of(earlier, component):
        source = {"weights": options["weights"]} if "weights" in options else {}
        return earlier | source
    return import_class(options["class_path"], Encoder)._as_stored(options, earlier or {})


def _was_made_of(stored: Component, component: Component) -> bool:
    if stored["class_path"] != component["class_path"]:
        return False
    cls = import_class(component["class_path"], Encoder)
    then = cls._as_formerly(stored, stored)
    if then == stored:
        return False
    now = cls._as_formerly(component, stored)
    changes = differences(with_defaults(then, Encoder), with_defaults(now, Encoder))
    return all(name.partition(".")[0] in ("weights", "architecture") for name, _, _ in changes)


def build_encoder(stored: Component, sensor: Modality, camera: Camera) -> Encoder:
    """Build an encoder from stored options, with the meaning that they had when they were."""
    options = import_class(stored["class_path"], Encoder)._as_formerly(stored, stored)
    return build(options, Encoder, sensor, camera)


def without_source(options: Component) -> Component:
    """Where the weights came from is not stored: they themselves are."""
    return {key: value for key, value in options.items() if key != "weights"}


class SmallFrames(Encoder):
    """Averages a frame down to `width` by `height`, with one byte for each channel.

    Args:
        sensor: `rgb` or `depth`.
        camera: The one that the frames come from.
        width: In pixels.
        height: In pixels.
    """

    def __init__(
        self, sensor: Modality, camera: Camera, *, width: PositiveInt = 64, height: PositiveInt = 48
    ) -> None:
        super().__init__(sensor, camera)
        FRAME_SIDE.check(max(width, height), "A side of SmallFrames")
        self._size = (width, height)
        self.kind = "depth" if sensor == "depth" else "color"

    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        # Resized as one tall picture. Each frame spans whole output rows, so they never mix.
        width, height = self._size
        small = resample(np.concatenate(frames), width, height * len(frames), Image.Resampling.BOX)
        if self.sensor == "depth":
            small = (small * 255 + 0.5).astype(np.uint8)
        return small.reshape(len(frames), height, width, -1)

    def _traced_encode(self, frame: Tensor) -> Tensor:
        small = traced_frames.resample(frame, *self._size, Image.Resampling.BOX)
        return traced_frames.as_bytes(small) if self.sensor == "depth" else small
