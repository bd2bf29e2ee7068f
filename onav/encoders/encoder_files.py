"""The weights of encoders, as the files that datasets and policies hold."""

import hashlib
from pathlib import Path
from typing import NamedTuple

import safetensors.torch

from onav.encoders.encoder import Encoder, without_source
from onav.encoders.weights import as_safetensors, load_weights
from onav.formats.inputs import EncoderCard, has_weights, weights_path
from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer, write_bytes
from onav.support.fingerprints import file_sha256

_DIGEST_LENGTH = 16


class EncoderFile(NamedTuple):
    """An encoder's card, and the content of the file that the card names."""

    card: EncoderCard
    content: bytes

    @classmethod
    def of(cls, encoder: Encoder, options: Component) -> "EncoderFile":
        state = encoder.state_dict()
        content = as_safetensors(state)
        digest = hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH] if state else None
        return cls(EncoderCard(without_source(options), digest), content)

    def save(self, folder: Path) -> None:
        if self.card.weights and not has_weights(folder, self.card):
            write_bytes(weights_path(folder, self.card), self.content)


def read_encoder_weights(folder: Path, card: EncoderCard, encoder: Encoder) -> None:
    path = weights_path(folder, card)
    refuse_lfs_pointer(path)
    if not (path.is_file() and file_sha256(path)[:_DIGEST_LENGTH] == card.weights):
        raise OnavError(f"{path} is missing or altered. Copy it again.")
    class_path = card.options["class_path"]
    complaint = f"{path} does not fit {class_path} as the installed libraries build it"
    load_weights(encoder, safetensors.torch.load_file(path), complaint)
