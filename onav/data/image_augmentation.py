"""Colour jitter, random shift, crop and blur."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from onav.data.transforms import Transform
from onav.formats.deferred import mapped
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import Augmentation
from onav.spec.streams import Arrays


class _Draw(NamedTuple):
    """Each is uniform from -1 to 1."""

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
    """All the images of a step share one draw, so depth and masks stay aligned with colour.

    PIL does the work, since its results never depend on the number of threads.
    """

    training_only = _defers = True

    def __init__(self, spec: DataSpec, *, streams: Sequence[str], settings: Augmentation) -> None:
        super().__init__(spec)
        self.reads, self._settings = tuple(streams), settings

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        steps, size = len(arrays[self.reads[0]]), len(_Draw._fields)
        count = steps if self._settings.draw_per == "step" else 1
        draws = np.broadcast_to(random.uniform(-1, 1, (count, size)), (steps, size))
        return {name: mapped(arrays[name], partial(self._changed, name, draws)) for name in arrays}

    def _changed(self, name: str, draws: np.ndarray, frames: np.ndarray, first: int) -> np.ndarray:
        is_colour = self.spec.streams[name].kind == "color" and frames.shape[-1] == 3
        changed = np.empty_like(frames)
        for step, frame in enumerate(frames):
            draw = _Draw(*draws[first + step].tolist())
            if self._settings.crop < 1:
                frame = self._cropped(frame, draw, is_colour)
            if self._settings.shift:
                frame = self._shifted(frame, draw)
            changed[step] = self._recoloured(frame, draw) if is_colour else frame
        return changed

    def _cropped(self, frame: np.ndarray, draw: _Draw, is_colour: bool) -> np.ndarray:
        """A part of the frame, of its proportions, enlarged to its size."""
        height, width, _ = frame.shape
        side = (1 - (1 - self._settings.crop) * (draw.area + 1) / 2) ** 0.5
        top, left = ((1 - side) * (place + 1) / 2 for place in (draw.crop_down, draw.crop_right))
        if is_colour:
            box = (left * width, top * height, (left + side) * width, (top + side) * height)
            picture = Image.fromarray(frame).resize((width, height), Image.Resampling.BILINEAR, box)
            return np.asarray(picture)
        rows, columns = (
            (start * count + side * (np.arange(count) + 0.5)).astype(int)
            for start, count in ((top, height), (left, width))
        )
        return frame.take(rows, 0, mode="clip").take(columns, 1, mode="clip")

    def _shifted(self, frame: np.ndarray, draw: _Draw) -> np.ndarray:
        """The edge is repeated where the frame has moved away."""
        for axis, way in enumerate((draw.shift_down, draw.shift_right)):
            count = frame.shape[axis]
            moved = np.arange(count) - round(way * self._settings.shift * count)
            frame = frame.take(moved, axis, mode="clip")
        return frame

    def _recoloured(self, frame: np.ndarray, draw: _Draw) -> np.ndarray:
        picture, (*factors, hue) = Image.fromarray(frame), self._settings.jitter
        enhancers = (ImageEnhance.Brightness, ImageEnhance.Contrast, ImageEnhance.Color)
        for enhancer, most, share in zip(enhancers, factors, draw, strict=False):
            if most:
                picture = enhancer(picture).enhance(1 + most * share)
        if hue:
            turned = (np.arange(256) + round(255 * hue * draw.hue)) % 256
            table = [*turned.tolist(), *range(256), *range(256)]
            picture = picture.convert("HSV").point(table).convert("RGB")
        if blur := self._settings.blur:
            picture = picture.filter(ImageFilter.GaussianBlur(blur * (draw.blur + 1) / 2))
        return np.asarray(picture)
