"""The one path from observations to a policy's inputs, shared by packing and acting."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from onav.data.inputs import EncoderCard, Inputs, has_weights, weights_path
from onav.encoders.encoder import Encoder
from onav.spec.protocol import Camera, Protocol
from onav.spec.sensors import Frames, Sensor
from onav.spec.streams import Stream
from onav.support.components import Component, build, with_defaults
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer, write_bytes

_CPU = torch.device("cpu")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


class Perception:
    def __init__(self, components: Mapping[Sensor, Component], camera: Camera) -> None:
        """The encoders have no trained weights yet: use `pretrained` or `stored`."""
        self._options = {name: with_defaults(c, Encoder) for name, c in sorted(components.items())}
        self._camera, self._device = camera, _CPU
        self.encoders = {
            sensor: build(options, Encoder, sensor, camera).eval()
            for sensor, options in self._options.items()
        }

    @classmethod
    def pretrained(cls, components: Mapping[Any, Component | None], camera: Camera) -> "Perception":
        chosen: dict[Sensor, Component] = {
            sensor: options for sensor in ("rgb", "depth") if (options := components.get(sensor))
        }
        perception = cls(chosen, camera)
        for encoder in perception.encoders.values():
            encoder.load_pretrained()
            encoder.eval()
        return perception

    @classmethod
    def stored(
        cls,
        inputs: Inputs,
        folder: Path,
        camera: Camera | None = None,
        only: Collection[str] | None = None,
    ) -> "Perception":
        """The encoders that a dataset or a policy in `folder` holds, or `only` those streams'."""
        wanted = {sensor for sensor in inputs.streams if only is None or sensor in only}
        if unknown := sorted(wanted - inputs.encoders.keys()):
            raise OnavError(
                f"{folder} does not hold the encoder for {' or '.join(unknown)}, so it cannot turn "
                "frames into features. Import it again with --like RECIPE or --like POLICY."
            )
        cards = {sensor: inputs.encoders[sensor] for sensor in wanted}
        options = {sensor: card.options for sensor, card in cards.items()}
        perception = cls(options, camera or inputs.protocol.camera)
        for sensor, card in cards.items():
            if card.weights:
                path = weights_path(folder, card)
                refuse_lfs_pointer(path)
                data = path.read_bytes() if path.is_file() else b""
                if _digest(data) != card.weights:
                    raise OnavError(f"{path} is missing or altered. Copy it again.")
                perception.encoders[sensor].load_state_dict(safetensors.torch.load(data))
        return perception

    def to(self, device: torch.device) -> "Perception":
        self._device = device
        for encoder in self.encoders.values():
            encoder.to(device)
        return self

    def encode(self, frames: Sequence[Frames]) -> dict[Sensor, np.ndarray]:
        return {
            sensor: encoder.encode([each[sensor] for each in frames], self._device)
            for sensor, encoder in self.encoders.items()
        }

    def blank_frames(self) -> Frames:
        size = (self._camera.height, self._camera.width)
        return {"rgb": np.zeros((*size, 3), np.uint8), "depth": np.zeros(size, np.float32)}

    def describe(self, protocol: Protocol, blocked_steps_removed: bool) -> Inputs:
        streams = {
            sensor: Stream("uint8" if array.dtype == np.uint8 else "float16", array.shape[1:])
            for sensor, array in self.encode([self.blank_frames()]).items()
        }
        cards = {sensor: self._card(sensor)[0] for sensor in self.encoders}
        return Inputs(protocol, streams, cards, blocked_steps_removed)

    def save_weights(self, folder: Path) -> None:
        for card, data in map(self._card, self.encoders):
            if card.weights and not has_weights(folder, card):
                write_bytes(weights_path(folder, card), data)

    def _card(self, sensor: Sensor) -> tuple[EncoderCard, bytes]:
        state = self.encoders[sensor].state_dict()
        data = safetensors.torch.save({k: v.cpu().contiguous().clone() for k, v in state.items()})
        options = {k: v for k, v in self._options[sensor].items() if k != "weights"}
        return EncoderCard(options, _digest(data) if state else None), data
