"""`--init`: starting from all the weights of a policy that is built in the same way."""

from dataclasses import replace
from typing import Any

from onav.encoders.weights import load_weights
from onav.formats.inputs import Inputs, require_same_inputs
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.building import pipeline_of
from onav.policies.inputs.goals import with_goals
from onav.policies.options import spelt_out, streams_read
from onav.policies.saved import SavedPolicy
from onav.spec.streams import goal_streams
from onav.support.errors import OnavError, log
from onav.support.fingerprints import list_differences
from onav.training.backbones import take_from_ahead
from onav.training.request import Request

_HOW_TO_FIT = "Add --init_parts to take only what fits. Or else set these as they are there:"


def inputs_with_init(data: Inputs, initial: PolicyCard) -> Inputs:
    """Return the data's inputs, with the goals of any other tasks that the policy has learned."""
    shown = goal_streams(initial.inputs.streams)
    if streams_read(initial.policy, shown).isdisjoint(shown):
        return data
    return data.joined(initial.inputs.of_other_tasks(data))


def start_from(
    initial: SavedPolicy, request: Request, policy: BasePolicy, card: PolicyCard
) -> None:
    """Load `initial` into `policy`, which `card` describes."""
    initial = _reading_alike(initial, request, policy, card)
    if request.command == "reinforce":
        _require_same_policy(initial, card)
    _compare_transforms_and_backbones(initial, card)

    changes = list_differences(_structure(initial.card), _structure(card), "there", "now")
    complaint = f"The recipe's policy is not built like the one in {initial.folder}"
    refusal = OnavError(f"{complaint}. {_HOW_TO_FIT}{changes}")
    # The weights fit any number of attention heads, and mean something else with each.
    # So do adapters with each base model, which its digest stands for.
    if any(initial.card.policy.get(name) != card.policy.get(name) for name in ("heads", "digest")):
        raise refusal
    weights = with_goals(initial.weights, policy.goal_weights, initial.card.goals, card.goals)
    try:
        load_weights(policy, weights, complaint)
    except OnavError:
        if changes:
            raise refusal from None
        raise
    if changes:
        log.warning(f"The weights of {initial.folder} were trained with other options:{changes}")


def _reading_alike(
    initial: SavedPolicy, request: Request, policy: BasePolicy, card: PolicyCard
) -> SavedPolicy:
    """Return `initial` with any encoders that have moved inside, if it reads what `policy` does."""
    inputs = initial.card.inputs
    for name in goal_streams(card.inputs.streams):
        if name in policy.reads and name not in inputs.streams:
            raise OnavError(
                f"{request.init} does not read {name}, and --init cannot add a kind of goal. "
                "Train on the datasets of all the tasks together."
            )
    backbones = policy.backbones
    if backbones and not initial.card.backbones:
        inputs = take_from_ahead(initial, backbones, card)
        place = next(name for name, module in policy.named_modules() if module is backbones)
        weights = initial.weights | backbones.state_dict(prefix=f"{place}.")
        initial = replace(initial, weights=weights)
    read = pipeline_of(card, policy).needs
    source = request.data[0] if request.data else "the recipe"
    require_same_inputs(inputs.only(read), card.inputs.only(read), (request.init, source))
    return initial


def _require_same_policy(initial: SavedPolicy, card: PolicyCard) -> None:
    """Refuse any difference, since the policy that learns must be the one that played."""
    then = _structure(initial.card) | {"transforms": initial.card.transforms or []}
    now = _structure(card) | {"transforms": card.transforms or []}
    changes = list_differences(then, now, "there", "now")
    if changes:
        raise OnavError(
            f"The recipe's policy is not built like the one in {initial.folder}. Give its run's "
            f"config.yaml as --config, or set these as they are there:{changes}"
        )


def _compare_transforms_and_backbones(initial: SavedPolicy, card: PolicyCard) -> None:
    """Refuse another model as a backbone, and warn of other differences."""
    then: dict[str, Any] = {"transforms": initial.card.transforms or []}
    now: dict[str, Any] = {"transforms": card.transforms or []}
    if initial.card.backbones:
        then["backbones"] = initial.card.backbones
        now["backbones"] = card.backbones or {}
        # The weights come from --init, so another model's name would only mislabel them.
        shared = then["backbones"].keys() & now["backbones"].keys()
        names_then = {stream: then["backbones"][stream].get("name") for stream in shared}
        names_now = {stream: now["backbones"][stream].get("name") for stream in shared}
        renamed = list_differences(names_then, names_now, "there", "now")
        if renamed:
            raise OnavError(
                f"The recipe names another backbone than {initial.folder} has.{renamed}"
            )
    changes = list_differences(then, now, "there", "now")
    if changes:
        log.warning(f"{initial.folder} was trained with other transforms or backbones:{changes}")


def _structure(card: PolicyCard) -> dict[str, Any]:
    """Return the policy's options, without those that leave its weights the same in meaning."""
    options = spelt_out(card.policy)
    inputs = sorted(options.get("inputs", ()), key=str)
    return {"policy": options | {"dropout": None, "inputs": inputs}}
