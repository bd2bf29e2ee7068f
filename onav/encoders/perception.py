"""The one path from observations to stored streams, shared by packing and acting."""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch

from onav.encoders.encoder import Encoder, stored_options
from onav.encoders.encoder_files import EncoderFile, read_encoder_weights
from onav.encoders.placing import (
    depth_beside,
    depths_read_too,
    encoder_of_camera,
    encoder_of_reading,
)
from onav.encoders.weights import weights_to_be_loaded
from onav.formats.codecs import FrameCodec
from onav.formats.inputs import Inputs
from onav.spec.protocol import Protocol
from onav.spec.recipe import FrameFormat
from onav.spec.sensors import WHOLE_FRAME, Frames
from onav.spec.streams import (
    Arrays,
    DType,
    Stream,
    as_stream,
    goal_streams,
    is_frame_name,
    with_kinds,
    with_text_size,
)
from onav.support.components import Component, import_class
from onav.support.errors import OnavError
from onav.support.frame_operations import Operation, prepare
from onav.tasks.task import sensors_of

_REMEMBERED_GOALS = 512
_FRAME_TYPES = {"rgb": "uint8", "depth": "float32", "semantic": "int32"}


class Perception:
    """Turns what cameras and sensors give into the streams that a dataset stores.

    A camera's frame first passes through its codec, if it has one, so that acting sees the losses
    of storage too. It then goes to its encoder, or without one is a stream itself. A sensor's
    reading is a stream as it is, unless it is a goal that has an encoder.

    The constructor leaves the encoders without trained weights: use `pretrained` or `stored`.

    Args:
        components: The encoders' options, by stream.
        protocol: The protocol whose cameras give the frames.
        readings: The streams that the sensors give.
        formats: The formats of the frames that have a codec.
        earlier: The encoders' stored options in a folder that is being continued.
    """

    def __init__(
        self,
        components: Mapping[str, Component],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
        formats: Mapping[str, FrameFormat] | None = None,
        earlier: Mapping[str, Component] = {},
    ) -> None:
        self._protocol = protocol
        self._device = torch.device("cpu")
        self.readings = dict(readings or {})

        self.codecs: dict[str, FrameCodec] = {}
        for name, settings in sorted((formats or {}).items()):
            # A goal's image has a codec if it was a stored frame in training.
            _, camera, modality = protocol.source_of("rgb" if name in self.readings else name)
            self.codecs[name] = FrameCodec(modality, settings.for_camera(camera))

        self._options = {
            name: stored_options(component, earlier.get(name))
            for name, component in sorted(components.items())
        }
        self.encoders = {name: self._new_encoder(name) for name in self._options}
        self.depths_read_too = depths_read_too(self.encoders, protocol)

        self.frame_names = frozenset([*self.encoders, *self.codecs]) - self.readings.keys()
        self.stored_frames = {n: c for n, c in self.codecs.items() if n not in self.encoders}
        self._images = {n: c for n, c in self.stored_frames.items() if c.modality != "semantic"}
        self._encoded_goals: dict[tuple[str, bytes], np.ndarray] = {}
        self._unsaved: dict[str, EncoderFile] = {}

    def _new_encoder(self, name: str) -> Encoder:
        options = self._options[name]
        if name in self.readings:
            reading = with_kinds(self.readings)[name]
            if name in self.codecs:
                reading = msgspec.structs.replace(reading, shape=self.codecs[name].stream.shape)
            return encoder_of_reading(name, options, self._protocol, reading)
        return encoder_of_camera(name, options, self._protocol, self.codecs.get(name))

    @classmethod
    def pretrained(
        cls,
        components: Mapping[str, Component | None],
        protocol: Protocol,
        readings: Mapping[str, Stream] | None = None,
        formats: Mapping[str, FrameFormat] | None = None,
        earlier: Mapping[str, Component] = {},
    ) -> "Perception":
        """Build a recipe's encoders, and fetch their weights."""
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
        """Load the encoders that a dataset or a policy in `folder` holds, or `only` some."""
        if only is not None:
            inputs = inputs.only(_with_depths_read_too(only, inputs))
        framed = set(filter(is_frame_name, inputs.streams))
        unknown = sorted(framed - {*inputs.encoders, *inputs.frames})
        if unknown:
            raise OnavError(
                f"{folder} does not hold the encoder for {' or '.join(unknown)}, so it cannot turn "
                "frames into features. Import it again with --like RECIPE or --like POLICY."
            )
        cards = {name: card for name, card in inputs.encoders.items() if name in inputs.streams}
        readings = {name: stream for name, stream in inputs.streams.items() if name not in framed}
        for each in inputs.protocols:  # An encoded goal is read as it is before its encoder.
            readings |= sensors_of(each, {}, {*cards, *inputs.frames} - framed).streams

        options = {name: card.options for name, card in cards.items()}
        with weights_to_be_loaded():
            perception = cls(options, protocol or inputs.protocol, readings, inputs.frames, options)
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
        names = goal_streams(with_kinds(self.readings), "text")
        if not names:
            return
        distinct = sorted(set(texts))
        for name in names:
            for text in distinct:
                as_stream(text, self.readings[name], (), f"The goal {text[:60]!r}")
            if name in self.encoders:
                self.encoders[name].check_texts(distinct)

    def encode(self, frames: Sequence[Frames], compress: bool = True) -> Arrays:
        """Return every stream of some steps. Without `compress`, a lossy codec is skipped."""
        seen = [each | self.as_if_stored(each, self.codecs, compress) for each in frames]
        streams = self.features(seen)
        for name, codec in self._images.items():
            streams[name] = prepare(np.stack([each[name] for each in seen]), codec.streaming())
        return streams

    def operations_on_depth_for(self, colour: str, compress: bool) -> list[Operation]:
        """Return all that is done to the depth that the encoder of `colour` reads too."""
        codec = self.codecs.get(self.depths_read_too[colour])
        storing = codec.storing(compress) if codec else []
        return [*storing, *self.encoders[colour].frame_operations()]

    def operations_before_torch(self, name: str, compress: bool) -> list[Operation]:
        """Return all that `encode` does to an observation before any encoder's `forward`."""
        operations = []
        if name in self.codecs:
            operations += self.codecs[name].storing(compress)
        if name in self._images:
            operations += self._images[name].streaming()
        if name in self.encoders:
            operations += self.encoders[name].frame_operations()
        return operations

    def as_if_stored(self, frames: Frames, names: Collection[str], compress: bool = True) -> Frames:
        """Return those of the named frames that have a codec, after they have been through it."""
        return {
            name: prepare(frames[name][None], codec.storing(compress))[0]
            for name, codec in self.codecs.items()
            if name in names
        }

    def features(self, frames: Sequence[Frames]) -> Arrays:
        """Return the encoders' and the sensors' streams, from frames that are as if stored."""
        streams = {}
        for name, encoder in self.encoders.items():
            if name not in self.readings:
                given = [self._frame_for(name, each) for each in frames]
                streams[name] = encoder.encode(given, self._device)
        for name in self.readings:
            streams[name] = np.stack([self._reading(name, each.get(name)) for each in frames])
        return streams

    def _frame_for(self, name: str, frames: Frames) -> np.ndarray:
        if name in self.depths_read_too:
            return np.dstack([frames[name], frames[self.depths_read_too[name]]])
        return frames[name]

    def _reading(self, name: str, reading: np.ndarray | None) -> np.ndarray:
        """Return one step of a sensor's stream. That of another task's goal is zeros."""
        if reading is None:
            stream = self.readings[name]
            return np.zeros_like(self._reading(name, np.zeros(stream.shape, stream.dtype)))
        if name in self.encoders:
            return self._encoded_goal(name, reading)
        return with_text_size(reading, self.readings[name])

    def _encoded_goal(self, name: str, reading: np.ndarray) -> np.ndarray:
        """Encode a goal alone, so that no batch affects it. The latest goals are remembered."""
        key = (name, hashlib.sha256(reading.tobytes()).digest())
        encoded = self._encoded_goals.pop(key, None)
        if encoded is None:
            encoded = self.encoders[name].encode([reading], self._device)[0]
        self._encoded_goals[key] = encoded
        if len(self._encoded_goals) > _REMEMBERED_GOALS:
            del self._encoded_goals[next(iter(self._encoded_goals))]
        return encoded

    def crop(self) -> tuple[slice, slice]:
        """Return the rows and columns of the main camera's frame that its rgb encoder sees."""
        if "rgb" not in self.encoders:
            return WHOLE_FRAME
        rows, columns = self.encoders["rgb"].crop()
        if "rgb" in self.codecs:
            rows = _stretched(rows, self.codecs["rgb"].height, self._protocol.camera.height)
            columns = _stretched(columns, self.codecs["rgb"].width, self._protocol.camera.width)
        return rows, columns

    def blank_frames(self) -> Frames:
        """Return an observation in which every frame and reading is zero."""
        blank = {name: np.zeros(each.shape, each.dtype) for name, each in self.readings.items()}
        for name in self.frame_names:
            _, camera, modality = self._protocol.source_of(name)
            shape: tuple[int, ...] = (camera.height, camera.width)
            if modality == "rgb":
                shape += (3,)
            blank[name] = np.zeros(shape, _FRAME_TYPES[modality])
        return blank

    def describe(
        self, blocked_steps_removed: bool, sensors: Mapping[str, Component] | None = None
    ) -> Inputs:
        """Return the record of its streams that a dataset or a policy holds."""
        encoded = self.encode([self.blank_frames()])
        streams = {name: self._stream_of(name, encoded[name]) for name in self.encoders}
        streams |= {name: codec.stream for name, codec in self._images.items()}
        unencoded = {name: each for name, each in self.readings.items() if name not in streams}
        return Inputs(
            self._protocol,
            with_kinds(streams) | unencoded,
            {name: self._file_of(name).card for name in self.encoders},
            blocked_steps_removed,
            assumed=False,
            sensors=dict(sensors or {}),
            frames={name: codec.settings for name, codec in self.codecs.items()},
        )

    def _stream_of(self, name: str, encoded: np.ndarray) -> Stream:
        dtype: DType = "uint8" if encoded.dtype == np.uint8 else "float16"
        kind = self.encoders[name].kind
        if name in self.readings:
            return Stream(dtype, encoded.shape[1:], kind, "episode", goal=self.readings[name].goal)
        return Stream(dtype, encoded.shape[1:], kind)

    def save_weights(self, folder: Path) -> None:
        for name in self.encoders:
            self._file_of(name).save(folder)
        self._unsaved.clear()

    def _file_of(self, name: str) -> EncoderFile:
        """A file is kept from `describe` until `save_weights`, since a large one takes seconds."""
        if name not in self._unsaved:
            self._unsaved[name] = EncoderFile.of(self.encoders[name], self._options[name])
        return self._unsaved[name]


def _with_depths_read_too(names: Collection[str], inputs: Inputs) -> set[str]:
    wanted = set(names)
    for name in inputs.encoders.keys() & wanted:
        if import_class(inputs.encoders[name].options["class_path"], Encoder).reads_depth_too:
            wanted.add(depth_beside(name, inputs.protocol))
    return wanted


def _stretched(span: slice, old: int, new: int) -> slice:
    """Return a span of a side of `old` pixels, once that side has `new` pixels."""
    start, stop, _ = span.indices(old)
    return slice(round(start * new / old), round(stop * new / old))
