"""What timm's and transformers' models share: their view of a frame, and their output's form."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor
from torch.nn import functional as F

from onav.data import traced_frames
from onav.data.resampling import resample
from onav.encoders.encoder import Encoder
from onav.spec.protocol import Camera, Modality
from onav.support.errors import OnavError, is_out_of_memory, log, reason_of

Size = int | tuple[int, int]
"""A square's side, or height and width. With PositiveInt in this union, msgspec 0.23 crashes."""
Output = Literal["pooled", "tokens"]


def as_pair(size: Size) -> tuple[int, int]:
    pair = (size, size) if isinstance(size, int) else (size[0], size[1])
    if min(pair) < 1:
        raise OnavError(f"An encoder's `size` and `grid` must be positive, unlike {size}.")
    return pair


class Backbone(Encoder):
    def __init__(
        self, sensor: Modality, camera: Camera, name: str, output: Output, grid: Size | None
    ) -> None:
        super().__init__(sensor, camera)
        if grid and output != "tokens":
            raise OnavError(f"{name}: `grid` pools tokens, so set `output` to tokens.")
        self._name, self._grid = name, as_pair(grid) if grid else None
        self.kind = "tokens" if output == "tokens" else "vector"
        self._has_run = False

    def _set_view(self, size: tuple[int, int], kept: float | None, resampling: int) -> None:
        """The model gets `size`: the whole frame, or the centre's share `kept` of a side."""
        self._size, self._resampling = size, Image.Resampling(resampling)
        height, width = (int(side / (kept or 1)) for side in size)
        if kept and height * self.camera.width >= width * self.camera.height:
            width = height * self.camera.width // self.camera.height
        elif kept:
            height = width * self.camera.height // self.camera.width
        self._resized = (height, width)
        self._corner = [round((a - b) / 2) for a, b in zip(self._resized, size, strict=True)]

    def _require_whole_patches(self, patch: tuple[int, int]) -> None:
        """Or the model would drop the frame's edge."""
        for side, step in zip(self._size, patch, strict=True):
            if side % step:
                raise OnavError(f"{self._name}: `size` must be a multiple of {step}, its patch.")

    def _set_statistics(self, mean: Sequence[float], std: Sequence[float]) -> None:
        self.register_buffer("mean", torch.tensor(mean), persistent=False)
        self.register_buffer("std", torch.tensor(std), persistent=False)

    def _tell_of_crop(self) -> None:
        whole, share = self.camera.hfov_degrees, self._size[1] / self._resized[1]
        if share < 1:
            seen = 2 * math.degrees(math.atan(share * math.tan(math.radians(whole) / 2)))
            log.info(
                f"{self._name} crops the camera's {whole:.0f}° of view to {seen:.0f}°. With "
                "`preprocessing: whole` it sees all."
            )

    def crop(self) -> tuple[slice, slice]:
        frame = (self.camera.height, self.camera.width)
        rows, columns = (
            slice(round(start * (full / resized)), round((start + side) * (full / resized)))
            for start, side, full, resized in zip(
                self._corner, self._size, frame, self._resized, strict=True
            )
        )
        return rows, columns

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        if self.sensor == "depth":
            frame = np.repeat((frame * 255 + 0.5).astype(np.uint8)[..., None], 3, axis=2)
        frame = resample(frame, self._resized[1], self._resized[0], self._resampling)
        return frame[self._window]

    def _traced_preprocess(self, frame: Tensor) -> Tensor:
        if self.sensor == "depth":
            frame = traced_frames.as_bytes(frame).expand(-1, -1, 3)
        frame = traced_frames.resample(frame, self._resized[1], self._resized[0], self._resampling)
        return frame[self._window]

    @property
    def _window(self) -> tuple[slice, slice]:
        (top, left), (height, width) = self._corner, self._size
        return slice(top, top + height), slice(left, left + width)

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
