"""Running a sweep's jobs on this machine, a few at a time."""

import os
import signal
import sys
import time
import traceback
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from onav.jobs.children import Child
from onav.jobs.process import Died
from onav.sim.jobs.runtime import worker_count
from onav.support import signals
from onav.support.errors import OnavError, log, log_to_stderr, print_error
from onav.support.files import without_credentials
from onav.support.hardware import usable_cores, visible_gpus
from onav.sweeps.jobs import Job
from onav.sweeps.options import FUNCTIONS, Command, as_arguments

_MOST_USUAL_JOBS = 4
_POLL_SECONDS = 0.1


class _Started(NamedTuple):
    """A job that runs, with its process and the place that it takes."""

    job: Job
    child: Child
    place: int
    since: float


def places_for(jobs: Sequence[Job], at_once: int | None) -> list[dict[str, str]]:
    """Share out the cores and the GPUs. Return the variables of each job that may run at once."""
    ranks = max((job.options.get("devices", 1) for job in jobs), default=1)
    gpus = _names_of_gpus()
    if 0 < len(gpus) < ranks:
        raise OnavError(f"train.devices is {ranks}, and only {len(gpus)} GPU(s) are in sight.")
    if at_once is None:
        at_once = len(gpus) // ranks or min(usable_cores() // ranks, _MOST_USUAL_JOBS)
    trainings = sum(job.command == "train" for job in jobs)
    at_once = max(1, min(at_once, max(trainings, len(jobs) - trainings)))

    threads = max(1, usable_cores() // (at_once * ranks))
    places = []
    for place in range(at_once):
        variables = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", str(threads))}
        if gpus:
            own = [gpus[(place * ranks + rank) % len(gpus)] for rank in range(ranks)]
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(own)
        places.append(variables)
    return places


def _names_of_gpus() -> list[str]:
    """Return the GPUs in sight, as CUDA_VISIBLE_DEVICES names them."""
    count = visible_gpus()
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    if named is None:
        return [str(number) for number in range(count)]
    return named.split(",")[:count]


def run_here(jobs: Sequence[Job], out: Path, places: Sequence[Mapping[str, str]]) -> None:
    """Run every job whose needs succeed. Each has a process, which never outlives this one.

    On a signal the jobs save and stop, and this raises `Interrupted`.
    """
    cores = max(1, usable_cores() // len(places))
    waiting = list(jobs)
    succeeded: set[Job] = set()
    running: dict[Future[bool], _Started] = {}
    # On the way out the processes are killed, which frees the threads.
    with signals.noting_signals(), ThreadPoolExecutor(len(places)) as threads, ExitStack() as stack:
        while not signals.received:
            free = set(range(len(places))) - {each.place for each in running.values()}
            ready = [job for job in waiting if succeeded.issuperset(job.needs)]
            for place, job in zip(sorted(free), ready, strict=False):
                waiting.remove(job)
                child = stack.enter_context(closing(Child(f"`onav {job.command}`", places[place])))
                log.info(f"[{len(jobs) - len(waiting)}/{len(jobs)}] {job}: see {job.log_in(out)}")
                call = threads.submit(_call, child, job, job.log_in(out), cores)
                running[call] = _Started(job, child, place, time.monotonic())
            if not running:
                return

            for call in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
                job, child, _, since = running.pop(call)
                child.close()
                elapsed = timedelta(seconds=round(time.monotonic() - since))
                if call.result():
                    succeeded.add(job)
                    log.info(f"{job}: done in {elapsed}")
                else:
                    log.warning(f"{job}: failed after {elapsed}. The other runs go on.")
        _stop(running)


def _stop(running: Mapping[Future[bool], _Started]) -> None:
    """Let the jobs save, and leave as a command does on the signal that came."""
    number = next(each for each in signals.STOP_SIGNALS if each in signals.received)
    log.info(f"Stopping on {number.name}. The same command continues.")
    for started in running.values():
        started.child.send_signal(signal.SIGTERM)
    wait(running)
    if number == signal.SIGUSR1:
        signals.requeue()
    raise signals.Interrupted(128 + number)


def _call(child: Child, job: Job, path: Path, cores: int) -> bool:
    """Run a job in its process, and return True if it succeeded."""
    _add_to_log(path, f"$ {job.command_line}")
    try:
        return child.call(partial(_run_command, job.command, job.options, path, cores))
    except Died as death:
        _add_to_log(path, f"error: {death}")
        return False


def _add_to_log(path: Path, line: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as stream:
        print(line, file=stream)


def _run_command(command: Command, options: Mapping[str, Any], path: Path, cores: int) -> bool:
    """Run a command as all that this process does, with its output and its error in a log."""
    with path.open("a") as stream:
        os.dup2(stream.fileno(), 1)
        os.dup2(stream.fileno(), 2)
    log_to_stderr()
    try:
        arguments = as_arguments(command, options)
        runtime = arguments.get("runtime")
        if runtime and runtime.workers is None:
            arguments["runtime"] = replace(runtime, workers=min(worker_count(runtime), cores))
        FUNCTIONS[command](**arguments)
    except (OnavError, OSError) as error:
        print_error(without_credentials(str(error)))
    except signals.Interrupted:
        print_error("It was stopped by a signal.")
    except Exception:  # The user's own code may raise anything.
        traceback.print_exc(file=sys.stderr)
    else:
        return True
    return False
