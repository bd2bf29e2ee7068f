"""A policy's config.json: how to build it, what it is fed, and where it came from."""

from contextlib import suppress
from typing import Any

import msgspec

from onav.data.inputs import Inputs
from onav.policies.inputs.module import PolicySpec
from onav.policies.policy import Policy
from onav.spec.recipe import learned_by_default
from onav.support.components import Component, build, with_defaults
from onav.support.errors import OnavError
from onav.support.fingerprints import differences
from onav.support.settings import merge

POLICY_FORMAT, POLICY_VERSION = "onav-policy", 1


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


class PolicyCard(msgspec.Struct, frozen=True, kw_only=True):
    format: str = POLICY_FORMAT
    version: int = POLICY_VERSION
    policy: Component
    goals: tuple[str, ...]
    goal_vector_size: int | None = None
    inputs: Inputs
    training: Training
    weights_sha256: str = ""

    def chosen_settings(self) -> dict[str, Any]:
        """Those that are not defaults, so a setting that a later release adds is no change."""
        defaults = learned_by_default()
        with suppress(OnavError):  # A user's class may have options without defaults.
            defaults["policy"] = with_defaults({"class_path": self.policy["class_path"]}, Policy)
        changes = differences(defaults, merge(defaults, self.training.settings))
        return {"class": self.policy["class_path"]} | {name: value for name, _, value in changes}

    def new_policy(self) -> Policy:
        """With fresh weights."""
        streams, protocol = self.inputs.streams, self.inputs.protocol
        spec = PolicySpec(
            streams, self.goals, protocol.max_steps, self.goal_vector_size, protocol.forward_step
        )
        return build(self.policy, Policy, spec)
