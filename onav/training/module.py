"""One training step, from top to bottom, as a Lightning module."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy

from onav.data.batch import Batch
from onav.data.loader import RankBatch
from onav.policies.base import BasePolicy
from onav.policies.policy import Policy
from onav.spec.recipe import Recipe
from onav.support import signals
from onav.support.errors import OnavError
from onav.support.fingerprints import stable_seed
from onav.training.causality import STEPS_TRIED, require_causal
from onav.training.launch.watchdog import Activity, mark, mark_meeting
from onav.training.moments import State, moments_for
from onav.training.muon import MuonAdamW
from onav.training.objective import Objective, Sums
from onav.training.optimizer import learning_rate, make_optimizer
from onav.training.sharding import Sharding, clip_gradients, most_on_any_rank
from onav.training.step_costs import Phase, StepClock
from onav.training.validation_scores import ValidationScores


class _Totals(NamedTuple):
    """What all ranks agree on after a step's backward passes."""

    losses: list[float]
    tally: list[float]
    signal: int | None
    gradient_norm: float


class ImitationModule(LightningModule):
    """It optimizes manually, since ranks differ in their number of micro-batches."""

    def __init__(
        self,
        objective: Objective,
        recipe: Recipe,
        schedule_steps: int,
        precision: str,
        sample: Callable[[int, int], Batch],
        optimizer_state: State | Path | None = None,
    ) -> None:
        """`sample` is the loader's method of that name."""
        super().__init__()
        self.automatic_optimization = False
        self.save_hyperparameters(msgspec.json.decode(msgspec.json.encode(recipe)))
        self.objective = objective
        self._recipe = recipe
        self._schedule_steps = schedule_steps
        self._bf16 = precision == "bf16"
        self._optimizer_state = optimizer_state
        self._sample = sample
        self._sharding: Sharding | None = None
        self._must_try_policy = not isinstance(objective.policy, Policy)
        self.is_watched = False
        """This is True if a logger or a callback of the user's reads what `self.log` is given."""
        self.validation_scores: dict[str, Any] = {}

    @property
    def policy(self) -> BasePolicy:
        return self.objective.policy

    def configure_model(self) -> None:
        strategy = self.trainer.strategy
        if isinstance(strategy, ModelParallelStrategy):
            mesh = strategy.device_mesh["data_parallel"]
            self._sharding = Sharding(self.objective, mesh, strategy.root_device)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        optimizer = make_optimizer(self.objective, self._recipe, self.device)
        if isinstance(optimizer, MuonAdamW):
            optimizer.is_shared = isinstance(self.trainer.strategy, DDPStrategy)
        if self._optimizer_state is not None:
            # The groups stay this run's: whether AdamW is fused depends on the hardware.
            groups = optimizer.state_dict()["param_groups"]
            weights = [weight for group in optimizer.param_groups for weight in group["params"]]
            state = moments_for(weights, self._optimizer_state)
            optimizer.load_state_dict({"state": state, "param_groups": groups})
            self._optimizer_state = None
        self._set_learning_rate(optimizer)
        return optimizer

    def training_step(self, own: RankBatch) -> dict[str, Any]:
        if self._must_try_policy:
            self._must_try_policy = False
            require_causal(self.objective, self._sample(own.step, STEPS_TRIED))
        self._begin_step(own.step)
        clock = StepClock(self.device)
        totals = self._add_up_ranks(self._backpropagate(own, clock), clock)

        weights = self.objective.loss_weights
        means = [total / own.demonstrations for total in totals.losses]
        losses = dict(zip(weights, means, strict=True))
        loss = sum(weights[name] * value for name, value in losses.items())
        if not math.isfinite(loss + totals.gradient_norm):
            raise self._blame(own)

        optimizer: Any = self.optimizers()
        rate = optimizer.param_groups[0]["lr"]
        with clock.phase(Phase.OPTIMIZER):
            optimizer.step()
            optimizer.zero_grad()
        self._set_learning_rate(optimizer)

        scores = {
            "loss": loss,
            **losses,
            **_numbers_among(self.policy.step_metric.scores(totals.tally)),
            "gradient_norm": totals.gradient_norm,
        }
        self._log_scores("train", scores)
        metrics = {
            "step": own.step + 1,
            **scores,
            "learning_rate": rate,
            "demo_steps": own.demo_steps,
        }
        return {
            "loss": torch.tensor(loss),
            "signal": totals.signal,
            "metrics": metrics,
            "costs": clock.costs(),
        }

    def _begin_step(self, step: int) -> None:
        """Seed the step, so that checkpoints need no generator's state, and thaw any backbones."""
        seed = stable_seed(self._recipe.seed, step, self.global_rank)
        if self.device.type == "cpu":
            # For each kind of GPU that is not in use, torch.manual_seed formats a stack trace.
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)
        settings = self._recipe.backbone
        if settings.mode == "tuned" and (backbones := self.policy.backbones):
            backbones.is_learning = step >= settings.frozen_steps

    def _backpropagate(self, own: RankBatch, clock: StepClock) -> Sums:
        """Leave the global batch's gradient on the ranks, and return this rank's sums."""
        losses = torch.zeros(len(self.objective.loss_weights), device=self.device)
        tally = torch.zeros(self.policy.step_metric.size, device=self.device)
        # Gradients are averaged over ranks, and the loss is a mean over the global batch.
        scale = self.trainer.world_size / own.demonstrations
        for number, batch in enumerate(_finished(own, clock), start=1):
            mark(Activity.COMPUTING)
            is_last = number == len(own.micro_batches)
            counts = number <= own.counted
            with clock.phase(Phase.FORWARD_BACKWARD), self._exchanging_gradients(is_last):
                sums = self._forward(batch)
                if not sums.losses.requires_grad:
                    raise OnavError(
                        "The loss depends on no weight that is trained. Is it detached?"
                    )
                loss = self.objective.weighted(sums.losses) * (scale if counts else 0)
                if self._sharding:
                    mark_meeting()
                if is_last and self.trainer.world_size > 1:
                    mark(Activity.EXCHANGING_GRADIENTS)
                    clock.begin_after_backward(loss, Phase.EXCHANGE)
                self.manual_backward(loss)
            if counts:
                losses += sums.losses.detach()
                tally += sums.tally
        if self._sharding:
            self._sharding.finish_gradients()
        elif not own.micro_batches:
            with clock.phase(Phase.EXCHANGE):
                self._join_without_gradient()
        return Sums(losses, tally)

    def _forward(self, batch: Batch) -> Sums:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self._bf16):
            sums: Sums = self.objective(batch)
        return sums

    def _exchanging_gradients(self, is_last: bool) -> AbstractContextManager[Any]:
        """Ranks exchange gradients only in the backward pass of their last micro-batch."""
        strategy = self.trainer.strategy
        if isinstance(strategy, DDPStrategy) and not is_last:
            return strategy.block_backward_sync()
        return nullcontext()

    def _join_without_gradient(self) -> None:
        """Join DDP's all-reduce as a rank that has no demonstration in this step.

        DDP waits for a backward pass, so one weight gets a gradient of zero. That would count as a
        step of the optimizer for a weight that no other rank uses. So it is the head's, if there
        is one, and never a backbone's, which may still be frozen.
        """
        mark(Activity.EXCHANGING_GRADIENTS)
        backbones = self.policy.backbones
        in_backbones = set(backbones.parameters()) if backbones else set()
        candidates = [
            *self.policy.parameter_groups().get("head", ()),
            *(weight for weight in self.objective.parameters() if weight not in in_backbones),
            *self.objective.parameters(),
        ]
        trained = next(weight for weight in candidates if weight.requires_grad)
        self.manual_backward(0 * trained.sum())

    def _add_up_ranks(self, sums: Sums, clock: StepClock) -> _Totals:
        """Clip the gradient, and share the sums and any signal in one small all-reduce."""
        votes = torch.tensor([float(each in signals.received) for each in signals.STOP_SIGNALS])
        parts = [sums.losses, sums.tally, votes.to(self.device, non_blocking=True)]
        shared = torch.cat(parts)
        if self.trainer.world_size > 1:
            with clock.phase(Phase.EXCHANGE):
                dist.all_reduce(shared)
        with clock.phase(Phase.OPTIMIZER):
            limit = self._recipe.optimizer.clip_norm or math.inf
            norm = clip_gradients(self.objective.parameters(), limit)

        on_host = torch.cat([shared, norm[None]]).cpu()  # This is the step's first wait for a GPU.
        losses, tally, votes, norm = on_host.split([*map(len, parts), 1])
        voted = [each for each, count in zip(signals.STOP_SIGNALS, votes, strict=True) if count]
        return _Totals(losses.tolist(), tally.tolist(), next(iter(voted), None), norm.item())

    def _set_learning_rate(self, optimizer: torch.optim.Optimizer) -> None:
        """Set it for the step that comes next, so that callbacks see it when that step starts."""
        for group in optimizer.param_groups:
            group["lr"] = learning_rate(
                self._recipe, self.global_step, self._schedule_steps, group["peak"]
            )

    @torch.no_grad()
    def _blame(self, own: RankBatch) -> OnavError:
        """Find the demonstrations whose loss is not finite. Every rank comes here together."""
        is_finite: dict[str, bool] = {}
        further_passes = 0
        if self._sharding:
            rows = sum(len(batch.names) for batch in own.micro_batches)
            further_passes = most_on_any_rank(rows, self.device) - rows
        for batch in map(own.finish, own.micro_batches):
            for row, name in enumerate(batch.names):
                finite = bool(self._forward(batch.row(row)).losses.isfinite().all())
                is_finite[name] = is_finite.get(name, True) and finite
        for _ in range(further_passes):  # Other ranks need this one's slices for their rows.
            self._forward(batch.row(0))
        of_ranks = [is_finite] * self.trainer.world_size
        if self.trainer.world_size > 1:
            dist.all_gather_object(of_ranks, is_finite)

        everyone = {name for of_rank in of_ranks for name in of_rank}
        culprits = {name for of_rank in of_ranks for name in of_rank if not of_rank[name]}
        quantity = "loss" if culprits else "gradient"
        names = "".join(f"\n  {name}" for name in sorted(culprits or everyone))
        return OnavError(
            f"The {quantity} of step {own.step + 1} is not finite. The weights were not changed. "
            "Lower optimizer.learning_rate, or look at these demonstrations with `onav inspect`:"
            + names
        )

    def on_validation_epoch_start(self) -> None:
        self._validation = ValidationScores(self.objective, self.device)

    def validation_step(self, own: RankBatch) -> None:
        self._validation.add(own)

    def on_validation_epoch_end(self) -> None:
        self.validation_scores = self._validation.scores(self.trainer.world_size)
        self._log_scores("val", self.validation_scores)

    def _log_scores(self, stage: str, scores: Mapping[str, Any]) -> None:
        """Log scores that all ranks share. `loss` is, as everywhere, that of the actions."""
        if not self.is_watched:
            return
        renamed = {"action_loss": "loss", "loss": "total_loss"}
        numbers = _numbers_among(scores)
        logged = {f"{stage}_{renamed.get(name, name)}": numbers[name] for name in numbers}
        self.log_dict(logged, batch_size=1, logger=bool(self.loggers))


def _finished(own: RankBatch, clock: StepClock) -> Iterator[Batch]:
    """Yield the micro-batches as the policy reads them. Large ones may have to be waited for."""
    loaded = iter(own.micro_batches)
    for _ in range(len(own.micro_batches)):
        with clock.phase(Phase.WAITING):
            batch = next(loaded)
        with clock.phase(Phase.PREPARING):
            batch = own.finish(batch)
        yield batch


def _numbers_among(scores: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in scores.items() if isinstance(value, float)}
