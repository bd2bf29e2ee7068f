"""What a policy is fed and how that was made. Datasets and policies both carry this record."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

import msgspec

from onav.formats.codecs import FrameCodec
from onav.formats.migrate import encoder_options_like
from onav.spec.protocol import Protocol
from onav.spec.recipe import FrameFormat
from onav.spec.sensors import SensorSuite
from onav.spec.streams import (
    GOAL_TEXT,
    Stream,
    goal_streams,
    is_frame_name,
    with_kinds,
    without_implied,
)
from onav.support.components import Component, code_of
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import copy_file, inside, link_file
from onav.support.fingerprints import list_differences
from onav.tasks.task import GoalText, sensors_of


class EncoderCard(msgspec.Struct, frozen=True):
    """The encoder that made a stream."""

    always_stored = ("weights",)

    options: Component
    weights: str | None = None
    """A digest that also names their file under encoders/. It is None without weights."""

    @property
    def chosen(self) -> Component:
        """Return its options as a user writes them."""
        return {key: value for key, value in self.options.items() if key != "architecture"}


def is_stored_by_step(stream: Stream) -> bool:
    """Return True for tokens, which are so large that a window must be read without the rest."""
    return stream.kind == "tokens" and stream.per == "step"


class Inputs(msgspec.Struct, frozen=True, omit_defaults=True):
    """The streams of a dataset or of a policy, with all that decides what their values mean."""

    protocol: Protocol
    stored_streams: dict[str, Stream] = msgspec.field(name="streams")
    """The streams as files and fingerprints have them, without what their names imply."""
    encoders: dict[str, EncoderCard]
    """A stream whose encoder is unknown, as after some imports, has no entry."""
    blocked_steps_removed: bool
    assumed: bool
    """It is True if the protocol and the encoders were supplied afterwards, and not recorded."""
    sensors: dict[str, Component] = {}
    """The recipe's sensors. The task may have more."""
    frames: dict[str, FrameFormat] = {}
    """The format that frames are stored in, or that they were in when an encoder read them."""
    further_protocols: list[Protocol] = []
    """The other protocols of a policy that was trained on several tasks."""

    def __post_init__(self) -> None:
        stored = {name: without_implied(name, each) for name, each in self.stored_streams.items()}
        msgspec.structs.force_setattr(self, "stored_streams", stored)

    @property
    def streams(self) -> dict[str, Stream]:
        return with_kinds(self.stored_streams)

    @property
    def protocols(self) -> list[Protocol]:
        return [self.protocol, *self.further_protocols]

    @property
    def max_steps(self) -> int:
        return max(protocol.max_steps for protocol in self.protocols)

    @property
    def encoder_options(self) -> dict[str, Component]:
        return {name: card.options for name, card in self.encoders.items()}

    def with_goal_text(self) -> "Inputs":
        """Return this record with the goal as text. Any task can give that, by the goal's name."""
        if goal_streams(self.streams, "text"):
            return self
        streams = self.stored_streams | {GOAL_TEXT: GoalText.stream}
        return msgspec.structs.replace(self, stored_streams=streams)

    def stored_codecs(self) -> dict[str, FrameCodec]:
        """Return the codecs of the frames that are stored without being encoded."""
        return {
            name: FrameCodec(self.protocol.source_of(name).modality, settings)
            for name, settings in self.frames.items()
            if name not in self.encoders and is_frame_name(name)
        }

    @property
    def has_files_of_steps(self) -> bool:
        return bool(self.stored_codecs()) or any(map(is_stored_by_step, self.streams.values()))

    def only(self, names: Collection[str]) -> "Inputs":
        """Return the record of these streams, without the others."""

        def kept(by_stream: dict[str, Any]) -> dict[str, Any]:
            return {name: value for name, value in by_stream.items() if name in names}

        return msgspec.structs.replace(
            self,
            stored_streams=kept(self.stored_streams),
            encoders=kept(self.encoders),
            sensors=kept(self.sensors),
            frames=kept(self.frames),
        )

    def sensor_suite(
        self, only: Collection[str] | None = None, protocol: Protocol | None = None
    ) -> SensorSuite:
        """Build the sensors that give its streams, or `only` some of them, under a protocol."""
        if only is None:
            only = self.stored_streams
        names = [name for name in only if not is_frame_name(name)]
        return sensors_of(protocol or self.protocol, self.sensors, names)

    def streams_of_task(self, protocol: Protocol) -> set[str]:
        """Return the names of the streams that come from one protocol's task."""
        return self.stored_streams.keys() & sensors_of(protocol, {}).streams.keys()

    def of_other_tasks(self, data: "Inputs") -> "Inputs":
        """Return the record of its tasks' streams that `data` lacks."""
        own = {name for each in self.protocols for name in self.streams_of_task(each)}
        return self.only(own - data.streams.keys())

    def under(self, protocol: Protocol) -> "Inputs":
        """Return the record of a dataset of one of its tasks, which has no other task's streams."""
        of_tasks = {name for each in self.protocols for name in self.streams_of_task(each)}
        others = of_tasks - self.streams_of_task(protocol)
        own = self.only({*self.stored_streams, *self.frames} - others)
        return msgspec.structs.replace(own, protocol=protocol, further_protocols=[])

    def joined(self, other: "Inputs") -> "Inputs":
        """Return this record with the protocols and the goals' streams of another task."""
        tasks = [each.task for each in self.protocols]
        protocols = [each for each in other.protocols if each.task not in tasks]
        goals = other.only(goal_streams(other.streams))
        streams = self.stored_streams | other.stored_streams
        texts = [each.stored_streams[GOAL_TEXT] for each in (self, other) if _has_raw_text(each)]
        if texts:
            streams[GOAL_TEXT] = max(texts, key=lambda stream: stream.shape)
        return msgspec.structs.replace(
            self,
            stored_streams=streams,
            encoders=self.encoders | goals.encoders,
            further_protocols=self.further_protocols + protocols,
        )

    def code(self) -> dict[str, str]:
        """Return digests of the source of any encoders and sensors of the user's."""
        encoders = [card.options for card in self.encoders.values()]
        return code_of([*encoders, *self.sensors.values()])


def weights_name(card: EncoderCard) -> str:
    return f"encoders/{card.weights}.safetensors"


def weights_path(folder: Path, card: EncoderCard) -> Path:
    return inside(folder, weights_name(card), folder)


def has_weights(folder: Path, card: EncoderCard, reread: bool = False) -> bool:
    path = weights_path(folder, card)
    return path.is_file() and file_digest(path, reread).startswith(str(card.weights))


def copy_encoder_weights(inputs: Inputs, source: Path, target: Path) -> None:
    """Copy the encoders' files. A run's policies get links, since a file may be a gigabyte."""
    put = link_file if target.is_relative_to(source) else copy_file
    for card in inputs.encoders.values():
        if not card.weights or has_weights(target, card):
            continue
        if not has_weights(source, card):
            raise OnavError(f"{weights_path(source, card)} is missing or altered. Copy it again.")
        put(weights_path(source, card), weights_path(target, card))


def require_same_inputs(first: Inputs, second: Inputs, names: tuple[object, object]) -> None:
    """Refuse features that do not mean the same, even when their sizes agree."""
    if _has_raw_text(first) or _has_raw_text(second):
        first = _with_usual_text(first.with_goal_text())
        second = _with_usual_text(second.with_goal_text())
    if [each.task for each in first.protocols] != [each.task for each in second.protocols]:
        of_first = _without_unshared_goals(first, second)
        second = _without_unshared_goals(second, first)
        first = of_first
    labels = [f"in {name}" for name in names]
    changes = list_differences(_meaning(first, second), _meaning(second, first), *labels)
    if changes:
        raise OnavError(
            f"{names[0]} and {names[1]} were made with different encoders or cameras, or other "
            f"sensors or frames. Pack both with one recipe and protocol, or import both with one "
            f"--protocol and the same --frames options.{changes}"
        )
    if first.encoders.keys() != second.encoders.keys():
        log.warning(f"Cannot tell whether {names[0]} and {names[1]} share their encoders.")


def _has_raw_text(inputs: Inputs) -> bool:
    stream = inputs.stored_streams.get(GOAL_TEXT)
    return stream is not None and stream.kind == "text"


def _with_usual_text(inputs: Inputs) -> Inputs:
    """Give the goal's text today's size. The number of zeros after a text means nothing."""
    if not _has_raw_text(inputs):
        return inputs
    streams = inputs.stored_streams | {GOAL_TEXT: GoalText.stream}
    return msgspec.structs.replace(inputs, stored_streams=streams)


def _without_unshared_goals(inputs: Inputs, other: Inputs) -> Inputs:
    """Leave out the tasks' streams that `other` lacks. Text stays: it is for all tasks or none."""
    lacking = inputs.of_other_tasks(other).streams
    dropped = lacking.keys() - goal_streams(lacking, "text")
    return inputs.only(inputs.streams.keys() - dropped)


def _meaning(inputs: Inputs, other: Inputs) -> dict[str, Any]:
    """Return what decides the values of the streams, in a form to be compared with `other`'s."""
    encoders = {}
    for name, card in inputs.encoders.items():
        if name in other.encoders:
            options = encoder_options_like(card.options, other.encoders[name].options)
            encoders[name] = EncoderCard(options, card.weights)
    return {
        "camera": msgspec.structs.asdict(inputs.protocol.camera),
        "cameras": inputs.protocol.cameras,
        "depth_camera": inputs.protocol.depth_camera,
        "encoders": encoders,
        "sensors": inputs.sensors,
        "frames": inputs.only(inputs.streams).frames,
        "streams": inputs.streams,
    }
