"""Child processes that run a pickled function and never outlive their parent.

Unlike multiprocessing's, they do not import the caller's script again, so it needs no main guard.
"""

import ctypes
import math
import os
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe, wait

from onav.support.errors import OnavError, log, log_to_stderr
from onav.support.imports import importing_libraries, own_the_process
from onav.support.progress import START_ALLOWANCE

_PR_SET_PDEATHSIG = 1
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LP_NUM_THREADS"), "1")


class Child:
    """Runs `main(connection)` in a new interpreter, in a process group of its own."""

    def __init__(self, main: Callable[[Connection], None], variables: Mapping[str, str]) -> None:
        self.connection, theirs = Pipe()
        program = (
            "import sys; sys.path[:] = sys.argv[2:]; "
            f"from {__name__} import _serve; _serve(int(sys.argv[1]))"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", program, str(theirs.fileno()), *sys.path],
            stdin=subprocess.PIPE,
            stdout=2,  # stdout is for results alone
            pass_fds=[theirs.fileno()],
            env={**os.environ, **variables},
            start_new_session=True,
        )
        theirs.close()
        self.connection.send(log.getEffectiveLevel())
        self.connection.send(main)

    @property
    def is_stopped(self) -> bool:
        """By a signal such as SIGSTOP."""
        with suppress(ChildProcessError):
            return bool(
                os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def kill(self) -> None:
        """End the child and whatever it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)

    def close(self) -> int:
        """Kill the child if it still runs, and return its exit status."""
        self.kill()
        self.process.communicate()
        self.connection.close()
        return self.process.returncode


def call_in_children(
    calls: Sequence[Callable[[], None]], count: int, timeout: float
) -> Iterator[int]:
    """Share out `calls` among `count` children, or make them here. Yields each index as it ends."""
    if count < 2:
        for index, call in enumerate(calls):
            call()
            yield index
        return
    with ExitStack() as stack:
        left, children = {}, {}
        for first in range(min(count, len(calls))):
            child = Child(partial(_call_each, calls[first::count]), ONE_THREAD)
            stack.callback(child.close)
            left[child.connection], children[child.connection] = (
                list(range(first, len(calls), count)),
                child,
            )
        while busy := [connection for connection in left if left[connection]]:
            if not (
                ready := wait(busy, timeout + START_ALLOWANCE if math.isfinite(timeout) else None)
            ):
                silent = ", ".join(str(children[each].process.pid) for each in busy)
                raise OnavError(
                    f"The worker with process id {silent} made no progress for {timeout:g} s "
                    "(--timeout). The same command will continue."
                )
            for connection in ready:
                assert isinstance(connection, Connection)
                try:
                    error = connection.recv()
                except (EOFError, ConnectionError):
                    error = OnavError("A worker process died. The same command will continue.")
                if error is not None:
                    raise error
                yield left[connection].pop(0)


def _call_each(calls: Sequence[Callable[[], None]], connection: Connection) -> None:
    try:
        for call in calls:
            call()
            connection.send(None)
    except Exception as error:
        connection.send(portable(error))


def portable(error: Exception) -> Exception:
    """An error that can be pickled and raised in the parent."""
    if isinstance(error, OnavError | OSError):
        return error
    return RuntimeError(f"A child process raised:\n{''.join(traceback.format_exception(error))}")


def _die_with_parent() -> None:
    os.read(0, 1)  # Returns only when the parent's end of the pipe closes.
    os.killpg(0, signal.SIGKILL)


def _serve(descriptor: int) -> None:
    if sys.platform == "linux":  # A stopped child must wake to see that its parent has gone.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)
    threading.Thread(target=_die_with_parent, daemon=True).start()
    own_the_process()
    connection = Connection(descriptor)
    log_to_stderr(connection.recv())
    with importing_libraries():  # Unpickling imports.
        main = connection.recv()
    main(connection)
