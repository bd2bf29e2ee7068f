"""Every private attribute of Lightning that onav touches. Its version is pinned for these."""

import atexit
from collections.abc import Callable

from lightning.fabric.utilities.distributed import _destroy_dist_connection
from lightning.pytorch import Trainer


def leave_signals_alone(trainer: Trainer) -> None:
    """Turn off Lightning's SIGTERM handler, which calls a collective and saves nothing.

    Its check for that signal also costs a broadcast and a wait for the GPU at every step.
    """
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]


def start_at(trainer: Trainer, step: int, epoch: int, batches: int) -> None:
    """Set `global_step`, `current_epoch` and `batch_idx` as after so many steps.

    They follow from the step, so a checkpoint of any release resumes, with no loop state in it.
    """
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop.epoch_progress.increment_by(epoch)
    loop.manual_optimization.optim_step_progress.increment_by(step)
    loop.batch_progress.total.increment_by(step)
    loop._batches_that_stepped = step

    def reset_first_epoch() -> None:
        del loop.reset
        loop.reset()
        loop.batch_progress.current.increment_by(batches)

    loop.reset = reset_first_epoch  # type: ignore[method-assign]


def validate_when(trainer: Trainer, is_due: Callable[[], bool]) -> None:
    """Decide when to validate. Lightning would skip the last step, and insist after a signal."""
    trainer.fit_loop.epoch_loop._should_check_val_fx = lambda data_fetcher: is_due()  # type: ignore[method-assign]


def skip_closing_the_group() -> None:
    """Keep Lightning from closing NCCL's group at exit, which would wait for peers that wait."""
    atexit.unregister(_destroy_dist_connection)
