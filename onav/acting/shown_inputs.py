"""What a policy received at one step, as named images, grids and short texts for a viewer."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from onav.acting.runner import Received
from onav.acting.tower_frames import as_the_tower_sees, base_model_of
from onav.data.pipeline import Pipeline
from onav.encoders.encoder import Encoder, overrides, preprocessed
from onav.encoders.perception import Perception
from onav.encoders.vlm.base_model import BaseModel
from onav.encoders.vlm.tower import VisionTower
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.inputs.backbones import pixels_of
from onav.policies.vlm.policy import VLM
from onav.spec.acting_options import ActingOptions
from onav.spec.actions import Action
from onav.spec.streams import POSE_STREAMS, STEP_STREAMS, Stream, as_text

_MOST_NUMBERS_IN_TEXT = 4
_MOST_PLANES = 8


class Shown(NamedTuple):
    """One input, or one stage on the way to an input."""

    name: str
    form: Literal["image", "categories", "numbers", "text"]
    values: np.ndarray | str
    """An image is uint8 [h, w] or [h, w, 3]. Categories are uint8 [h, w, 2]: a position in
    `categories`, and a probability as a part of 255. Numbers have any shape."""
    categories: Sequence[str] = ()


class InputViewer:
    """Follows each stream from the camera to the policy, through the code that acting ran."""

    def __init__(
        self,
        card: PolicyCard,
        policy: BasePolicy,
        perception: Perception,
        pipeline: Pipeline,
        options: ActingOptions,
    ) -> None:
        self._policy = policy
        self._perception = perception
        self._pipeline = pipeline
        self._compress = options.compress_frames
        self._options = {name: each.options for name, each in card.inputs.encoders.items()}

        self._towers: dict[str, BaseModel] = {}
        for name, encoder in perception.encoders.items():
            if isinstance(encoder, VisionTower):
                self._towers[name] = base_model_of(self._options[name])
        if isinstance(policy, VLM):
            frames = set(policy.streams.images).difference(policy.streams.encoded)
            self._towers |= dict.fromkeys(frames, policy.base)

    def show(self, received: Received) -> list[Shown]:
        """Return the stages before the policy first, and then what the policy itself read."""
        shown: list[Shown] = []
        for name in self._pipeline.needs:
            shown += self._into_encoder(name, received)
            shown += self._into_transforms(name, received)
        for name in self._pipeline.inputs:
            shown += self._into_policy(name, received.inputs[name][0])
        return shown

    def _into_encoder(self, name: str, received: Received) -> Iterator[Shown]:
        """Yield what an encoder read, unless the encoder only resizes it."""
        perception = self._perception
        encoder = perception.encoders.get(name)
        if encoder is None or name not in received.frames or not overrides(encoder, "forward"):
            return
        reading = perception.readings.get(name)
        if reading and reading.kind == "text":
            yield Shown(name, "text", as_text(received.frames[name]))
            return

        depth = perception.depths_read_too.get(name)
        names = [name, depth] if depth else [name]
        frames = received.frames | perception.as_if_stored(received.frames, names, self._compress)
        frame = np.dstack([frames[name], frames[depth]]) if depth else frames[name]
        pixels = preprocessed(encoder, [frame])[0]
        if depth and pixels.shape[-1] == 4:
            yield from _images(_caption(name, encoder), pixels[..., :3].astype(np.uint8))
            yield from _images(_caption(depth, encoder), pixels[..., 3])
        elif name in self._towers:
            pixels = as_the_tower_sees(self._towers[name], pixels)
            yield Shown(f"{name} into the vision tower", "image", pixels)
        else:
            yield from _images(_caption(name, encoder), pixels)

    def _into_transforms(self, name: str, received: Received) -> Iterator[Shown]:
        """Yield a stored image that the policy gets only in the form that a transform gives it."""
        values = received.streams[name]
        is_read_as_it_is = received.inputs.get(name) is values
        is_for_backbone = pixels_of(name) in received.inputs
        stream = self._pipeline.sources[name]
        if stream.is_image and not (is_read_as_it_is or is_for_backbone):
            caption = f"{name} before transforms"
            encoder = self._perception.encoders.get(name)
            if encoder and overrides(encoder, "forward"):
                caption = f"{name} out of {type(encoder).__name__}"
            yield from self._image_stream(name, caption, values[0], stream)

    def _into_policy(self, name: str, values: np.ndarray) -> Iterator[Shown]:
        policy = self._policy
        stream = self._pipeline.streams[name]
        encoders_inside = policy.backbones.encoder_of if policy.backbones else {}
        source = next((each for each in encoders_inside if pixels_of(each) == name), None)
        is_features = name in self._perception.encoders and stream == self._pipeline.sources[name]
        if source:
            yield from _images(_caption(source, encoders_inside[source]), values)
        elif name in STEP_STREAMS:
            if name in policy.reads or (name in POSE_STREAMS and policy.reads_pose):
                yield Shown(name, "text", self._step_in_words(name, values))
        elif stream.is_image and name in self._towers:
            pixels = as_the_tower_sees(self._towers[name], values)
            yield Shown(f"{name} into the vision tower", "image", pixels)
        elif stream.is_image:
            yield from self._image_stream(name, name, values, stream)
        elif stream.kind == "text":
            yield Shown(name, "text", as_text(values))
        elif values.size <= _MOST_NUMBERS_IN_TEXT:
            yield Shown(name, "text", _in_words(values))
        elif not is_features:  # What the encoder read says more than its features do.
            yield Shown(name, "numbers", values)

    def _image_stream(
        self, name: str, caption: str, values: np.ndarray, stream: Stream
    ) -> Iterator[Shown]:
        """An encoder that lists `categories` may give its two likeliest, and then their odds."""
        categories = self._options.get(name, {}).get("categories") or ()
        if values.shape[-1] == 4 < len(categories) and values[..., :2].max() < len(categories):
            yield Shown(caption, "categories", values[..., [0, 2]], categories)
        else:
            yield from _images(caption, values, may_be_colour=stream.kind == "color")

    def _step_in_words(self, name: str, values: np.ndarray) -> str:
        if name == "goal":
            return self._policy.spec.goals[int(values)]
        if name == "previous_action":
            return Action(int(values) - 1).name if values else "none"
        return _in_words(values)


def _caption(name: str, encoder: Encoder) -> str:
    return f"{name} into {type(encoder).__name__}"


def _in_words(values: np.ndarray) -> str:
    numbers = np.ravel(values).tolist()
    if values.dtype.kind != "f":
        return ", ".join(map(str, numbers))
    return ", ".join(f"{round(each, 2) + 0:.2f}" for each in numbers)  # Adding 0 turns -0 into 0.


def _images(name: str, pixels: np.ndarray, may_be_colour: bool = True) -> Iterator[Shown]:
    """Yield an array as one image, or as one for each plane. A user's encoder may take any form."""
    if pixels.ndim not in (2, 3):
        yield Shown(name, "numbers", pixels)
        return
    pixels = _as_bytes(np.atleast_3d(pixels))
    if pixels.shape[0] in (1, 3) and pixels.shape[2] > _MOST_PLANES:
        pixels = np.moveaxis(pixels, 0, 2)
    planes = pixels.shape[2]
    if planes == 3 and may_be_colour:
        yield Shown(name, "image", pixels)
    elif planes == 1:
        yield Shown(name, "image", pixels[..., 0])
    else:
        for plane in range(min(planes, _MOST_PLANES)):
            yield Shown(f"{name}, plane {plane + 1} of {planes}", "image", pixels[..., plane])


def _as_bytes(pixels: np.ndarray) -> np.ndarray:
    """Values from 0 to 1 keep their scale. Any others are stretched from black to white."""
    if pixels.dtype == np.uint8:
        return pixels
    low = min(0.0, float(pixels.min()))
    high = max(1.0, float(pixels.max()))
    if not math.isfinite(high - low):
        return np.zeros(pixels.shape, np.uint8)
    return np.asarray(np.rint(255 * (pixels - low) / (high - low)), np.uint8)
