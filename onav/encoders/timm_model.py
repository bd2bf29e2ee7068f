"""Any timm model as an encoder."""

import difflib
from pathlib import Path
from typing import Any, Literal

import torch
from PIL import Image
from torch import Tensor

from onav.encoders.backbone import Backbone, Output, Size, as_pair, patches_among
from onav.encoders.views import CropMode, View, centre_view, timm_view, whole_view
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.components import Component
from onav.support.errors import OnavError, reason_of
from onav.support.files import refuse_lfs_pointer
from onav.support.imports import importing_libraries

_UNSTORED_DEFAULTS = {"size": None, "output": "pooled", "grid": None, "crop_mode": None}
"""These options are stored only with other values. Fingerprints of datasets depend on that."""


def _create_model(name: str, **options: Any) -> Any:
    with importing_libraries():
        import timm  # It takes seconds to import, which most commands can do without.

    name = name.removeprefix("timm/")
    try:
        return timm.create_model(name, num_classes=0, **options)
    except Exception as error:  # timm and the hub raise many kinds.
        cure = _cure_for(name, timm)
        raise OnavError(f"Cannot load the timm model {name} ({reason_of(error)}). {cure}") from None


def _cure_for(name: str, timm: Any) -> str:
    """Say what to do about a model that did not load. A name that timm knows is not misspelt."""
    pretrained = timm.list_pretrained()
    has_source = ":" in name
    if "/" in name and not has_source:
        return (
            "It is not one of timm's. For a model of transformers', use onav.encoders.Transformers."
        )
    if not (has_source or name in pretrained or name in timm.list_models()):
        close = difflib.get_close_matches(name, pretrained, n=1)
        return f"Did you mean {close[0]}?" if close else "Check the name."
    if not (has_source or timm.is_model_pretrained(name) or name in pretrained):
        return "timm has no weights for it. Name a local file in the encoder's `weights`."
    return (
        "Without a network, first run `onav doctor --config RECIPE` where there is one, or name a "
        "local file in the recipe, as the encoder's `weights`."
    )


class Timm(Backbone):
    """A timm model's pooled features, or its grid of tokens.

    Args:
        sensor: The modality of the frames, `rgb` or `depth`.
        camera: The camera that the frames come from.
        name: The model's name, such as `timm/resnet18.a1_in1k`.
        preprocessing: `whole` resizes the whole frame. The others narrow the view: `timm` gives
            what timm's own transform gives, `center` crops the centre whatever the model, and
            `onav_rim` resizes bilinearly and crops a square of 224.
        crop_mode: The mode of `preprocessing: timm`, which is `center`, `squash` or `border`. By
            default it is the model's own.
        size: The size that the model is given, as a square's side or as [height, width]. By default
            it is the model's own.
        output: The output is `pooled`, or `tokens` for a ViT's patches or a CNN's last feature map.
        grid: The [rows, columns] that the tokens are averaged down to.
        weights: A local file to use instead of the hub's.
    """

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        preprocessing: Literal["center", "onav_rim", "timm", "whole"] = "whole",
        crop_mode: CropMode | None = None,
        size: Size | None = None,
        output: Output = "pooled",
        grid: Size | None = None,
        weights: str | None = None,
    ) -> None:
        super().__init__(sensor, camera, name.removeprefix("timm/"), output, grid)
        if crop_mode and preprocessing != "timm":
            raise OnavError(f"{name}: `crop_mode` applies only with `preprocessing: timm`.")
        self._weights = weights
        self._sizing: dict[str, Any] = {}
        self.model = self._create()
        config = self.model.pretrained_cfg
        view = self._view_for(preprocessing, crop_mode, size)
        resampling = "bilinear" if preprocessing == "onav_rim" else config["interpolation"]
        fill = [0, 0, 0]
        if (crop_mode or config["crop_mode"]) == "border":
            fill = [round(255 * value) for value in config["mean"]]
        self._set_view(view, Image.Resampling[resampling.upper()], fill)
        self._set_statistics(config["mean"], config["std"])

        has_own_size = self._size == tuple(config["input_size"][1:])
        if config.get("fixed_input_size") and not has_own_size:
            self._sizing = {"img_size": self._size}  # timm then resamples its position embeddings.
            self.model = self._create()
        patch = self._of_patch_embedding("patch_size")
        if patch and size and not has_own_size:
            self._require_whole_patches(as_pair(patch))

    def _of_patch_embedding(self, attribute: str) -> Any:
        return getattr(getattr(self.model, "patch_embed", None), attribute, None)

    def _view_for(self, preprocessing: str, crop_mode: CropMode | None, asked: Size | None) -> View:
        size = None if asked is None else as_pair(asked)
        config = self.model.pretrained_cfg
        _, height, width = config["input_size"]
        if preprocessing == "timm":
            mode = crop_mode or config["crop_mode"]
            return timm_view(self._frame, size or (height, width), config["crop_pct"], mode)
        if preprocessing == "onav_rim":
            return centre_view(self._frame, size or (224, 224), 1)
        if preprocessing == "center":
            return centre_view(self._frame, size or (width, width), config["crop_pct"])
        return whole_view(size or (width, width))

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        if options.get("preprocessing") == "timm" and not options.get("crop_mode"):
            options = options | cls._own_crop_mode(options)
        return dict(item for item in options.items() if item not in _UNSTORED_DEFAULTS.items())

    @staticmethod
    def _own_crop_mode(options: Component) -> Component:
        """A subclass whose constructor lacks one of these options stores no mode."""
        if not {"name", "crop_mode"} <= options.keys():
            return {}
        with torch.random.fork_rng(devices=[]):
            return {"crop_mode": _create_model(options["name"]).pretrained_cfg["crop_mode"]}

    def _create(self, **source: Any) -> Any:
        return _create_model(self._name, **self._sizing, **source)

    def load_pretrained(self) -> None:
        overlay = None
        if self._weights:
            if not Path(self._weights).is_file():
                raise OnavError(f"There is no file {self._weights} with weights for {self._name}.")
            refuse_lfs_pointer(Path(self._weights))
            overlay = {"file": self._weights}
        self.model = self._create(pretrained=True, pretrained_cfg_overlay=overlay)
        self._tell_of_crop()

    def _pooled(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model(pixels)
        return features.flatten(1)

    def _tokens(self, pixels: Tensor) -> Tensor:
        features: Tensor = self.model.forward_features(pixels)
        if features.ndim == 4:
            if getattr(self.model, "output_fmt", None) == "NHWC":
                return features
            return features.movedim(1, 3)
        grid = self._of_patch_embedding("grid_size")
        if grid is None or grid[0] * grid[1] > features.shape[1]:
            raise OnavError(f"The tokens of {self._name} form no grid. Set `output` to pooled.")
        return patches_among(features, *grid)
