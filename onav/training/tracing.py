"""A trace of a few training steps, by torch's profiler."""

import os

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.profiler import ProfilerActivity, profile

from onav.encoders.devices import is_gpu
from onav.support.errors import log
from onav.training.callbacks import AfterStep, Preemption
from onav.training.setup import Setup

_WARM_UP_STEPS = 3


class Tracing(AfterStep):
    """Writes this rank's trace into the run. It does so between steps, and so adds to none."""

    def __init__(self, preemption: Preemption, setup: Setup, rank: int) -> None:
        super().__init__(preemption)
        self._path = setup.request.out / "traces" / f"rank-{rank}.json.gz"
        self._steps = setup.recipe.profile_steps
        self._last_step = setup.last_step
        self._traced = range(0)
        self._profiler: profile | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A short run's warm-up is cut, and not its trace.
        first = min(trainer.global_step + _WARM_UP_STEPS, self._last_step - self._steps)
        first = max(first, trainer.global_step)
        self._traced = range(first, first + self._steps)
        self.after_step(trainer)

    def after_step(self, trainer: Trainer) -> None:
        if trainer.global_step == self._traced.start:
            activities = [ProfilerActivity.CPU]
            if is_gpu(trainer.strategy.root_device):
                activities.append(ProfilerActivity.CUDA)
                _detach_cupti_after_tracing()
            self._profiler = profile(activities=activities)
            self._profiler.start()
        elif trainer.global_step == self._traced.stop:
            self.close()

    def close(self) -> None:
        """Write what has been traced, which is less if the run ends early."""
        if self._profiler is None:
            return
        profiler = self._profiler
        self._profiler = None
        profiler.stop()
        self._path.parent.mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(self._path))
        log.info(f"Wrote a trace to {self._path}. Open it in Perfetto or chrome://tracing.")


def _detach_cupti_after_tracing() -> None:
    """CUPTI would slow all later steps, and at exit it can hand torch a buffer that is freed.

    Before CUDA 12.6, detaching it crashes CUDA graphs.
    """
    version = tuple(map(int, (torch.version.cuda or "0").split(".")))
    if version >= (12, 6):
        os.environ.setdefault("TEARDOWN_CUPTI", "1")
