"""The end of a sweep: the table of the runs that finished, and the names of those that did not."""

import sys
from contextlib import suppress
from pathlib import Path

from onav.evaluation.report.comparison import read_evaluation
from onav.evaluation.report.report import report
from onav.formats import sweep as stored
from onav.formats.manifest import MANIFEST_FILE
from onav.formats.run import has_finished
from onav.support.errors import OnavError, log, log_to_stderr, print_error


def end_sweep(out: Path) -> str | None:
    """Write the tables and the page, and return the table as text if the sweep evaluates.

    Raises OnavError afterwards if any run of the grid has not finished.
    """
    record = stored.read_record(out)
    logs = {name: _log_of_failure(out, record, name) for name in record.grid}
    failures = {name: path for name, path in logs.items() if path}
    finished = [name for name in record.grid if name not in failures]
    table = None
    for name in stored.REPORTS:
        if record.evaluates and finished:
            table = report([stored.evaluation_in(out, each) for each in finished], out / name)
        else:
            (out / name).unlink(missing_ok=True)  # It is of an earlier grid.
    if table:
        log.info(f"Wrote {', '.join(stored.REPORTS)} in {out}, for {len(finished)} run(s).")
    if failures:
        message = f"{len(failures)} of the {len(logs)} run(s) failed. The same command tries again."
        for name, path in failures.items():
            message += f"\n  {name}: {_last_words(path)} See {path}"
        raise OnavError(message)
    return table


def _log_of_failure(out: Path, record: stored.SweepRecord, name: str) -> Path | None:
    """Return the log of a run's first job that has not finished, if there is one."""
    if not has_finished(stored.run_in(out, name)):
        for dataset in record.runs[name].encoded:
            if not (stored.dataset_in(out, dataset) / MANIFEST_FILE).exists():
                return stored.log_of(out, "encode", dataset)
        return stored.log_of(out, "train", name)
    if record.evaluates and not _is_scored(stored.evaluation_in(out, name)):
        return stored.log_of(out, "eval", name)
    return None


def _is_scored(evaluation: Path) -> bool:
    with suppress(OnavError):
        return not read_evaluation(evaluation).summary.crashed
    return False


def _last_words(path: Path) -> str:
    """Return the error of the latest try in a log, or else its last line."""
    if not path.exists():
        return "It never started."
    latest_try = f"\n{path.read_text(errors='replace')}".rpartition("\n$ onav ")[2]
    lines = [line for line in latest_try.splitlines()[1:] if line and not line.startswith("srun:")]
    errors = [line.removeprefix("error: ") for line in lines if line.startswith("error: ")]
    return (errors or lines or ["It logged nothing."])[-1].rstrip(".") + "."


def main(out: str) -> None:
    """End a sweep as its last job on Slurm, which fails if any run did."""
    log_to_stderr()
    try:
        print(end_sweep(Path(out)) or "Every run has finished.")
    except OnavError as error:
        print_error(str(error))
        sys.exit(1)
