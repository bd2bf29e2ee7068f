"""A frame as a vision-language model's image processor hands it to the vision tower."""

import numpy as np
import torch
from einops import rearrange

from onav.encoders.vlm.base_model import BaseModel
from onav.support.components import Component


def base_model_of(options: Component) -> BaseModel:
    """Return the model that a `VisionTower` with these options runs. No weights are loaded."""
    revision = options.get("commit") or options.get("revision")
    return BaseModel(options["model"], revision, options.get("digest"), options.get("frame_tokens"))


def as_the_tower_sees(base: BaseModel, frame: np.ndarray) -> np.ndarray:
    """Return uint8 [h, w, 3]: the frame after the processor's resizing, but not normalised."""
    processor = base.processor.image_processor
    images = processor(
        [torch.tensor(frame).movedim(2, 0)],
        input_data_format="channels_first",
        do_rescale=False,
        do_normalize=False,
        return_tensors="pt",
    )
    pixels = images["pixel_values"]
    if "image_grid_thw" in images:  # Qwen's processors cut the frame into a row for each patch.
        side = processor.patch_size
        merged = processor.merge_size
        rows = int(images["image_grid_thw"][0, 1]) // merged
        pattern = "(rows columns i j) (c t y x) -> t c (rows i y) (columns j x)"
        pixels = rearrange(pixels, pattern, rows=rows, i=merged, j=merged, c=3, y=side, x=side)
    first = pixels.reshape(-1, *pixels.shape[-3:])[0]
    return np.asarray(first.movedim(0, 2).to(torch.uint8).numpy())
