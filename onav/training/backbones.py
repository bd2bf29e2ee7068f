"""Setting up the encoders that run inside a policy: their data, their weights, what learns."""

from collections.abc import Collection, Mapping
from pathlib import Path

import msgspec

from onav.data.agreement import PackedOtherwise
from onav.data.corpus import Corpus
from onav.encoders.encoder import Encoder, SmallFrames
from onav.encoders.encoder_files import read_encoder_weights
from onav.formats.inputs import Inputs
from onav.formats.policy import PolicyCard
from onav.formats.policy_names import shipped_policies
from onav.policies.base import BasePolicy
from onav.policies.inputs.backbones import Backbones
from onav.policies.options import streams_read
from onav.policies.saved import SavedPolicy
from onav.spec.recipe import Recipe
from onav.spec.written import Written
from onav.support.components import Component, resolve
from onav.support.digests import file_digest
from onav.support.errors import OnavError
from onav.support.fingerprints import fingerprint, list_differences


def require_fitting_data(recipe: Recipe, corpus: Corpus, inside: Collection[str]) -> None:
    """Require frames for the encoders inside the policy, and features for those that run ahead."""
    streams = corpus.inputs.streams
    data = corpus.source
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
            raise PackedOtherwise(
                f"The recipe's encoder of {name} has not been run on the frames of {data}. Run "
                "`onav encode` first, or set backbone.mode to frozen or tuned."
            )


def configure(policy: BasePolicy, recipe: Recipe) -> None:
    """Say how many frames the policy's backbones take at once, and which of their weights learn."""
    if backbones := policy.backbones:
        settings = recipe.backbone
        backbones.frames_at_once = min(settings.frames_at_once, recipe.step_budget)
        if settings.mode == "tuned":
            backbones.unfreeze(settings.keep_frozen)


def load_pretrained(policy: BasePolicy, recipe: Recipe) -> None:
    """Fetch the weights of the policy's backbones. An encoder may rebuild its layers for that."""
    if backbones := policy.backbones:
        for encoder in backbones.encoders.values():
            assert isinstance(encoder, Encoder)
            encoder.load_pretrained()
        backbones.eval().requires_grad_(False)
        configure(policy, recipe)


def require_those_of(initial: SavedPolicy, recipe: Recipe, written: Written) -> None:
    """Refuse named weights other than those of --init, as which a backbone starts."""
    began_with = initial.card.training.settings.get("backbones", {})
    for name, options in recipe.encoders_inside.items():
        for origin in written.under(f"encoders.{name}.weights"):
            if not (origin.is_own and origin.value):
                continue
            named = identity_of({name: options})[name]["weights"]
            if named != began_with.get(name, {}).get("weights"):
                raise OnavError(
                    f"{origin} has no effect, since the backbone starts as it is in "
                    f"{initial.folder}. Set it to null, or leave --init out."
                )


def identity_of(sources: Mapping[str, Component]) -> dict[str, Component]:
    """Return backbones' options, with a digest in place of the path of any local weights."""
    identities = dict(sources)
    for name, options in sources.items():
        if options.get("weights") and options["weights"] not in shipped_policies():
            identities[name] = options | {"weights": _digest(Path(options["weights"]))}
    return identities


def _digest(path: Path) -> str:
    if not path.exists():
        raise OnavError(f"The backbone's weights are not at {path}. Check the path.")
    files = [path]
    if path.is_dir():
        files = sorted(each for each in path.iterdir() if each.is_file())
    return fingerprint([file_digest(file) for file in files])


def take_from_ahead(initial: SavedPolicy, backbones: Backbones, card: PolicyCard) -> Inputs:
    """Load backbones from a policy whose encoders ran ahead. Return its inputs as if they had not.

    `card` describes the new policy.
    """
    inputs = initial.card.inputs
    inside = card.backbones or {}
    for name, options in inside.items():
        ahead = inputs.encoders.get(name)
        if ahead is None:
            raise OnavError(f"{initial.folder} has no encoder of {name} to start from.")
        changes = list_differences(ahead.options, options, "there", "now")
        if changes:
            raise OnavError(f"{initial.folder} has another encoder of {name}.{changes}")
        read_encoder_weights(initial.folder, ahead, backbones.encoder_of[name])

    as_frames = card.inputs.only(inside)
    still_ahead = {name: each for name, each in inputs.encoders.items() if name not in inside}
    return msgspec.structs.replace(
        inputs,
        stored_streams=inputs.streams | as_frames.streams,
        encoders=still_ahead | as_frames.encoders,
        frames=inputs.frames | as_frames.frames,
    )
