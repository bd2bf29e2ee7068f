"""Any timm model as an encoder."""

from pathlib import Path
from typing import Any, Literal

from PIL import Image
from torch import Tensor

from onav.encoders.backbone import Backbone, Output, Size, as_pair, patches_among
from onav.spec.protocol import Camera, Modality
from onav.support.components import Component
from onav.support.errors import OnavError, reason_of
from onav.support.files import refuse_lfs_pointer
from onav.support.imports import importing_libraries

_ADDED_OPTIONS = {"size": None, "output": "pooled", "grid": None}
"""Release 1 had none of these, so its fingerprints hold only if their defaults are not stored."""


class Timm(Backbone):
    """A timm model's pooled features, or its grid of tokens.

    Args:
        sensor: `rgb` or `depth`.
        camera: The one that the frames come from.
        name: Such as `timm/resnet18.a1_in1k`.
        preprocessing: `whole` resizes the whole frame. `timm` takes the model's own centre crop,
            and `onav_rim` resizes bilinearly and crops a square of 224. Both narrow the view.
        size: What the model is given: a square's side, or [height, width]. By default its own.
        output: `pooled`, or `tokens` for a ViT's patches or a CNN's last feature map.
        grid: [rows, columns] to average the tokens down to.
        weights: A local file to use instead of the hub's.
    """

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        preprocessing: Literal["onav_rim", "timm", "whole"] = "timm",
        size: Size | None = None,
        output: Output = "pooled",
        grid: Size | None = None,
        weights: str | None = None,
    ) -> None:
        super().__init__(sensor, camera, name.removeprefix("timm/"), output, grid)
        self._weights, self._sizing = weights, dict[str, Any]()
        self.model = self._create()
        config = self.model.pretrained_cfg
        side, kept, resampling = (
            config["input_size"][-1],
            config["crop_pct"],
            config["interpolation"],
        )
        if preprocessing == "onav_rim":
            side, kept, resampling = 224, 1, "bilinear"
        kept = None if preprocessing == "whole" else kept
        self._set_view(as_pair(size or side), kept, Image.Resampling[resampling.upper()])
        self._set_statistics(config["mean"], config["std"])
        if config.get("fixed_input_size") and self._size != tuple(config["input_size"][1:]):
            self._sizing = {"img_size": self._size}  # timm then resamples its position embeddings.
            self.model = self._create()
        patch = getattr(getattr(self.model, "patch_embed", None), "patch_size", None)
        if patch and size and self._size != tuple(config["input_size"][1:]):
            self._require_whole_patches(as_pair(patch))

    @classmethod
    def _as_stored(cls, options: Component, earlier: Component) -> Component:
        return {k: v for k, v in options.items() if (k, v) not in _ADDED_OPTIONS.items()}

    def _create(self, **source: Any) -> Any:
        with importing_libraries():
            import timm  # It takes seconds to import, which most commands can do without.

        try:
            return timm.create_model(self._name, num_classes=0, **self._sizing, **source)
        except Exception as error:  # timm and the hub raise many kinds.
            reason = reason_of(error)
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
        self._tell_of_crop()

    def _pooled(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixels)
        return features.flatten(1)

    def _tokens(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(pixels)
        if features.ndim == 4:
            is_channels_last = getattr(self.model, "output_fmt", None) == "NHWC"
            return features if is_channels_last else features.movedim(1, 3)
        grid = getattr(getattr(self.model, "patch_embed", None), "grid_size", None)
        if grid is None or grid[0] * grid[1] > features.shape[1]:
            raise OnavError(f"The tokens of {self._name} form no grid. Set `output` to pooled.")
        return patches_among(features, *grid)
