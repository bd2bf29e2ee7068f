"""What all policies share that hand their features to a `Head`."""

from collections.abc import Iterable, Mapping
from typing import Any

from numpy.typing import ArrayLike
from torch import Tensor

from onav.data.batch import Batch, Steps
from onav.policies.base import BasePolicy, Losses, Proposal
from onav.policies.heads.head import Head
from onav.spec.streams import NOISE, Arrays
from onav.support.errors import OnavError


class PolicyWithHead(BasePolicy):
    """A policy whose head decides what it learns from and how it acts."""

    head: Head

    def _set_head(self, head: Head) -> None:
        self.head = head
        self.step_metric = head.step_metric or self.step_metric
        for name in (
            "learns_from",
            "loss_names",
            "proposes_actions",
            "noise_shape",
            "look_strides",
        ):
            if getattr(type(self), name) is getattr(BasePolicy, name):  # A subclass has the say.
                setattr(self, name, getattr(head, name))

    def _predictions_of_head(self, features: Tensor) -> Tensor:
        """Return the head's predictions for the features [N, D] of N steps."""
        predictions = self.head(features)
        if not isinstance(predictions, Tensor) or predictions.shape[:1] != features.shape[:1]:
            raise OnavError(
                f"{type(self.head).__name__}.forward must return one tensor with a row for each "
                "step. Join several along their last axis."
            )
        return predictions

    def _losses_of_head(self, predictions: Tensor, batch: Batch) -> Losses:
        losses = self.head.compute_loss(predictions, batch.packed_targets)
        if not isinstance(losses, Losses):
            raise OnavError(f"{type(self.head).__name__}.compute_loss must return Losses(values).")
        return losses

    def _proposal_of_head(
        self, predictions: Tensor, steps: Steps, options: Mapping[str, Any]
    ) -> Proposal:
        arguments = [predictions]
        if self.head.noise_shape:
            arguments.append(steps.streams[NOISE][:, -1])
        proposal = self.head.choose_actions(*arguments, **options)
        if not isinstance(proposal, Proposal):
            raise OnavError(f"{type(self.head).__name__}.choose_actions must return a Proposal.")
        return proposal

    def load_pretrained(self) -> None:
        self.head.load_pretrained()

    def make_targets(self, arrays: Arrays) -> Mapping[str, ArrayLike]:
        return self.head.make_targets(arrays)

    def measure_targets(self, demonstrations: Iterable[Arrays]) -> None:
        self.head.measure_targets(demonstrations)
