"""A sweep's folder, and its record of which run has which name."""

from pathlib import Path
from typing import Any

import msgspec

from onav.support.files import inside, write_json
from onav.support.json_files import read_versioned

FORMAT = "onav-sweep"
VERSION = 1
RECORD_FILE = "sweep.json"
REPORTS = ("table.md", "table.tex", "report.html")


class RecordedRun(msgspec.Struct, frozen=True):
    """A run that is, or once was, in the grid."""

    identity: dict[str, Any]
    """All that decides its weights and is no default."""
    encoded: list[str]
    """The names of the datasets that the sweep encodes for it."""


class SweepRecord(msgspec.Struct, kw_only=True):
    """The content of sweep.json."""

    format: str = FORMAT
    version: int = VERSION
    runs: dict[str, RecordedRun] = {}
    """None is ever taken out, since a run's place here is its index in Slurm's arrays."""
    grid: list[str] = []
    """The names of the runs that the file asked for most recently."""
    evaluates: bool = False
    submitted: dict[str, str] = {}
    """Slurm's most recent id of each job, by a name such as `train seed=0`."""

    def save(self, sweep: Path) -> None:
        write_json(sweep / RECORD_FILE, self)


def read_record(sweep: Path) -> SweepRecord:
    """Return a sweep's record, which is empty until it has begun."""
    path = sweep / RECORD_FILE
    if not path.exists():
        return SweepRecord()
    record = read_versioned(path, SweepRecord, FORMAT, VERSION)
    for name in record.runs:
        inside(sweep, name, path)
    return record


def dataset_in(sweep: Path, name: str) -> Path:
    return sweep / "data" / name


def run_in(sweep: Path, name: str) -> Path:
    return sweep / "runs" / name


def evaluation_in(sweep: Path, name: str) -> Path:
    return sweep / "evaluations" / name


def log_of(sweep: Path, command: str, name: str) -> Path:
    return sweep / "logs" / f"{name}.{command}.log"
