"""What the pool's tests run in child processes."""

import os
import signal
import time
from pathlib import Path

from onav.jobs.children import still_working
from onav.support.errors import OnavError


class Obedient:
    """A task is a function, which gets the worker's number."""

    def __init__(self, number):
        self.number = number

    def run(self, task):
        return task(self.number)

    def close(self):
        pass


def identify(number):
    return number, os.getpid()


def refuse(number):
    raise OnavError("It is refused.")


def lose_connection():
    raise ConnectionResetError("The server went away.")


def die(*number):
    os.kill(os.getpid(), signal.SIGKILL)


def hang(*number):
    time.sleep(600)


def die_once(marker, number):
    if not Path(marker).exists():
        Path(marker).touch()
        die()
    return "recovered"


def work_slowly(seconds):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        time.sleep(0.02)
        still_working()
    return "done"


def exit_with(status):
    raise SystemExit(status)
