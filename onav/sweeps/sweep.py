"""`onav sweep`."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from onav.evaluation.report.report import AS_WRITTEN
from onav.formats.sweep import REPORTS, RecordedRun, SweepRecord, read_record
from onav.jobs.outputs import Output, require_own_file
from onav.support import limits
from onav.support.errors import OnavError
from onav.support.files import locked
from onav.support.process_state import public_function
from onav.support.trust import honours_trust_code
from onav.sweeps.ending import end_sweep
from onav.sweeps.file import SweepFile, read_sweep
from onav.sweeps.jobs import Run, jobs_of
from onav.sweeps.local import places_for, run_here
from onav.sweeps.planning import Planner
from onav.sweeps.slurm import Submission, queued_jobs


@public_function
@honours_trust_code
def sweep(
    file: str | Path,
    out: str | Path,
    *,
    jobs: int | None = None,
    slurm: bool = False,
    dry_run: bool = False,
    trust_code: bool = False,
) -> dict[str, Any]:
    """Train and evaluate every combination of a grid of settings, and write one table.

    Returns a dictionary. Its `runs` says what is left to do for each run, and its `table` is the
    table as text, or None until there is one. If a run fails, the others are finished and the
    table is written before this raises. On a signal the jobs save, and this raises SystemExit.

    Args:
        file: The sweep's YAML file, with `config`, `data`, `grid` and any `eval`.
        out: The folder to write. The same call continues in it, and adds any new runs.
        jobs: The number of jobs that run at once. By default there is one for each GPU, or for
            each core up to 4. With `slurm` it limits each array, which by default has no limit.
        slurm: Submit the jobs to Slurm, and return without waiting for them.
        dry_run: Check every run and list what is left to do, but start and write nothing.
        trust_code: Let code that came with a folder, or that the Hub holds, run.
    """
    if jobs is not None and jobs < 1:
        raise OnavError(f"--jobs must be at least 1, not {jobs}.")
    limits.WORKERS.check(jobs or 1, "--jobs")
    asked = read_sweep(file)
    output = Output(out, "sweep", [asked.path])
    folder = output.folder
    for name in REPORTS:
        require_own_file(folder / name, AS_WRITTEN[Path(name).suffix])

    record = read_record(folder)
    queued = queued_jobs(record) if slurm else {}
    runs = _plan(asked, folder, record, queued)
    left = jobs_of(runs)
    places = [] if slurm else places_for(left, jobs)
    if dry_run:
        return {"runs": {run.name: run.state for run in runs}, "table": None}

    with locked(folder / ".lock", f"Another `onav sweep` is working in {folder}."):
        if read_record(folder) != record:
            raise OnavError(f"Another `onav sweep` has changed {folder}. Run this again.")
        output.claim({}, {})  # Each job's own folder holds its settings.
        _record_grid(record, runs, asked).save(folder)
        if slurm and left:
            Submission(folder, record, asked.slurm, jobs).submit(left)
            return {"runs": {run.name: run.state for run in runs}, "table": None}
        if left:
            run_here(left, folder, places)
        table = end_sweep(folder)
    return {"runs": {run.name: "done" for run in runs}, "table": table}


def _plan(asked: SweepFile, out: Path, record: SweepRecord, queued: Collection[str]) -> list[Run]:
    training = [name for name in record.runs if f"train {name}" in queued]
    with tempfile.TemporaryDirectory() as scratch:
        runs = Planner(asked, out, record, training, Path(scratch)).runs()
    limits.SWEEP.check(len({*record.runs, *(run.name for run in runs)}), f"With this grid, {out}")
    return runs


def _record_grid(record: SweepRecord, runs: Sequence[Run], asked: SweepFile) -> SweepRecord:
    record.runs |= {run.name: RecordedRun(run.identity, run.encoded) for run in runs}
    record.grid = [run.name for run in runs]
    record.evaluates = asked.eval is not None
    return record
