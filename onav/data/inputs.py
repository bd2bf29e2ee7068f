"""What a policy is fed and how that was made. Datasets and policies both carry this record."""

from pathlib import Path

import msgspec

from onav.spec.protocol import Protocol
from onav.spec.sensors import Sensor
from onav.spec.streams import Stream
from onav.support.components import Component, code_of
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import copy_file, inside
from onav.support.fingerprints import list_differences


class EncoderCard(msgspec.Struct, frozen=True):
    always_stored = ("weights",)

    options: Component
    weights: str | None = None
    """A digest that also names the file under encoders/. None if the encoder has no weights."""


class Inputs(msgspec.Struct, frozen=True):
    always_stored = ("assumed",)

    protocol: Protocol
    streams: dict[Sensor, Stream]
    encoders: dict[Sensor, EncoderCard]
    """A stream whose encoder is unknown, as after some imports, has no entry."""
    blocked_steps_removed: bool
    assumed: bool = False
    """Whether the protocol and encoders were supplied afterwards, and not recorded."""

    def code(self) -> dict[str, str]:
        """Digests of the source of any encoders of the user's."""
        return code_of(card.options for card in self.encoders.values())


def weights_path(folder: Path, card: EncoderCard) -> Path:
    return inside(folder, f"encoders/{card.weights}.safetensors", folder)


def has_weights(folder: Path, card: EncoderCard, reread: bool = False) -> bool:
    path = weights_path(folder, card)
    return path.is_file() and file_digest(path, reread).startswith(str(card.weights))


def copy_encoder_weights(inputs: Inputs, source: Path, target: Path) -> None:
    for card in inputs.encoders.values():
        if card.weights and not has_weights(target, card):
            if not has_weights(source, card):
                raise OnavError(
                    f"{weights_path(source, card)} is missing or altered. Copy it again."
                )
            copy_file(weights_path(source, card), weights_path(target, card))


def require_same_inputs(first: Inputs, second: Inputs, names: tuple[object, object]) -> None:
    """Refuse features that do not mean the same, even when their sizes agree."""
    labels = [f"in {name}" for name in names]
    known = first.encoders.keys() & second.encoders.keys()
    meanings = [
        {"camera": each.protocol.camera, "encoders": {name: each.encoders[name] for name in known}}
        for each in (first, second)
    ]
    sizes = list_differences({"streams": first.streams}, {"streams": second.streams}, *labels)
    changes = list_differences(meanings[0], meanings[1], *labels)
    if sizes or changes:
        raise OnavError(
            f"{names[0]} and {names[1]} were made with different encoders or cameras. "
            f"Pack with one recipe and protocol for both.{changes}{sizes}"
        )
    if first.encoders.keys() != second.encoders.keys():
        log.warning(f"Cannot tell whether {names[0]} and {names[1]} share their encoders.")
