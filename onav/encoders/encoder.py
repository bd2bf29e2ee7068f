"""What onav asks of an encoder, and the simplest one."""

from collections.abc import Collection, Sequence
from typing import ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn

from onav.formats.migrate import upgraded_encoder_options, were_formerly_stored_for
from onav.spec.protocol import Camera
from onav.spec.streams import Kind, Modality
from onav.support.components import Component, build, import_class, with_defaults
from onav.support.frame_operations import Operation, prepare
from onav.support.limits import FRAME_SIDE
from onav.support.settings import PositiveInt


class Encoder(nn.Module):
    """A function of one sensor's frames, run ahead or inside the policy.

    Its options are keyword-only arguments. A subclass may declare the `kind` of the stream that it
    gives. If it does not, [h, w, C] is taken for an image and anything else for a vector.

    One that sets `reads_depth_too` gets colour frames with their depth as a fourth channel. One
    that sets `only_encodes` to `frames` or `text` is refused for a stream of the other sort.

    Args:
        sensor: The modality of the frames, `rgb` or `depth`.
        camera: The camera that the frames come from, with its `width` and `height`.
    """

    kind: Kind | None = None
    reads_depth_too: ClassVar[bool] = False
    only_encodes: ClassVar[Literal["frames", "text"] | None] = None

    def __init__(self, sensor: Modality, camera: Camera) -> None:
        super().__init__()
        self.sensor = sensor
        self.camera = camera

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        """Return its options as a dataset or a policy holds them, to build it with no network.

        Args:
            options: The recipe's options, with their defaults.
            earlier: The options in the folder or the policy that is being continued, or else {}.
        """
        return options

    def load_pretrained(self) -> None:
        """Fetch the weights. This happens once; datasets and policies then hold a copy.

        An option named `weights` may say where from. It is not stored.
        """

    def crop(self) -> tuple[slice, slice]:
        """Return the rows and columns of the camera's frame that the encoder sees."""
        return slice(None), slice(None)

    def frame_operations(self) -> list[Operation]:
        """Return what is done to each frame before `forward`, in a form that can be exported.

        One operation is `{"do": "resize", "width": 64, "height": 48, "method": "bilinear"}`. The
        manual's page on deploying lists the others.
        """
        return []

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        """Return one frame as `forward` wants it. By default it follows `frame_operations`.

        An encoder that overrides this cannot be exported.

        Args:
            frame: The frame is uint8 [H, W, 3] for rgb, or float32 [H, W] from 0 to 1 for depth.
        """
        return prepare(frame[None], self.frame_operations())[0]

    def forward(self, batch: Tensor) -> Tensor:
        """Return features [N, F], tokens [N, rows, columns, F], or uint8 frames [N, h, w, C].

        Args:
            batch: N preprocessed frames.
        """
        return batch

    @torch.no_grad()
    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        """Return what is stored. Features are rounded to float16, so acting sees what training saw.

        Args:
            frames: The frames as the camera gives them.
            device: The device that holds its weights.
        """
        batch = preprocessed(self, frames)
        if batch.dtype == np.uint8 and not overrides(self, "forward"):
            return batch
        return stored_output(self, torch.from_numpy(batch).to(device)).cpu().numpy()

    def check_texts(self, texts: Collection[str]) -> None:
        """Raise an OnavError if an encoder of text cannot read one of these, before work begins.

        Args:
            texts: The texts of all goals that a job will meet.
        """


def overrides(encoder: Encoder, method: str) -> bool:
    return getattr(type(encoder), method) is not getattr(Encoder, method)


def preprocessed(encoder: Encoder, frames: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
    """Return the batch for an encoder's `forward`. Operations take all frames at once."""
    if overrides(encoder, "preprocess"):
        return np.stack([encoder.preprocess(frame) for frame in frames])
    return np.ascontiguousarray(prepare(np.array(frames), encoder.frame_operations()))


def stored_output(encoder: Encoder, batch: Tensor) -> Tensor:
    """Return an encoder's output in the type that is stored: uint8, or else float16."""
    output: Tensor = encoder(batch)
    if output.dtype == torch.uint8:
        return output
    return output.half()


def stored_options(component: Component, earlier: Component | None = None) -> Component:
    """Return an encoder's options as a dataset or a policy holds them.

    `earlier` are those of the folder or the policy that is being continued. If they were made of
    this very component, they stand, whatever its options have come to mean since.
    """
    options = with_defaults(component, Encoder)
    if earlier and were_formerly_stored_for(earlier, component):
        if "weights" in options:
            return earlier | {"weights": options["weights"]}
        return dict(earlier)
    return import_class(options["class_path"], Encoder).options_to_store(options, earlier or {})


def build_encoder(stored: Component, sensor: Modality, camera: Camera) -> Encoder:
    """Build an encoder from stored options, with the meaning that they had when they were."""
    return build(upgraded_encoder_options(stored), Encoder, sensor, camera)


def without_source(options: Component) -> Component:
    """Return options without where the weights came from, since the weights are stored too."""
    return {key: value for key, value in options.items() if key != "weights"}


class SmallFrames(Encoder):
    """Averages a frame down to `width` by `height`, with one byte for each channel.

    Args:
        sensor: The modality of the frames, `rgb` or `depth`.
        camera: The camera that the frames come from.
        width: The width of the result, in pixels.
        height: The height of the result, in pixels.
    """

    only_encodes = "frames"

    def __init__(
        self, sensor: Modality, camera: Camera, *, width: PositiveInt = 64, height: PositiveInt = 48
    ) -> None:
        super().__init__(sensor, camera)
        FRAME_SIDE.check(max(width, height), "A side of SmallFrames")
        self._size = (width, height)
        self.kind = "depth" if sensor == "depth" else "color"

    def frame_operations(self) -> list[Operation]:
        width, height = self._size
        averaging = {"do": "resize", "width": width, "height": height, "method": "box"}
        if self.sensor == "depth":
            return [averaging, {"do": "to_bytes", "channels": 1}]
        return [averaging]
