"""The callback that writes checkpoints, and the policies that a run exports."""

import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from onav.formats.run import snapshot_name
from onav.training import checkpoints
from onav.training.callbacks import AfterStep, Preemption
from onav.training.extensions import saved_states
from onav.training.launch.watchdog import Activity, mark
from onav.training.run_folder import RunFolder
from onav.training.setup import Setup
from onav.training.sharding import gathered_on_first_rank


class Saving(AfterStep):
    """Writes checkpoints, best/, snapshots/ and policy/. Only rank 0 has the `folder`."""

    def __init__(
        self,
        preemption: Preemption,
        folder: RunFolder | None,
        setup: Setup,
        best_loss: float | None,
        others: Sequence[Callback],
    ) -> None:
        super().__init__(preemption)
        self._folder = folder
        self._setup = setup
        self._settings = setup.recipe.checkpoints
        self._others = others
        self._best_loss = best_loss
        self._last_saved = time.monotonic()
        self._is_stopped = False

    def after_step(self, trainer: Trainer) -> None:
        step = trainer.global_step
        if self._preemption.validates:
            loss = trainer.lightning_module.validation_scores["action_loss"]  # type: ignore[index]
            if self._best_loss is None or loss < self._best_loss:
                self._best_loss = float(loss)
                self._export(step, "best")
        every = self._setup.recipe.snapshot_every_steps
        if every and step % every == 0:
            self._export(step, snapshot_name(step))
        self._is_stopped = trainer.should_stop
        is_last = step == self._setup.last_step or self._is_stopped or self._preemption.signal
        if is_last or step % self._settings.every_steps == 0 or self._is_overdue(trainer):
            self._save(trainer)
            self._last_saved = time.monotonic()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._preemption.signal:  # An interrupted run must not look finished.
            return
        weights = self._policy_weights()
        if self._folder:
            self._folder.export_result(trainer.global_step, self._is_stopped, weights)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        """Add onav's own content, so a ModelCheckpoint's file serves as --policy and --resume."""
        checkpoint |= self._checkpoint(trainer).content()

    def _export(self, step: int, name: str) -> None:
        weights = self._policy_weights()
        if self._folder:
            self._folder.export(step, name, weights)

    def _policy_weights(self) -> dict[str, Tensor]:
        return self._setup.policy.state_dict()

    def _is_overdue(self, trainer: Trainer) -> bool:
        return time.monotonic() - self._last_saved >= 60 * self._settings.every_minutes

    def _save(self, trainer: Trainer) -> None:
        checkpoints.save(self._setup.request.out, self._resumable(trainer), self._settings.keep)

    def _resumable(self, trainer: Trainer) -> checkpoints.Checkpoint:
        """Return a checkpoint with the callbacks' states, once the metrics are on the disk."""
        assert self._folder
        self._folder.sync_metrics()
        states, added = saved_states(self._others, trainer)
        return self._checkpoint(
            trainer, callbacks=states, from_callbacks=added, stopped_early=self._is_stopped
        )

    def _checkpoint(self, trainer: Trainer, **more: Any) -> checkpoints.Checkpoint:
        assert self._folder
        step = trainer.global_step
        moments = trainer.optimizers[0].state_dict()["state"]
        model = self._setup.objective.state_dict()
        return checkpoints.Checkpoint(
            self._folder.card(step), step, model, moments, self._best_loss, **more
        )


class ShardedSaving(Saving):
    """Runs on every rank, since each has a slice of what is saved. All must decide alike."""

    def after_step(self, trainer: Trainer) -> None:
        mark(Activity.SAVING)
        super().after_step(trainer)

    def _policy_weights(self) -> dict[str, Tensor]:
        return gathered_on_first_rank(super()._policy_weights())

    def _is_overdue(self, trainer: Trainer) -> bool:
        """Ask rank 0's clock."""
        device = trainer.strategy.root_device
        is_overdue = torch.tensor(int(super()._is_overdue(trainer)), device=device)
        dist.broadcast(is_overdue, src=0)
        return bool(is_overdue)

    def _save(self, trainer: Trainer) -> None:
        run = self._setup.request.out
        model = self._setup.objective.state_dict()
        moments = trainer.optimizers[0].state_dict()["state"]
        shards = checkpoints.save_shards(run, trainer.global_step, model, moments)
        if self._folder:
            checkpoints.complete_shards(run, self._resumable(trainer), shards, self._settings.keep)
