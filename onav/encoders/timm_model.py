"""Any timm model as a frozen encoder."""

from pathlib import Path
from typing import Literal

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor, nn

from onav.encoders.encoder import Encoder
from onav.spec.protocol import Camera, Modality
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer


class Timm(Encoder):
    """The pooled features of a timm model, from a centre crop.

    Args:
        sensor: `rgb` or `depth`.
        camera: The one that the frames come from.
        name: Such as `timm/resnet18.a1_in1k`.
        preprocessing: `timm` uses the model's own size, crop and interpolation. `onav_rim` resizes
            the short side to 224 bilinearly and crops a square of 224.
        weights: A local file to use instead of the hub's.
    """

    kind = "vector"

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        preprocessing: Literal["onav_rim", "timm"] = "timm",
        weights: str | None = None,
    ) -> None:
        super().__init__(sensor, camera)
        self._name, self._weights = name.removeprefix("timm/"), weights
        self.model = self._create()
        config = self.model.pretrained_cfg
        assert isinstance(config, dict)
        self._side, short_side, resampling = 224, 224, "bilinear"
        if preprocessing == "timm":
            self._side = config["input_size"][-1]
            short_side, resampling = int(self._side / config["crop_pct"]), config["interpolation"]
        self._resampling = Image.Resampling[resampling.upper()]
        shortest = min(camera.width, camera.height)
        self._resized = tuple(short_side * n // shortest for n in (camera.width, camera.height))
        self._left, self._top = (round((n - self._side) / 2) for n in self._resized)
        for statistic in ("mean", "std"):
            self.register_buffer(statistic, torch.tensor(config[statistic]), persistent=False)

    def _create(self, **source: object) -> nn.Module:
        import timm  # It takes seconds to import, which most commands can do without.

        try:
            return timm.create_model(self._name, num_classes=0, **source)  # type: ignore[arg-type]
        except Exception as error:  # timm and the hub raise many kinds.
            reason = str(error).strip().splitlines()[0]
            raise OnavError(
                f"Cannot load the timm model {self._name} ({reason}). Check the name. Without a "
                "network, first run `onav doctor --config RECIPE` where there is one, or name a "
                "local file in the encoder's `weights`, as with --encoders.rgb.weights."
            ) from None

    def load_pretrained(self) -> None:
        if self._weights and not Path(self._weights).is_file():
            raise OnavError(f"There is no file {self._weights} with weights for {self._name}.")
        if self._weights:
            refuse_lfs_pointer(Path(self._weights))
        overlay = {"file": self._weights} if self._weights else None
        self.model = self._create(pretrained=True, pretrained_cfg_overlay=overlay)

    def crop(self) -> tuple[slice, slice]:
        scales = (self.camera.height / self._resized[1], self.camera.width / self._resized[0])
        rows, columns = (
            slice(round(start * scale), round((start + self._side) * scale))
            for start, scale in zip((self._top, self._left), scales, strict=True)
        )
        return rows, columns

    def preprocess(self, frame: np.ndarray) -> np.ndarray:
        if self.sensor == "depth":
            frame = np.repeat((frame * 255 + 0.5).astype(np.uint8)[..., None], 3, axis=2)
        resized = np.asarray(Image.fromarray(frame).resize(self._resized, self._resampling))  # type: ignore[arg-type]
        return resized[self._top : self._top + self._side, self._left : self._left + self._side]

    def forward(self, batch: Tensor) -> Tensor:
        normalised = (batch / 255 - self.get_buffer("mean")) / self.get_buffer("std")
        features: Tensor = self.model(rearrange(normalised, "n h w c -> n c h w"))
        return features.flatten(1)
