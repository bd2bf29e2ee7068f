"""A thread in each rank that ends the job when training stands still, and names the cause.

When one rank hangs, all the others wait for it. So each one that stands still writes where it is
into the run's folder: the culprit is the rank that does not write, or else the one furthest behind.
"""

import os
import select
import signal
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

import msgspec

from onav.jobs.children import give_up
from onav.support import signals
from onav.support.errors import OnavError, log
from onav.support.files import write_bytes
from onav.support.progress import SECONDS_BETWEEN_NOTICES, START_ALLOWANCE
from onav.training.launch.placement import Placement

_LONGEST_TICK = 15.0


class Activity(IntEnum):
    """What a rank can be doing, in the order in which it does them within a step."""

    STARTING = 0
    MEETING_THE_OTHER_RANKS = 1
    LOADING_A_BATCH = 2
    COMPUTING = 3
    EXCHANGING_GRADIENTS = 4
    VALIDATING = 5
    EXCHANGING_VALIDATION_SCORES = 6
    SAVING = 7
    WAITING_FOR_THE_OTHER_RANKS_TO_END = 8


class _Position(NamedTuple):
    """How far a rank has come. The one that is furthest behind compares as the least."""

    step: int
    meetings: int
    """Ranks that shard the model meet many times within one activity."""
    activity: Activity

    def __str__(self) -> str:
        doing = self.activity.name.lower().replace("_", " ")
        if self.step == 0:
            return doing
        return f"{doing} at step {self.step}"


class _Report(NamedTuple):
    """What a rank writes while it stands still. A new `nonce` shows that it is still alive."""

    nonce: str
    position: _Position


_position = _Position(0, 0, Activity.STARTING)
_marks = 0


def mark(activity: Activity, step: int | None = None) -> None:
    """Note that training got further. Without a `step`, it is still in the same one."""
    global _position, _marks
    if step is None:
        _position = _position._replace(activity=activity)
    else:
        _position = _Position(step, 0, activity)
    _marks += 1


def mark_meeting() -> None:
    """Note that this rank is about to wait for the others, so it is ahead of one that is not."""
    global _position, _marks
    _position = _position._replace(meetings=_position.meetings + 1)
    _marks += 1


@contextmanager
def watching(run: Path, placement: Placement, timeout: float) -> Iterator[None]:
    """End the job if the block goes `timeout` seconds without a `mark`."""
    mark(Activity.STARTING, 0)
    listening, waking = socket.socketpair()
    waking.setblocking(False)
    watchdog = _Watchdog(run, placement, timeout, listening)
    thread = threading.Thread(target=watchdog.watch, daemon=True)
    with ExitStack() as stack:
        stack.enter_context(listening)
        stack.callback(thread.join)
        stack.enter_context(waking)  # Closing it ends the thread.
        if threading.current_thread() is threading.main_thread():
            # Python runs no signal handler while a collective waits, but it does write here.
            previous = signal.set_wakeup_fd(waking.fileno())
            stack.callback(signal.set_wakeup_fd, previous)
        thread.start()
        yield


class _Watchdog:
    """The watching thread. `wakeups` brings it the number of each signal, and closes at the end."""

    def __init__(
        self, run: Path, placement: Placement, timeout: float, wakeups: socket.socket
    ) -> None:
        self._folder = run / ".locks"
        self._placement = placement
        self._timeout = timeout
        self._wakeups = wakeups
        self._tick = min(_LONGEST_TICK, timeout / 5)
        self._first_sigterm = signals.received.get(signal.SIGTERM)

    def watch(self) -> None:
        with suppress(EOFError):
            self._wait_for_standstill()
            give_up(self._verdict())

    def _wait_for_standstill(self) -> None:
        """Return once this rank has made no progress for `timeout` seconds."""
        # Ticks are counted, and not the clock: a job that was suspended as a whole goes on.
        still_ticks = 0
        marks = _marks
        while True:
            self._sleep()
            if _marks != marks:
                marks = _marks
                still_ticks = 0
                continue
            still_ticks += 1
            seconds = still_ticks * self._tick
            self._write_report()
            is_notice_due = seconds % SECONDS_BETWEEN_NOTICES < self._tick
            if is_notice_due and seconds >= SECONDS_BETWEEN_NOTICES:
                log.info(f"Still {_position} ({seconds:.0f} s so far).")
            allowance = START_ALLOWANCE if _position.step == 0 else 0
            if seconds >= self._timeout + allowance:
                return

    def _sleep(self) -> None:
        """Sleep for a tick, but end the process on a second SIGTERM."""
        until = time.monotonic() + self._tick
        while time.monotonic() < until:
            if signal.SIGTERM not in self._signals_within(until - time.monotonic()):
                continue
            if signals.is_second_sigterm(signal.SIGTERM, self._first_sigterm):
                time.sleep(1)  # The main thread stops more tidily, if it can.
                self._signals_within(0)  # This raises if it did.
                os._exit(128 + signal.SIGTERM)
            if self._first_sigterm is None:
                self._first_sigterm = time.monotonic()

    def _signals_within(self, seconds: float) -> bytes:
        """Return the numbers of the next signals, if any. Raises EOFError once training is over."""
        readable, _, _ = select.select([self._wakeups], [], [], max(0, seconds))
        if not readable:
            return b""
        numbers = self._wakeups.recv(64)
        if not numbers:
            raise EOFError
        return numbers

    def _write_report(self) -> None:
        if self._placement.ranks > 1:
            with suppress(OSError):
                report = msgspec.json.encode(_Report(uuid.uuid4().hex, _position))
                write_bytes(self._folder / f"rank-{self._placement.rank}", report)

    def _read_reports(self) -> dict[int, _Report]:
        reports = {}
        for rank in range(self._placement.ranks):
            with suppress(OSError, ValueError):
                written = (self._folder / f"rank-{rank}").read_bytes()
                reports[rank] = msgspec.json.decode(written, type=_Report)
        return reports

    def _positions_of_live_ranks(self) -> dict[int, _Position]:
        """Return where this rank is, and each that writes a new report within two ticks."""
        positions = {self._placement.rank: _position}
        if self._placement.ranks > 1:
            earlier = self._read_reports()
            for _ in range(2):
                self._write_report()
                self._sleep()
            for rank, report in self._read_reports().items():
                if report != earlier.get(rank):
                    positions[rank] = report.position
        return positions

    def _verdict(self) -> OnavError:
        positions = self._positions_of_live_ranks()
        culprits = [rank for rank in range(self._placement.ranks) if rank not in positions]
        fault = "stopped answering"
        if not culprits:
            hindmost = min(positions.values())
            culprits = [rank for rank in sorted(positions) if positions[rank] == hindmost]
            fault = f"hung while {hindmost}"
        return OnavError(
            f"Rank {', '.join(map(str, culprits))} {fault}: training stood still for "
            f"{self._timeout:g} s (--timeout). The same command continues from the last checkpoint."
        )
