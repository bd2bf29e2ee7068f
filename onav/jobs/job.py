"""A job's output folder: its settings, the units done so far, and the step that completes it."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from onav.jobs.pool import run_units
from onav.jobs.runtime import Runtime, gpu_of, open_simulator
from onav.jobs.units import Task, Unit, share_of
from onav.sim.interface import SimulatorCard
from onav.support.errors import OnavError, log
from onav.support.files import locked, remove_unfinished, write_bytes, write_json
from onav.support.fingerprints import list_differences
from onav.support.json_files import read_json
from onav.support.progress import Progress
from onav.support.settings import merge

T = TypeVar("T")


def identify_simulator(runtime: Runtime, task: Task) -> SimulatorCard:
    """Start the simulator once, so that a broken one is reported before any work."""
    with closing(open_simulator(runtime, task.protocol, (), gpu_of(0))) as simulator:
        card = simulator.card()
    if not card.tested:
        log.warning(
            f"habitat-sim {card.version} is untested with onav; 0.3.3 and 0.3.4 are tested."
        )
    if card.no_sliding_workaround:
        log.warning(
            "This habitat-sim pins the agent to walls when sliding is off, as 0.3.4 does. onav "
            "steps around that and records it, but use 0.3.3 for scores that you will publish."
        )
    return card


def _with_later_defaults(stored: dict[str, Any], like: dict[str, Any]) -> dict[str, Any]:
    """A setting that did not yet exist when a folder was made has its default there."""
    filled = dict(stored)
    for name, value in like.items():
        if isinstance(value, msgspec.Struct):
            with suppress(msgspec.ValidationError):
                whole = msgspec.to_builtins(msgspec.convert(stored.get(name), type(value)))
                filled[name] = merge(whole, stored[name])
    return filled


def claim_folder(out: Path, settings: dict[str, Any], last_file: str) -> None:
    """Mark `out` as made with `settings`, or refuse it if it was made otherwise."""
    with locked(out / ".lock"):
        if (out / "job.json").exists():
            stored = _with_later_defaults(read_json(out / "job.json", dict), settings)
            if changes := list_differences(stored, settings, "there", "now"):
                raise OnavError(
                    f"{out} was made with other settings. Choose another --out, or delete it."
                    + changes
                )
        elif (out / last_file).exists():
            raise OnavError(f"{out} already holds a {last_file}. Choose another --out.")
        else:
            write_json(out / "job.json", settings)


class Job:
    def __init__(self, out: Path, units: list[Unit], last_file: str) -> None:
        """`last_file` is the one whose presence means that the folder is complete."""
        self._out, self._units, self._last_file = out, units, last_file
        self._work = out / ".work"

    def _result_path(self, unit: Unit) -> Path:
        return self._work / f"{unit.name}.json"

    def results(self, shape: type[T]) -> Iterator[T]:
        for unit in self._units:
            yield msgspec.json.decode(self._result_path(unit).read_bytes(), type=shape)

    def run(self, label: str, task: Task, runtime: Runtime, complete: Callable[[], None]) -> bool:
        """Do this part's units. Returns whether the folder is now complete."""
        index, count = runtime.part
        busy = f"Another process is working on part {index}/{count} of {self._out}."
        with locked(self._out / ".locks" / f"{index}-of-{count}", busy):
            self._refuse_other_partitions(count)
            if (self._out / self._last_file).exists():
                log.info(f"{self._out} was already complete, so nothing is done again.")
            else:
                self._run_share(label, task, runtime)
            with locked(self._out / ".lock"):
                if not (self._out / self._last_file).exists():
                    left = sum(not self._result_path(unit).exists() for unit in self._units)
                    if left:
                        log.info(
                            f"Part {index}/{count} is done; the last part completes {self._out}."
                        )
                        return False
                    complete()
                    remove_unfinished(self._out)
                shutil.rmtree(self._work, ignore_errors=True)
        return True

    def _refuse_other_partitions(self, count: int) -> None:
        """Their shares overlap with this one."""
        for lock in (self._out / ".locks").glob("*-of-*"):
            if not lock.name.endswith(f"-of-{count}"):
                with locked(
                    lock, f"Part {lock.name} of {self._out} is still running. Wait for it."
                ):
                    pass

    def _run_share(self, label: str, task: Task, runtime: Runtime) -> None:
        share = share_of(self._units, runtime.part)
        waiting = [unit for unit in share if not self._result_path(unit).exists()]
        total, left = (sum(len(unit.positions) for unit in units) for units in (share, waiting))
        with Progress(label, total, total - left) as progress:

            def keep(unit: Unit, result: bytes) -> None:
                write_bytes(self._result_path(unit), result)
                progress.advance(len(unit.positions))

            run_units(task, waiting, runtime, keep)
