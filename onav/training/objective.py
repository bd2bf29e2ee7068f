"""The loss of a micro-batch, within a budget of steps."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onav.data.batch import Batch
from onav.data.plan import time_chunks
from onav.policies.losses.loss import Task
from onav.policies.policy import Memory, Policy
from onav.spec.actions import Action

T = TypeVar("T")


def _checkpointed(function: Callable[..., T], device: torch.device, *arguments: object) -> T:
    """Activation checkpointing that draws the same dropout masks when it recomputes.

    torch restores a GPU's generator only if it finds a tensor on that GPU among the arguments,
    and it does not look inside a Batch.
    """
    marker = torch.empty(0, device=device)
    return checkpoint(lambda _: function(*arguments), marker, use_reentrant=False)


class Objective(nn.Module):
    """A policy with its auxiliary heads. Sums from any partition of a global batch add up."""

    def __init__(
        self, policy: Policy, budget: int, tasks: Mapping[str, tuple[Task, float]] | None = None
    ) -> None:
        super().__init__()
        tasks = tasks or {}
        self.policy, self.budget = policy, budget
        self._tasks = {name: task for name, (task, _) in tasks.items()}
        self.heads = nn.ModuleList(self._tasks.values())
        self.loss_weights = {"action_loss": 1.0} | {f"{k}_loss": w for k, (_, w) in tasks.items()}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each loss summed over demonstrations [L], and counts of labels by guesses [6, 6]."""
        lengths = batch.steps.lengths
        if not self.policy.recurrent:
            return self._sums(batch, batch, None)[:2]
        memory, totals = None, []
        for rows, start, stop in time_chunks(lengths, self.budget):
            memory = memory and tuple(part[:rows] for part in memory)
            arguments = (batch.chunk(rows, start, stop), batch, memory)
            # Every chunk but the last is forgotten, and run again when its gradient is due.
            if stop < lengths[0] and torch.is_grad_enabled():
                losses, counts, memory = _checkpointed(
                    self._sums, batch.steps.gps.device, *arguments
                )
            else:
                losses, counts, memory = self._sums(*arguments)
            totals.append((losses, counts))
        losses, counts = (torch.stack(parts).sum(0) for parts in zip(*totals, strict=True))
        return losses, counts

    def weighted(self, losses: Tensor) -> Tensor:
        weighted = (loss * w for loss, w in zip(losses, self.loss_weights.values(), strict=True))
        return torch.stack(list(weighted)).sum()

    def _sums(
        self, chunk: Batch, whole: Batch, memory: Memory | None
    ) -> tuple[Tensor, Tensor, Memory]:
        steps = chunk.steps
        for task in self._tasks.values():
            steps = task.ask(steps, chunk)
        output = self.policy(steps, memory)
        logits = steps.pack(output.logits)  # [N, 6]
        labels, weights, shares = (
            steps.pack(chunk.targets[k]) for k in ("labels", "weights", "shares")
        )
        losses = [(F.cross_entropy(logits, labels, reduction="none") * weights).sum()]
        losses += [
            (t.losses(output, steps, chunk, whole) * shares).sum() for t in self._tasks.values()
        ]
        cells = labels * len(Action) + logits.argmax(1)
        # bincount would wait for the GPU.
        counts = weights.new_zeros(len(Action) ** 2).index_add_(0, cells, torch.ones_like(weights))
        return torch.stack(losses), counts.view(len(Action), -1), output.recall.memory
