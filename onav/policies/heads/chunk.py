"""The head that predicts several discrete actions at once."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional as F

from onav.data import futures
from onav.policies.base import Losses, Proposal
from onav.policies.heads.head import Head
from onav.policies.inputs.module import PolicySpec
from onav.spec.actions import Action
from onav.spec.streams import Arrays
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.settings import PositiveInt


class ChunkHead(Head):
    """Predicts the next `length` actions. Its acting option `execute` says how many are taken.

    Args:
        spec: What the policy takes from its data.
        width: The width of the features.
        length: The number of actions in a chunk.
        skips: Whether the policy is spared the steps within a chunk. Half of the demonstrations
            are then shown with gaps of 2 to `length` steps.
    """

    learns_from = ("labels", "actions")

    def __init__(
        self, spec: PolicySpec, width: int, *, length: PositiveInt = 4, skips: bool = True
    ) -> None:
        super().__init__(spec, width)
        limits.HORIZON.check(length, "The head's length")
        self._length = length
        self.logits = nn.Linear(width, length * len(Action))
        if skips and length > 1:
            longer = tuple(range(2, length + 1))
            self.look_strides = (1,) * len(longer) + longer

    def make_targets(self, arrays: Arrays) -> Arrays:
        return {"chunk": futures.chunks(arrays["labels"], arrays["actions"], self._length)}

    def forward(self, features: Tensor) -> Tensor:
        logits: Tensor = self.logits(features)
        return logits.unflatten(1, (self._length, len(Action)))

    def compute_loss(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> Losses:
        chunk = targets["chunk"]
        errors = F.cross_entropy(
            predictions.transpose(1, 2), chunk, ignore_index=futures.MASKED, reduction="none"
        )
        known = (chunk != futures.MASKED).sum(1)
        return Losses(errors.sum(1) / known, guesses=predictions[:, 0].argmax(1))

    def choose_actions(self, predictions: Tensor, *, execute: PositiveInt = 1) -> Proposal:
        if execute > self._length:
            raise OnavError(f"`execute` is {execute}, and a chunk has {self._length} actions.")
        return Proposal(logits=predictions[:, :execute])
