"""The recipe's `scoring`: an `onav eval --snapshots` beside training, which never waits for it."""

import os
import shlex
import subprocess
import sys
import threading
from contextlib import suppress

import msgspec
from lightning.pytorch import LightningModule, Trainer

from onav.formats.run import SCORES_FOLDER, scores_in, scoring_lock
from onav.jobs.children import ONE_THREAD
from onav.support.errors import log
from onav.support.files import is_locked
from onav.support.trust import is_trusting
from onav.training.callbacks import AfterStep, Preemption
from onav.training.setup import Setup

_LOG_FILE = "scoring.log"
_SECONDS_BETWEEN_LOOKS = 2.0


class Scorer(AfterStep):
    """Runs on rank 0. The process ends by itself once training has, and all is scored."""

    def __init__(self, preemption: Preemption, setup: Setup) -> None:
        super().__init__(preemption)
        self._run, recipe = setup.request.out, setup.recipe
        self._scores, self._every = self._run / SCORES_FOLDER, recipe.snapshot_every_steps or 1
        self._last_step, self._is_last_round = setup.last_step, setup.request.is_last_round
        options = {"policy": self._run, "out": self._scores, **msgspec.to_builtins(recipe.scoring)}
        self._arguments = ["eval", "--snapshots"]
        self._arguments += [f"--{name}={v}" for name, v in options.items() if v is not None]
        self._arguments += ["--spread"] if options["limit"] else []
        self._arguments += ["--wandb"] if recipe.wandb.mode != "disabled" else []
        if is_trusting():
            self._arguments.append("--trust_code")
        self._process: subprocess.Popen[bytes] | None = None
        self._is_dismissed = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._has_predecessor:
            self._start()

    def after_step(self, trainer: Trainer) -> None:
        is_over = trainer.global_step == self._last_step or trainer.should_stop
        if self._is_running or not (is_over or trainer.global_step % self._every == 0):
            return
        # A predecessor may be just ending, so the last snapshot is not left to it.
        if (is_over and self._is_last_round) or not self._has_predecessor:
            self._start()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._process and self._is_running:
            if self._preemption.signal:
                self._is_dismissed = True
                self._process.terminate()
            else:
                log.info(
                    f"The scorer, process {self._process.pid}, goes on until the last snapshot is "
                    f"in {self._scores}."
                )

    @property
    def _is_running(self) -> bool:
        return self._process is not None and self._process.returncode is None

    @property
    def _has_predecessor(self) -> bool:
        """Such as the scorer of DAgger's last round, which goes on to this one's snapshots."""
        lock = scoring_lock(self._scores)
        return lock.exists() and is_locked(lock)

    def _start(self) -> None:
        # It must never take Slurm's warning for its own, and requeue the job before training saves.
        variables = {k: v for k, v in os.environ.items() if not k.startswith("SLURM_")}
        variables.pop("WANDB_SERVICE", None)  # Training's ends with it, before the last scores.
        # Not by PYTHONPATH, which Habitat's interpreter would inherit.
        # `python -c` searches the working folder, so the path is set before anything is imported.
        program = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; "
        program += "import runpy; runpy.run_module('onav', run_name='__main__')"
        try:
            with (self._run / _LOG_FILE).open("ab") as stream:
                first_byte = stream.tell()
                self._process = subprocess.Popen(
                    [sys.executable, "-c", program, *self._arguments, "--follow", "--patience=0"],
                    stdin=subprocess.DEVNULL,
                    stdout=stream,
                    stderr=stream,
                    env=variables | ONE_THREAD,
                    start_new_session=True,
                )
        except OSError as error:
            self._warn(f"could not start ({error.strerror})")
        else:
            threading.Thread(
                target=self._watch, args=(self._process, first_byte), daemon=True
            ).start()

    def _watch(self, process: "subprocess.Popen[bytes]", first_byte: int) -> None:
        announced = set(scores_in(self._scores))
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_BETWEEN_LOOKS)
            for line in scores_in(self._scores):
                if not any(line.policy == each.policy for each in announced):
                    log.info(f"Step {line.step}: success {line.success:.1%}, SPL {line.spl:.1%}.")
                    announced.add(line)
        if process.returncode and not self._is_dismissed:
            written = b""
            with suppress(OSError):
                written = (self._run / _LOG_FILE).read_bytes()[first_byte:]
            lines = written.decode(errors="replace").splitlines()
            cause = next((x for x in reversed(lines) if "error" in x.lower()), "no error is logged")
            self._warn(f"ended with status {process.returncode} ({cause.rstrip('.')})")

    def _warn(self, fault: str) -> None:
        log.warning(
            f"The scorer {fault}. Training goes on, and starts it again at any next snapshot. See "
            f"{self._run / _LOG_FILE}, or score the snapshots yourself:\n  "
            f"{shlex.join(['onav', *self._arguments])}"
        )
