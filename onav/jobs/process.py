"""The one way in which onav starts another process, watches it, and ends it."""

import math
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from io import BufferedRWPair
from typing import IO

from onav.support.errors import OnavError

_STDERR = 2
_MOST_LOG_BYTES = 8000
_SECONDS_TO_EXIT = 30.0


class ProcessFailure(OnavError):
    """A process did not answer. Another try in a new one may succeed."""


class Stalled(ProcessFailure):
    """A process was silent for longer than it was allowed."""


class Died(ProcessFailure):
    """A process ended while its answer was awaited."""


def python_command(statements: str) -> list[str]:
    """Return the command for a new interpreter that finds the same modules as this one.

    PYTHONPATH will not do, since Habitat's interpreter would inherit it. And `python -c` searches
    the working folder, so the path is set before anything is imported.
    """
    path = [str(folder) for folder in sys.path]
    return [sys.executable, "-c", f"import sys; sys.path[:] = {path!r}; {statements}"]


class WatchedProcess:
    """A process whose silence or death is reported by its name.

    Its stdin is a pipe on which nothing is sent, and which closes when this process ends.

    Args:
        name: What messages call it.
        command: The program and its arguments.
        variables: Its whole environment.
        log: A file that takes its output, and is closed with it. By default that goes to stderr.
        converses: Give it a socket for `conversation`. The descriptor is its last argument.
        leads_group: Give it a process group, which Ctrl-C does not reach and `kill` ends whole.
            If False, it ends with this process's group.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str],
        variables: Mapping[str, str],
        *,
        log: IO[bytes] | None = None,
        converses: bool = True,
        leads_group: bool = True,
    ) -> None:
        self.name = name
        self._log = log
        self._log_start = self._log_size()
        self._socket, theirs = socket.socketpair()
        self._stream = self._socket.makefile("rwb")
        with theirs:
            theirs.setblocking(True)  # The caller may have set a default timeout for sockets.
            sockets = [theirs] if converses else []
            self._popen = self._start(command, variables, sockets, leads_group)
        self.pid = self._popen.pid

    def _start(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        sockets: Sequence[socket.socket],
        leads_group: bool,
    ) -> "subprocess.Popen[bytes]":
        descriptors = [each.fileno() for each in sockets]
        return subprocess.Popen(
            [*command, *map(str, descriptors)],
            stdin=subprocess.PIPE,
            stdout=self._log or _STDERR,  # This process's stdout is for results alone.
            stderr=self._log,
            pass_fds=descriptors,
            env=variables,
            start_new_session=leads_group,
        )

    @contextmanager
    def conversation(self, timeout: float) -> Iterator[BufferedRWPair]:
        """Yield the stream to the process, for a request and its answer.

        Raises Stalled after `timeout` seconds of silence, and Died if the stream ends.
        """
        self._log_start = self._log_size()
        self._socket.settimeout(timeout if math.isfinite(timeout) else None)
        try:
            yield self._stream
        except TimeoutError:
            raise Stalled(
                f"{self.name} (process {self.pid}) made no progress for {timeout:g} s. If it is "
                "only slow, raise --timeout."
            ) from None
        except (EOFError, ConnectionError):
            self.wait(_SECONDS_TO_EXIT)
            self.kill()
            raise Died(f"{self.name} ended with status {self._popen.wait()}.") from None

    @property
    def status(self) -> int | None:
        """Return the exit status, or None until the process has been seen to end."""
        return self._popen.returncode

    @property
    def is_suspended(self) -> bool:
        """Return True while a signal such as SIGSTOP holds the process."""
        try:
            return bool(os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:
            return False

    def wait(self, seconds: float) -> None:
        """Return when the process ends, or after `seconds`."""
        with suppress(subprocess.TimeoutExpired):
            self._popen.wait(seconds)

    def last_output(self) -> list[str]:
        """Return the last lines that it logged since it started, or since the latest request."""
        assert self._log is not None
        start = max(self._log_start, self._log_size() - _MOST_LOG_BYTES)
        output = os.pread(self._log.fileno(), _MOST_LOG_BYTES, start)
        return output.decode(errors="replace").strip().splitlines()

    def _log_size(self) -> int:
        if self._log is None:
            return 0
        return os.fstat(self._log.fileno()).st_size

    def send_signal(self, number: int) -> None:
        self._popen.send_signal(number)

    def kill(self) -> None:
        """End the process, with any group that it leads. Any thread may call this."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        self.send_signal(signal.SIGKILL)
        self.hang_up()  # A descendant that has left the group may hold the socket open.

    def hang_up(self) -> None:
        """End the conversation. A thread that waits for an answer wakes, and a Child exits."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Kill the process if it still runs, wait for it, and close its files."""
        if self._stream.closed:
            return
        self.kill()
        self._popen.communicate()
        with suppress(OSError):  # A request may be half sent.
            self._stream.close()
        self._socket.close()
        if self._log is not None:
            self._log.close()
