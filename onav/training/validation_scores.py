"""A policy's losses and scores on demonstrations, each counted once on any number of ranks."""

from typing import Any

import torch
import torch.distributed as dist

from onav.data.loader import RankBatch
from onav.encoders.devices import tf32
from onav.training.launch.watchdog import Activity, mark
from onav.training.objective import Objective


class ValidationScores:
    """Adds up this rank's part of each batch, and at the end those of all ranks."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self._objective = objective
        self._device = device
        self._sizes = [len(objective.loss_weights), objective.policy.step_metric.size]
        self._sums = torch.zeros(sum(self._sizes), dtype=torch.float64, device=device)
        self._demonstrations = 0
        self._steps = 0

    @torch.no_grad()
    def add(self, own: RankBatch) -> None:
        self._demonstrations += own.demonstrations
        self._steps += own.demo_steps
        for number, batch in enumerate(own.micro_batches):
            mark(Activity.VALIDATING)
            with tf32(False):
                sums = self._objective(own.finish(batch))
            if number < own.counted:
                self._sums += torch.cat(sums)

    def scores(self, ranks: int = 1) -> dict[str, Any]:
        if ranks > 1:
            mark(Activity.EXCHANGING_VALIDATION_SCORES)
            dist.all_reduce(self._sums)
        totals, tally = self._sums.split(self._sizes)
        losses = totals / self._demonstrations
        return {
            "loss": self._objective.weighted(losses).item(),
            **dict(zip(self._objective.loss_weights, losses.tolist(), strict=True)),
            **self._objective.policy.step_metric.scores(tally.tolist()),
            "demonstrations": self._demonstrations,
            "steps": self._steps,
        }
