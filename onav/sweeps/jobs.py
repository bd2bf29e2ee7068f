"""The jobs of a sweep, and the runs that they belong to."""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onav.formats.sweep import log_of
from onav.sweeps.options import Command, as_flags


@dataclass(frozen=True, eq=False)
class Job:
    """One command that is still to be run, or to be continued."""

    command: Command
    name: str
    """The name of its dataset or its run."""
    options: dict[str, Any]
    needs: tuple["Job", ...] = ()
    """These must succeed before it starts."""

    def __str__(self) -> str:
        return f"{self.command} {self.name}"

    @property
    def command_line(self) -> str:
        return shlex.join(["onav", self.command, *as_flags(self.options)])

    def log_in(self, sweep: Path) -> Path:
        return log_of(sweep, self.command, self.name)


@dataclass(frozen=True)
class Run:
    """One point of the grid, and what is left to do for it."""

    name: str
    identity: dict[str, Any]
    encoded: list[str]
    """The names of the datasets that the sweep encodes for it."""
    jobs: list[Job]
    """They come in the order in which they must run. Runs may share one that encodes."""

    @property
    def state(self) -> str:
        """Say what is left, as in "encode resnet18-1a2b3c4d, train, eval"."""
        left = [str(job) if job.command == "encode" else job.command for job in self.jobs]
        return ", ".join(left) or "done"


def jobs_of(runs: Iterable[Run]) -> list[Job]:
    """Return each job once, after those that it needs."""
    return list(dict.fromkeys(job for run in runs for job in run.jobs))
