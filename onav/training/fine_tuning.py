"""`--init`: starting from another policy's weights."""

from typing import Any

from onav.encoders.foreign_weights import load_weights
from onav.policies.card import PolicyCard
from onav.policies.folder import SavedPolicy
from onav.policies.goals import with_goals
from onav.policies.interface import Policy
from onav.support.components import with_defaults
from onav.support.errors import OnavError, log
from onav.support.fingerprints import list_differences


def _structure(card: PolicyCard) -> dict[str, Any]:
    options = with_defaults(card.policy, Policy)
    return {"policy": options | {"dropout": None, "inputs": sorted(options.get("inputs", ()))}}


def start_from(initial: SavedPolicy, policy: Policy, card: PolicyCard) -> None:
    """Load `initial` into `policy`, which `card` describes."""
    changes = list_differences(_structure(initial.card), _structure(card), "there", "now")
    complaint = f"The recipe's policy is not built like the one in {initial.folder}"
    refusal = OnavError(f"{complaint}. Set these as they are there:{changes}")
    # The weights fit any number of heads, and mean something else with each.
    if initial.card.policy.get("heads") != card.policy.get("heads"):
        raise refusal
    try:
        load_weights(policy, with_goals(initial.weights, initial.card.goals, card.goals), complaint)
    except OnavError as misfit:
        raise (refusal if changes else misfit) from None
    if changes:
        log.warning(f"The weights of {initial.folder} were trained with other options:{changes}")
