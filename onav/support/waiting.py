"""Saying what a slow step is waiting for."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from onav.support.errors import log

FIRST_NOTICE_SECONDS, SECONDS_BETWEEN_NOTICES = 10.0, 60.0
START_ALLOWANCE = 60.0
"""Seconds that a new process gets beyond its timeout, for imports from a shared file system."""


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Silent unless the block is slow."""
    over, began = threading.Event(), time.monotonic()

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
