"""The one path from observations to stored streams, shared by packing and acting."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from onav.data.inputs import EncoderCard, Inputs, has_weights, weights_path
from onav.encoders.encoder import Encoder
from onav.spec.protocol import Protocol, is_frame_name
from onav.spec.sensors import Frames
from onav.spec.streams import Arrays, Stream, with_kinds
from onav.support.components import Component, build, with_defaults
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer, write_bytes

_CPU = torch.device("cpu")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Perception:
    def __init__(
        self,
        components: Mapping[str, Component],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
    ) -> None:
        """The encoders have no trained weights yet: use `pretrained` or `stored`.

        `readings` are the streams of sensors, which pass through as they are.
        """
        self._options = {name: with_defaults(c, Encoder) for name, c in sorted(components.items())}
        self._protocol, self._device, self.readings = protocol, _CPU, dict(readings or {})
        self.encoders: dict[str, Encoder] = {}
        for name, options in self._options.items():
            _, camera, modality = protocol.source_of(name)
            self.encoders[name] = build(options, Encoder, modality, camera).eval()

    @classmethod
    def pretrained(
        cls,
        components: Mapping[str, Component | None],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
    ) -> "Perception":
        perception = cls({name: c for name, c in components.items() if c}, protocol, readings)
        for encoder in perception.encoders.values():
            encoder.load_pretrained()
            encoder.eval()
        return perception

    @classmethod
    def stored(
        cls,
        inputs: Inputs,
        folder: Path,
        protocol: Protocol | None = None,
        only: Collection[str] | None = None,
    ) -> "Perception":
        """The encoders that a dataset or a policy in `folder` holds, or `only` those streams'."""
        wanted = {name: s for name, s in inputs.streams.items() if only is None or name in only}
        framed = set(filter(is_frame_name, wanted))
        if unknown := sorted(framed - inputs.encoders.keys()):
            raise OnavError(
                f"{folder} does not hold the encoder for {' or '.join(unknown)}, so it cannot turn "
                "frames into features. Import it again with --like RECIPE or --like POLICY."
            )
        cards = {name: inputs.encoders[name] for name in framed}
        perception = cls(
            {name: card.options for name, card in cards.items()},
            protocol or inputs.protocol,
            {name: stream for name, stream in wanted.items() if name not in framed},
        )
        for name, card in cards.items():
            if card.weights:
                path = weights_path(folder, card)
                refuse_lfs_pointer(path)
                data = path.read_bytes() if path.is_file() else b""
                if _digest(data) != card.weights:
                    raise OnavError(f"{path} is missing or altered. Copy it again.")
                perception.encoders[name].load_state_dict(safetensors.torch.load(data))
        return perception

    def to(self, device: torch.device) -> "Perception":
        self._device = device
        for encoder in self.encoders.values():
            encoder.to(device)
        return self

    def encode(self, frames: Sequence[Frames]) -> Arrays:
        encoded = {
            name: encoder.encode([each[name] for each in frames], self._device)
            for name, encoder in self.encoders.items()
        }
        return encoded | {name: np.stack([each[name] for each in frames]) for name in self.readings}

    def blank_frames(self) -> Frames:
        blank = {name: np.zeros(s.shape, s.dtype) for name, s in self.readings.items()}
        for name in self.encoders:
            _, camera, modality = self._protocol.source_of(name)
            size = (camera.height, camera.width)
            is_colour = modality == "rgb"
            blank[name] = (
                np.zeros((*size, 3), np.uint8) if is_colour else np.zeros(size, np.float32)
            )
        return blank

    def describe(
        self, blocked_steps_removed: bool, sensors: Mapping[str, Component] | None = None
    ) -> Inputs:
        encoded = self.encode([self.blank_frames()])
        streams = {
            name: Stream(
                "uint8" if encoded[name].dtype == np.uint8 else "float16",
                encoded[name].shape[1:],
                encoder.kind,
            )
            for name, encoder in self.encoders.items()
        }
        return Inputs(
            self._protocol,
            with_kinds(streams) | self.readings,
            {name: self._card(name)[0] for name in self.encoders},
            blocked_steps_removed,
            assumed=False,
            sensors=dict(sensors or {}),
        )

    def save_weights(self, folder: Path) -> None:
        for card, data in map(self._card, self.encoders):
            if card.weights and not has_weights(folder, card):
                write_bytes(weights_path(folder, card), data)

    def _card(self, sensor: str) -> tuple[EncoderCard, bytes]:
        state = self.encoders[sensor].state_dict()
        data = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in state.items()})
        options = {k: v for k, v in self._options[sensor].items() if k != "weights"}
        return EncoderCard(options, _digest(data) if state else None), data
