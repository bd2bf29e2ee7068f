"""What happens between optimizer steps: validation, logs, checkpoints and stopping."""

import time
from typing import Any

import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from onav.data.loader import Loader
from onav.support.errors import OnavError
from onav.training.launch.watchdog import Activity, mark
from onav.training.records import Records
from onav.training.setup import Setup
from onav.training.validation import score


class Bookkeeping(Callback):
    def __init__(self, setup: Setup, loader: Loader, records: Records | None, step: int) -> None:
        self._setup, self._records = setup, records
        self._validation = setup.validation_loader(loader) if setup.validation else None
        self.signal: int | None = None
        self.step = step

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = [self.step] * trainer.world_size
        if trainer.world_size > 1:
            dist.all_gather_object(steps, self.step)
        if len(set(steps)) > 1:
            raise OnavError(
                f"The ranks found checkpoints of different steps: {sorted(set(steps))}. "
                f"{self._setup.request.out} must be on a file system that all nodes share."
            )
        self._last_ended = time.perf_counter()
        mark(Activity.LOADING_A_BATCH, self.step + 1)

    def on_train_batch_start(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, *_: Any, **__: Any
    ) -> None:
        seconds = time.perf_counter() - self._last_ended
        metrics = outputs["metrics"] | {
            "seconds": seconds,
            "steps_per_second": outputs["metrics"]["demo_steps"] / seconds,
            "waiting_seconds": self._began - self._last_ended,
        }
        setup, self.step = self._setup, metrics["step"]
        finished = self.step == setup.last_step
        self.signal = None if finished else outputs["signal"]
        is_due = finished or self.step % setup.recipe.validation.every_steps == 0
        if self._validation and is_due and not self.signal:  # After a signal, time is short.
            metrics["validation"] = score(setup.objective, self._validation, pl_module.device)
        mark(Activity.SAVING)
        if self._records:
            self._records.note(metrics, trainer.optimizers[0], finished or bool(self.signal))
        trainer.should_stop = bool(self.signal)
        mark(Activity.LOADING_A_BATCH, self.step + 1)
        self._last_ended = time.perf_counter()
