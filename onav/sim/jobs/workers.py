"""Workers that each have a simulator, and what is tried when a unit crashes one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from onav.jobs.children import still_working
from onav.jobs.pool import Worker, run_tasks
from onav.jobs.process import ProcessFailure
from onav.sim.jobs.runtime import Runtime, devices_of, open_simulator, worker_count
from onav.sim.jobs.units import Divisible, Job, P, Piece, SimulatorJob, Unit
from onav.sim.scene_files import SceneFiles
from onav.sim.simulator import Simulator, SimulatorCrash
from onav.support.errors import OnavError, is_out_of_memory, log
from onav.support.hardware import keeping_freed_memory
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.task import task_of

_UNITS_PER_PROCESS = 500
"""This bounds what a leaky library or agent can pile up."""
_CRASHES = (SimulatorCrash, ProcessFailure)
_WORK_IS_KEPT = "Finished work is kept: the same command will continue."


def run_units(
    job: Job[Any], units: Sequence[P], runtime: Runtime, keep: Callable[[P, bytes], None]
) -> None:
    """Do every unit, and call `keep` with each and its result as JSON."""
    results = run_tasks(
        units,
        partial(_JobWorker, job, runtime),
        worker_count(runtime),
        runtime.timeout,
        attempt=_attempt,
        group_of=lambda piece: piece.scene if isinstance(piece, Unit) else None,
        tasks_per_process=_UNITS_PER_PROCESS,
    )
    with closing(results):
        for unit, result in results:
            keep(unit, result)


class _JobWorker:
    """A worker for a job's pieces. It keeps the simulator, its scene and the episode file open."""

    def __init__(self, job: Job[Any], runtime: Runtime, number: int) -> None:
        self._job = job
        self._runtime = runtime
        self._devices = devices_of(runtime, number)
        self._simulator: Simulator | None = None
        self._scene: SceneFiles | None = None
        if isinstance(job, SimulatorJob):
            self._open_file = lru_cache(maxsize=1)(partial(EpisodeFile, task=task_of(job.protocol)))
        with self._explaining_errors():
            job.prepare(self._devices)

    def run(self, task: Piece) -> bytes:
        with self._explaining_errors(), keeping_freed_memory():
            if isinstance(self._job, SimulatorJob) and isinstance(task, Unit):
                return msgspec.json.encode(self._play(self._job, task))
            return msgspec.json.encode(self._job.do(task))

    def _play(self, job: SimulatorJob, unit: Unit) -> Any:
        try:
            if self._simulator is None:
                gpu = self._devices.render
                self._simulator = open_simulator(self._runtime, job.protocol, job.sensors, gpu)
            if unit.scene != self._scene:
                still_working()
                self._simulator.load(unit.scene)
                self._scene = unit.scene
            return job.run(self._simulator, unit, self._open_file(unit.file))
        except SimulatorCrash:
            self.close()
            raise

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error) and self._runtime.workers != 0:
                message = "A worker ran out of memory. Lower --workers and run this again."
                raise OnavError(message) from None
            raise

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()
        self._simulator = None
        self._scene = None


def _attempt(worker: Worker, piece: Piece) -> bytes:
    if isinstance(piece, Unit):
        outcome = _past_crashes(worker, piece, f"the simulator in {piece.scene_id}")
        if isinstance(outcome, bytes):
            return outcome
        raise OnavError(
            f"The simulator keeps failing in {piece.scene.file}. {outcome}\n  Check that file and "
            f"run `onav doctor`. {_WORK_IS_KEPT}"
        )
    if isinstance(piece, Divisible):
        outcome = _past_crashes(worker, piece, f"a worker at {piece.file}")
        if isinstance(outcome, bytes):
            return outcome
        raise _lasting_failure(piece, outcome)
    return _try_twice(worker, piece)


def _try_twice(worker: Worker, piece: Piece) -> bytes:
    """Give a piece that has no episodes to blame one more try, if its worker dies or hangs."""
    try:
        return worker.run(piece)
    except _CRASHES as crash:
        log.warning(f"Restarted a worker at {piece.file}. {crash}")
    try:
        return worker.run(piece)
    except _CRASHES as crash:
        raise _lasting_failure(piece, crash) from None


def _lasting_failure(piece: Piece, crash: OnavError) -> OnavError:
    return OnavError(
        f"Workers keep failing at {piece.file}. {crash} If memory ran out, lower --workers. "
        f"{_WORK_IS_KEPT}"
    )


def _past_crashes(worker: Worker, unit: Divisible, what_restarts: str) -> bytes | OnavError:
    """Try a unit twice. If that fails, find the episodes to blame and do the others."""

    def play(variant: Divisible, tries: int) -> bytes | OnavError:
        for _ in range(tries):
            try:
                return worker.run(variant)
            except _CRASHES as crash:
                log.warning(f"Restarted {what_restarts}. {crash}")
                last_crash = crash
        return last_crash

    def works(positions: tuple[int, ...], tries: int) -> bool:
        return isinstance(play(replace(unit, positions=positions), tries), bytes)

    outcome = play(unit, tries=2)
    # If the scene crashes with no episode in it, or every episode does, the scene is to blame.
    if not isinstance(outcome, bytes) and works((), tries=1):
        sound = tuple(position for position in unit.positions if works((position,), tries=2))
        crashed = tuple(position for position in unit.positions if position not in sound)
        if sound or len(crashed) == 1:
            outcome = play(replace(unit, positions=sound, crashed=crashed), tries=1)
    return outcome
