"""Stopping on a signal. A handler only sets a flag; ranks agree on it after an optimizer step."""

import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from onav.support.errors import log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""In order of precedence."""

received: set[int] = set()


class Interrupted(SystemExit):
    """Training stopped on a signal, after saving. The exit status is 128 plus its number."""


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt  # A second Ctrl-C does not wait.
    received.add(number)


@contextmanager
def noting_signals() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if _note not in previous.values():
            received.clear()


def requeue() -> None:
    """Ask Slurm to run this job again. Outside Slurm, do nothing."""
    job = os.environ.get("SLURM_JOB_ID")
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    if job is None:
        return
    log.info(f"Requeueing job {job}.")
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=120)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning(f"Could not requeue job {job} ({error}). Submit it again to continue.")
