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
from onav.data.batched import BatchedTransform
from onav.data.transforms import Transform
from onav.encoders.device_operations import can_run_on_device, prepare_on_device
from onav.encoders.encoder import Encoder, build_encoder, overrides, preprocessed
from onav.spec.data_spec import DataSpec
from onav.spec.streams import Arrays, Stream
from onav.support.components import Component
from onav.support.errors import OnavError
from onav.support.frame_operations import Operation, prepare


def pixels_of(name: str) -> str:
    """Return the name of the stream that has frames as their encoder wants them."""
    return f"{name}_pixels"


class Preprocess(BatchedTransform):
    """An encoder's `preprocess`, which needs no gradient and so comes before the policy."""

    def __init__(self, spec: DataSpec, name: str, encoder: Encoder) -> None:
        super().__init__(spec)
        self.encoder = encoder
        self.unpacking: list[Operation] = []
        """These operations turn a stream's bytes back into frames as a camera gives them."""
        if encoder.sensor == "depth":
            self.unpacking.append({"do": "from_bytes"})
        self.blank = self._preprocessed(np.zeros((1, *spec.streams[name].shape), np.uint8), 0)
        written = Stream(self.blank.dtype.name, self.blank.shape[1:], "vector")  # type: ignore[arg-type]
        self.reads = (name,)
        self.writes = {pixels_of(name): written}
        self._operations = [*self.unpacking, *encoder.frame_operations()]
        self.can_wait = can_run_on_device(self._operations) and not overrides(encoder, "preprocess")

    def on_device(self, streams: dict[str, Tensor]) -> dict[str, Tensor]:
        ((name, frames),) = streams.items()
        return {pixels_of(name): prepare_on_device(frames, self._operations)}

    def apply(self, arrays: Arrays, random: np.random.Generator) -> Arrays:
        (frames,) = arrays.values()
        ((name, stream),) = self.writes.items()
        return {name: self.map_lazily(frames, self._preprocessed, stream)}

    def _preprocessed(self, frames: np.ndarray, first: int) -> np.ndarray:
        return preprocessed(self.encoder, prepare(frames, self.unpacking))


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
        self.frames_at_once = 64
        self.is_learning = False

        built: dict[bytes, Encoder] = {}
        for name, component in sorted(components.items(), reverse=True):
            _, camera, modality = spec.protocol.source_of(name)
            height, width, _ = spec.streams[name].shape
            key = msgspec.json.encode((component, modality, height, width), order="sorted")
            if key not in built:
                camera = msgspec.structs.replace(camera, width=width, height=height)
                built[key] = build_encoder(component, modality, camera)
                self.encoders[name] = built[key].eval().requires_grad_(False)
            self._add_stream(spec, name, built[key])

    def _add_stream(self, spec: DataSpec, name: str, encoder: Encoder) -> None:
        if not list(encoder.parameters()):
            raise OnavError(
                f"encoders.{name} has no weights, so it cannot be frozen or tuned. Name a "
                "pretrained one, or set backbone.mode to ahead."
            )
        if encoder.reads_depth_too:
            raise OnavError(f"encoders.{name} reads depth too. Set backbone.mode to ahead.")
        preprocess = Preprocess(spec, name, encoder)
        features = encoder(torch.from_numpy(preprocess.blank))
        self.encoder_of[name] = encoder
        self.preprocessing.append(preprocess)
        self.streams[name] = Stream("float32", features.shape[1:], encoder.kind or "vector")

    def train(self, mode: bool = True) -> "Backbones":
        return super().train(False)

    def unfreeze(self, keep_frozen: Sequence[str]) -> None:
        """Let all weights learn but those whose names within their encoder match `keep_frozen`."""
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
        """Return what a batch must hold, to give these streams."""
        return tuple(pixels_of(name) if name in self.streams else name for name in names)

    def forward(self, steps: Steps) -> Steps:
        """Return the steps with features for frames. A second call changes nothing."""
        streams = dict(steps.streams)
        for name, encoder in self.encoder_of.items():
            if pixels_of(name) not in streams:
                continue
            pixels = steps.pack(streams.pop(pixels_of(name)))
            with torch.set_grad_enabled(self.is_learning and torch.is_grad_enabled()):
                streams[name] = steps.unpack(self._features(encoder, pixels))
        return replace(steps, streams=streams)

    def _features(self, encoder: Encoder, pixels: Tensor) -> Tensor:
        """Run an encoder in chunks. All but the last are recomputed in the backward pass."""
        *earlier, last = pixels.split(self.frames_at_once)
        if torch.is_grad_enabled():
            features = [checkpoint(encoder, chunk, use_reentrant=False) for chunk in earlier]
        else:
            features = [encoder(chunk) for chunk in earlier]
        return torch.cat([*features, encoder(last)])
