"""Progress on stderr: a bar on a terminal, and plain periodic lines in a log."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich import progress as bars
from rich.console import Console

from onav.support.errors import log

START_ALLOWANCE = 60.0
"""A new process gets these seconds beyond its timeout, for imports from a shared file system."""
FIRST_NOTICE_SECONDS = 10.0
SECONDS_BETWEEN_NOTICES = 60.0
_SECONDS_BETWEEN_LINES = 30.0


class Progress:
    """Shows how much of `total` is done, and how long the rest will take."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label = label
        self._total = total
        self._done = done
        self._done_before = done
        self._started = time.monotonic()
        self._last_line = self._started
        self._bar = bars.Progress(
            bars.TextColumn(label),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TimeElapsedColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("{task.description}", markup=False),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total, completed=done)
        self._shows_bar = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)

    def __enter__(self) -> "Progress":
        if self._shows_bar:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if self._shows_bar:
            self._bar.stop()

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        now = time.monotonic()
        if self._shows_bar:
            self._bar.update(self._task, completed=self._done, description=note)
        elif self._done >= self._total or now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            elapsed = now - self._started
            left = elapsed * (self._total - self._done) / max(1, self._done - self._done_before)
            log.info(
                f"{self._label} {self._done}/{self._total}, {timedelta(seconds=round(elapsed))} "
                f"so far, ETA {timedelta(seconds=round(left))} {note}".rstrip()
            )


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Say from time to time what the block is waiting for, if it is slow."""
    over = threading.Event()
    began = time.monotonic()

    def give_notice() -> None:
        pause = FIRST_NOTICE_SECONDS
        while not over.wait(pause):
            log.info(f"Waiting for {what} ({time.monotonic() - began:.0f} s so far).")
            pause = SECONDS_BETWEEN_NOTICES

    threading.Thread(target=give_notice, daemon=True).start()
    try:
        yield
    finally:
        over.set()
