"""Submitting a sweep's jobs to Slurm, as arrays that wait for one another."""

import os
import shlex
import shutil
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from onav.formats.sweep import SweepRecord, log_of
from onav.jobs.outputs import WORK_FOLDER
from onav.jobs.process import python_command
from onav.support.errors import OnavError, log
from onav.support.settings import shipped_folder
from onav.sweeps.file import SlurmFlags
from onav.sweeps.jobs import Job
from onav.sweeps.options import as_flags

_SCRIPTS = {"encode": "encode.sbatch", "train": "train_one_gpu.sbatch", "eval": "eval.sbatch"}
_TABLE = "table"
_LIVE_STATES = "PENDING,CONFIGURING,RUNNING,SUSPENDED"


def _ask_slurm(*command: str, script: str | None = None) -> str:
    """Run one of Slurm's commands, so that its jobs find this onav and nothing of another job."""
    variables = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("SLURM_") or name.startswith("SLURM_CONF")
    }
    variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    if shutil.which(command[0]) is None:
        raise OnavError(
            f"--slurm needs {command[0]}, which is not on PATH. Run it on a login node."
        )
    done = subprocess.run(command, input=script, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise OnavError(
            f"{command[0]} failed: {' '.join(done.stderr.split())} Its flags come from `slurm` in "
            "the sweep's file. The same command submits what is left."
        )
    return done.stdout.strip()


def queued_jobs(record: SweepRecord) -> dict[str, str]:
    """Return the ids of the sweep's jobs that wait or run, by their names."""
    listing = ("--me", "--array", "--noheader", f"--states={_LIVE_STATES}", "--format=%i")
    tasks = _ask_slurm("squeue", *listing).split()
    live = {*tasks, *map(_array_of, tasks)}
    return {name: job for name, job in record.submitted.items() if job in live}


def _array_of(task: str) -> str:
    return task.partition("_")[0]


class Submission:
    """Submits the jobs that are not in the queue already, and one that writes the table.

    Each dataset is encoded by an array of parts. A run has one index in every other array, so that
    its evaluation can wait for its own training and no other.
    """

    def __init__(
        self, out: Path, record: SweepRecord, flags: SlurmFlags, at_once: int | None
    ) -> None:
        self._out = out
        self._record = record
        self._flags = flags
        self._throttle = f"%{at_once}" if at_once else ""
        self._indices = {name: index for index, name in enumerate(record.runs)}
        self._ids = queued_jobs(record)
        self._submitted: set[Job] = set()

    def submit(self, jobs: Sequence[Job]) -> None:
        for job in self._unqueued(jobs, "encode"):
            self._submit_encoding(job)
        for command in ("train", "eval"):
            arrays = defaultdict(list)
            for job in self._unqueued(jobs, command):
                arrays[self._dependency_of(job)].append(job)
            for dependency, members in arrays.items():
                self._submit_array(members, dependency)
        if self._submitted or _TABLE not in self._ids:
            self._submit_table(jobs)

    def _unqueued(self, jobs: Sequence[Job], command: str) -> list[Job]:
        """Return the jobs to submit. One that waits for a job that failed will never start."""
        return [
            job
            for job in jobs
            if job.command == command
            and (str(job) not in self._ids or not self._submitted.isdisjoint(job.needs))
        ]

    def _dependency_of(self, job: Job) -> str:
        if not job.needs:
            return ""
        kind = "aftercorr" if job.command == "eval" else "afterok"
        return ":".join([kind, *(_array_of(self._ids[str(each)]) for each in job.needs)])

    def _submit_encoding(self, job: Job) -> None:
        script = _script("encode", [_arguments_of(job)])
        array = self._sbatch("encode", script, _as_pattern(job.log_in(self._out)), [])
        self._note({job: array})

    def _submit_array(self, jobs: Sequence[Job], dependency: str) -> None:
        command = jobs[0].command
        indices = {job: self._indices[job.name] for job in jobs}
        cases = [f"{index}) {_arguments_of(job)} ;;" for job, index in indices.items()]
        script = _script(command, ["case $SLURM_ARRAY_TASK_ID in", *cases, "esac"])

        # Slurm names a task's log by its index, so that name leads to the run's own log.
        links = self._out / WORK_FOLDER / "logs"
        links.mkdir(parents=True, exist_ok=True)
        for job, index in indices.items():
            link = links / f"{command}-{index}"
            link.unlink(missing_ok=True)
            link.symlink_to(os.path.relpath(job.log_in(self._out), links))

        flags = [f"--array={','.join(map(str, indices.values()))}{self._throttle}"]
        if dependency:
            flags += [f"--dependency={dependency}", "--kill-on-invalid-dep=yes"]
        array = self._sbatch(command, script, f"{_as_pattern(links)}/{command}-%a", flags)
        self._note({job: f"{array}_{index}" for job, index in indices.items()})

    def _submit_table(self, jobs: Sequence[Job]) -> None:
        """Submit the job that ends the sweep, in place of any that waits for fewer jobs."""
        if _TABLE in self._ids:
            _ask_slurm("scancel", self._ids[_TABLE])
        arrays = sorted({_array_of(self._ids[str(job)]) for job in jobs})
        program = python_command("from onav.sweeps.ending import main; main(sys.argv[1])")
        script = f"#!/bin/bash\nexec {shlex.join([*program, str(self._out)])}\n"
        path = log_of(self._out, _TABLE, "sweep")
        flags = [f"--dependency={':'.join(['afterany', *arrays])}"]
        self._record.submitted[_TABLE] = self._sbatch(_TABLE, script, _as_pattern(path), flags)
        self._record.save(self._out)
        log.info(f"Job {self._record.submitted[_TABLE]} ends the sweep, and logs to {path}.")

    def _sbatch(self, kind: str, script: str, output: str, flags: Sequence[str]) -> str:
        """Submit a script and return its id. The user's flags come between defaults and needs."""
        defaults = [f"--job-name=onav-{kind}"]
        if kind == _TABLE:
            defaults.append("--gres=none")
        needed = ["--parsable", f"--output={output}", "--open-mode=append", *flags]
        (self._out / "logs").mkdir(exist_ok=True)
        answer = _ask_slurm("sbatch", *defaults, *self._flags.of(kind), *needed, script=script)
        return answer.partition(";")[0]

    def _note(self, ids: Mapping[Job, str]) -> None:
        named = {str(job): each for job, each in ids.items()}
        self._submitted.update(ids)
        self._ids |= named
        self._record.submitted |= named
        self._record.save(self._out)
        first = next(iter(ids))
        log.info(
            f"Job {_array_of(ids[first])}: {first.command} {', '.join(each.name for each in ids)}"
        )


def _arguments_of(job: Job) -> str:
    """Return the line of bash that logs a job's command, and makes its options the script's."""
    flags = as_flags(job.options)
    if job.command == "eval":
        flags.append("--part=0/1")  # The script takes the tasks of an array for parts of one job.
    return f"printf '$ %s\\n' {shlex.quote(job.command_line)}; set -- {shlex.join(flags)}"


def _script(command: str, lines: Sequence[str]) -> str:
    """Return a shipped script, with `lines` after its directives for sbatch."""
    text = (shipped_folder("slurm") / _SCRIPTS[command]).read_text()
    directives, _, body = text.partition("\n\n")
    return "\n".join([directives, *lines, body])


def _as_pattern(path: Path) -> str:
    return str(path.absolute()).replace("%", "%%")
