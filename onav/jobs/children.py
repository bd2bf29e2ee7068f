"""Python processes that make calls for their parent, and never outlive it.

Unlike multiprocessing's, they do not import the caller's script again, so it needs no main guard.
"""

import ctypes
import math
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from io import BufferedRWPair
from typing import TypeVar

from onav.jobs.process import WatchedProcess, python_command
from onav.support.errors import OnavError, log, log_to_stderr, print_error
from onav.support.imports import importing_libraries, own_the_process
from onav.support.signals import Interrupted

R = TypeVar("R")

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")
"""These variables keep the libraries of many processes from competing for the cores."""

_LENGTH = struct.Struct("<Q")
_HEARTBEAT = b""
_SECONDS_BETWEEN_HEARTBEATS = 0.1
_PR_SET_PDEATHSIG = 1


class Child(WatchedProcess):
    """A new interpreter that makes one call at a time. It inherits the environment."""

    def __init__(self, name: str, variables: Mapping[str, str]) -> None:
        command = python_command(f"from {__name__} import _serve; _serve(*map(int, sys.argv[1:]))")
        command.append(str(log.getEffectiveLevel()))
        super().__init__(name, command, {**os.environ, **variables})

    def call(self, function: Callable[[], R], timeout: float = math.inf) -> R:
        """Return what a pickled copy of `function` returns in the child, or raise what it raises.

        Raises Died if the child ends, and Stalled once it has neither returned nor called
        `still_working` for `timeout` seconds.
        """
        request = pickle.dumps(function)
        with self.conversation(timeout) as stream:
            _send(stream, request)
            reply = _receive(stream)
            while reply == _HEARTBEAT:
                reply = _receive(stream)
        outcome = pickle.loads(reply)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome


def _send(stream: BufferedRWPair, message: bytes) -> None:
    stream.write(_LENGTH.pack(len(message)))
    stream.write(message)
    stream.flush()


def _receive(stream: BufferedRWPair) -> bytes:
    (length,) = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return _read(stream, length)


def _read(stream: BufferedRWPair, size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


class _Parent:
    """The parent, as a child sees it. Any of the child's threads may send to it."""

    def __init__(self, descriptor: int) -> None:
        self.stream = socket.socket(fileno=descriptor).makefile("rwb")
        self.last_sent = time.monotonic()
        self._lock = threading.Lock()

    def send(self, message: bytes) -> None:
        with self._lock:
            self.last_sent = time.monotonic()
            _send(self.stream, message)


_parent: _Parent | None = None
"""This is set only in a child."""


def still_working() -> None:
    """Tell any parent that the call is slow, and not hung. Jobs call this at every step."""
    if _parent is not None and time.monotonic() - _parent.last_sent > _SECONDS_BETWEEN_HEARTBEATS:
        _parent.send(_HEARTBEAT)


def give_up(error: OnavError) -> None:
    """Fail with `error` while the main thread is stuck where no exception can reach it."""
    if _parent is None:
        print_error(str(error))
        os._exit(1)
    _parent.send(pickle.dumps(error))  # The parent raises it, and then ends this process.


def _serve(log_level: int, descriptor: int) -> None:
    """Answer calls until the parent goes. This is a child's whole program."""
    global _parent
    if sys.platform == "linux":  # A suspended child must wake to see that its parent has gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    own_the_process()
    log_to_stderr(log_level)
    _parent = _Parent(descriptor)
    with suppress(EOFError, ConnectionError):
        # Unpickling the first call imports its libraries.
        _parent.send(_answer(_receive(_parent.stream), importing_libraries()))
        while True:
            _parent.send(_answer(_receive(_parent.stream), nullcontext()))


def _die_with_parent() -> None:
    os.read(0, 1)  # This returns only when the parent's end of the pipe closes.
    os.killpg(0, signal.SIGKILL)


def _answer(request: bytes, unpickling: AbstractContextManager[None]) -> bytes:
    """Make a call, and return its result or its error as a pickle."""
    try:
        with unpickling:
            function = pickle.loads(request)
        return pickle.dumps(function())
    except (OnavError, OSError, Interrupted) as error:
        return pickle.dumps(error)
    except Exception:  # Another library's error may not survive pickling.
        return pickle.dumps(RuntimeError(f"A child process raised:\n{traceback.format_exc()}"))
    finally:
        sys.stdout.flush()  # A child ends by being killed, which would lose what the call printed.
