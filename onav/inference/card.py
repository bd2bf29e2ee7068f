"""A policy's config.json: how to build it, what it is fed, and where it came from."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

import msgspec
import torch

from onav.data.batch import STEP_FIELDS
from onav.data.inputs import Inputs
from onav.data.pipeline import Pipeline
from onav.encoders.encoder import stored_options
from onav.inference.run_files import Choice
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.module import PolicySpec
from onav.policies.inputs.tokens import USUAL_INPUTS
from onav.policies.policy import Policy, input_modules, spelt_out, streams_named
from onav.spec.learned import learned_by_default
from onav.spec.recipe import Recipe
from onav.spec.streams import DataSpec
from onav.support.components import Component, build, code_of, with_defaults
from onav.support.errors import OnavError
from onav.support.fingerprints import differences
from onav.support.settings import merge
from onav.support.sharing import shareable
from onav.support.stored_code import require_own_code

POLICY_FORMAT, POLICY_VERSION = "onav-policy", 3


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """Where a policy came from."""

    step: int | None
    seed: int | None
    settings: dict[str, Any]
    """Whatever else decided its weights. Policies that share these differ only in their seed."""
    scenes: list[str] = []
    precision: str = "float32"
    inflection_weight: float = 1.0
    stop_weight: float | None = None
    wandb: dict[str, str | None] | None = None
    held_out_goals: list[str] | msgspec.UnsetType = msgspec.UNSET
    """Those of the policy's goals that no demonstration in training had."""
    rounds: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The fingerprints of the datasets that DAgger had collected."""
    chosen: Choice | msgspec.UnsetType = msgspec.UNSET
    begun_by: str | msgspec.UnsetType = msgspec.UNSET
    """The version of onav that began its run. Releases 1 and 2 recorded none."""


class PolicyCard(msgspec.Struct, frozen=True, kw_only=True):
    format: str = POLICY_FORMAT
    version: int = 1
    policy: Component
    goals: tuple[str, ...]
    goal_vector_size: int | None = None
    inputs: Inputs
    training: Training
    weights_sha256: str = ""
    transforms: list[Component] | msgspec.UnsetType = msgspec.UNSET
    """Those that acting needs too."""
    backbones: dict[str, Component] | msgspec.UnsetType = msgspec.UNSET
    """The encoders that run inside it, by stream. Their weights are among its own."""
    spare_vectors: str | msgspec.UnsetType = msgspec.UNSET
    """The digest of a file under encoders/ with the vectors of goals that training lacked."""
    height: Literal["optional", "required"] | msgspec.UnsetType = msgspec.UNSET
    """Set if its trail tells floors apart by height, which those of releases 1 and 2 do not.

    An agent must be given the height if any demonstration changed floor.
    """

    def __post_init__(self) -> None:
        """A policy is written as the lowest version that can hold it."""
        inputs = self.policy.get("inputs", ())
        has_new_input = any(each not in (*USUAL_INPUTS, "trail") for each in inputs)
        is_new = self.transforms or self.backbones or has_new_input or self.spare_vectors
        version = self.inputs.format_version
        if self.height == "required":
            version = 3
        elif is_new:
            version = 2
        msgspec.structs.force_setattr(self, "version", version)

    @property
    def trained_goals(self) -> set[str]:
        return set(self.goals).difference(self.training.held_out_goals or ())

    def require_own_code(self, source: Path, opened: Path) -> None:
        """Refuse a card that would run code that came with it. Training's classes are not built."""
        require_own_code(msgspec.to_builtins(self) | {"training": None}, source, opened)

    def shared(self) -> "PolicyCard":
        """Return the card as it is stored, with nothing private among training's settings."""
        training = msgspec.structs.replace(
            self.training, settings=shareable(self.training.settings)
        )
        return msgspec.structs.replace(self, training=training)

    def code(self) -> dict[str, str]:
        """Digests of the source of the user's classes in the policy and its transforms."""
        others = [*(self.transforms or ()), *(self.backbones or {}).values()]
        return code_of([self.policy, *input_modules(self.policy), *others])

    def chosen_settings(self) -> dict[str, Any]:
        """Those that are not defaults, so a setting that a later release adds is no change."""
        defaults = learned_by_default()
        with suppress(OnavError):  # A user's class may have options without defaults.
            defaults["policy"] = with_defaults({"class_path": self.policy["class_path"]}, Policy)
        changes = differences(defaults, merge(defaults, self.training.settings))
        return {"class": self.policy["class_path"]} | {name: value for name, _, value in changes}

    def _whole_pipeline(self) -> Pipeline:
        spec = DataSpec(self.inputs.protocol, self.inputs.streams, self.goals)
        return Pipeline(spec, self.transforms or (), trail_by_floor=bool(self.height))

    def pipeline(self, policy: Policy, whole: Pipeline | None = None) -> Pipeline:
        """From its stored streams to what `policy` reads. Training's `whole` also augments."""
        whole, reads, backbones = (
            whole or self._whole_pipeline(),
            policy.tokens.reads,
            policy.tokens.backbones,
        )
        if backbones:
            whole, reads = whole.then(backbones.preprocessing), backbones.reading(reads)
        return whole.towards(reads)

    def new_policy(self, sources: Mapping[str, Component] | None = None) -> Policy:
        """With fresh weights. `sources` are its backbones' options with where to fetch theirs."""
        made, protocol = self._whole_pipeline().streams, self.inputs.protocol
        streams = {name: stream for name, stream in made.items() if name not in STEP_FIELDS}
        backbones = None
        if self.backbones:
            with torch.random.fork_rng(devices=[]):  # The rest starts as it would without them.
                backbones = Backbones(DataSpec(protocol, dict(streams)), sources or self.backbones)
            streams |= backbones.streams
        spec = PolicySpec(
            streams, self.goals, self.inputs.max_steps, self.goal_vector_size, protocol.forward_step
        )
        policy = build(self.policy, Policy, spec)
        policy.tokens.backbones = backbones
        return policy


def backbones_of(recipe: Recipe, earlier: PolicyCard | None = None) -> dict[str, Component]:
    """The encoders inside the recipe's policy that it reads.

    What an `earlier` policy has fetched of their descriptions is not fetched again.
    """
    if not recipe.encoders_inside:
        return {}
    read = streams_named(spelt_out(recipe.policy))
    known = {n: card.options for n, card in earlier.inputs.encoders.items()} if earlier else {}
    known |= (earlier and earlier.backbones) or {}
    return {
        name: stored_options(each, known.get(name))
        for name, each in recipe.encoders_inside.items()
        if name in read
    }
