"""The recipe's `scoring`: an `onav eval --snapshots` beside training, which never waits for it."""

import os
import shlex
import signal
import threading
from contextlib import closing

import msgspec
from lightning.pytorch import LightningModule, Trainer

from onav.formats.run import SCORES_FOLDER, scores_in, scoring_lock
from onav.jobs.children import ONE_THREAD
from onav.jobs.process import WatchedProcess, python_command
from onav.support.errors import log
from onav.support.files import is_locked
from onav.support.trust import is_trusting
from onav.training.callbacks import AfterStep, Preemption
from onav.training.setup import Setup

_LOG_FILE = "scoring.log"
_SECONDS_BETWEEN_LOOKS = 2.0


class Scorer(AfterStep):
    """Keeps a scoring process running, from rank 0.

    That process outlives training, and ends by itself once the last snapshot is scored.
    """

    def __init__(self, preemption: Preemption, setup: Setup) -> None:
        super().__init__(preemption)
        self._setup = setup
        self._log_file = setup.request.out / _LOG_FILE
        self._scores = setup.request.out / SCORES_FOLDER
        self._arguments = self._eval_arguments()
        self._process: WatchedProcess | None = None
        self._is_dismissed = False

    def _eval_arguments(self) -> list[str]:
        recipe = self._setup.recipe
        options = {"policy": self._setup.request.out, "out": self._scores}
        options |= msgspec.to_builtins(recipe.scoring)
        arguments = ["eval", "--snapshots"]
        arguments += [f"--{name}={value}" for name, value in options.items() if value is not None]
        if options["limit"]:
            arguments.append("--spread")
        if recipe.wandb.mode != "disabled":
            arguments.append("--wandb")
        if is_trusting():
            arguments.append("--trust_code")
        return arguments

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_predecessor:
            self._start()

    def after_step(self, trainer: Trainer) -> None:
        is_over = trainer.global_step == self._setup.last_step or trainer.should_stop
        has_snapshot = trainer.global_step % (self._setup.recipe.snapshot_every_steps or 1) == 0
        if self._is_running or not (is_over or has_snapshot):
            return
        # A predecessor may be just ending, so the last snapshot is not left to it.
        if (is_over and self._setup.request.is_last_round) or not self._has_predecessor:
            self._start()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._process is None or not self._is_running:
            return
        if self._preemption.signal:
            self._is_dismissed = True
            self._process.send_signal(signal.SIGTERM)
        else:
            log.info(
                f"The scorer, process {self._process.pid}, goes on until the last snapshot is "
                f"in {self._scores}."
            )

    @property
    def _is_running(self) -> bool:
        return self._process is not None and self._process.status is None

    @property
    def _has_predecessor(self) -> bool:
        """Return True while an earlier scorer works here, such as that of DAgger's last round."""
        lock = scoring_lock(self._scores)
        return lock.exists() and is_locked(lock)

    def _start(self) -> None:
        # It must never take Slurm's warning for its own, and requeue the job before training saves.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        variables.pop("WANDB_SERVICE", None)  # Training's service ends before the last scores.
        command = python_command("import runpy; runpy.run_module('onav', run_name='__main__')")
        try:
            self._process = WatchedProcess(
                "The scorer",
                [*command, *self._arguments, "--follow", "--patience=0"],
                variables | ONE_THREAD,
                log=self._log_file.open("a+b"),
                converses=False,
            )
        except OSError as error:
            self._warn(f"could not start ({error.strerror})")
            return
        threading.Thread(target=self._watch, args=(self._process,), daemon=True).start()

    def _watch(self, process: WatchedProcess) -> None:
        """Log each new score until the process ends, and then warn if it failed."""
        announced = {line.policy for line in scores_in(self._scores)}
        while process.status is None:
            process.wait(_SECONDS_BETWEEN_LOOKS)
            for line in scores_in(self._scores):
                if line.policy not in announced:
                    log.info(f"Step {line.step}: success {line.success:.1%}, SPL {line.spl:.1%}.")
                    announced.add(line.policy)
        with closing(process):
            errors = [line for line in process.last_output() if "error" in line.lower()]
        if process.status and not self._is_dismissed:
            cause = errors[-1].rstrip(".") if errors else "no error is logged"
            self._warn(f"ended with status {process.status} ({cause})")

    def _warn(self, fault: str) -> None:
        log.warning(
            f"The scorer {fault}. Training goes on, and starts it again at any next snapshot. See "
            f"{self._log_file}, or score the snapshots yourself:\n  "
            f"{shlex.join(['onav', *self._arguments])}"
        )
