"""A thread in each rank that ends the job when training stands still, and names the cause.

When one rank hangs, all the others wait for it. So each one that stands still writes where it is
into the run's folder: the culprit is the rank that does not write, or else the one furthest behind.
"""

import os
import select
import signal
import socket
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path

import msgspec

from onav.support import signals
from onav.support.errors import OnavError, log, printable
from onav.support.files import write_bytes
from onav.support.progress import SECONDS_BETWEEN_NOTICES, START_ALLOWANCE
from onav.training.launch.placement import Placement

_LONGEST_TICK = 15.0


class Activity(IntEnum):
    """In their order within a step."""

    STARTING = 0
    MEETING_THE_OTHER_RANKS = 1
    LOADING_A_BATCH = 2
    COMPUTING = 3
    EXCHANGING_GRADIENTS = 4
    VALIDATING = 5
    EXCHANGING_VALIDATION_SCORES = 6
    SAVING = 7
    WAITING_FOR_THE_OTHER_RANKS_TO_END = 8


_position = (0, Activity.STARTING)
_marks = 0


def mark(activity: Activity, step: int | None = None) -> None:
    """Training calls this whenever it gets further."""
    global _position, _marks
    _position, _marks = (_position[0] if step is None else step, activity), _marks + 1


def _described(step: int, activity: Activity) -> str:
    return activity.name.lower().replace("_", " ") + f" at step {step}" * (step > 0)


def end_process(error: OnavError) -> None:
    print(f"error: {printable(str(error))}", file=sys.stderr, flush=True)
    os._exit(1)  # The main thread is where no exception can reach it.


give_up: Callable[[OnavError], None] = end_process
"""A launcher that watches this rank puts its own here."""


@contextmanager
def watching(run: Path, placement: Placement, timeout: float) -> Iterator[None]:
    mark(Activity.STARTING, 0)
    listening, waking = socket.socketpair()
    waking.setblocking(False)
    thread = threading.Thread(
        target=_Watchdog(run, placement, timeout, listening).watch, daemon=True
    )
    with ExitStack() as stack:
        stack.enter_context(listening)
        stack.callback(thread.join)
        stack.enter_context(waking)  # Closing it ends the thread.
        if threading.current_thread() is threading.main_thread():
            # Python runs no signal handler while a collective waits, but it does write here.
            stack.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(waking.fileno()))
        thread.start()
        yield


class _Watchdog:
    def __init__(
        self, run: Path, placement: Placement, timeout: float, wakeups: socket.socket
    ) -> None:
        self._folder, self._placement = run / ".locks", placement
        self._timeout, self._wakeups = timeout, wakeups
        self._tick = min(_LONGEST_TICK, timeout / 5)
        self._first_sigterm = signals.received.get(signal.SIGTERM)

    def watch(self) -> None:
        seen, still = _marks, 0
        with suppress(EOFError):
            while True:
                self._sleep()
                # Ticks are counted, and not seconds: a job that was suspended as a whole goes on.
                seen, still = _marks, still + 1 if _marks == seen else 0
                if still and self._stands_still(still * self._tick):
                    give_up(self._verdict())
                    return

    def _sleep(self) -> None:
        until = time.monotonic() + self._tick
        while select.select([self._wakeups], [], [], max(0, until - time.monotonic()))[0]:
            if signal.SIGTERM in self._signals():
                if signals.is_second_sigterm(signal.SIGTERM, self._first_sigterm):
                    time.sleep(1)  # The main thread stops more tidily, if it can.
                    if not select.select([self._wakeups], [], [], 0)[0] or self._signals():
                        os._exit(128 + signal.SIGTERM)
                self._first_sigterm = self._first_sigterm or time.monotonic()

    def _signals(self) -> bytes:
        if not (numbers := self._wakeups.recv(64)):
            raise EOFError
        return numbers

    def _stands_still(self, seconds: float) -> bool:
        """Whether for too long."""
        self._answer()
        if seconds % SECONDS_BETWEEN_NOTICES < self._tick <= SECONDS_BETWEEN_NOTICES <= seconds:
            log.info(f"Still {_described(*_position)} ({seconds:.0f} s so far).")
        return seconds >= self._timeout + START_ALLOWANCE * (_position[0] == 0)

    def _answer(self) -> None:
        if self._placement.ranks > 1:
            with suppress(OSError):
                answer = msgspec.json.encode((uuid.uuid4().hex, *_position))
                write_bytes(self._folder / f"rank-{self._placement.rank}", answer)

    def _answers(self) -> dict[int, tuple[str, int, Activity]]:
        answers = {}
        for rank in range(self._placement.ranks):
            with suppress(OSError, ValueError):
                written = (self._folder / f"rank-{rank}").read_bytes()
                answers[rank] = msgspec.json.decode(written, type=tuple[str, int, Activity])
        return answers

    def _verdict(self) -> OnavError:
        earlier, positions = self._answers(), {self._placement.rank: _position}
        for _ in range(2 * (self._placement.ranks > 1)):
            self._answer()
            self._sleep()
        positions |= {r: a[1:] for r, a in self._answers().items() if a != earlier.get(r)}
        culprits = [rank for rank in range(self._placement.ranks) if rank not in positions]
        fault = "stopped answering"
        if not culprits:
            culprits = [
                rank for rank in sorted(positions) if positions[rank] == min(positions.values())
            ]
            fault = f"hung while {_described(*min(positions.values()))}"
        return OnavError(
            f"Rank {', '.join(map(str, culprits))} {fault}: training stood still for "
            f"{self._timeout:g} s (--timeout). The same command continues from the last checkpoint."
        )
