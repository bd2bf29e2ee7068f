"""Taking encoders and a protocol from a policy or a recipe, for data that has none of its own."""

from pathlib import Path
from typing import NamedTuple

from onav.encoders.perception import Perception
from onav.policies.folder import load_policy
from onav.recipe import load_recipe
from onav.support.errors import OnavError
from onav.task.protocol import Protocol, load_protocol


class Template(NamedTuple):
    perception: Perception
    protocol: Protocol
    drops_blocked_steps: bool
    auxiliary_tasks: tuple[str, ...] = ()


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
        return Template(perception, inputs.protocol, inputs.blocked_steps_removed)
    recipe = load_recipe(like)
    protocol = load_protocol(recipe.protocol)
    return Template(
        Perception.pretrained(recipe.encoders, protocol.camera),
        protocol,
        recipe.packing.blocked_steps == "drop",
        tuple(recipe.auxiliary.active),
    )
