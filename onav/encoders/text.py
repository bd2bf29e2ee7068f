"""A frozen text model from transformers, as the encoder of goals' names and of instructions."""

from collections.abc import Collection
from functools import partial
from textwrap import shorten
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from onav.encoders.backbone import Output
from onav.encoders.encoder import Encoder
from onav.encoders.transformers_model import (
    building,
    from_config,
    load_model,
    model_file,
    model_settings,
    new_model,
    require_known_type,
)
from onav.spec.protocol import Camera
from onav.spec.streams import Modality, as_text
from onav.support.components import Component
from onav.support.errors import OnavError, log
from onav.support.limits import TEXT, TEXT_TOKENS
from onav.support.model_settings import require_no_fetched_code
from onav.support.settings import PositiveInt

_TOKENIZER = "tokenizer.json"
_SIGLIP_PADDING = 1
"""This token pads the text of SigLIP 1, whose tokenizer's file names none."""
_USUAL_TOKENS = 256
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


def _architecture_of(name: str, weights: str | None) -> dict[str, Any]:
    model = model_settings(name, weights)
    is_plain = "vocab_size" in model and not model.get("is_encoder_decoder")
    if not (is_plain or model.get("model_type") == "siglip"):
        raise OnavError(f"{name} is neither SigLIP nor a sentence encoder such as a BERT.")
    tokenizer = model_file(weights or name, _TOKENIZER)
    return {"model": model, "tokenizer_bytes": tokenizer.stat().st_size}


def _start(text: str) -> str:
    return repr(shorten(text, 80, placeholder=" ..."))


def _unused_positions(model: Any) -> int:
    """RoBERTa and MPNet count a text's positions from after the row of their padding."""
    padding = getattr(getattr(model, "embeddings", None), "padding_idx", None)
    if padding is None:
        return 0
    return int(padding) + 1


class Text(Encoder):
    """SigLIP's text tower, or a sentence encoder that averages its tokens. It is for `goal_text`.

    Its tokenizer is stored with its weights, so acting needs no network.

    Args:
        sensor: It is not used.
        camera: It is not used.
        name: The model's name, such as `google/siglip-base-patch16-224` or
            `sentence-transformers/all-MiniLM-L6-v2`.
        output: `pooled` is one vector of length 1. `tokens` is [max_tokens, F], with zeros after
            the text.
        max_tokens: The longest text that is taken. The default is 256 for `tokens`, and for
            `pooled` all that the model reads at once. As `tokens`, longer text is read in parts.
        cut: Whether text beyond `max_tokens` is cut off. By default it is refused.
        prompt: The text takes the place of `{}`, as in `a photo of a {}`.
        weights: A local folder to use instead of the hub's.
        architecture: onav fills it in from the model's files.
    """

    only_encodes = "text"
    tokenizer_file: Tensor

    def __init__(
        self,
        sensor: Modality,
        camera: Camera,
        *,
        name: str,
        output: Output = "pooled",
        max_tokens: PositiveInt | None = None,
        cut: bool = False,
        prompt: str = "{}",
        weights: str | None = None,
        architecture: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(sensor, camera)
        if prompt.count("{}") != 1:
            raise OnavError(f"The prompt must hold {{}} once, for the goal, unlike {prompt!r}.")
        self.kind = "tokens" if output == "tokens" else "vector"
        TEXT.check(len(prompt), "The prompt")
        self._name = name
        self._weights = weights
        self._prompt = prompt
        self._cuts = cut
        architecture = architecture or _architecture_of(name, weights)
        require_no_fetched_code(architecture, weights or name)
        with building(weights or name) as transformers:
            require_known_type(transformers, architecture["model"], weights or name)
            config = transformers.AutoConfig.for_model(**architecture["model"])
            self._is_siglip = config.model_type == "siglip"
            make = from_config(transformers, config)
            if self._is_siglip:
                make = partial(transformers.SiglipTextModel, config.text_config)
            self.model = new_model(make, type(self).load_pretrained is Text.load_pretrained)
        self._unused: tuple[str, ...] = ()
        if hasattr(self.model, "pooler"):
            self._unused = ("pooler",)
            self.model.pooler = None

        self._set_lengths(max_tokens)
        blank = torch.zeros(architecture["tokenizer_bytes"], dtype=torch.uint8)
        self.register_buffer("tokenizer_file", blank)
        self._tokenizer: Any = None
        self._has_warned = False

    def _set_lengths(self, max_tokens: int | None) -> None:
        """Set how many tokens the model reads at once, and how many a text may have."""
        positions = getattr(self.model.config, "max_position_embeddings", TEXT_TOKENS.most)
        self._context = positions - _unused_positions(self.model)
        if self.kind == "tokens":
            self._most = max_tokens or _USUAL_TOKENS
            TEXT_TOKENS.check(self._most, "max_tokens")
        elif max_tokens and max_tokens > positions:
            raise OnavError(
                f"{self._name} pools at most {self._context} tokens. Lower max_tokens, or set "
                "`output` to tokens, which reads longer text in parts."
            )
        else:
            self._most = min(max_tokens or positions, self._context)

    @classmethod
    def options_to_store(cls, options: Component, earlier: Component) -> Component:
        known = options["architecture"] or _architecture_of(options["name"], options.get("weights"))
        if options.get("output") == "tokens" and options.get("max_tokens", 0) is None:
            options = options | {"max_tokens": _USUAL_TOKENS}
        return options | {"architecture": known}

    def load_pretrained(self) -> None:
        self.model = load_model(self.model, self._weights or self._name, self._unused)
        data = np.fromfile(model_file(self._weights or self._name, _TOKENIZER), np.uint8)
        self.tokenizer_file = torch.from_numpy(data)

    def _tokenized(self, text: str) -> list[list[int]]:
        """Return a text's token ids, in as few parts as the model can read."""
        TEXT.check(len(text), "A goal's text")
        prompted = self._prompt.replace("{}", text)
        if self._is_siglip:  # It was trained on lower case.
            prompted = prompted.lower()
        encoding = self._loaded_tokenizer().encode(prompted)
        return [list(each.ids) for each in (encoding, *encoding.overflowing)]

    def _length_of(self, text: str) -> int:
        return sum(map(len, self._tokenized(text)))

    def _parts(self, text: str) -> list[list[int]]:
        """Return the parts that are read. Text beyond max_tokens is refused, or else cut."""
        parts = self._tokenized(text)
        length = sum(map(len, parts))
        if length <= self._most:
            return parts
        if not self._cuts:
            raise OnavError(self._refusal(text, length))
        if not self._has_warned:
            self._has_warned = True
            log.warning(f"Text beyond max_tokens ({self._most}) is cut off. First: {_start(text)}")
        room = self._most
        kept = []
        for part in parts:
            if room > 0:
                kept.append(part[:room])
            room -= len(part)
        return kept

    def _loaded_tokenizer(self) -> Any:
        if self._tokenizer is None:
            from tokenizers import Tokenizer

            self._tokenizer = Tokenizer.from_buffer(self.tokenizer_file.cpu().numpy().tobytes())
            self._padding = (self._tokenizer.padding or {}).get("pad_id", _SIGLIP_PADDING)
            self._unknown_ids = set(map(self._tokenizer.token_to_id, _UNKNOWN_TOKENS))
            self._tokenizer.no_padding()
            at_once = min(self._most, self._context) if self._cuts else self._context
            self._tokenizer.enable_truncation(at_once)  # The rest becomes its `overflowing`.
        return self._tokenizer

    def _refusal(self, text: str, length: int) -> str:
        cure = f"max_tokens {length} or more"
        if self.kind != "tokens" and length > self._context:
            cure = f"`output: tokens` and {cure}"
        return (
            f"The text {_start(text)} has {length:,} tokens, and {self._name} is set to take "
            f"{self._most}. Shorten it, or pack and train with {cure} in encoders.goal_text, or "
            "with `cut: true` there to lose its end."
        )

    def check_texts(self, texts: Collection[str]) -> None:
        """Refuse texts in a script that it cannot read, and the longest if that would be cut."""
        if texts and not self._cuts:
            self._parts(max(texts, key=self._length_of))
        foreign = [text for text in texts if self._is_foreign(text)]
        if foreign:
            raise OnavError(
                f"{self._name} has no tokens for most of {len(foreign):,} text(s), such as "
                f"{_start(foreign[0])}. Use a model for their language, as the recipe rxr does."
            )

    def _is_foreign(self, text: str) -> bool:
        """Return True if most of a text is in a script that the tokenizer has no tokens for."""
        if text.isascii():
            return False
        encoding = self._loaded_tokenizer().encode(text)
        unknown = 0
        for part in (encoding, *encoding.overflowing):
            for token, (start, end) in zip(part.ids, part.offsets, strict=True):
                if token in self._unknown_ids:
                    unknown += end - start
        return 2 * unknown > len(text)

    def _encode_one(self, text: str, device: torch.device) -> Tensor:
        parts = self._parts(text)
        outputs = [self._run(ids, device) for ids in parts]
        states = []
        for output, ids in zip(outputs, parts, strict=True):
            states.append(output.last_hidden_state[0, : len(ids)])
        tokens = torch.cat(states)
        if self.kind == "tokens":
            return F.pad(tokens, (0, 0, 0, self._most - len(tokens)))
        if self._is_siglip:
            return F.normalize(outputs[0].pooler_output[0], dim=0)
        return F.normalize(tokens.mean(0), dim=0)

    def _run(self, ids: list[int], device: torch.device) -> Any:
        if self._is_siglip:  # It was trained with full padding and no mask, and pools the last.
            ids = ids + [self._padding] * (self._context - len(ids))
        return self.model(input_ids=torch.tensor([ids], device=device))

    @torch.no_grad()
    def encode(self, frames: list[np.ndarray], device: torch.device) -> np.ndarray:
        encoded = [self._encode_one(as_text(each), device) for each in frames]
        return torch.stack(encoded).half().cpu().numpy()
