"""The one path from observations to stored streams, shared by packing and acting."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import safetensors.torch
import torch

from onav.data import traced_frames
from onav.encoders.encoder import Encoder, build_encoder, stored_options, without_source
from onav.encoders.text import Text
from onav.encoders.weights import as_safetensors, load_weights, weights_to_be_loaded
from onav.formats.codecs import FrameCodec
from onav.formats.inputs import EncoderCard, Inputs, has_weights, weights_path
from onav.spec.protocol import Protocol
from onav.spec.recipe import FrameFormat
from onav.spec.sensors import WHOLE_FRAME, Frames
from onav.spec.streams import (
    GOAL_IMAGES,
    GOAL_TEXT,
    Arrays,
    Stream,
    as_stream,
    is_frame_name,
    with_kinds,
)
from onav.support.components import Component, import_class
from onav.support.errors import OnavError
from onav.support.files import refuse_lfs_pointer, write_bytes
from onav.support.fingerprints import file_sha256
from onav.tasks.task import sensors_of

_CPU = torch.device("cpu")
_REMEMBERED_GOALS = 512
_DIGEST_LENGTH = 16


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def _depth_of(colour: str, protocol: Protocol) -> str:
    return protocol.aligned_depth if colour == "rgb" else colour.removesuffix("rgb") + "depth"


def read_encoder_weights(folder: Path, card: EncoderCard, encoder: Encoder) -> None:
    path = weights_path(folder, card)
    refuse_lfs_pointer(path)
    if not (path.is_file() and file_sha256(path)[:_DIGEST_LENGTH] == card.weights):
        raise OnavError(f"{path} is missing or altered. Copy it again.")
    complaint = (
        f"{path} does not fit {card.options['class_path']} as the installed libraries build it"
    )
    load_weights(encoder, safetensors.torch.load_file(path), complaint)


class Perception:
    def __init__(
        self,
        components: Mapping[str, Component],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
        formats: Mapping[str, FrameFormat] | None = None,
        earlier: Mapping[str, Component] = {},
    ) -> None:
        """The encoders have no trained weights yet: use `pretrained` or `stored`.

        `readings` are the streams of sensors, which pass through as they are unless they have an
        encoder. Frames that have one of `formats` pass through that first, and are a stream
        themselves if they have no encoder. `earlier` are the encoders' stored options in a folder
        that is being continued.
        """
        self._options = {
            name: stored_options(component, earlier.get(name))
            for name, component in sorted(components.items())
        }
        self._protocol, self._device, self.readings = protocol, _CPU, dict(readings or {})
        self.codecs: dict[str, FrameCodec] = {}
        for name, settings in sorted((formats or {}).items()):
            _, camera, modality = protocol.source_of(name)
            self.codecs[name] = FrameCodec(modality, settings.for_camera(camera))
        self.encoders: dict[str, Encoder] = {}
        for name, options in self._options.items():
            _, camera, modality = protocol.source_of("rgb" if name in self.readings else name)
            if codec := self.codecs.get(name):
                camera = msgspec.structs.replace(camera, width=codec.width, height=codec.height)
            elif name in GOAL_IMAGES:
                height, width, _ = self.readings[name].shape
                camera = msgspec.structs.replace(camera, width=width, height=height)
            encoder = self.encoders[name] = build_encoder(options, modality, camera).eval()
            if isinstance(encoder, Text) and name != GOAL_TEXT:
                raise OnavError(f"encoders.{name}: a Text encoder is for {GOAL_TEXT}.")
            if (
                name == GOAL_TEXT
                and options["class_path"].startswith("onav.")
                and not isinstance(encoder, Text)
            ):
                raise OnavError(f"encoders.{name} reads text. Use onav.encoders.Text.")
        self._depths = {
            n: _depth_of(n, protocol) for n, e in self.encoders.items() if e._with_depth
        }
        for name, depth in self._depths.items():
            other, own = self.encoders.get(depth), self.encoders[name].camera
            if not other or (other.camera.width, other.camera.height) != (own.width, own.height):
                raise OnavError(
                    f"encoders.{name} reads {depth} too, which needs an encoder, and frames of the "
                    "same size."
                )
        self._encoded_goals: dict[tuple[str, bytes], np.ndarray] = {}
        self._unsaved: dict[str, tuple[EncoderCard, bytes]] = {}
        """From `describe` until `save_weights`, since serialising a large model takes seconds."""
        self.frame_names = frozenset([*self.encoders, *self.codecs]) - self.readings.keys()
        self.stored_frames = {n: c for n, c in self.codecs.items() if n not in self.encoders}
        self._images = {n: c for n, c in self.stored_frames.items() if c.modality != "semantic"}

    @classmethod
    def pretrained(
        cls,
        components: Mapping[str, Component | None],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
        formats: Mapping[str, FrameFormat] | None = None,
        earlier: Mapping[str, Component] = {},
    ) -> "Perception":
        chosen = {name: component for name, component in components.items() if component}
        perception = cls(chosen, protocol, readings, formats, earlier)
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
        for name in inputs.encoders.keys() & set(only or ()):
            if import_class(inputs.encoders[name].options["class_path"], Encoder)._with_depth:
                only = {*(only or ()), _depth_of(name, inputs.protocol)}
        wanted = {name: s for name, s in inputs.streams.items() if only is None or name in only}
        framed = set(filter(is_frame_name, wanted))
        if unknown := sorted(framed - {*inputs.encoders, *inputs.frames}):
            raise OnavError(
                f"{folder} does not hold the encoder for {' or '.join(unknown)}, so it cannot turn "
                "frames into features. Import it again with --like RECIPE or --like POLICY."
            )
        cards = {name: card for name, card in inputs.encoders.items() if name in wanted}
        for each in inputs.protocols:  # What an encoded goal is before its encoder.
            wanted |= sensors_of(each, {}, cards.keys() - framed).streams
        options = {name: card.options for name, card in cards.items()}
        with weights_to_be_loaded():
            perception = cls(
                options,
                protocol or inputs.protocol,
                {name: stream for name, stream in wanted.items() if name not in framed},
                {
                    name: each
                    for name, each in inputs.frames.items()
                    if only is None or name in only
                },
                earlier=options,
            )
        for name, card in cards.items():
            if card.weights:
                read_encoder_weights(folder, card, perception.encoders[name])
        return perception

    def to(self, device: torch.device) -> "Perception":
        self._device = device
        for encoder in self.encoders.values():
            encoder.to(device)
        return self

    def require_readable(self, texts: Iterable[str]) -> None:
        """Refuse, before any work is done, goals' texts that cannot be stored or read whole."""
        if GOAL_TEXT not in self.readings:
            return
        distinct = sorted(set(texts))
        for text in distinct:
            as_stream(text, self.readings[GOAL_TEXT], (), f"The goal {text[:60]!r}")
        encoder = self.encoders.get(GOAL_TEXT)
        if isinstance(encoder, Text):
            encoder._require_whole(distinct)

    def encode(self, frames: Sequence[Frames], compress: bool = True) -> Arrays:
        """Every stream, from the cameras' frames. Without `compress` a lossy codec is skipped."""
        seen = [each | self.as_if_stored(each, self.codecs, compress) for each in frames]
        return self.features(seen) | {
            name: np.stack([codec.as_step(each[name]) for each in seen])
            for name, codec in self._images.items()
        }

    def traced(self, frames: Mapping[str, torch.Tensor], compress: bool) -> dict[str, torch.Tensor]:
        """`encode` of one step in tensor operations, for export."""
        seen = dict(frames)
        for name, codec in self.codecs.items():
            seen[name] = traced_frames.as_if_stored(seen[name], codec, compress)
        streams = {name: seen[name] for name in self.readings}
        for name, codec in self._images.items():
            is_colour = codec.modality == "rgb"
            streams[name] = seen[name] if is_colour else traced_frames.as_bytes(seen[name])
        return streams | {n: each._traced_encode(seen[n]) for n, each in self.encoders.items()}

    def as_if_stored(self, frames: Frames, names: Collection[str], compress: bool = True) -> Frames:
        return {
            n: c.as_if_stored(frames[n], compress) for n, c in self.codecs.items() if n in names
        }

    def features(self, frames: Sequence[Frames]) -> Arrays:
        """The encoders' and the sensors' streams, from frames that are as if stored."""
        encoded = {
            name: encoder.encode([self._frame_for(name, each) for each in frames], self._device)
            for name, encoder in self.encoders.items()
            if name not in self.readings
        }
        return encoded | {
            name: np.stack([self._reading(name, each.get(name)) for each in frames])
            for name in self.readings
        }

    def _frame_for(self, name: str, frames: Frames) -> np.ndarray:
        if name in self._depths:
            return np.dstack([frames[name], frames[self._depths[name]]])
        return frames[name]

    def _reading(self, name: str, reading: np.ndarray | None) -> np.ndarray:
        """Zeros for another task's stream. A goal is encoded alone, once, whatever the batch."""
        if reading is None:
            stream = self.readings[name]
            return np.zeros_like(self._reading(name, np.zeros(stream.shape, stream.dtype)))
        if name not in self.encoders:
            return reading
        key = (name, hashlib.sha256(reading.tobytes()).digest())
        if (encoded := self._encoded_goals.pop(key, None)) is None:
            encoded = self.encoders[name].encode([reading], self._device)[0]
        self._encoded_goals[key] = encoded
        if len(self._encoded_goals) > _REMEMBERED_GOALS:
            del self._encoded_goals[next(iter(self._encoded_goals))]
        return encoded

    def crop(self) -> tuple[slice, slice]:
        """The rows and columns of the main camera's frame that its rgb encoder sees."""
        encoder, camera = self.encoders.get("rgb"), self._protocol.camera
        if encoder is None or "rgb" not in self.codecs:
            return encoder.crop() if encoder else WHOLE_FRAME
        sides = ((encoder.camera.height, camera.height), (encoder.camera.width, camera.width))
        rows, columns = (
            slice(*(round(end * full / stored) for end in span.indices(stored)[:2]))
            for span, (stored, full) in zip(encoder.crop(), sides, strict=True)
        )
        return rows, columns

    def blank_frames(self) -> Frames:
        blank = {name: np.zeros(s.shape, s.dtype) for name, s in self.readings.items()}
        for name in self.frame_names:
            _, camera, modality = self._protocol.source_of(name)
            size = (camera.height, camera.width, *[3] * (modality == "rgb"))
            dtype = {"rgb": "uint8", "depth": "float32", "semantic": "int32"}[modality]
            blank[name] = np.zeros(size, dtype)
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
                "episode" if name in self.readings else "step",
                goal=self.readings[name].goal if name in self.readings else None,
            )
            for name, encoder in self.encoders.items()
        }
        streams |= {name: codec.stream for name, codec in self._images.items()}
        return Inputs(
            self._protocol,
            with_kinds(streams) | {n: s for n, s in self.readings.items() if n not in streams},
            {name: self._card(name)[0] for name in self.encoders},
            blocked_steps_removed,
            assumed=False,
            sensors=dict(sensors or {}),
            frames={name: codec.settings for name, codec in self.codecs.items()},
        )

    def save_weights(self, folder: Path) -> None:
        for card, data in map(self._card, self.encoders):
            if card.weights and not has_weights(folder, card):
                write_bytes(weights_path(folder, card), data)
        self._unsaved.clear()

    def _card(self, sensor: str) -> tuple[EncoderCard, bytes]:
        if sensor not in self._unsaved:
            state = self.encoders[sensor].state_dict()
            data, options = as_safetensors(state), without_source(self._options[sensor])
            self._unsaved[sensor] = EncoderCard(options, _digest(data) if state else None), data
        return self._unsaved[sensor]
