"""The encoders, sensors and protocol of a recipe or a policy, for the data that is to suit it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch

from onav.data.hindsight import without_goals
from onav.data.pipeline import acting_transforms
from onav.encoders.perception import Perception
from onav.formats.hub import local_policy
from onav.formats.inputs import Inputs
from onav.formats.migrate import encoders_begun_with, readings_as_begun
from onav.formats.policy import PolicyCard, Training
from onav.ingest.assumed_protocol import Size, with_instructions, with_sizes
from onav.ingest.rules import protocol_asked_by
from onav.policies.building import backbones_of, new_policy, pipeline_of
from onav.policies.options import with_goal_streams
from onav.policies.saved import load_policy
from onav.spec.effects import idle_in_packing, refuse_idle
from onav.spec.protocol import Protocol, load_protocol
from onav.spec.recipe import FrameFormat, Recipe, read_recipe
from onav.spec.sensors import Sensor
from onav.spec.streams import GOAL_TEXT, is_frame_name
from onav.support.components import with_defaults
from onav.support.errors import OnavError
from onav.tasks.task import sensors_of


@dataclass(frozen=True)
class Template:
    """What data must be made with in order to suit a policy, or the policy of a recipe."""

    perception: Perception
    protocol: Protocol
    card: PolicyCard
    recipe: Recipe | None = None
    is_open: bool = False
    """If so, its recipe leaves the cameras and the task to the data, as `frames` does."""
    is_only_frames: bool = False
    """If so, its recipe is `frames`, whose policy is never trained."""

    @cached_property
    def reads_pose(self) -> bool:
        """Return True if the policy or its transforms read GPS or the compass."""
        if self.is_only_frames:
            return False
        if "hindsight" in self.card.training.settings:
            return True
        with torch.random.fork_rng(devices=[]):
            policy = new_policy(self.card)
        return policy.reads_pose or pipeline_of(self.card, policy).reads_pose


class Recorded(NamedTuple):
    """What a robot's recordings hold, for a template that is open."""

    sizes: Mapping[str, Size]
    has_instructions: bool

    @classmethod
    def stored_as(cls, inputs: Inputs) -> "Recorded":
        sizes = {name: Size.of(inputs.protocol.source_of(name).camera) for name in inputs.frames}
        return cls(sizes, has_instructions=inputs.protocol.task is not None)


def packing_inputs(
    recipe: Recipe,
    protocol: Protocol,
    formats: Mapping[str, FrameFormat] | None = None,
    out: Path | None = None,
) -> tuple[Perception, Inputs]:
    """Load the encoders that run ahead of training, and describe the streams that are stored.

    `formats` take the place of the recipe's `frames`. `out` is the folder of the job, which goes on
    with the encoders that it was begun with.
    """
    sensors = {
        name: with_defaults(component, Sensor)
        for name, component in sorted(recipe.sensors.items())
        if component
    }
    readings = sensors_of(protocol, sensors).streams
    # Any task can give its goal as text, but does so only for a recipe that encodes it.
    if recipe.encoders.get(GOAL_TEXT):
        readings |= sensors_of(protocol, {}, [GOAL_TEXT]).streams
    if out:
        readings = readings_as_begun(readings, out)
    of_goals = recipe.goal_encoders(readings)
    if formats is None:
        formats = recipe.stored_frames
    earlier = encoders_begun_with(out) if out else {}
    encoders = recipe.encoders_ahead | of_goals
    perception = Perception.pretrained(encoders, protocol, readings, formats, earlier)
    return perception, perception.describe(recipe.packing.blocked_steps == "drop", sensors)


def _without_semantic(formats: Mapping[str, FrameFormat]) -> dict[str, FrameFormat]:
    """Leave out the frames of instance ids, which only a simulator knows."""
    return {name: each for name, each in formats.items() if not name.endswith("semantic")}


def template_of(
    like: str | Path, out: Path | None = None, recorded: Recorded | None = None
) -> Template:
    """Return the template of a policy or a recipe. `out` is as in `packing_inputs`.

    One that is open is fitted to what is `recorded`.
    """
    path = local_policy(like)
    if path.is_dir() or path.suffix == ".ckpt":
        return _template_of_policy(path, like)
    return _template_of_recipe(like, out, recorded)


def _template_of_policy(path: Path, like: str | Path) -> Template:
    saved = load_policy(path)
    inputs = saved.card.inputs
    if "hindsight" in saved.card.training.settings:  # Training draws the goals of such data.
        inputs = without_goals(inputs)
    if set(filter(is_frame_name, inputs.streams)) - {*inputs.encoders, *inputs.frames}:
        raise OnavError(f"{like} lacks its encoders, so --like needs another policy or a recipe.")
    inputs = msgspec.structs.replace(inputs, frames=_without_semantic(inputs.frames))
    card = msgspec.structs.replace(saved.card, inputs=inputs)
    return Template(Perception.stored(inputs, saved.folder), inputs.protocol, card)


def _template_of_recipe(like: str | Path, out: Path | None, recorded: Recorded | None) -> Template:
    recipe, written = read_recipe(like)
    refuse_idle(written, idle_in_packing(recipe))
    formats = _without_semantic(recipe.stored_frames)
    protocol = load_protocol(recipe.protocol)
    is_open = protocol_asked_by(recipe, written) is None and not any(recipe.encoders.values())
    if is_open and recorded:
        protocol = with_sizes(protocol, recorded.sizes)
        if recorded.has_instructions:
            protocol = with_instructions(protocol)
        if list(recorded.sizes) == ["rgb"] and not written.is_own("frames.depth"):
            formats.pop("depth", None)
    perception, inputs = packing_inputs(recipe, protocol, formats, out)
    card = PolicyCard(
        policy=with_goal_streams(recipe.policy, inputs.streams),
        goals=("any goal",),
        inputs=inputs,
        training=Training(step=None, seed=None, settings={}),
        transforms=acting_transforms(recipe.transforms),
        backbones=backbones_of(recipe) or msgspec.UNSET,
    )
    is_only_frames = written.shipped_base == "frames" and not written.is_own("policy")
    return Template(perception, inputs.protocol, card, recipe, is_open, is_only_frames)
