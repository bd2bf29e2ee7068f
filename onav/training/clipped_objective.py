"""The objective of learning from advantages, with the clipped ratio of PPO and GRPO."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from onav.data.batch import Batch
from onav.data.rollouts import ADVANTAGE
from onav.formats.manifest import PROBABILITIES
from onav.policies.accuracy import StepMetric
from onav.policies.base import BasePolicy, Losses, Memory, Proposal
from onav.spec.actions import Action
from onav.support.errors import OnavError
from onav.training.objective import Objective


class ClippedObjective(Objective):
    """Makes each action of a better rollout likelier, until its probability has moved by `clip`.

    Probabilities are those of acting: at its temperature, and among the actions that were allowed.
    """

    def __init__(self, policy: BasePolicy, budget: int, temperature: float, clip: float) -> None:
        super().__init__(policy, budget)
        self._temperature = temperature
        self._clip = clip
        policy.step_metric = _Drift(clip)
        _as_when_acting(policy)

    def _names_of_own_losses(self) -> Sequence[str]:
        return ("action",)

    def _compute_loss(self, span: Batch, memory: Memory) -> Losses:
        targets = span.packed_targets
        then = targets[PROBABILITIES]
        taken = targets["labels"][:, None]
        proposal = self.policy.action_logits(span.steps, memory)
        logits = _logits_in(proposal, len(taken), type(self.policy).__name__)
        now = (logits / self._temperature).masked_fill(then == 0, -torch.inf).log_softmax(1)
        log_ratio = (now.gather(1, taken) - then.gather(1, taken).log())[:, 0]

        ratio = log_ratio.exp()
        advantage = targets[ADVANTAGE]
        clipped = ratio.clamp(1 - self._clip, 1 + self._clip)
        gain = torch.minimum(ratio * advantage, clipped * advantage)
        return Losses(-gain, proposal.memory, guesses=log_ratio.detach())


def _as_when_acting(policy: BasePolicy) -> None:
    """Turn off all dropout, and the statistics of batches."""
    policy.eval()
    for module in policy.modules():
        if isinstance(module, nn.RNNBase):  # cuDNN has its backward pass only in training mode.
            module.train()
            module.dropout = 0.0


def _logits_in(proposal: Proposal, steps: int, owner: str) -> Tensor:
    """Return [N, 6] from logits that may have an axis of one proposed step."""
    shapes = ((steps, len(Action)), (steps, 1, len(Action)))
    if not isinstance(proposal, Proposal) or getattr(proposal.logits, "shape", None) not in shapes:
        raise OnavError(f"{owner}.action_logits must return a Proposal with logits [N, 6].")
    assert proposal.logits is not None
    return proposal.logits.reshape(steps, -1).float()


class _Drift(StepMetric):
    """How far the policy has moved from the one that played, from each step's log of the ratio."""

    size = 3

    def __init__(self, clip: float) -> None:
        self._clip = clip

    def tally(self, guesses: Tensor, targets: Mapping[str, Tensor]) -> Tensor:
        change = guesses.expm1()
        parts = [torch.ones_like(change), change.abs() > self._clip, change - guesses]
        return torch.stack([part.float().sum() for part in parts])

    def scores(self, tally: Sequence[float]) -> dict[str, Any]:
        steps, clipped, divergence = tally
        return {"clipped": clipped / steps, "kl_divergence": divergence / steps}
