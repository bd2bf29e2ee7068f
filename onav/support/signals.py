"""Stopping on a signal, and asking Slurm for more time."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onav.support.errors import log

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
"""These are in order of precedence."""
_ECHO_SECONDS = 2.0
"""Slurm signals every process of a job, and a launcher passes its own on, so one can come twice."""

received: dict[int, float] = {}
"""This holds when each first came. Training's ranks agree on these after an optimizer step."""


class Interrupted(SystemExit):
    """Work stopped on a signal. The exit status is 128 plus its number."""


def is_second_sigterm(number: int, first: float | None) -> bool:
    is_repeat = first is not None and time.monotonic() - first > _ECHO_SECONDS
    return number == signal.SIGTERM and is_repeat


def _note(number: int, frame: object) -> None:
    if number == signal.SIGINT and number in received:
        raise KeyboardInterrupt  # A second Ctrl-C does not wait.
    if is_second_sigterm(number, received.get(number)):
        log.warning("Stopping at once on a second SIGTERM. The last checkpoint stays whole.")
        raise Interrupted(128 + number)
    received.setdefault(number, time.monotonic())


@contextmanager
def requeueing_on_warning() -> Iterator[None]:
    """Stop at Slurm's SIGUSR1 and requeue. It suits jobs whose finished work is always on disk."""
    warning = Interrupted(128 + signal.SIGUSR1)

    def stop(number: int, frame: object) -> None:
        raise warning

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGUSR1, stop)
    try:
        yield
    except Interrupted as interruption:
        if interruption is warning:  # Training deals with its own.
            log.info("Stopped on SIGUSR1. Finished work is kept, and the same command continues.")
            requeue()
        raise
    finally:
        signal.signal(signal.SIGUSR1, previous)


def start_noting() -> dict[signal.Signals, Any]:
    """Note stop signals in `received` from now on, and return the handlers that they had."""
    previous = {number: signal.signal(number, _note) for number in STOP_SIGNALS}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    return previous


@contextmanager
def noting_signals() -> Iterator[None]:
    """Note stop signals in `received` during the block, instead of stopping."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = start_noting()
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
