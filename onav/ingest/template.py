"""The encoders, sensors and protocol of a recipe or a policy, for the data that is to suit it."""

from pathlib import Path
from typing import NamedTuple

import torch

from onav.data.inputs import Inputs
from onav.data.pipeline import acting_transforms
from onav.encoders.perception import Perception
from onav.inference.card import PolicyCard, Training
from onav.inference.folder import load_policy
from onav.spec.protocol import Protocol, is_frame_name, load_protocol
from onav.spec.recipe import Recipe, load_recipe
from onav.spec.sensors import Sensor
from onav.support.components import with_defaults
from onav.support.errors import OnavError
from onav.tasks.task import sensors_of


class Template(NamedTuple):
    perception: Perception
    protocol: Protocol
    card: PolicyCard
    recipe: Recipe | None = None

    def reads_pose(self) -> bool:
        with torch.random.fork_rng(devices=[]):
            policy = self.card.new_policy()
        return policy.reads_pose or self.card.pipeline(policy).reads_pose


def packing_inputs(recipe: Recipe, protocol: Protocol) -> tuple[Perception, Inputs]:
    """The recipe's encoders with their pretrained weights, and the streams that it stores."""
    sensors = {name: with_defaults(c, Sensor) for name, c in sorted(recipe.sensors.items()) if c}
    readings = sensors_of(protocol, sensors).streams
    perception = Perception.pretrained(recipe.encoders, protocol, readings)
    return perception, perception.describe(recipe.packing.blocked_steps == "drop", sensors)


def template_of(like: str | Path) -> Template:
    path = Path(like)
    if path.is_dir() or path.suffix == ".ckpt":
        saved = load_policy(path)
        inputs = saved.card.inputs
        if set(filter(is_frame_name, inputs.streams)) != inputs.encoders.keys():
            raise OnavError(
                f"{like} lacks its encoders, so --like needs another policy or a recipe."
            )
        return Template(Perception.stored(inputs, saved.folder), inputs.protocol, saved.card)
    recipe = load_recipe(like)
    perception, inputs = packing_inputs(recipe, load_protocol(recipe.protocol))
    card = PolicyCard(
        policy=recipe.policy,
        goals=("any goal",),
        inputs=inputs,
        training=Training(step=None, seed=None, settings={}),
        transforms=acting_transforms(recipe.transforms),
    )
    return Template(perception, inputs.protocol, card, recipe)
