"""A vision transformer from transformers, such as DINOv2 or SigLIP, as an encoder."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from onav.encoders.backbone import Backbone, Output, Size, as_pair, patches_among
from onav.encoders.views import View, centre_view, whole_view
from onav.encoders.weights import weights_will_be_loaded
from onav.spec.protocol import Camera
from onav.spec.streams import Modality
from onav.support.components import Component
from onav.support.errors import OnavError, reason_of
from onav.support.extras import require_extra
from onav.support.files import refuse_lfs_pointer
from onav.support.imports import importing_libraries
from onav.support.json_files import read_json
from onav.support.model_settings import require_no_fetched_code

_WITHOUT_NETWORK = (
    "Without a network, first run `onav doctor --config RECIPE` where there is one, or name a "
    "local folder in the encoder's `weights`."
)
_SUPPORTED = (
    "onav.encoders.Transformers takes vision transformers such as DINOv2 and SigLIP, "
    "onav.encoders.Timm takes timm's models, and onav.encoders.Text takes SigLIP and sentence "
    "encoders."
)


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Yield the library, which is kept from drawing bars and from listing weights as unused."""
    with importing_libraries():
        import transformers
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    has_bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


@contextmanager
def loading(source: str, cure: str = _WITHOUT_NETWORK) -> Iterator[Any]:
    """Yield the library, and explain whatever keeps it from loading `source`."""
    with _explaining(source, f"Cannot load {source}", cure) as transformers:
        yield transformers


@contextmanager
def building(source: str) -> Iterator[Any]:
    """Yield the library, to build a model whose files were found. So its name is not at fault."""
    with _explaining(source, f"onav does not support {source}", _SUPPORTED) as transformers:
        yield transformers


@contextmanager
def _explaining(source: str, problem: str, cure: str) -> Iterator[Any]:
    require_extra("transformers", source, "transformers")
    with quiet_transformers() as transformers:
        try:
            yield transformers
        except OnavError:
            raise
        except KeyError as error:
            raise OnavError(f"{problem} (its files have no setting {error}). {cure}") from None
        except Exception as error:  # transformers and the hub raise many kinds.
            raise OnavError(f"{problem} ({reason_of(error)}). {cure}") from None


def model_settings(name: str, weights: str | None) -> dict[str, Any]:
    """Return a model's config.json, from the folder `weights` or else from the hub."""
    if Path(name).is_absolute():
        raise OnavError(
            f"An encoder's `name` is stored with datasets and policies, so it cannot be the path "
            f"{name}. Give that folder as its `weights`, beside any name."
        )
    if weights and not Path(weights).is_dir():
        raise OnavError(f"There is no folder {weights} with {name}'s config.json and weights.")
    source = weights or name
    with loading(source, f"Check the name. {_WITHOUT_NETWORK}") as transformers:
        path = Path(transformers.utils.cached_file(source, "config.json"))
    return read_json(path, dict)


def model_file(source: str, file: str) -> Path:
    """Return a further file of a model whose settings were found."""
    with loading(source) as transformers:
        path = transformers.utils.cached_file(
            source, file, _raise_exceptions_for_missing_entries=False
        )
    if path is None:
        raise OnavError(f"onav does not support {source}, which has no {file}. {_SUPPORTED}")
    return Path(path)


def require_known_type(transformers: Any, settings: dict[str, Any], source: str) -> None:
    """Refuse a model that transformers has no code for. Its own message lists all that it has."""
    kind = settings.get("model_type")
    if kind not in transformers.CONFIG_MAPPING:
        raise OnavError(
            f"onav does not support {source}: transformers {transformers.__version__} has no "
            f"model of the type {kind}, and onav runs no code that comes with a model."
        )


def new_model(make: Callable[[], nn.Module], is_replaced: bool) -> Any:
    """Make a model. Its weights are zeros if others will take their place, and otherwise random."""
    from transformers.initialization import no_init_weights

    if not (is_replaced or weights_will_be_loaded()):
        return make()
    with no_init_weights():
        model = make()
    for weight in model.parameters():  # NumPy's zeros take no memory until they are written to.
        weight.data = torch.from_numpy(np.zeros(weight.shape, np.float32))
    return model


def from_config(transformers: Any, config: Any) -> Callable[[], nn.Module]:
    options = {"dtype": torch.float32, "trust_remote_code": False}
    return partial(transformers.AutoModel.from_config, config, **options)


def load_model(like: Any, source: str, unused: tuple[str, ...] = ()) -> Any:
    """Return a model like this one with its pretrained weights, of which none may be missing."""
    refuse_lfs_pointer(Path(source, "model.safetensors"))
    with loading(source):
        model, report = type(like).from_pretrained(
            source, config=like.config, dtype=torch.float32, output_loading_info=True
        )
    for part in unused:
        setattr(model, part, None)
    missing = sorted(model.state_dict().keys() & report["missing_keys"])
    if missing:
        raise OnavError(
            f"{source} has no weights for {missing[0]}, which would stay random. Name another "
            "model, or timm's version of an image model."
        )
    return model


def _architecture_of(name: str, weights: str | None, preprocessing: str) -> dict[str, Any]:
    """Read the model's own files, since what transformers makes of them varies by version."""
    model = model_settings(name, weights)
    images = read_json(model_file(weights or name, "preprocessor_config.json"), dict)
    kept = ("size", "crop_size", "do_center_crop", "resample", "image_mean", "image_std")
    processor = {key: images[key] for key in kept if key in images}
    if preprocessing == "model" and _squashes_and_crops(model, images):
        processor["squashes"] = True
    return {"model": model.get("vision_config", model), "images": processor}


def _squashes_and_crops(model: dict[str, Any], images: dict[str, Any]) -> bool:
    """Return True if the processor gives a frame other proportions before it crops it."""
    if not images.get("do_center_crop"):
        return False
    if isinstance(images.get("size"), dict):
        return "height" in images["size"]
    return model.get("model_type") in ("beit", "deit")  # Others take one number for a short side.


def _sides(written: Any) -> tuple[int, int]:
    if not isinstance(written, dict):
        return as_pair(written)
    if "height" in written:
        return written["height"], written["width"]
    return as_pair(written["shortest_edge"])


class Transformers(Backbone):
    """The pooled output of a vision transformer from transformers, or its patch tokens.

    Of a model with a text tower, such as SigLIP, only the vision tower is loaded.

    Args:
        sensor: The modality of the frames, `rgb` or `depth`.
        camera: The camera that the frames come from.
        name: The model's name, such as `facebook/dinov2-small` or `google/siglip-base-patch16-224`.
        preprocessing: `whole` resizes the whole frame. `model` gives what the model's own processor
            gives, which may be a crop of the centre.
        size: The size that the model is given, as a square's side or as [height, width]. By default
            it is the model's own.
        output: The output is `pooled` or `tokens`.
        grid: The [rows, columns] that the tokens are averaged down to.
        weights: A local folder to use instead of the hub's.
        architecture: onav fills it in from the model's files, so that acting needs no network.
    """

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        preprocessing: Literal["model", "whole"] = "whole",
        size: Size | None = None,
        output: Output = "pooled",
        grid: Size | None = None,
        weights: str | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(sensor, camera, name, output, grid)
        self._source = weights or name
        architecture = architecture or _architecture_of(name, weights, preprocessing)
        require_no_fetched_code(architecture, self._source)
        with building(self._source) as transformers:
            require_known_type(transformers, architecture["model"], self._source)
            config = transformers.AutoConfig.for_model(**architecture["model"])
            if not isinstance(getattr(config, "patch_size", None), int):
                raise OnavError(f"{name} is no vision transformer. Use onav.encoders.Timm for it.")
            is_replaced = type(self).load_pretrained is Transformers.load_pretrained
            self.model = new_model(from_config(transformers, config), is_replaced)
            images = architecture["images"]
            self._set_view(self._view_for(preprocessing, images, size), images["resample"])
            self._set_statistics(images["image_mean"], images["image_std"])

        self._unused: tuple[str, ...] = ()
        if self.kind == "tokens" and config.model_type in ("vit", "deit"):
            self._unused = ("pooler",)  # A ViT that was saved as a classifier lacks its weights.
            self.model.pooler = None
        self._require_whole_patches(as_pair(config.patch_size))
        self._patches = [side // config.patch_size for side in self._size]
        self._sizing = {}
        if "interpolate_pos_encoding" in inspect.signature(self.model.forward).parameters:
            self._sizing["interpolate_pos_encoding"] = True

    def _view_for(self, preprocessing: str, images: dict[str, Any], asked: Size | None) -> View:
        resized = _sides(images["size"])
        crops = images.get("do_center_crop")
        own = _sides(images["crop_size"]) if crops else resized
        size = own if asked is None else as_pair(asked)
        if preprocessing == "whole" or not crops:
            return whole_view(size)
        if images.get("squashes"):
            height = resized[0] * size[0] // own[0]
            width = resized[1] * size[1] // own[1]
            return View((height, width), size)
        return centre_view(self._frame, size, own[0] / resized[0])

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        if options["architecture"]:
            return options
        name = options["name"]
        weights = options.get("weights")
        preprocessing = options.get("preprocessing", "whole")
        if earlier.get("name") == name and earlier.get("preprocessing") == preprocessing:
            if not weights:
                return options | {"architecture": earlier["architecture"]}
            if "squashes" not in earlier["architecture"]["images"]:
                preprocessing = "whole"  # What has been begun goes on with the view that it had.
        return options | {"architecture": _architecture_of(name, weights, preprocessing)}

    def load_pretrained(self) -> None:
        self.model = load_model(self.model, self._source, self._unused)
        self._tell_of_crop()

    def _pooled(self, pixels: Tensor) -> Tensor:
        pooled: Tensor = self.model(pixel_values=pixels, **self._sizing).pooler_output
        return pooled

    def _tokens(self, pixels: Tensor) -> Tensor:
        tokens = self.model(pixel_values=pixels, **self._sizing).last_hidden_state
        return patches_among(tokens, *self._patches)
