"""What a policy is fed and how that was made. Datasets and policies both carry this record."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from onav.spec.protocol import Protocol, is_frame_name
from onav.spec.sensors import SensorSuite
from onav.spec.streams import Stream, implied_kind, with_kinds
from onav.support.components import Component, code_of
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import copy_file, inside
from onav.support.fingerprints import list_differences
from onav.tasks.task import sensors_of


class EncoderCard(msgspec.Struct, frozen=True):
    always_stored = ("weights",)

    options: Component
    weights: str | None = None
    """A digest that also names the file under encoders/. None if the encoder has no weights."""


class Inputs(msgspec.Struct, frozen=True, omit_defaults=True):
    protocol: Protocol
    stored_streams: dict[str, Stream] = msgspec.field(name="streams")
    """Without the kinds that go without saying, as release 1 stored them. Use `streams`."""
    encoders: dict[str, EncoderCard]
    """A stream whose encoder is unknown, as after some imports, has no entry."""
    blocked_steps_removed: bool
    assumed: bool
    """Whether the protocol and encoders were supplied afterwards, and not recorded."""
    sensors: dict[str, Component] = {}
    """The recipe's. The task may have more."""

    def __post_init__(self) -> None:
        stored = {
            name: msgspec.structs.replace(stream, kind=None)
            if name in ("rgb", "depth") and stream.kind == implied_kind(name, stream)
            else stream
            for name, stream in self.stored_streams.items()
        }
        msgspec.structs.force_setattr(self, "stored_streams", stored)

    @property
    def streams(self) -> dict[str, Stream]:
        return with_kinds(self.stored_streams)

    @property
    def format_version(self) -> int:
        """The lowest version of a stored format that can hold it."""
        is_new = any(stream.kind for stream in self.stored_streams.values())
        return 2 if is_new else self.protocol.format_version

    def sensor_suite(self, only: Collection[str] | None = None) -> SensorSuite:
        """The sensors that its streams come from, or `only` some streams."""
        names = self.stored_streams if only is None else only
        return sensors_of(self.protocol, self.sensors, [n for n in names if not is_frame_name(n)])

    def code(self) -> dict[str, str]:
        """Digests of the source of any encoders and sensors of the user's."""
        return code_of([*(card.options for card in self.encoders.values()), *self.sensors.values()])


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
        {
            "camera": msgspec.structs.asdict(each.protocol.camera),
            "cameras": each.protocol.cameras,
            "encoders": {name: each.encoders[name] for name in known},
            "sensors": each.sensors,
        }
        for each in (first, second)
    ]
    sizes = list_differences({"streams": first.streams}, {"streams": second.streams}, *labels)
    changes = list_differences(meanings[0], meanings[1], *labels)
    if sizes or changes:
        raise OnavError(
            f"{names[0]} and {names[1]} were made with different encoders or cameras, or other "
            f"sensors. Pack with one recipe and protocol for both.{changes}{sizes}"
        )
    if first.encoders.keys() != second.encoders.keys():
        log.warning(f"Cannot tell whether {names[0]} and {names[1]} share their encoders.")
