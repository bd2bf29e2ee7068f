"""Setting up the encoders that run inside a policy: their data, their weights, what learns."""

from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec
import numpy as np

from onav.data.corpus import Corpus
from onav.encoders.encoder import Encoder, SmallFrames, without_source
from onav.encoders.perception import read_encoder_weights
from onav.formats.inputs import Inputs
from onav.policies.inputs.backbones import Backbones
from onav.policies.options import streams_read
from onav.policies.saved import SavedPolicy
from onav.spec.recipe import Recipe
from onav.support.components import Component, resolve
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint, list_differences


def require_fitting_data(recipe: Recipe, corpus: Corpus, inside: Collection[str]) -> None:
    """Frames for the encoders inside the policy, and features for those that run ahead."""
    streams, data = corpus.inputs.streams, corpus.datasets[0].folder
    for name in inside:
        if name not in streams or not streams[name].is_image:
            raise OnavError(
                f"backbone.mode is {recipe.backbone.mode}, which needs {name} frames, and {data} "
                "has none. Pack with this recipe or with `frames`, or set backbone.mode to ahead."
            )
    if recipe.backbone.mode != "ahead" and not inside:
        raise OnavError("backbone.mode applies to no stream that is among policy.inputs.")
    stored = corpus.inputs.stored_codecs().keys()
    for name in streams_read(recipe.policy, stored) & stored:
        encoder = recipe.encoders_ahead.get(name)
        if encoder and not issubclass(resolve(encoder, Encoder)[0], SmallFrames):
            raise OnavError(
                f"The recipe's encoder of {name} has not been run on the frames of {data}. Run "
                "`onav encode` first, or set backbone.mode to frozen or tuned."
            )


def require_uncropped(backbones: Backbones | None) -> None:
    """The `categories` targets of stored frames count the whole frame."""
    if encoder := backbones and backbones.encoder_of.get("rgb"):
        frame = np.empty((encoder.camera.height, encoder.camera.width), bool)
        if frame[encoder.crop()].shape != frame.shape:
            raise OnavError(
                "auxiliary.categories would ask the backbone about what it crops away. Set "
                "encoders.rgb.preprocessing to whole, or backbone.mode to ahead."
            )


def identity_of(sources: Mapping[str, Component]) -> dict[str, Component]:
    """Their options, with a digest in place of the path of any local weights."""
    return {
        name: options | {"weights": _digest(Path(options["weights"]))}
        if options.get("weights")
        else options
        for name, options in sources.items()
    }


def _digest(path: Path) -> str:
    if not path.exists():
        raise OnavError(f"The backbone's weights are not at {path}. Check the path.")
    files = sorted(each for each in path.iterdir() if each.is_file()) if path.is_dir() else [path]
    return fingerprint([file_digest(file) for file in files])


def take_from_ahead(
    initial: SavedPolicy, backbones: Backbones, sources: Mapping[str, Component], data: Inputs
) -> Inputs:
    """Start from a policy whose encoders ran ahead. Returns its inputs, as if they had not."""
    inputs = initial.card.inputs
    for name, options in sources.items():
        card = inputs.encoders.get(name)
        if card is None:
            raise OnavError(f"{initial.folder} has no encoder of {name} to start from.")
        if changes := list_differences(card.options, without_source(options), "there", "now"):
            raise OnavError(f"{initial.folder} has another encoder of {name}.{changes}")
        read_encoder_weights(initial.folder, card, backbones.encoder_of[name])
    return msgspec.structs.replace(
        inputs,
        stored_streams=inputs.streams | {name: data.streams[name] for name in sources},
        encoders={n: c for n, c in inputs.encoders.items() if n not in sources}
        | {n: c for n, c in data.encoders.items() if n in sources},
        frames=inputs.frames | {n: f for n, f in data.frames.items() if n in sources},
    )


def load_pretrained(backbones: Backbones) -> None:
    for encoder in backbones.encoders.values():
        assert isinstance(encoder, Encoder)
        encoder.load_pretrained()
    backbones.eval().requires_grad_(False)
