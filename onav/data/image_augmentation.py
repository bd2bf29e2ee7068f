"""Colour jitter, random shift, crop and blur."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from onav.data.transforms import Transform
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import Augmentation
from onav.spec.streams import Arrays


class _Draw(NamedTuple):
    """The random numbers of one step, which are each uniform from -1 to 1."""

    brightness: float
    contrast: float
    saturation: float
    hue: float
    blur: float
    area: float
    crop_down: float
    crop_right: float
    shift_down: float
    shift_right: float


class ImageAugmentation(Transform):
    """Crops, shifts, recolours and blurs the images in `streams`.

    All images of a step share one draw, so depth and masks stay aligned with colour. Pillow does
    the work, since its results never depend on the number of threads.
    """

    training_only = True
    reads_lazily = True

    def __init__(self, spec: DataSpec, *, streams: Sequence[str], settings: Augmentation) -> None:
        super().__init__(spec)
        self.reads = tuple(streams)
        self._settings = settings

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        steps = len(arrays[self.reads[0]])
        count = steps if self._settings.draw_per == "step" else 1
        draws = random.uniform(-1, 1, (count, len(_Draw._fields)))
        draws = np.broadcast_to(draws, (steps, len(_Draw._fields)))
        return {
            name: self.map_lazily(frames, partial(self._changed, name, draws))
            for name, frames in arrays.items()
        }

    def _changed(self, name: str, draws: np.ndarray, frames: np.ndarray, first: int) -> np.ndarray:
        is_colour = self.spec.streams[name].kind == "color" and frames.shape[-1] == 3
        changed = np.empty_like(frames)
        for step, frame in enumerate(frames):
            draw = _Draw(*draws[first + step].tolist())
            if self._settings.crop < 1:
                frame = self._cropped(frame, draw, is_colour)
            if self._settings.shift:
                frame = self._shifted(frame, draw)
            if is_colour:
                frame = self._recoloured(frame, draw)
            changed[step] = frame
        return changed

    def _cropped(self, frame: np.ndarray, draw: _Draw, is_colour: bool) -> np.ndarray:
        """Return a part of the frame that has its proportions, enlarged to its size."""
        height, width, _ = frame.shape
        side = (1 - (1 - self._settings.crop) * (draw.area + 1) / 2) ** 0.5
        top = (1 - side) * (draw.crop_down + 1) / 2
        left = (1 - side) * (draw.crop_right + 1) / 2
        if is_colour:
            box = (left * width, top * height, (left + side) * width, (top + side) * height)
            picture = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR, box)
            return np.asarray(picture)
        rows = (top * height + side * (np.arange(height) + 0.5)).astype(int)
        columns = (left * width + side * (np.arange(width) + 0.5)).astype(int)
        return frame.take(rows, 0, mode="clip").take(columns, 1, mode="clip")

    def _shifted(self, frame: np.ndarray, draw: _Draw) -> np.ndarray:
        """Return the frame moved, with its edge repeated where it has moved away."""
        for axis, share in enumerate((draw.shift_down, draw.shift_right)):
            length = frame.shape[axis]
            sources = np.arange(length) - round(share * self._settings.shift * length)
            frame = frame.take(sources, axis, mode="clip")
        return frame

    def _recoloured(self, frame: np.ndarray, draw: _Draw) -> np.ndarray:
        brightness, contrast, saturation, hue = self._settings.jitter
        picture = Image.fromarray(frame)
        if brightness:
            picture = ImageEnhance.Brightness(picture).enhance(1 + brightness * draw.brightness)
        if contrast:
            picture = ImageEnhance.Contrast(picture).enhance(1 + contrast * draw.contrast)
        if saturation:
            picture = ImageEnhance.Color(picture).enhance(1 + saturation * draw.saturation)
        if hue:
            turned = (np.arange(256) + round(255 * hue * draw.hue)) % 256
            table = [*turned.tolist(), *range(256), *range(256)]
            picture = picture.convert("HSV").point(table).convert("RGB")
        if self._settings.blur:
            deviation = self._settings.blur * (draw.blur + 1) / 2
            picture = picture.filter(ImageFilter.GaussianBlur(deviation))
        return np.asarray(picture)
