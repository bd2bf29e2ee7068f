"""What timm's and transformers' models share: their view of a frame, and their output's form."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from onav.encoders.encoder import Encoder
from onav.encoders.views import View
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.errors import OnavError, is_out_of_memory, log, reason_of
from onav.support.frame_operations import Operation
from onav.support.limits import FRAME_SIDE

Size = int | tuple[int, int]
"""A size is a square's side, or height and width. PositiveInt here would crash msgspec 0.23."""
Output = Literal["pooled", "tokens"]


def as_pair(size: Size) -> tuple[int, int]:
    pair = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(pair) < 1:
        raise OnavError(f"An encoder's `size` and `grid` must be positive, unlike {size}.")
    FRAME_SIDE.check(max(pair), "An encoder's `size` or `grid`")
    return pair


class Backbone(Encoder):
    """A pretrained image model. Subclasses set its view and statistics, and run the model."""

    only_encodes = "frames"

    def __init__(
        self, sensor: Modality, camera: Camera, name: str, output: Output, grid: Size | None
    ) -> None:
        super().__init__(sensor, camera)
        if grid is not None and output != "tokens":
            raise OnavError(f"{name}: `grid` pools tokens, so set `output` to tokens.")
        self._name = name
        self._grid = None if grid is None else as_pair(grid)
        self._frame = (camera.height, camera.width)
        self.kind = "tokens" if output == "tokens" else "vector"
        self._has_run = False

    def _set_view(self, view: View, resampling: int, fill: Sequence[int] = (0, 0, 0)) -> None:
        """Set the view, the number of Pillow's filter, and the colour of any borders."""
        self._view = view
        self._size = view.size
        self._operations = view.operations(Image.Resampling(resampling).name.lower(), fill)

    def _require_whole_patches(self, patch: tuple[int, int]) -> None:
        """Refuse a size at which the model would drop the frame's edge."""
        for side, step in zip(self._size, patch, strict=True):
            if side % step:
                raise OnavError(f"{self._name}: `size` must be a multiple of {step}, its patch.")

    def _set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    def _tell_of_crop(self) -> None:
        whole = self.camera.hfov_degrees
        share = self._size[1] / self._view.resized[1]
        if share < 1:
            seen = 2 * math.degrees(math.atan(share * math.tan(math.radians(whole) / 2)))
            log.info(
                f"{self._name} crops the camera's {whole:.0f}° of view to {seen:.0f}°. With "
                "`preprocessing: whole` it sees all."
            )

    def crop(self) -> tuple[slice, slice]:
        rows, columns = map(_in_frame, self._view.window, self._view.resized, self._frame)
        return rows, columns

    def frame_operations(self) -> list[Operation]:
        if self.sensor == "depth":
            return [{"do": "to_bytes", "channels": 3}, *self._operations]
        return list(self._operations)

    def forward(self, batch: Tensor) -> Tensor:
        try:
            output = self._output(batch)
        except (RuntimeError, AttributeError) as error:
            if self._has_run or is_out_of_memory(error):
                raise
            # Libraries do not say which sizes and outputs a model has, so the first frame tells.
            raise OnavError(
                f"{self._name} cannot run with `size` {list(self._size)} and this `output` "
                f"({reason_of(error)}). Change those, or name another model."
            ) from None
        self._has_run = True
        return output

    def _output(self, batch: Tensor) -> Tensor:
        normalised = (batch / 255 - self.get_buffer("mean")) / self.get_buffer("std")
        pixels = rearrange(normalised, "n h w c -> n c h w")
        if self.kind == "vector":
            return self._pooled(pixels)
        tokens = self._tokens(pixels)
        if self._grid:
            tokens = F.adaptive_avg_pool2d(tokens.movedim(3, 1), self._grid).movedim(1, 3)
        return tokens

    def _pooled(self, pixels: Tensor) -> Tensor:
        """Return features [N, F] of pixels [N, 3, H, W]."""
        raise NotImplementedError

    def _tokens(self, pixels: Tensor) -> Tensor:
        """Return tokens [N, rows, columns, F] of pixels [N, 3, H, W]."""
        raise NotImplementedError


def _in_frame(span: slice, resized: int, full: int) -> slice:
    return slice(round(span.start * (full / resized)), round(span.stop * (full / resized)))


def patches_among(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """Return a ViT's [N, K, F] as [N, rows, columns, F], without class and register tokens."""
    return tokens[:, -rows * columns :].unflatten(1, (rows, columns))
