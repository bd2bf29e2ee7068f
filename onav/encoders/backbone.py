"""What timm's and transformers' models share: their view of a frame, and their output's form."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Literal

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from onav.data import traced_frames
from onav.encoders.encoder import Encoder
from onav.encoders.views import View
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.errors import OnavError, is_out_of_memory, log, reason_of
from onav.support.limits import FRAME_SIDE
from onav.support.resampling import resample

Size = int | tuple[int, int]
"""A square's side, or height and width. With PositiveInt in this union, msgspec 0.23 crashes."""
Output = Literal["pooled", "tokens"]


def as_pair(size: Size) -> tuple[int, int]:
    pair = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(pair) < 1:
        raise OnavError(f"An encoder's `size` and `grid` must be positive, unlike {size}.")
    FRAME_SIDE.check(max(pair), "An encoder's `size` or `grid`")
    return pair


class Backbone(Encoder):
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
        """`fill` is the colour of any borders."""
        self._view = view
        self._size = view.size
        self._resampling = Image.Resampling(resampling)
        self._fill = np.array(fill, np.uint8)

    def _require_whole_patches(self, patch: tuple[int, int]) -> None:
        """Or the model would drop the frame's edge."""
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
        sides = zip(self._view.window, self._frame, self._view.resized, strict=True)
        rows, columns = (
            slice(round(span.start * (full / resized)), round(span.stop * (full / resized)))
            for span, full, resized in sides
        )
        return rows, columns

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        if self.sensor == "depth":
            frame = np.repeat((frame * 255 + 0.5).astype(np.uint8)[..., None], 3, axis=2)
        height, width = self._view.resized
        frame = resample(frame, width, height, self._resampling)[self._view.window]
        if not self._view.has_borders:
            return frame
        return np.pad(frame, (*self._view.borders, (0, 0))) + self._coloured_borders

    def _traced_preprocess(self, frame: Tensor) -> Tensor:
        if self.sensor == "depth":
            frame = traced_frames.as_bytes(frame).expand(-1, -1, 3)
        height, width = self._view.resized
        frame = traced_frames.resample(frame, width, height, self._resampling)[self._view.window]
        if not self._view.has_borders:
            return frame
        rows, columns = self._view.borders
        padded = F.pad(frame.float(), (0, 0, *columns, *rows))
        return (padded + torch.from_numpy(self._coloured_borders)).to(torch.uint8)

    @cached_property
    def _coloured_borders(self) -> np.ndarray:
        """The model's input with nothing but its borders: uint8 [h, w, 3], and 0 within them."""
        (top, bottom), (left, right) = self._view.borders
        height, width = self._size
        picture = np.tile(self._fill, (height, width, 1))
        picture[top : height - bottom, left : width - right] = 0
        return picture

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
        """[N, 3, H, W] to [N, F]."""
        raise NotImplementedError

    def _tokens(self, pixels: Tensor) -> Tensor:
        """[N, 3, H, W] to [N, rows, columns, F]."""
        raise NotImplementedError


def patches_among(tokens: Tensor, rows: int, columns: int) -> Tensor:
    """A ViT's [N, K, F] to [N, rows, columns, F], without its class and register tokens."""
    return tokens[:, -rows * columns :].unflatten(1, (rows, columns))
