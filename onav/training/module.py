"""The Lightning module: one optimizer step on this rank's share of the global batch."""

import math
from contextlib import nullcontext
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor

from onav.data.loader import RankBatch
from onav.support import signals
from onav.support.errors import OnavError
from onav.support.fingerprints import stable_seed
from onav.training.launch.watchdog import Activity, mark
from onav.training.optimizer import learning_rate, make_optimizer
from onav.training.setup import Setup


class ImitationModule(LightningModule):
    def __init__(
        self, setup: Setup, precision: str, optimizer_state: dict[int, Any] | None
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.objective = setup.objective
        self._recipe, self._schedule_steps = setup.recipe, setup.schedule_steps
        self._bf16, self._optimizer_state = precision == "bf16", optimizer_state

    def configure_optimizers(self) -> torch.optim.Optimizer:
        self.optimizer = make_optimizer(self.objective, self._recipe, self.device)
        if self._optimizer_state is not None:
            # The groups stay this run's: whether AdamW is fused depends on the hardware.
            groups = self.optimizer.state_dict()["param_groups"]
            self.optimizer.load_state_dict({"state": self._optimizer_state, "param_groups": groups})
            self._optimizer_state = None
        return self.optimizer

    def transfer_batch_to_device(
        self, batch: Any, device: torch.device, dataloader_idx: int
    ) -> Any:
        """Micro-batches move one at a time, in `training_step`."""
        return batch

    def training_step(self, share: RankBatch) -> dict[str, Any]:
        recipe, objective = self._recipe, self.objective
        torch.manual_seed(stable_seed(recipe.seed, share.step, self.global_rank))
        sums = self._backpropagate(share)

        # One small all-reduce, and one wait for the device, settle all that the ranks must share.
        asked_to_stop = torch.tensor([float(s in signals.received) for s in signals.STOP_SIGNALS])
        shared = torch.cat([sums, asked_to_stop.to(self.device, non_blocking=True)])
        if self.trainer.world_size > 1:
            dist.all_reduce(shared)
        limit = recipe.optimizer.clip_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(objective.parameters(), limit)
        gradient_norm, correct, *rest = torch.cat([norm[None], shared]).tolist()
        losses = {
            k: v / share.demonstrations for k, v in zip(objective.loss_weights, rest, strict=False)
        }
        loss = sum(objective.loss_weights[name] * value for name, value in losses.items())
        if not math.isfinite(loss + gradient_norm):
            raise self._blame(share)

        rate = learning_rate(recipe, share.step, self._schedule_steps)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        votes = zip(signals.STOP_SIGNALS, rest[len(losses) :], strict=True)
        return {
            "signal": next((number for number, count in votes if count), None),
            "metrics": {
                "step": share.step + 1,
                "loss": loss,
                **losses,
                "accuracy": correct / share.demo_steps,
                "gradient_norm": gradient_norm,
                "learning_rate": rate,
                "demo_steps": share.demo_steps,
            },
        }

    def _backpropagate(self, share: RankBatch) -> Tensor:
        """Leaves the global batch's gradient on every rank. Returns [right guesses, *losses]."""
        objective, strategy = self.objective, self.trainer.strategy
        sums = torch.zeros(1 + len(objective.loss_weights), device=self.device)
        # DDP averages over ranks, and the loss is a mean over the global batch.
        scale = self.trainer.world_size / share.demonstrations
        for batch in share.micro_batches:
            mark(Activity.COMPUTING)
            is_last = batch is share.micro_batches[-1]
            waits = isinstance(strategy, DDPStrategy) and not is_last
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
                    losses, counts = objective(batch.to(self.device))
                if is_last and self.trainer.world_size > 1:
                    mark(Activity.EXCHANGING_GRADIENTS)
                self.manual_backward(objective.weighted(losses) * scale)
            sums += torch.cat([counts.trace()[None], losses.detach()])
        if not share.micro_batches:
            # An idle rank must still join DDP's all-reduce. The action head comes first, since a
            # parameter that the other ranks leave without a gradient would now be decayed.
            mark(Activity.EXCHANGING_GRADIENTS)
            parameters = chain(objective.policy.head.parameters(), objective.parameters())
            self.manual_backward(0 * next(p for p in parameters if p.requires_grad).sum())
        return sums

    @torch.no_grad()
    def _blame(self, share: RankBatch) -> OnavError:
        """Every rank comes here together, and runs its demonstrations again one by one."""
        everyone: list[str] = []
        culprits: list[str] = []
        for batch in share.micro_batches:
            everyone += batch.names
            for row, name in enumerate(batch.names):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
                    losses, _ = self.objective(batch.row(row).to(self.device))
                culprits += [] if losses.isfinite().all() else [name]
        gathered = [(everyone, culprits)] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(gathered, (everyone, culprits))
        everyone, culprits = (
            sorted({n for own in part for n in own}) for part in zip(*gathered, strict=True)
        )
        return OnavError(
            f"The {'loss' if culprits else 'gradient'} of step {share.step + 1} is not finite. The "
            "weights were not changed. Lower optimizer.learning_rate, or look at these "
            "demonstrations with `onav inspect`:"
            + "".join(f"\n  {n}" for n in culprits or everyone)
        )
