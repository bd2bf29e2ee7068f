"""One training step, from top to bottom: the Lightning module, and then the loss that it calls."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from typing import Any, TypeVar

import msgspec
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from onav.data.batch import Batch
from onav.data.loader import RankBatch
from onav.data.plan import time_chunks
from onav.encoders.devices import tf32
from onav.policies.losses.loss import Loss
from onav.policies.policy import Memory, Policy
from onav.spec.actions import Action
from onav.spec.recipe import Recipe
from onav.support import signals
from onav.support.errors import OnavError
from onav.support.fingerprints import stable_seed
from onav.training.launch.watchdog import Activity, mark
from onav.training.optimizer import learning_rate, make_optimizer

T = TypeVar("T")


class ImitationModule(LightningModule):
    """Optimizes manually, since ranks differ in their number of micro-batches."""

    def __init__(
        self,
        objective: "Objective",
        recipe: Recipe,
        schedule_steps: int,
        precision: str,
        optimizer_state: dict[int, Any] | None = None,
    ) -> None:
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters(msgspec.json.decode(msgspec.json.encode(recipe)))
        self.objective, self._recipe, self._schedule_steps = objective, recipe, schedule_steps
        self._bf16, self._optimizer_state = precision == "bf16", optimizer_state
        self.is_watched = False
        """Whether any logger or callback of the user's reads what `self.log` is given."""
        self.validation_scores: dict[str, Any] = {}

    @property
    def policy(self) -> Policy:
        return self.objective.policy

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = make_optimizer(self.objective, self._recipe, self.device)
        if self._optimizer_state is not None:
            # The groups stay this run's: whether AdamW is fused depends on the hardware.
            groups = optimizer.state_dict()["param_groups"]
            optimizer.load_state_dict({"state": self._optimizer_state, "param_groups": groups})
            self._optimizer_state = None
        self._set_learning_rate(optimizer)
        return optimizer

    def _set_learning_rate(self, optimizer: torch.optim.Optimizer) -> None:
        """For the step that comes next, so that callbacks see it when that step starts."""
        for group in optimizer.param_groups:
            name, step = group["name"], self.global_step
            group["lr"] = learning_rate(self._recipe, step, self._schedule_steps, name)

    def training_step(self, own: RankBatch) -> dict[str, Any]:
        recipe, objective = self._recipe, self.objective
        # For each kind of GPU that is not in use, torch.manual_seed formats a whole stack trace.
        generators = torch.default_generator if self.device.type == "cpu" else torch
        generators.manual_seed(stable_seed(recipe.seed, own.step, self.global_rank))
        if (backbones := self.policy.tokens.backbones) and recipe.backbone.mode == "tuned":
            backbones.is_learning = own.step >= recipe.backbone.frozen_steps
        sums = self._backpropagate(own)

        # The losses and any signal travel in one small all-reduce, with one wait for the device.
        asked_to_stop = torch.tensor([float(s in signals.received) for s in signals.STOP_SIGNALS])
        shared = torch.cat([sums, asked_to_stop.to(self.device, non_blocking=True)])
        if self.trainer.world_size > 1:
            dist.all_reduce(shared)
        limit = recipe.optimizer.clip_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(objective.parameters(), limit)
        gradient_norm, correct, *rest = torch.cat([norm[None], shared]).tolist()
        losses = {
            k: v / own.demonstrations for k, v in zip(objective.loss_weights, rest, strict=False)
        }
        loss = sum(objective.loss_weights[name] * value for name, value in losses.items())
        if not math.isfinite(loss + gradient_norm):
            raise self._blame(own)

        optimizer: Any = self.optimizers()
        rate = optimizer.param_groups[0]["lr"]
        optimizer.step()
        optimizer.zero_grad()
        self._set_learning_rate(optimizer)

        scores = {"loss": loss, **losses, "accuracy": correct / own.demo_steps}
        self._log_scores("train", scores | {"gradient_norm": gradient_norm})
        votes = zip(signals.STOP_SIGNALS, rest[len(losses) :], strict=True)
        return {
            "loss": torch.tensor(loss),
            "signal": next((number for number, count in votes if count), None),
            "metrics": {
                "step": own.step + 1,
                **scores,
                "gradient_norm": gradient_norm,
                "learning_rate": rate,
                "demo_steps": own.demo_steps,
            },
        }

    def _backpropagate(self, own: RankBatch) -> Tensor:
        """Leaves the global batch's gradient on every rank. Returns [right guesses, *losses]."""
        objective, strategy = self.objective, self.trainer.strategy
        sums = torch.zeros(1 + len(objective.loss_weights), device=self.device)
        # DDP averages over ranks, and the loss is a mean over the global batch.
        scale = self.trainer.world_size / own.demonstrations
        for number, batch in enumerate(own.micro_batches, start=1):
            mark(Activity.COMPUTING)
            is_last = number == len(own.micro_batches)
            waits = isinstance(strategy, DDPStrategy) and not is_last
            with strategy.block_backward_sync() if waits else nullcontext():  # type: ignore[attr-defined]
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
                    losses, counts = objective(batch.to(self.device))
                if is_last and self.trainer.world_size > 1:
                    mark(Activity.EXCHANGING_GRADIENTS)
                self.manual_backward(objective.weighted(losses) * scale)
            sums += torch.cat([counts.trace()[None], losses.detach()])
        if not own.micro_batches:
            # An idle rank must still join DDP's all-reduce, with a zero gradient. It picks a weight
            # that the other ranks use too: on an unused one, that would turn on weight decay.
            mark(Activity.EXCHANGING_GRADIENTS)
            parameters = chain(objective.policy.head.parameters(), objective.parameters())
            self.manual_backward(0 * next(p for p in parameters if p.requires_grad).sum())
        return sums

    @torch.no_grad()
    def _blame(self, own: RankBatch) -> OnavError:
        """Every rank comes here together, and runs its demonstrations again one by one."""
        everyone: list[str] = []
        culprits: list[str] = []
        for batch in own.micro_batches:
            everyone += batch.names
            for row, name in enumerate(batch.names):
                with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
                    losses, _ = self.objective(batch.row(row).to(self.device))
                culprits += [] if losses.isfinite().all() else [name]
        gathered = [(everyone, culprits)] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(gathered, (everyone, culprits))
        everyone, culprits = (
            sorted({n for names in part for n in names}) for part in zip(*gathered, strict=True)
        )
        return OnavError(
            f"The {'loss' if culprits else 'gradient'} of step {own.step + 1} is not finite. The "
            "weights were not changed. Lower optimizer.learning_rate, or look at these "
            "demonstrations with `onav inspect`:"
            + "".join(f"\n  {n}" for n in culprits or everyone)
        )

    def on_validation_epoch_start(self) -> None:
        self._validation = ValidationScores(self.objective, self.device)

    def validation_step(self, own: RankBatch) -> None:
        self._validation.add(own)

    def on_validation_epoch_end(self) -> None:
        self.validation_scores = self._validation.scores(self.trainer.world_size)
        self._log_scores("val", self.validation_scores)

    def _log_scores(self, stage: str, scores: Mapping[str, Any]) -> None:
        """They are equal on every rank already. The loss, as everywhere, is that of the actions."""
        if self.is_watched:
            renamed = {"action_loss": "loss", "loss": "total_loss"}
            numbers = {k: v for k, v in scores.items() if isinstance(v, float)}
            logged = {f"{stage}_{renamed.get(k, k)}": v for k, v in numbers.items()}
            self.log_dict(logged, batch_size=1, logger=bool(self.loggers))


class Objective(nn.Module):
    """A policy with its auxiliary heads. Sums from any partition of a global batch add up."""

    def __init__(
        self, policy: Policy, budget: int, losses: Mapping[str, tuple[Loss, float]] | None = None
    ) -> None:
        super().__init__()
        losses = losses or {}
        self.policy, self.budget = policy, budget
        self._auxiliary = [loss for loss, _ in losses.values()]
        self.heads = nn.ModuleList(self._auxiliary)
        self.loss_weights = {"action_loss": 1.0} | {f"{k}_loss": w for k, (_, w) in losses.items()}

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each loss summed over demonstrations [L], and counts of labels by guesses [6, 6]."""
        # Backbones run once, however the recurrence is cut.
        batch = replace(batch, steps=self.policy.tokens.with_features(batch.steps))
        lengths = batch.steps.lengths
        if not self.policy.recurrent:
            return self._sums(batch, batch, None)[:2]
        memory, totals = None, []
        for rows, start, stop in time_chunks(lengths, self.budget):
            memory = memory and tuple(part[:rows] for part in memory)
            arguments = (batch.chunk(rows, start, stop), batch, memory)
            # Activation checkpointing: every chunk but the last is recomputed in the backward pass.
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
        for loss in self._auxiliary:
            steps = loss._ask(steps, chunk)
        output = self.policy(steps, memory)
        logits = steps.pack(output.logits)  # [N, 6]
        labels, weights, shares = (
            steps.pack(chunk.targets[k]) for k in ("labels", "weights", "shares")
        )
        losses = [(F.cross_entropy(logits, labels, reduction="none") * weights).sum()]
        for loss in self._auxiliary:
            values = loss._values(output, steps, chunk, whole)
            if values.shape != shares.shape:
                raise OnavError(
                    f"{type(loss).__name__} must give a value for each of {len(shares)} steps, not "
                    f"a tensor of shape {list(values.shape)}. Do not reduce it."
                )
            losses.append((values * shares).sum())
        cells = labels * len(Action) + logits.argmax(1)
        # bincount would wait for the GPU.
        counts = weights.new_zeros(len(Action) ** 2).index_add_(0, cells, torch.ones_like(weights))
        return torch.stack(losses), counts.view(len(Action), -1), output.recall.memory


def _checkpointed(function: Callable[..., T], device: torch.device, *arguments: object) -> T:
    """Activation checkpointing that draws the same dropout masks when it recomputes.

    torch restores a GPU's generator only if it finds a tensor on that GPU among the arguments,
    and it does not look inside a Batch.
    """
    marker = torch.empty(0, device=device)
    return checkpoint(lambda _: function(*arguments), marker, use_reentrant=False)


class ValidationScores:
    """Scores on demonstrations, each counted once on any number of ranks."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        self._objective, self._device = objective, device
        size = len(objective.loss_weights) + len(Action) ** 2
        self._sums = torch.zeros(size, dtype=torch.float64, device=device)
        self._demonstrations = 0

    @torch.no_grad()
    def add(self, own: RankBatch) -> None:
        self._demonstrations += own.demonstrations
        for batch in own.micro_batches:
            mark(Activity.VALIDATING)
            with tf32(False):
                losses, counts = self._objective(batch.to(self._device))
            self._sums += torch.cat([losses, counts.flatten()])

    def scores(self, ranks: int = 1) -> dict[str, Any]:
        if ranks > 1:
            mark(Activity.EXCHANGING_VALIDATION_SCORES)
            dist.all_reduce(self._sums)
        names = self._objective.loss_weights
        losses = self._sums[: len(names)] / self._demonstrations
        counts = self._sums[len(names) :].view(len(Action), -1)
        right, total = counts.diag().tolist(), counts.sum(1).tolist()
        return {
            "loss": self._objective.weighted(losses).item(),
            **dict(zip(names, losses.tolist(), strict=True)),
            "accuracy": sum(right) / sum(total),
            "recall": {a.name: right[a] / total[a] if total[a] else None for a in Action},
            "demonstrations": self._demonstrations,
            "steps": int(sum(total)),
        }
