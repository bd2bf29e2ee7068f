"""Colour jitter, random shift, crop and blur, on a batch of frames that each have their own draw.

torchvision's colour operations take one factor for a whole batch. Each is a blend of a frame with
its version at factor 0, so here that blend is made with a factor for each frame.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.ops import roi_align
from torchvision.transforms.v2.functional import rgb_to_grayscale

from onav.data.batched import BatchedTransform
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import Augmentation
from onav.spec.streams import Arrays

_DRAWS = "image draws"
"""No stream can have this name."""
_BLUR_REACH = 3
"""A blur's kernel reaches so many deviations."""


class _Draws(NamedTuple):
    """The random numbers of N frames. Each is [N], and uniform from -1 to 1."""

    brightness: Tensor
    contrast: Tensor
    saturation: Tensor
    hue: Tensor
    blur: Tensor
    area: Tensor
    crop_down: Tensor
    crop_right: Tensor
    shift_down: Tensor
    shift_right: Tensor


class _Crop(NamedTuple):
    """The part of each frame that is kept, in shares of its sides. Each is [N, 1]."""

    top: Tensor
    left: Tensor
    side: Tensor


class ImageAugmentation(BatchedTransform):
    """Crops, shifts, recolours and blurs the images in `streams`.

    All images of a step share one draw, so depth and masks stay aligned with colour.
    """

    training_only = True
    draws = (_DRAWS,)

    def __init__(self, spec: DataSpec, *, streams: Sequence[str], settings: Augmentation) -> None:
        super().__init__(spec)
        self.reads = tuple(streams)
        self._settings = settings

    def draw(self, steps: int, random: np.random.Generator) -> Arrays:
        count = steps if self._settings.draw_per == "step" else 1
        draws = random.uniform(-1, 1, (count, len(_Draws._fields))).astype(np.float32)
        return {_DRAWS: np.broadcast_to(draws, (steps, len(_Draws._fields)))}

    def on_device(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._changed(name, streams[name], streams[_DRAWS]) for name in self.reads}

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        draws = self.draw(len(arrays[self.reads[0]]), random)[_DRAWS]
        return {
            name: self.map_lazily(frames, partial(self._changed_on_host, name, draws))
            for name, frames in arrays.items()
        }

    def _changed_on_host(
        self, name: str, draws: np.ndarray, frames: np.ndarray, first: int
    ) -> np.ndarray:
        # They are copied, since stored arrays are read-only and torch has no such tensors.
        own_draws = torch.from_numpy(draws[first : first + len(frames)].copy())
        return self._changed(name, torch.from_numpy(frames.copy()), own_draws).contiguous().numpy()

    def _changed(self, name: str, frames: Tensor, drawn: Tensor) -> Tensor:
        """Return frames [N, H, W, C] after the draws [N, 10]."""
        settings = self._settings
        draws = _Draws(*drawn.unbind(1))
        is_colour = self.spec.streams[name].kind == "color" and frames.shape[-1] == 3
        if settings.crop < 1:
            crop = _crop_of(draws, settings.crop)
            frames = _blended_crop(frames, crop) if is_colour else _nearest_crop(frames, crop)
        if settings.shift:
            frames = _shifted(frames, draws, settings.shift)
        if is_colour and (any(settings.jitter) or settings.blur):
            pixels = _jittered(_as_pixels(frames), draws, settings.jitter)
            if settings.blur:
                pixels = _blurred(pixels, (draws.blur + 1) / 2, settings.blur)
            frames = _as_frames(pixels)
        return frames


def _as_pixels(frames: Tensor) -> Tensor:
    """Turn uint8 [N, H, W, 3] into float [N, 3, H, W], still from 0 to 255."""
    return frames.movedim(3, 1).to(torch.float32, memory_format=torch.contiguous_format)


def _as_frames(pixels: Tensor) -> Tensor:
    return pixels.round_().movedim(1, 3).to(torch.uint8, memory_format=torch.contiguous_format)


def _crop_of(draws: _Draws, least_area: float) -> _Crop:
    """Return a part that has the frame's proportions."""
    side = (1 - (1 - least_area) * (draws.area + 1) / 2).sqrt()
    top = (1 - side) * (draws.crop_down + 1) / 2
    left = (1 - side) * (draws.crop_right + 1) / 2
    return _Crop(top[:, None], left[:, None], side[:, None])


def _blended_crop(frames: Tensor, crop: _Crop) -> Tensor:
    """Return each frame's part, enlarged bilinearly to the frame's size."""
    count, height, width, _ = frames.shape
    numbers = torch.arange(count, device=frames.device)[:, None]
    first_corner = [crop.left * width, crop.top * height]
    last_corner = [(crop.left + crop.side) * width, (crop.top + crop.side) * height]
    boxes = torch.cat([numbers, *first_corner, *last_corner], dim=1)
    pixels = roi_align(_as_pixels(frames), boxes, (height, width), sampling_ratio=1, aligned=True)
    return _as_frames(pixels)


def _nearest_crop(frames: Tensor, crop: _Crop) -> Tensor:
    """Return each frame's part, enlarged without blending, since a mean of two ids is neither."""
    rows, columns = _places_in(frames)
    source_rows = crop.top * len(rows) + crop.side * (rows + 0.5)
    source_columns = crop.left * len(columns) + crop.side * (columns + 0.5)
    return _taken(frames, source_rows, source_columns)


def _shifted(frames: Tensor, draws: _Draws, most: float) -> Tensor:
    """Return the frames moved by whole pixels, with their edges repeated where they moved away."""
    rows, columns = _places_in(frames)
    down = (draws.shift_down * (most * len(rows))).round()
    right = (draws.shift_right * (most * len(columns))).round()
    return _taken(frames, rows - down[:, None], columns - right[:, None])


def _places_in(frames: Tensor) -> tuple[Tensor, Tensor]:
    _, height, width, _ = frames.shape
    return torch.arange(height, device=frames.device), torch.arange(width, device=frames.device)


def _taken(frames: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the `rows` [N, H] and `columns` [N, W] of each frame, or else the nearest that are."""
    count, height, width, _ = frames.shape
    numbers = torch.arange(count, device=frames.device)[:, None, None]
    rows = rows.long().clamp(0, height - 1)
    columns = columns.long().clamp(0, width - 1)
    return frames[numbers, rows[:, :, None], columns[:, None, :]]


def _jittered(pixels: Tensor, draws: _Draws, jitter: Sequence[float]) -> Tensor:
    brightness, contrast, saturation, hue = jitter
    if brightness:
        pixels = _blended(pixels, 0.0, 1 + brightness * draws.brightness)
    if contrast:
        # In float32, this sum would depend on how it is split among threads.
        mean = rgb_to_grayscale(pixels).mean((1, 2, 3), keepdim=True, dtype=torch.float64)
        pixels = _blended(pixels, mean.float(), 1 + contrast * draws.contrast)
    if saturation:
        pixels = _blended(pixels, rgb_to_grayscale(pixels), 1 + saturation * draws.saturation)
    if hue:
        pixels = _hue_turned(pixels, hue * draws.hue)
    return pixels


def _blended(pixels: Tensor, at_zero: Tensor | float, factors: Tensor) -> Tensor:
    """Move each frame from what it would be at factor 0. This writes into `pixels`."""
    return pixels.sub_(at_zero).mul_(factors[:, None, None, None]).add_(at_zero).clamp_(0, 255)


def _hue_turned(pixels: Tensor, turns: Tensor) -> Tensor:
    """Turn each frame's hue by a share of the circle, and keep HSV's saturation and value."""
    red, green, blue = pixels.split(1, dim=1)
    value = pixels.amax(1, keepdim=True)
    chroma = value - pixels.amin(1, keepdim=True)
    # The hue is counted in sixths of the circle, so that red is at 0, green at 2 and blue at 4.
    not_red = torch.where(value == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = torch.where(value == red, green - blue, not_red) / chroma.clamp(min=1e-6)
    hue += 6 * turns[:, None, None, None]
    # A channel is whole within 1 of its own hue, and lacks all the chroma from 2 away.
    own_hues = 2 * torch.arange(3, device=pixels.device)[:, None, None]
    distances = (hue + (3 - own_hues)).remainder_(6).sub_(3).abs_()
    return value - distances.sub_(1).clamp_(0, 1).mul_(chroma)


def _blurred(pixels: Tensor, shares: Tensor, most: float) -> Tensor:
    """Blur each frame with a Gaussian, whose deviation is its share of `most` pixels."""
    count, channels, height, width = pixels.shape
    reach = min(math.ceil(_BLUR_REACH * most), max(height, width))
    offsets = torch.arange(-reach, reach + 1, device=pixels.device)
    deviations = (shares * most).clamp(min=1e-3)[:, None]
    kernels = (-0.5 * (offsets / deviations) ** 2).softmax(1).repeat_interleave(channels, dim=0)
    planes = F.pad(pixels, [reach] * 4, mode="replicate").flatten(0, 1)
    planes = F.conv2d(planes, kernels[:, None, None, :], groups=len(kernels))
    planes = F.conv2d(planes, kernels[:, None, :, None], groups=len(kernels))
    return planes.unflatten(0, (count, channels))
