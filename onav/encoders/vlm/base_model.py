"""Loading a base model, and keeping its unchanged weights out of what is stored."""

from collections.abc import Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from onav.encoders.transformers_model import loading, require_known_type
from onav.encoders.vlm.families import Family, family_of
from onav.encoders.vlm.files import model_folder, require_libraries
from onav.support.errors import OnavError
from onav.support.json_files import read_json
from onav.support.model_settings import require_no_fetched_code

_CURE = "It needs its configuration, its processor, and whole weights as safetensors."


class Parts(NamedTuple):
    """A model, taken apart."""

    tower: nn.Module
    """It turns images into tokens, and includes the projection to the language model's width."""
    language_model: Any
    vocabulary: nn.Linear
    """It gives the logits of the next token."""


class BaseModel:
    """A pretrained image-text-to-text model, with its processor.

    Args:
        name: Its name on the Hub, or its folder.
        revision: Its commit on the Hub.
        digest: The digest that its files must have.
        frame_tokens: The number of tokens that the processor makes of a frame.
    """

    def __init__(
        self, name: str, revision: str | None, digest: str | None, frame_tokens: int | None
    ) -> None:
        require_libraries()
        self.name = name
        self._folder = model_folder(name, revision, digest)
        if not (self._folder / "config.json").is_file():
            raise OnavError(f"{name} has no config.json, so it is no model of transformers'.")
        if (self._folder / "adapter_config.json").exists():
            raise OnavError(f"{name} holds an adapter. Merge it into its model, and name that.")
        settings = read_json(self._folder / "config.json", dict)
        require_no_fetched_code(settings, name)
        with loading(name, _CURE) as transformers:
            require_known_type(transformers, settings, name)
            self.family = self._new_family()
            self.processor = transformers.AutoProcessor.from_pretrained(
                self._folder, trust_remote_code=False
            )
        if not getattr(self.processor, "chat_template", None):
            raise OnavError(f"{name} has no chat template. Name its version for instructions.")
        self.family.set_frame_tokens(self.processor, frame_tokens)

    def _new_family(self) -> Family:
        with loading(self.name, _CURE) as transformers:
            config = transformers.AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
        return family_of(config, self.name)

    def load(
        self, layers: int | None, vision_layers: int | None, dtype: torch.dtype = torch.float32
    ) -> Any:
        """Return the model with the first layers of its language model and of its tower."""
        family = self._new_family()
        family.keep_layers(layers, vision_layers)
        with loading(self.name, _CURE) as transformers, torch.random.fork_rng(devices=[]):
            model, report = transformers.AutoModelForImageTextToText.from_pretrained(
                self._folder,
                config=family.config,
                dtype=dtype,
                attn_implementation="sdpa",
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if report["missing_keys"]:
            missing = min(report["missing_keys"])
            raise OnavError(f"{self.name} has no weights for {missing}, which would stay random.")
        return model

    def taken_apart(self, model: Any) -> Parts:
        """Return the parts of what `load` gave. The model itself is of no use afterwards."""
        tower = model.model
        language_model = getattr(tower, self.family.language_model)
        delattr(tower, self.family.language_model)
        return Parts(tower, language_model, model.lm_head)


def leave_out_of_state(module: nn.Module, names: Collection[str]) -> None:
    """Make a module's `state_dict` lack these weights, and `load_state_dict` leave them alone."""
    module.register_state_dict_post_hook(partial(_drop, names))
    module.register_load_state_dict_pre_hook(partial(_supply, names))


def _drop(
    names: Collection[str], module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    for name in names:
        del state[prefix + name]


def _supply(
    names: Collection[str], module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    weights = dict(module.named_parameters(remove_duplicate=False))
    for name in names:
        state[prefix + name] = weights[name]
