"""The process that runs habitat-sim, and what it says when it fails."""

import os
import re
import signal
import tempfile
from pathlib import Path
from typing import Any

from onav.jobs.process import Died, Stalled, WatchedProcess
from onav.sim.habitat_worker import wire
from onav.sim.simulator import SimulatorCrash

_MOST_LINES_SHOWN = 4
_OWN_FAULTS = (-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGFPE, -signal.SIGTRAP)
"""A process brings these statuses on itself. SIGKILL is how the kernel frees memory."""
_MACHINE_FAULT = re.compile(
    r"MemoryError|bad_alloc|[Oo]ut[ _]?[Oo]f[ _]?[Mm]emory|Cannot allocate memory"
    r"|No space left|Input/output error|Too many open files|WindowlessContext|\bEGL|\bCUDA\b"
)
_IMPORTERS_COMPLAINT = re.compile(r"Trade::\w+::\w+\(\): (.+)")


class HabitatFailure(SimulatorCrash):
    """Habitat raised an error or ended.

    Attributes:
        cause: The reason, in one line.
        is_the_machines: True if it lacked memory, a disk or a GPU, or was ended from outside.
    """

    cause = ""
    is_the_machines = True


class HabitatProcess:
    """Runs habitat_worker/ under `interpreter`, and waits `timeout` seconds for each answer."""

    def __init__(self, interpreter: str, timeout: float, on_mesa: bool = False) -> None:
        self._timeout = timeout
        folder = Path(wire.__file__).parent
        variables = {"MAGNUM_LOG": "quiet", "HABITAT_SIM_LOG": "quiet", **os.environ}
        if on_mesa:  # Habitat takes EGL's first device, which on a GPU node is NVIDIA's.
            variables["__EGL_VENDOR_LIBRARY_FILENAMES"] = str(folder / "mesa.json")
        self._process = WatchedProcess(
            "Habitat",
            [interpreter, str(folder / "main.py")],
            variables,
            log=tempfile.TemporaryFile(),  # noqa: SIM115
            leads_group=False,  # So a worker that is killed takes its Habitat along.
        )

    def ask(self, **request: Any) -> dict[str, Any]:
        """Return Habitat's reply to a request, or raise SimulatorCrash."""
        try:
            with self._process.conversation(self._timeout) as stream:
                wire.send(stream, request)
                reply = wire.receive(stream)
        except Stalled as stall:
            raise SimulatorCrash(str(stall)) from None
        except Died as death:
            failure = self._failure(str(death))
            failure.is_the_machines |= self._process.status not in _OWN_FAULTS
            raise failure from None
        if "error" in reply:
            error = " ".join(reply["error"].split())
            raise self._failure(f"Habitat failed in {request['call']}: {error}")
        return reply

    def _failure(self, summary: str) -> HabitatFailure:
        """Return the error for `summary`, with what Habitat logged during the request."""
        summary = summary.rstrip(".")
        lines = self._process.last_output()
        output = "\n".join(lines)
        failure = HabitatFailure("\n  ".join([f"{summary}.", *lines[-_MOST_LINES_SHOWN:]]))
        complaint = _IMPORTERS_COMPLAINT.search(output)
        failure.cause = complaint[1] if complaint else summary
        failure.is_the_machines = bool(_MACHINE_FAULT.search(f"{summary}\n{output}"))
        return failure

    def close(self) -> None:
        self._process.close()
