"""Taking encoders and a protocol from a policy or a recipe, for data that has none of its own."""

from pathlib import Path
from typing import NamedTuple

import torch

from onav.data.inputs import Inputs
from onav.encoders.perception import Perception
from onav.inference.folder import load_policy
from onav.policies.inputs.module import PolicySpec
from onav.policies.policy import Policy
from onav.spec.protocol import Protocol, load_protocol
from onav.spec.recipe import load_recipe
from onav.support.components import Component, build
from onav.support.errors import OnavError


class Template(NamedTuple):
    perception: Perception
    protocol: Protocol
    drops_blocked_steps: bool
    policy: Component
    auxiliary_tasks: tuple[str, ...] = ()

    def reads_pose(self, inputs: Inputs) -> bool:
        spec = PolicySpec(inputs.streams, ("any goal",), self.protocol.max_steps)
        with torch.random.fork_rng(devices=[]):
            return build(self.policy, Policy, spec).reads_pose


def template_of(like: str | Path) -> Template:
    path = Path(like)
    if path.is_dir() or path.suffix == ".ckpt":
        saved = load_policy(path)
        inputs = saved.card.inputs
        if inputs.streams.keys() != inputs.encoders.keys():
            raise OnavError(
                f"{like} lacks its encoders, so --like needs another policy or a recipe."
            )
        perception = Perception.stored(inputs, saved.folder)
        return Template(
            perception, inputs.protocol, inputs.blocked_steps_removed, saved.card.policy
        )
    recipe = load_recipe(like)
    protocol = load_protocol(recipe.protocol)
    return Template(
        Perception.pretrained(recipe.encoders, protocol.camera),
        protocol,
        recipe.packing.blocked_steps == "drop",
        recipe.policy,
        tuple(recipe.auxiliary.active),
    )
