"""What a policy is fed and how that was made. Datasets and policies both carry this record."""

from collections.abc import Collection
from pathlib import Path

import msgspec
import numpy as np

from onav.formats.codecs import FrameCodec
from onav.jobs.outputs import JOB_FILE
from onav.spec.protocol import Protocol
from onav.spec.recipe import FrameFormat
from onav.spec.sensors import SensorSuite
from onav.spec.streams import (
    GOAL_STREAMS,
    GOAL_TEXT,
    Stream,
    is_frame_name,
    with_kinds,
    without_implied,
)
from onav.support.components import Component, code_of
from onav.support.digests import file_digest
from onav.support.errors import OnavError, log
from onav.support.files import copy_file, inside, link_file
from onav.support.fingerprints import list_differences
from onav.support.json_files import read_json
from onav.tasks.task import sensors_of


class EncoderCard(msgspec.Struct, frozen=True):
    always_stored = ("weights",)

    options: Component
    weights: str | None = None
    """A digest that also names the file under encoders/. None if the encoder has no weights."""

    @property
    def chosen(self) -> Component:
        """Its options as a user writes them."""
        return {key: value for key, value in self.options.items() if key != "architecture"}

    @property
    def is_new(self) -> bool:
        """Whether it is one of onav's own that release 1 could not build."""
        is_timm = self.options["class_path"] == "onav.encoders.Timm"
        has_new_view = self.options.get("preprocessing") in ("whole", "center")
        is_extended = has_new_view or bool(self.options.keys() & {"size", "crop_mode"})
        return "architecture" in self.options or (is_timm and is_extended)

    def as_compared_with(self, other: "EncoderCard") -> "EncoderCard":
        """Return it as releases 1 and 2 stored it, if `other` is theirs and means the same."""
        options = dict(self.options)
        theirs = other.options
        if options["class_path"] == "onav.encoders.Text" and "cut" not in theirs:
            options.pop("cut", None)  # Text that was not cut has the same features either way.
            if options.get("max_tokens") is None:
                options["max_tokens"] = theirs.get("max_tokens")
        is_former_timm = theirs.get("preprocessing") == "timm" and "crop_mode" not in theirs
        if options["class_path"] == "onav.encoders.Timm" and is_former_timm:
            if options.get("preprocessing") == "center":
                options["preprocessing"] = "timm"
            is_square = len(set(np.ravel(options.get("size", 1)))) == 1
            if options.get("crop_mode") == "center" and is_square:
                del options["crop_mode"]
        return EncoderCard(options, self.weights)


def is_stored_by_step(stream: Stream) -> bool:
    """Tokens are as large as frames, so a window must not cost the whole demonstration."""
    return stream.kind == "tokens" and stream.per == "step"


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
    frames: dict[str, FrameFormat] = {}
    """How frames are stored, or for those with an encoder, how they were before it read them."""
    further_protocols: list[Protocol] = []
    """Of a policy that was trained on several tasks."""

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
    def format_version(self) -> int:
        """The lowest version of a stored format that can hold it."""
        has_kinds = any(stream.kind for stream in self.stored_streams.values())
        has_new_encoder = any(card.is_new for card in self.encoders.values())
        is_new = has_kinds or has_new_encoder or self.frames or self.further_protocols
        return 2 if is_new else self.protocol.format_version

    def stored_codecs(self) -> dict[str, FrameCodec]:
        """Of the frames that are stored as such."""
        return {
            name: FrameCodec(self.protocol.source_of(name).modality, settings)
            for name, settings in self.frames.items()
            if name not in self.encoders
        }

    @property
    def has_files_of_steps(self) -> bool:
        return bool(self.stored_codecs()) or any(map(is_stored_by_step, self.streams.values()))

    def only(self, names: Collection[str]) -> "Inputs":
        """What these streams are, without the others."""
        fields = ("stored_streams", "encoders", "sensors", "frames")
        kept = {f: {n: x for n, x in getattr(self, f).items() if n in names} for f in fields}
        return msgspec.structs.replace(self, **kept)

    def sensor_suite(
        self, only: Collection[str] | None = None, protocol: Protocol | None = None
    ) -> SensorSuite:
        """The sensors that its streams come from under a protocol, or `only` some streams."""
        names = [n for n in (self.stored_streams if only is None else only) if not is_frame_name(n)]
        return sensors_of(protocol or self.protocol, self.sensors, names)

    def streams_of_task(self, protocol: Protocol) -> set[str]:
        """Those that show the goals of one protocol's task."""
        return self.stored_streams.keys() & sensors_of(protocol, {}).streams.keys()

    def of_other_tasks(self, data: "Inputs") -> "Inputs":
        """With only the streams of the goals that `data` lacks."""
        own = {name for each in self.protocols for name in self.streams_of_task(each)}
        return self.only(own - data.streams.keys())

    def joined(self, other: "Inputs") -> "Inputs":
        """With the protocols and the goals' streams of another task."""
        tasks = [each.task for each in self.protocols]
        protocols = [each for each in other.protocols if each.task not in tasks]
        return msgspec.structs.replace(
            self,
            stored_streams=self.stored_streams | other.stored_streams,
            encoders=self.encoders | {n: c for n, c in other.encoders.items() if n in GOAL_STREAMS},
            further_protocols=self.further_protocols + protocols,
        )

    def code(self) -> dict[str, str]:
        """Digests of the source of any encoders and sensors of the user's."""
        return code_of([*(card.options for card in self.encoders.values()), *self.sensors.values()])


class _Job(msgspec.Struct):
    """The part of a job's file that describes its dataset. A recording's is under `rendered`."""

    inputs: Inputs | None = None
    rendered: "_Job | None" = None


def weights_name(card: EncoderCard) -> str:
    return f"encoders/{card.weights}.safetensors"


def weights_path(folder: Path, card: EncoderCard) -> Path:
    return inside(folder, weights_name(card), folder)


def encoders_begun_with(folder: Path) -> dict[str, Component]:
    """Return the stored options of the encoders that a dataset in `folder` was begun with."""
    path = folder / JOB_FILE
    if not path.is_file():
        return {}
    job = read_json(path, _Job)
    inputs = (job.rendered or job).inputs
    cards = inputs.encoders if inputs else {}
    return {name: card.options for name, card in cards.items()}


def has_weights(folder: Path, card: EncoderCard, reread: bool = False) -> bool:
    path = weights_path(folder, card)
    return path.is_file() and file_digest(path, reread).startswith(str(card.weights))


def copy_encoder_weights(inputs: Inputs, source: Path, target: Path) -> None:
    """A run's policy and snapshots share its files, each of which may be a gigabyte."""
    put = link_file if target.is_relative_to(source) else copy_file
    for card in inputs.encoders.values():
        if card.weights and not has_weights(target, card):
            if not has_weights(source, card):
                raise OnavError(
                    f"{weights_path(source, card)} is missing or altered. Copy it again."
                )
            put(weights_path(source, card), weights_path(target, card))


def _but_for_other_tasks(inputs: Inputs, other: Inputs) -> Inputs:
    """Without the goals' streams that `other` lacks. A text encoder is for all tasks or none."""
    lacking = inputs.of_other_tasks(other).streams.keys() - {GOAL_TEXT}
    return inputs.only(inputs.streams.keys() - lacking)


def require_same_inputs(first: Inputs, second: Inputs, names: tuple[object, object]) -> None:
    """Refuse features that do not mean the same, even when their sizes agree."""
    labels = [f"in {name}" for name in names]
    if [each.task for each in first.protocols] != [each.task for each in second.protocols]:
        first, second = _but_for_other_tasks(first, second), _but_for_other_tasks(second, first)
    known = first.encoders.keys() & second.encoders.keys()
    meanings = [
        {
            "camera": msgspec.structs.asdict(each.protocol.camera),
            "cameras": each.protocol.cameras,
            "depth_camera": each.protocol.depth_camera,
            "encoders": {n: each.encoders[n].as_compared_with(other.encoders[n]) for n in known},
            "sensors": each.sensors,
            "frames": {name: form for name, form in each.frames.items() if name in each.streams},
        }
        for each, other in ((first, second), (second, first))
    ]
    sizes = list_differences({"streams": first.streams}, {"streams": second.streams}, *labels)
    changes = list_differences(meanings[0], meanings[1], *labels)
    if sizes or changes:
        raise OnavError(
            f"{names[0]} and {names[1]} were made with different encoders or cameras, or other "
            f"sensors or frames. Pack with one recipe and protocol for both.{changes}{sizes}"
        )
    if first.encoders.keys() != second.encoders.keys():
        log.warning(f"Cannot tell whether {names[0]} and {names[1]} share their encoders.")
