"""`--init_parts`: the parts of another kind of policy that fit a new one."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from onav.formats.inputs import require_same_inputs
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.inputs.backbones import Backbones
from onav.policies.inputs.goals import GOAL_VECTORS, with_goals
from onav.policies.inputs.module import InputModule
from onav.policies.policy import Policy
from onav.policies.saved import SavedPolicy
from onav.support.errors import OnavError, log


class FittingParts:
    """A part is taken whole or not at all.

    It fits if the other policy has the same weights under its name, in the same shapes, and if they
    meant the same there.
    """

    def __init__(self, initial: SavedPolicy, policy: BasePolicy, card: PolicyCard) -> None:
        self._initial = initial
        self._policy = policy
        self._card = card
        offered = with_goals(initial.weights, policy.goal_weights, initial.card.goals, card.goals)
        own = policy.state_dict()
        unlike = self._meant_otherwise()
        self.taken: list[str] = []
        self._fresh: list[str] = []
        self._weights: dict[str, Tensor] = {}
        for name in _parts_of(policy, ""):
            weights = _within(offered, name)
            if not _within(own, name):
                continue
            if _shapes(weights) == _shapes(_within(own, name)) and name not in unlike:
                self.taken.append(name)
                self._weights |= weights
            else:
                self._fresh.append(name)
        if not self.taken:
            raise OnavError(
                f"No part of {initial.folder} fits this policy, whose parts are "
                f"{', '.join(self._fresh)}. A part must have the same name and sizes in both."
            )

    def load(self) -> None:
        """Copy the parts into the policy, and say which they are."""
        self._weights.pop(GOAL_VECTORS, None)  # Those are the recipe's, and are never trained.
        self._policy.load_state_dict(self._weights, strict=False)
        log.info(f"Taken from {self._initial.folder}: {', '.join(self.taken)}.")
        if self._fresh:
            log.info(f"Starting afresh: {', '.join(self._fresh)}.")

    def _meant_otherwise(self) -> set[str]:
        """Return the parts whose weights would mean something else here, whatever their shapes."""
        theirs = self._initial.card
        policy = self._policy
        shared = set(policy.reads) & (
            theirs.inputs.streams.keys() | self._card.inputs.streams.keys()
        )
        other_streams = {name for name in shared if not _is_made_alike(name, theirs, self._card)}
        unlike = set()
        for name, module in policy.named_modules():
            if isinstance(module, InputModule) and other_streams.intersection(module.streams):
                unlike.add(name)
            elif isinstance(module, Backbones):
                unlike.update(f"{name}.encoders.{stream}" for stream in other_streams)
        if theirs.policy.get("heads") != self._card.policy.get("heads"):
            unlike.add("blocks")  # The weights fit any number of attention heads.
        if theirs.policy.get("digest") != self._card.policy.get("digest"):
            unlike.add("language_model")  # Adapters fit any base model of the same sizes.

        if isinstance(policy, Policy):
            joined = [each.split(".")[2] for each in _within(self._initial.weights, "tokens.parts")]
            if other_streams or set(joined) != set(policy.tokens.inputs):
                unlike.add("tokens.projection")
        elif other_streams & theirs.inputs.streams.keys():
            raise OnavError(
                f"{self._initial.folder} read another {min(other_streams)}, and onav cannot tell "
                f"which parts of {type(policy).__name__} depend on it. Use the same encoders."
            )
        return unlike


def _is_made_alike(stream: str, theirs: PolicyCard, own: PolicyCard) -> bool:
    """Return True if both policies get a stream from the same camera, encoder and backbone."""
    their_backbone, own_backbone = (
        (card.backbones or {}).get(stream, {}) for card in (theirs, own)
    )
    if any(their_backbone.get(key) != own_backbone.get(key) for key in ("class_path", "name")):
        return False
    try:
        require_same_inputs(theirs.inputs.only([stream]), own.inputs.only([stream]), ("", ""))
    except OnavError:
        return False
    return True


def _parts_of(module: nn.Module, prefix: str) -> Iterator[str]:
    """Yield the name of each submodule and loose weight, looking into dictionaries of modules."""
    for name in module.state_dict():
        if "." not in name:
            yield prefix + name
    for name, child in module.named_children():
        if any(isinstance(each, nn.ModuleDict) for each in (child, *child.children())):
            yield from _parts_of(child, f"{prefix}{name}.")
        else:
            yield prefix + name


def _within(weights: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if f"{name}.".startswith(f"{part}.")}


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}
