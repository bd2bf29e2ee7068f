"""Encoders that run inside the policy, frozen or fine-tuned, on stored frames."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

import msgspec
import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from onav.data.batch import Steps
from onav.data.traced_transforms import TracedTransform
from onav.data.transforms import Transform
from onav.encoders.encoder import Encoder, build_encoder
from onav.formats.deferred import mapped
from onav.spec.data_spec import DataSpec
from onav.spec.streams import Arrays, Stream
from onav.support.components import Component
from onav.support.errors import OnavError


def pixels_of(name: str) -> str:
    """The stream of frames as their encoder wants them."""
    return f"{name}_pixels"


class _Preprocess(Transform):
    """An encoder's `preprocess`, which needs no gradient and so is the loader's work."""

    _defers = True

    def __init__(self, spec: DataSpec, name: str, encoder: Encoder) -> None:
        super().__init__(spec)
        self._encoder, self.reads = encoder, (name,)
        self.blank = self._preprocessed(np.zeros((1, *spec.streams[name].shape), np.uint8), 0)
        written = Stream(self.blank.dtype.name, self.blank.shape[1:], "vector")  # type: ignore[arg-type]
        self.writes = {pixels_of(name): written}

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        (frames,) = arrays.values()
        return {
            name: mapped(frames, self._preprocessed, into) for name, into in self.writes.items()
        }

    def _traced(self) -> TracedTransform:
        def step(streams: dict[str, Tensor]) -> tuple[dict[str, Tensor], tuple[()]]:
            frame = streams[self.reads[0]]
            frame = frame[..., 0] / 255 if self._encoder.sensor == "depth" else frame
            return {pixels_of(self.reads[0]): self._encoder._traced_preprocess(frame)}, ()

        return TracedTransform(step)

    def _preprocessed(self, frames: np.ndarray, first: int) -> np.ndarray:
        if self._encoder.sensor == "depth":
            frames = frames[..., 0] / np.float32(255)
        return np.stack([self._encoder.preprocess(frame) for frame in frames])


class Backbones(nn.Module):
    """Replaces frames by the features that running ahead would have stored.

    It is always in eval mode. So BatchNorm keeps its statistics, and no row affects another.
    """

    def __init__(self, spec: DataSpec, components: Mapping[str, Component]) -> None:
        """Cameras of one size whose encoders have the same options share one."""
        super().__init__()
        self.encoders = nn.ModuleDict()
        self.encoder_of: dict[str, Encoder] = {}
        self.preprocessing: list[Transform] = []
        self.streams: dict[str, Stream] = {}
        self.frames_at_once, self.is_learning = 64, False
        built: dict[bytes, Encoder] = {}
        for name, component in sorted(components.items(), reverse=True):
            _, camera, modality = spec.protocol.source_of(name)
            height, width, _ = spec.streams[name].shape
            key = msgspec.json.encode((component, modality, height, width), order="sorted")
            if key not in built:
                camera = msgspec.structs.replace(camera, width=width, height=height)
                self.encoders[name] = built[key] = build_encoder(component, modality, camera)
            encoder = self.encoder_of[name] = built[key].eval().requires_grad_(False)
            if not list(encoder.parameters()):
                raise OnavError(
                    f"encoders.{name} has no weights, so it cannot be frozen or tuned. Name a "
                    "pretrained one, or set backbone.mode to ahead."
                )
            if encoder._with_depth:
                raise OnavError(f"encoders.{name} reads depth too. Set backbone.mode to ahead.")
            self.preprocessing.append(preprocess := _Preprocess(spec, name, encoder))
            features = encoder(torch.from_numpy(preprocess.blank))
            self.streams[name] = Stream("float32", features.shape[1:], encoder.kind or "vector")

    def train(self, mode: bool = True) -> "Backbones":
        return super().train(False)

    def unfreeze(self, keep_frozen: Sequence[str]) -> None:
        """All but the weights whose names, within their encoder, match one of `keep_frozen`."""
        named = [pair for encoder in self.encoders.values() for pair in encoder.named_parameters()]
        for pattern in keep_frozen:
            if not any(fnmatchcase(name, pattern) for name, _ in named):
                raise OnavError(
                    f"backbone.keep_frozen: {pattern} matches no weight. They have names such as "
                    f"{named[0][0]} and {named[-1][0]}, and * stands for anything."
                )
        for name, weight in named:
            weight.requires_grad_(not any(fnmatchcase(name, pattern) for pattern in keep_frozen))

    def reading(self, names: Iterable[str]) -> tuple[str, ...]:
        """What a batch must hold, to give these streams."""
        return tuple(pixels_of(name) if name in self.streams else name for name in names)

    def forward(self, steps: Steps) -> Steps:
        """Steps that have been through it are left as they are."""
        streams = dict(steps.streams)
        for name, encoder in self.encoder_of.items():
            if (pixels := streams.pop(pixels_of(name), None)) is not None:
                with torch.set_grad_enabled(self.is_learning and torch.is_grad_enabled()):
                    streams[name] = steps.unpack(self._features(encoder, steps.pack(pixels)))
        return replace(steps, streams=streams)

    def _features(self, encoder: Encoder, pixels: Tensor) -> Tensor:
        """Activation checkpointing: every chunk but the last is recomputed in the backward pass."""
        *earlier, last = pixels.split(self.frames_at_once)
        if torch.is_grad_enabled():
            features = [checkpoint(encoder, chunk, use_reentrant=False) for chunk in earlier]
        else:
            features = [encoder(chunk) for chunk in earlier]
        return torch.cat([*features, encoder(last)])
