"""From the acting options that a user asks for to those that a policy acts by."""

from collections.abc import Mapping
from typing import Any

from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.spec.acting_options import ActingOptions
from onav.spec.sensors import EXACT_ODOMETRY
from onav.support.errors import OnavError


def acting_options(
    card: PolicyCard,
    policy: BasePolicy,
    *,
    sample: bool | None = False,
    temperature: float | None = None,
    mask_blocked: bool | None = None,
    odometry_tolerance: float = EXACT_ODOMETRY,
    compress_frames: bool = True,
    agent_options: Mapping[str, Any] | None = None,
) -> ActingOptions:
    """Fill in the defaults, and refuse what this policy cannot follow.

    If `sample` is None, a policy that gives logits is sampled, and any other acts greedily.
    """
    if temperature is not None and sample is not None and not sample:
        raise OnavError("A temperature applies to sampled actions only: add --sample.")

    own_options = policy.acting_options(agent_options or {})
    gives_logits = not policy.proposes_actions
    if not gives_logits and (sample or mask_blocked):
        raise OnavError(
            f"{type(policy).__name__} proposes actions and no logits, as any head of waypoints "
            "does, so onav can neither sample nor mask them. "
            "Act greedily, with no temperature, and without --mask_blocked."
        )
    if sample is None:
        sample = gives_logits
    if temperature is None or not sample:
        temperature = 1.0
    if mask_blocked is None:
        mask_blocked = gives_logits and card.inputs.blocked_steps_removed
    return ActingOptions(
        sample, mask_blocked, odometry_tolerance, temperature, compress_frames, own_options
    )
