"""Refusing a run that would not be what its recipe says."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from onav.data.agreement import Comparison, Disagreement, refuse_disagreements
from onav.data.corpus import Corpus
from onav.data.pipeline import Pipeline
from onav.encoders.encoder import stored_options
from onav.formats.inputs import Inputs
from onav.ingest.template import packing_inputs
from onav.policies.base import BasePolicy
from onav.policies.idle_options import WHAT_IS_READ, idle_options
from onav.policies.memories.rim import RIM
from onav.policies.memories.transformer import Transformer
from onav.policies.options import spelt_out, streams_read
from onav.policies.policy import Policy
from onav.policies.saved import SavedPolicy
from onav.spec.effects import Idle
from onav.spec.recipe import Recipe
from onav.spec.streams import GOAL_IMAGES, GOAL_TEXT
from onav.spec.written import Written
from onav.support.components import Component, import_class
from onav.support.errors import OnavError
from onav.training.backbones import identity_of


def require_agreement(recipe: Recipe, written: Written, corpus: Corpus) -> None:
    comparison = Comparison(recipe, written, corpus.datasets)
    read = list(streams_read(recipe.policy, [*recipe.encoders, *recipe.sensors]))
    if "goal" in read:  # Text would have taken its place, had the data any.
        read.append(GOAL_TEXT)
    if recipe.transforms:  # They may read any stream.
        read += [*recipe.encoders, *recipe.sensors]
    found = [
        *comparison.protocol(),
        *comparison.encoders(corpus.inputs, read, stored_options),
        *comparison.frames(),
        *comparison.sensors(corpus.inputs, read),
        *comparison.rules(but=["failed"] if recipe.subset.only_successful else []),
    ]
    refuse_disagreements(found)


def require_no_null_input(recipe: Recipe, read: Sequence[str], corpus: Corpus) -> None:
    """A recipe that removes a stream cannot have its policy read the data's."""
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


def require_same_weights(recipe: Recipe, written: Written, corpus: Corpus) -> None:
    """Load the local weights that the user names for an encoder, and compare the data's."""
    for name, card in corpus.inputs.encoders.items():
        for origin in written.under(f"encoders.{name}.weights"):
            if not (card.weights and origin.is_own and origin.value):
                continue
            if not Path(origin.value).exists():
                raise OnavError(
                    f"{origin} names {origin.value}, which is not there. Check the path, or set "
                    "it to null to train with whichever weights made the data."
                )
            dataset = next(d for d in corpus.datasets if name in d.manifest.inputs.encoders)
            digest = _digest_of_weights(recipe, name, dataset.manifest.inputs)
            if digest != card.weights:
                asked = f"{origin.value} ({digest})"
                found = Disagreement(origin.setting, asked, card.weights, origin, dataset)
                refuse_disagreements([found])


def _digest_of_weights(recipe: Recipe, name: str, packed: Inputs) -> str | None:
    """Build one encoder as packing would, beside only those that have nothing to fetch."""
    encoders: dict[str, Component | None] = dict.fromkeys(GOAL_IMAGES)
    encoders |= {n: card.chosen for n, card in packed.encoders.items() if not card.weights}
    encoders[name] = recipe.encoders[name]
    alone = Recipe(protocol=recipe.protocol, encoders=encoders, policy={})
    with torch.random.fork_rng(devices=[]):
        _, inputs = packing_inputs(alone, packed.protocol, packed.frames)
    return inputs.encoders[name].weights


def require_backbones_of(initial: SavedPolicy, recipe: Recipe, written: Written) -> None:
    """A backbone starts as it is in `initial`, so any weights that are named must be its own."""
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


def require_scorers_inputs(recipe: Recipe) -> None:
    """The scorer starts after training has, and only its log would show a wrong path."""
    for name in ("episodes", "scenes", "objects"):
        path = getattr(recipe.scoring, name, None)
        if path and not Path(path).exists():
            raise OnavError(f"scoring.{name} names {path}, which is not there. Check the path.")


def idle_with_policy(
    recipe: Recipe, policy: BasePolicy, pipeline: Pipeline, corpus: Corpus
) -> Iterator[Idle]:
    """Yield what is idle for this policy and data. `pipeline` is the one that training uses."""
    if isinstance(policy, Policy):
        yield from idle_options(policy, spelt_out(recipe.policy))
    if not (policy.reads_pose or pipeline.reads_pose):
        reason = "on a policy that reads no pose"
        if not recipe.auxiliary.view:
            yield Idle("augmentation.pose_noise", reason, (*WHAT_IS_READ, "auxiliary.view"))
        if isinstance(policy, Policy) and not policy.has_pose_inputs:
            yield Idle("policy.zero_pose", reason, WHAT_IS_READ, default=False)
    if GOAL_TEXT not in pipeline.needs:
        yield Idle("augmentation.text_noise", "on a policy that reads no text", WHAT_IS_READ)
    for transform in recipe.transforms:
        cls = import_class(transform["class_path"], object)
        if not pipeline.applies(cls):
            reason = f"through {cls.__name__}, since the policy reads nothing that it changes"
            yield Idle("transforms", reason, ("policy",))
    if recipe.cuda_graphs and (recipe.compile or not isinstance(policy, RIM)):
        yield Idle("cuda_graphs", "but on RIM without compile", is_harmless=True)
    if recipe.packed_attention and not (isinstance(policy, Transformer) and policy.slopes is None):
        yield Idle("packed_attention", "but on a Transformer without recency", is_harmless=True)
    for name in recipe.frames.keys() - corpus.inputs.frames.keys():
        reason = "since the data never held such frames"
        yield Idle(f"frames.{name}", reason, ("backbone", f"encoders.{name}"))
    if not any(pipeline.sources[name].kind == "color" for name in pipeline.needs):
        for name in ("jitter", "blur"):
            yield Idle(f"augmentation.{name}", "on a policy that reads no colour", WHAT_IS_READ)
    if all(stored.entry.success is None for stored in corpus.demonstrations):
        yield Idle("subset.only_successful", "on data that records no success or failure")


def idle_in_schedule(recipe: Recipe, steps: int) -> Iterator[Idle]:
    """Yield what would act only after a schedule of so many steps, if that cannot be extended."""
    if recipe.schedule.decay == "none":
        return
    if recipe.backbone.mode == "tuned" and recipe.backbone.frozen_steps >= steps:
        reason = f"as tuned, since backbone.frozen_steps covers all {steps:,} steps"
        for name in ("mode", "frozen_steps"):
            yield Idle(f"backbone.{name}", reason, ("schedule",))
    if recipe.dagger.rounds == 1:
        yield Idle("dagger.decay", "in a single round", ("dagger.rounds",))
