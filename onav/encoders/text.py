"""A frozen text model from transformers, as the encoder of goals' names and of instructions."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from onav.encoders.backbone import Output
from onav.encoders.encoder import Encoder
from onav.encoders.transformers_model import from_config, load_model, loading, model_file, new_model
from onav.spec.protocol import Camera, Modality
from onav.spec.streams import as_text
from onav.support.components import Component
from onav.support.errors import OnavError, log
from onav.support.json_files import read_json
from onav.support.model_settings import require_no_fetched_code
from onav.support.settings import PositiveInt

_TOKENIZER = "tokenizer.json"
_SIGLIP_PADDING = 1
"""Of SigLIP 1, whose tokenizer's file names none."""


def _architecture_of(name: str, weights: str | None) -> dict[str, Any]:
    model = read_json(model_file(name, weights, "config.json"), dict)
    is_plain = "vocab_size" in model and not model.get("is_encoder_decoder")
    if not (is_plain or model.get("model_type") == "siglip"):
        raise OnavError(f"{name} is neither SigLIP nor a sentence encoder such as a BERT.")
    return {"model": model, "tokenizer_bytes": model_file(name, weights, _TOKENIZER).stat().st_size}


class Text(Encoder):
    """SigLIP's text tower, or a sentence encoder that averages its tokens. It is for `goal_text`.

    Its tokenizer is stored with its weights, so acting needs no network.

    Args:
        sensor: Not used.
        camera: Not used.
        name: Such as `google/siglip-base-patch16-224` or `sentence-transformers/all-MiniLM-L6-v2`.
        output: `pooled` is one vector of length 1. `tokens` is [max_tokens, F], with zeros after
            the text.
        max_tokens: Longer text is cut, with a warning. SigLIP reads at most 64.
        prompt: The text takes the place of `{}`, as in `a photo of a {}`.
        weights: A local folder to use instead of the hub's.
        architecture: onav fills it in from the model's files.
    """

    tokenizer_file: Tensor

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        output: Output = "pooled",
        max_tokens: PositiveInt = 64,
        prompt: str = "{}",
        weights: str | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(sensor, camera)
        if prompt.count("{}") != 1:
            raise OnavError(f"The prompt must hold {{}} once, for the goal, unlike {prompt!r}.")
        self.kind = "tokens" if output == "tokens" else "vector"
        self._name, self._weights, self._prompt, self._most = name, weights, prompt, max_tokens
        architecture = architecture or _architecture_of(name, weights)
        require_no_fetched_code(architecture, weights or name)
        with loading(weights or name) as transformers:
            config = transformers.AutoConfig.for_model(**architecture["model"])
            self._is_siglip = config.model_type == "siglip"
            make = from_config(transformers, config)
            if self._is_siglip:
                make = partial(transformers.SiglipTextModel, config.text_config)
            self.model = new_model(make, type(self).load_pretrained is Text.load_pretrained)
        self._unused = ("pooler",) * hasattr(self.model, "pooler")
        for part in self._unused:
            setattr(self.model, part, None)
        self._positions = getattr(self.model.config, "max_position_embeddings", max_tokens)
        if max_tokens > self._positions:
            raise OnavError(f"{name} reads at most {self._positions} tokens. Lower max_tokens.")
        blank = torch.zeros(architecture["tokenizer_bytes"], dtype=torch.uint8)
        self.register_buffer("tokenizer_file", blank)
        self._tokenizer: Any = None
        self._has_warned = False

    @classmethod
    def _as_stored(cls, options: Component, earlier: Component) -> Component:
        known = options["architecture"] or _architecture_of(options["name"], options.get("weights"))
        return options | {"architecture": known}

    def load_pretrained(self) -> None:
        self.model = load_model(self.model, self._weights or self._name, self._unused)
        data = np.fromfile(model_file(self._name, self._weights, _TOKENIZER), np.uint8)
        self.tokenizer_file = torch.from_numpy(data)

    def _token_ids(self, text: str) -> list[int]:
        if self._tokenizer is None:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_buffer(self.tokenizer_file.cpu().numpy().tobytes())
            self._padding = (self._tokenizer.padding or {}).get("pad_id", _SIGLIP_PADDING)
            self._tokenizer.no_padding()
            self._tokenizer.enable_truncation(self._most)
        prompted = self._prompt.replace("{}", text)  # SigLIP was trained on lower case.
        encoding = self._tokenizer.encode(prompted.lower() if self._is_siglip else prompted)
        if encoding.overflowing and not self._has_warned:
            self._has_warned = True
            log.warning(f"Text beyond max_tokens ({self._most}) is cut off. First: {text!r}")
        return list(encoding.ids)

    def _encode_one(self, text: str, device: torch.device) -> Tensor:
        ids = self._token_ids(text)
        length = len(ids)
        if self._is_siglip:  # It was trained with full padding and no mask, and pools the last.
            ids += [self._padding] * (self._positions - length)
        output = self.model(input_ids=torch.tensor([ids], device=device))
        tokens = output.last_hidden_state[0, :length]  # [length, F]
        if self.kind == "tokens":
            return F.pad(tokens, (0, 0, 0, self._most - length))
        return F.normalize(output.pooler_output[0] if self._is_siglip else tokens.mean(0), dim=0)

    @torch.no_grad()
    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        encoded = [self._encode_one(as_text(each), device) for each in frames]
        return torch.stack(encoded).half().cpu().numpy()
