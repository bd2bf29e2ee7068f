"""`--init_parts`: the parts of another kind of policy that fit a new one."""

from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from onav.formats.inputs import require_same_inputs
from onav.formats.policy import PolicyCard
from onav.policies.base import BasePolicy
from onav.policies.inputs.goals import GOAL_VECTORS, with_goals
from onav.policies.inputs.module import InputModule
from onav.policies.saved import SavedPolicy
from onav.support.errors import OnavError, log


class FittingParts:
    """A part is taken whole or not at all.

    It fits if the other policy has the same weights under its name, in the same shapes. An input
    module must also read streams that were made in the same way.
    """

    def __init__(self, initial: SavedPolicy, policy: BasePolicy, card: PolicyCard) -> None:
        self._initial = initial
        self._policy = policy
        self._card = card
        offered = with_goals(initial.weights, policy.goal_weights, initial.card.goals, card.goals)
        own = policy.state_dict()
        self.taken: list[str] = []
        self._fresh: list[str] = []
        self._weights: dict[str, Tensor] = {}
        for name, module in _parts_of(policy, ""):
            if not _within(own, name):
                continue
            weights = _within(offered, name)
            if _shapes(weights) == _shapes(_within(own, name)) and self._reads_alike(module):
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

    def _reads_alike(self, module: nn.Module | None) -> bool:
        if not isinstance(module, InputModule):
            return True
        theirs = self._initial.card.inputs.only(module.streams)
        try:
            require_same_inputs(theirs, self._card.inputs.only(module.streams), ("", ""))
        except OnavError:
            return False
        return True


def _parts_of(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module | None]]:
    """Yield each submodule and each loose weight by name, looking into dictionaries of modules."""
    for name in module.state_dict():
        if "." not in name:
            yield prefix + name, None
    for name, child in module.named_children():
        if any(isinstance(each, nn.ModuleDict) for each in (child, *child.children())):
            yield from _parts_of(child, f"{prefix}{name}.")
        else:
            yield prefix + name, child


def _within(weights: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    return {name: each for name, each in weights.items() if f"{name}.".startswith(f"{part}.")}


def _shapes(weights: Mapping[str, Tensor]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(weight.shape) for name, weight in weights.items()}
