"""Refusing a run that would not be what its recipe says."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn

from onav.data.agreement import Comparison, Disagreement, refuse_disagreements
from onav.data.corpus import Corpus, Stored
from onav.encoders.encoder import stored_options
from onav.formats.inputs import Inputs
from onav.formats.policy_names import shipped_policies
from onav.ingest.template import packing_inputs
from onav.policies.base import BasePolicy
from onav.policies.options import streams_read
from onav.spec.recipe import Recipe
from onav.spec.streams import GOAL_TEXT, POSES, goal_streams
from onav.spec.written import Written
from onav.support.components import Component
from onav.support.errors import OnavError, log
from onav.support.progress import waiting_for


def require_agreement(recipe: Recipe, written: Written, corpus: Corpus) -> None:
    """Refuse a recipe that says of packing what is not true of the data."""
    inputs = corpus.packed_inputs
    recipe.refuse_unknown_encoders(inputs.streams)
    comparison = Comparison(recipe, written, corpus.datasets)
    read = list(streams_read(recipe.policy, [*recipe.encoders, *recipe.sensors]))
    if "goal" in read:  # Text would have taken its place, had the data any.
        read += [GOAL_TEXT]
    if recipe.transforms:  # They may read any stream.
        read += [*recipe.encoders, *recipe.sensors]
    found = [
        *comparison.protocol(),
        *comparison.encoders(inputs, read, stored_options),
        *comparison.frames(),
        *comparison.sensors(inputs, read),
        *comparison.rules(but=["failed"] if recipe.subset.only_successful else []),
    ]
    refuse_disagreements(found)


def require_no_null_input(recipe: Recipe, read: Sequence[str], corpus: Corpus) -> None:
    """Refuse a recipe that removes a stream, and whose policy would read the data's."""
    as_frames = corpus.inputs.stored_codecs().keys() - recipe.encoders_inside.keys()
    sections: dict[str, Mapping[str, object]] = {
        "encoders": recipe.encoders,
        "sensors": recipe.sensors,
        "frames": {name: each for name, each in recipe.frames.items() if name in as_frames},
    }
    for section, entries in sections.items():
        for name in read:
            if name in entries and entries[name] is None:
                raise OnavError(
                    f"The recipe's {section}.{name} is null. Take it out of policy.inputs."
                )


def require_labels(policy: BasePolicy, corpus: Corpus) -> None:
    """Refuse demonstrations that lack what the policy learns from: poses, or discrete actions."""
    if POSES in policy.learns_from:
        corpus.require_poses("The policy's head", "Waypoints are made from them.")
    lacking = [stored for stored in corpus.demonstrations if not stored.entry.has_actions]
    if not lacking:
        return
    fault = (
        f"{len(lacking):,} demonstration(s) have poses and no actions, such as {lacking[0].name}"
    )
    if POSES not in policy.learns_from:
        raise OnavError(f"{fault}. Train a head of waypoints on them, as tiny-waypoints does.")
    if not {"previous_action", "trail"}.isdisjoint(policy.reads):
        raise OnavError(f"{fault}. Take previous_action and trail out of policy.inputs.")


def require_same_weights(recipe: Recipe, written: Written, corpus: Corpus) -> None:
    """Load the local weights that the user names for an encoder, and compare the data's."""
    for name, card in corpus.inputs.encoders.items():
        for origin in written.under(f"encoders.{name}.weights"):
            if not (card.weights and origin.is_own and origin.value):
                continue
            if not (Path(origin.value).exists() or origin.value in shipped_policies()):
                raise OnavError(
                    f"{origin} names {origin.value}, which is not there. Check the path, or set "
                    "it to null to train with whichever weights made the data."
                )
            dataset = next(
                each for each in corpus.datasets if name in each.manifest.inputs.encoders
            )
            digest = _digest_of_weights(recipe, name, dataset.manifest.inputs)
            if digest != card.weights:
                asked = f"{origin.value} ({digest})"
                found = Disagreement(origin.setting, asked, card.weights, origin, dataset)
                refuse_disagreements([found])


def _digest_of_weights(recipe: Recipe, name: str, packed: Inputs) -> str | None:
    """Build one encoder as packing would, beside only those that have nothing to fetch."""
    encoders: dict[str, Component | None] = dict.fromkeys(goal_streams(packed.streams, "image"))
    for other, card in packed.encoders.items():
        if not card.weights:
            encoders[other] = card.chosen
    encoders[name] = recipe.encoders[name]
    alone = Recipe(protocol=recipe.protocol, encoders=encoders, policy={})
    with torch.random.fork_rng(devices=[]):
        _, inputs = packing_inputs(alone, packed.protocol, packed.frames)
    return inputs.encoders[name].weights


def require_scorers_inputs(recipe: Recipe) -> None:
    """Refuse a wrong path now. The scorer starts later, and only its log would show one."""
    for name in ("episodes", "scenes", "objects"):
        path = getattr(recipe.scoring, name, None)
        if path and not Path(path).exists():
            raise OnavError(f"scoring.{name} names {path}, which is not there. Check the path.")


def require_readable_texts(policy: BasePolicy, demonstrations: Sequence[Stored]) -> None:
    """Show a policy that checks texts every goal's, so that none fails in the middle of a run."""
    if type(policy).check_texts is BasePolicy.check_texts:
        return
    for name in goal_streams(policy.spec.streams, "text"):
        with waiting_for("the goals' texts"):
            policy.check_texts(sorted({stored.goal_text(name) for stored in demonstrations}))


def window_for(
    policy: BasePolicy, asked: int | None, demonstrations: Sequence[Stored], budget: int
) -> int | None:
    """Return the most steps of a window, or None if whole demonstrations are trained on."""
    if policy.recurrent:
        return asked
    window = asked or policy.spec.max_steps
    if window > policy.spec.max_steps:
        raise OnavError(
            f"The window of {window} steps is longer than the protocol's step limit of "
            f"{policy.spec.max_steps}, which is all that this policy can attend to. Lower window."
        )
    longest = min(window, max((stored.entry.steps for stored in demonstrations), default=0))
    if longest > budget and not policy.separable_layers():
        raise OnavError(
            f"With a window of {window} steps, {type(policy).__name__} must hold {longest} steps "
            f"at once, but step_budget is {budget}. Raise step_budget or lower window."
        )
    return window


def warn_of_batch_norm(objective: nn.Module) -> None:
    kinds = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
    for name, layer in objective.named_modules():
        if isinstance(layer, kinds) and layer.training:
            log.warning(
                f"{name} is a BatchNorm, so what is learned depends on the number of ranks and on "
                "step_budget, and later steps leak into earlier ones. Use GroupNorm or LayerNorm, "
                "or keep it in eval mode."
            )
            return
