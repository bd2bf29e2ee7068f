"""onav's own callbacks: preemption on every rank, and metrics on rank 0."""

import time
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint

from onav.support.errors import OnavError, log
from onav.training.launch.watchdog import Activity, mark
from onav.training.run_folder import RunFolder
from onav.training.setup import Setup
from onav.training.step_costs import Costs, Phase

_STEPS_BEFORE_COSTS = 100
"""After so many steps, and at its end, a run says what a step costs."""


class Preemption(Callback):
    """Notes the signal that the ranks agreed on in a step, and decides whether to validate."""

    def __init__(self, setup: Setup, is_monitored: bool) -> None:
        """`is_monitored` says that callbacks of the user's may act on validation."""
        self._setup = setup
        self._is_monitored = is_monitored
        self.signal: int | None = None
        self.validates = False
        """This is True if validation follows the step that has just ended."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = [trainer.global_step] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(steps, trainer.global_step)
        if len(set(steps)) > 1:
            raise OnavError(
                f"The ranks found checkpoints of different steps: {sorted(set(steps))}. "
                f"{self._setup.request.out} must be on a file system that all nodes share."
            )
        mark(Activity.LOADING_A_BATCH, trainer.global_step + 1)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        is_finished = trainer.global_step == self._setup.last_step or trainer.should_stop
        self.signal = None if is_finished else outputs["signal"]
        is_due = is_finished or trainer.global_step % self._setup.recipe.validation.every_steps == 0
        # After a signal time is short. But a callback that missed a score would go another way.
        has_time = self._is_monitored or not self.signal
        self.validates = bool(self._setup.validation) and is_due and has_time


class AfterStep(Checkpoint):
    """Calls `after_step` once a step is over, with any validation and any end of its epoch.

    Lightning calls a `Checkpoint` after all other callbacks, so it sees what they decided.
    """

    def __init__(self, preemption: Preemption) -> None:
        self._preemption = preemption
        self._is_pending = False

    def after_step(self, trainer: Trainer) -> None:
        raise NotImplementedError

    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        self._is_pending = True
        if not (self._preemption.validates or trainer.is_last_batch):
            self._end_step(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not trainer.is_last_batch:
            self._end_step(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._end_step(trainer)

    def _end_step(self, trainer: Trainer) -> None:
        if self._is_pending:
            self._is_pending = False
            self.after_step(trainer)


class Metrics(AfterStep):
    """Writes each step's line of metrics.jsonl, and passes it to wandb and the progress bar."""

    def __init__(self, preemption: Preemption, folder: RunFolder) -> None:
        super().__init__(preemption)
        self._folder = folder
        self._costs = Costs()
        self._began = self._last_ended = time.perf_counter()

    def restart_clock(self) -> None:
        self._last_ended = time.perf_counter()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.restart_clock()

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        seconds = time.perf_counter() - self._last_ended
        self._line = {
            **outputs["metrics"],
            "seconds": seconds,
            "steps_per_second": outputs["metrics"]["demo_steps"] / seconds,
            **outputs["costs"],
        }
        self._line[Phase.WAITING.key] += self._began - self._last_ended
        self._costs.add(self._line)
        super().on_train_batch_end(trainer)

    def after_step(self, trainer: Trainer) -> None:
        mark(Activity.SAVING)
        if self._preemption.validates:
            scores = self._line["validation"] = trainer.lightning_module.validation_scores
            assert isinstance(scores, dict)
            summary = f"loss {scores['action_loss']:.4f}"
            if "accuracy" in scores:
                summary += f", accuracy {scores['accuracy']:.3f}"
            if "waypoint_error" in scores:
                summary += f", waypoint error {scores['waypoint_error']:.3f} m"
            log.info(f"Validation at step {trainer.global_step}: {summary}")
        self._folder.add_metrics(self._line)
        if self._costs.steps == _STEPS_BEFORE_COSTS:
            log.info(self._costs.describe())

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._costs.steps not in (0, _STEPS_BEFORE_COSTS):
            log.info(self._costs.describe())


class StopOnSignal(AfterStep):
    """Stops the run after a signal.

    It comes last, so that until then `should_stop` means that a callback of the user's set it.
    """

    def __init__(self, preemption: Preemption, metrics: Metrics | None) -> None:
        super().__init__(preemption)
        self._metrics = metrics

    def after_step(self, trainer: Trainer) -> None:
        if trainer.should_stop:
            self._preemption.signal = None
        trainer.should_stop = trainer.should_stop or bool(self._preemption.signal)
        mark(Activity.LOADING_A_BATCH, trainer.global_step + 1)
        if self._metrics:
            self._metrics.restart_clock()
