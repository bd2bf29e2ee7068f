"""From a policy's card to the policy itself, and to the pipeline that feeds it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onav.data.batch import STEP_FIELDS
from onav.data.hindsight import HiddenGoal
from onav.data.pipeline import Pipeline
from onav.encoders.encoder import stored_options
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.heads.head import Head
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.module import PolicySpec
from onav.policies.options import components_of, streams_read
from onav.policies.with_head import PolicyWithHead
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import Recipe
from onav.support.components import Component, build, code_of
from onav.support.errors import OnavError


def code_of_policy(card: PolicyCard) -> dict[str, str]:
    """Return digests of the source of the user's classes in a policy and its transforms."""
    others = [*(card.transforms or ()), *(card.backbones or {}).values()]
    return code_of([*components_of(card.policy), *others])


def whole_pipeline(
    card: PolicyCard,
    transforms: Sequence[Component] | None = None,
    mirrors: Mapping[str, Any] | None = None,
) -> Pipeline:
    """Return a pipeline that makes all it can, by the card's transforms or else by training's."""
    inputs = card.inputs
    spec = DataSpec(inputs.protocol, inputs.streams, card.goals, mirrors, inputs.encoder_options)
    if transforms is None:
        transforms = card.transforms or ()
    if HiddenGoal.streams_of(spec):
        transforms = [{"class_path": "onav.data.hindsight.HiddenGoal"}, *transforms]
    return Pipeline(spec, transforms, trail_by_floor=bool(card.height))


def pipeline_of(card: PolicyCard, policy: BasePolicy) -> Pipeline:
    """Return the pipeline that makes what `policy` reads when it acts."""
    return _towards(policy, whole_pipeline(card), ())


def learning_pipeline(whole: Pipeline, policy: BasePolicy) -> Pipeline:
    """Return the part of a `whole` pipeline that makes what `policy` reads and learns from."""
    return _towards(policy, whole, ("labels", *policy.learns_from))


def _towards(policy: BasePolicy, whole: Pipeline, targets: Sequence[str]) -> Pipeline:
    reads = policy.reads
    if backbones := policy.backbones:
        whole = whole.then(backbones.preprocessing)
        reads = backbones.reading(reads)
    return whole.towards(reads, targets)


def new_policy(card: PolicyCard, sources: Mapping[str, Component] | None = None) -> BasePolicy:
    """Return a policy with fresh weights.

    `sources` are the options of its backbones, with where to fetch their weights.
    """
    protocol = card.inputs.protocol
    made = whole_pipeline(card).streams
    streams = {name: stream for name, stream in made.items() if name not in STEP_FIELDS}
    backbones = None
    if card.backbones:
        with torch.random.fork_rng(devices=[]):  # The rest starts as it would without them.
            backbones = Backbones(DataSpec(protocol, dict(streams)), sources or card.backbones)
        streams |= backbones.streams
    spec = PolicySpec(
        streams,
        card.goals,
        card.inputs.max_steps,
        card.goal_vector_size,
        protocol.forward_step,
        card.inputs.encoder_options,
    )
    policy = build(card.policy, BasePolicy, spec)
    _require_sound(policy, spec)
    if backbones:
        policy.attach_backbones(backbones)
    return policy


def _require_sound(policy: BasePolicy, spec: PolicySpec) -> None:
    """Refuse a user's class whose declarations could not work."""
    owner = type(policy).__name__
    if not hasattr(policy, "step_metric"):
        raise OnavError(f"{owner}.__init__ must begin with super().__init__(spec).")
    for name, _ in policy.named_children():
        if hasattr(BasePolicy, name):
            raise OnavError(f"{owner} has a submodule {name}, a name that onav uses. Rename it.")
    for name in ("reads", "learns_from", "loss_names", "goal_weights"):
        names = getattr(policy, name)
        if not isinstance(names, tuple | list):
            raise OnavError(f'{owner}.{name} must be a tuple of names, such as ("{names}",).')
    for name in policy.reads:
        spec.stream(name)  # It refuses a stream that the data lacks.
    for name in set(policy.goal_weights) - policy.state_dict().keys():
        raise OnavError(f"{owner}.goal_weights has {name}, which is none of its weights.")

    deciders: list[tuple[object, type]] = [(policy, BasePolicy)]
    if isinstance(policy, PolicyWithHead):
        if not isinstance(policy.head, Head):
            raise OnavError(f"{owner}.head must be an onav.policies.Head, which has its own loss.")
        deciders.append((policy.head, Head))
    for decider, base in deciders:
        for method in ("compute_loss", "choose_actions"):
            if getattr(type(decider), method) is getattr(base, method):
                raise OnavError(f"{type(decider).__name__} must define {method}.")


def backbones_of(recipe: Recipe, earlier: PolicyCard | None = None) -> dict[str, Component]:
    """Return the options of the encoders that run inside the recipe's policy, and that it reads.

    What an `earlier` policy has fetched of their descriptions is not fetched again.
    """
    if not recipe.encoders_inside:
        return {}
    known: dict[str, Component] = {}
    if earlier:
        known = earlier.inputs.encoder_options | (earlier.backbones or {})
    read = streams_read(recipe.policy, recipe.encoders_inside)
    return {
        name: stored_options(each, known.get(name))
        for name, each in recipe.encoders_inside.items()
        if name in read
    }
