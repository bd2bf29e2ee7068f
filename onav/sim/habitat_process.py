"""The process that runs habitat-sim, and what it says when it fails."""

import math
import os
import re
import signal
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from onav.sim.habitat_worker import wire
from onav.sim.simulator import SimulatorCrash

_MOST_LOG_BYTES = 8000
_MOST_LINES_SHOWN = 4
_OWN_FAULTS = (signal.SIGABRT, signal.SIGSEGV, signal.SIGFPE, signal.SIGTRAP)
"""The signals that a process brings on itself. SIGKILL is how the kernel frees memory."""
_MACHINE_FAULT = re.compile(
    r"MemoryError|bad_alloc|[Oo]ut[ _]?[Oo]f[ _]?[Mm]emory|Cannot allocate memory"
    r"|No space left|Input/output error|Too many open files|WindowlessContext|\bEGL|\bCUDA\b"
)
_IMPORTERS_COMPLAINT = re.compile(r"Trade::\w+::\w+\(\): (.+)")


class HabitatFailure(SimulatorCrash):
    """Habitat raised an error or ended.

    Attributes:
        cause: The reason, in one line.
        is_the_machines: Whether it lacked memory, a disk or a GPU, or was ended from outside.
    """

    cause = ""
    is_the_machines = True


def _failure(summary: str, said: list[str], is_from_outside: bool = False) -> HabitatFailure:
    failure = HabitatFailure("\n  ".join([f"{summary}.", *said[-_MOST_LINES_SHOWN:]]))
    log = "\n".join(said)
    complaint = _IMPORTERS_COMPLAINT.search(log)
    failure.cause = complaint[1] if complaint else summary
    failure.is_the_machines = is_from_outside or bool(_MACHINE_FAULT.search(f"{summary}\n{log}"))
    return failure


class HabitatProcess:
    def __init__(self, interpreter: str, timeout: float) -> None:
        ours, theirs = socket.socketpair()
        ours.settimeout(timeout if math.isfinite(timeout) else None)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [interpreter, Path(wire.__file__).with_name("main.py"), str(theirs.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            pass_fds=[theirs.fileno()],
            env={"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet", **os.environ},
        )
        self.socket = ours
        self._stream = ours.makefile("rwb")
        theirs.close()

    def ask(self, **request: Any) -> dict[str, Any]:
        logged = self._log_size()
        try:
            wire.send(self._stream, request)
            reply = wire.receive(self._stream)
        except TimeoutError:
            raise SimulatorCrash(
                f"Habitat (process {self._process.pid}) gave no answer for "
                f"{self.socket.gettimeout():g} s (--timeout, and a minute more)."
            ) from None
        except (EOFError, ConnectionError):
            status = self._process.wait()
            summary = f"Habitat ended with status {status}"
            raise _failure(summary, self._said_since(logged), -status not in _OWN_FAULTS) from None
        if "error" in reply:
            error = " ".join(reply["error"].split()).rstrip(".")
            summary = f"Habitat failed in {request['call']}: {error}"
            raise _failure(summary, self._said_since(logged))
        return reply

    def _log_size(self) -> int:
        return os.fstat(self._log.fileno()).st_size

    def _said_since(self, offset: int) -> list[str]:
        offset = max(offset, self._log_size() - _MOST_LOG_BYTES)
        said = os.pread(self._log.fileno(), _MOST_LOG_BYTES, offset)
        return said.decode(errors="replace").strip().splitlines()

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        self._log.close()
        with suppress(ConnectionError):
            self._stream.close()
        self.socket.close()
