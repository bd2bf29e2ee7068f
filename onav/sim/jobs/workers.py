"""Workers, each with a simulator, and handing units to them past any crashes."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from multiprocessing.connection import Connection
from typing import Any

import msgspec

from onav.jobs.children import ONE_THREAD, Child, portable
from onav.sim.jobs.runtime import Runtime, devices_of, open_simulator, worker_count
from onav.sim.jobs.units import Job, Piece, SimulatorJob, Unit
from onav.sim.scene_files import SceneFiles
from onav.sim.simulator import Simulator, SimulatorCrash
from onav.support.errors import OnavError, is_out_of_memory, log
from onav.support.imports import importing_libraries
from onav.support.progress import START_ALLOWANCE, waiting_for
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.task import task_of

_UNITS_PER_PROCESS = 500  # Bounds what a leaky library or agent can pile up.

_report_alive: Callable[[], None] | None = None


def still_working() -> None:
    """Jobs call this at every step, so that a slow unit is not taken for a hung one."""
    if _report_alive is not None:
        _report_alive()


class LocalWorker:
    is_cancelled = False

    def __init__(self, job: Job[Any], runtime: Runtime, index: int) -> None:
        self._job, self._runtime, self._devices = job, runtime, devices_of(runtime, index)
        self._simulator: Simulator | None = None
        self._scene: SceneFiles | None = None
        task = task_of(job.protocol) if isinstance(job, SimulatorJob) else None
        self._open_file = lru_cache(maxsize=1)(partial(EpisodeFile, task=task))
        job.prepare(self._devices)

    def run(self, unit: Piece) -> bytes:
        job = self._job
        if not (isinstance(job, SimulatorJob) and isinstance(unit, Unit)):
            return msgspec.json.encode(job.do(unit))
        try:
            if self._simulator is None:
                self._simulator = open_simulator(
                    self._runtime, job.protocol, job.sensors, self._devices.render
                )
            if unit.scene != self._scene:
                still_working()
                self._simulator.load(unit.scene)
                self._scene = unit.scene
            return msgspec.json.encode(job.run(self._simulator, unit, self._open_file(unit.file)))
        except SimulatorCrash:
            self.close()
            raise

    def close(self) -> None:
        if self._simulator is not None:
            self._simulator.close()
        self._simulator = self._scene = None


class WatchedWorker:
    """A LocalWorker in a child process, which is replaced if it dies or falls silent."""

    def __init__(self, job: Job[Any], runtime: Runtime, index: int) -> None:
        self._arguments = (job, runtime, index)
        self._name, self._timeout = f"Worker {index}", runtime.timeout
        self._child: Child | None = None
        self._units_done = 0
        self.is_cancelled = False
        self._lock = threading.Lock()

    def run(self, unit: Piece) -> bytes:
        try:
            child = self._running_child()
            child.connection.send(unit)
            reply = None
            while reply is None:
                if not _answers_within(child, self._timeout):
                    self.close()
                    raise SimulatorCrash(
                        f"{self._name} made no progress for {self._timeout:g} s (--timeout)."
                    )
                reply = child.connection.recv()
        except (EOFError, ConnectionError):
            raise SimulatorCrash(f"{self._name} ended with status {self.close()}.") from None
        if isinstance(reply, Exception):
            raise reply
        self._units_done += 1
        if self._units_done % _UNITS_PER_PROCESS == 0:
            self.close()
        return bytes(reply)

    def _running_child(self) -> Child:
        with self._lock:
            if self.is_cancelled:
                raise InterruptedError
            if self._child is not None:
                return self._child
            child = self._child = Child(_serve, ONE_THREAD)
        child.connection.send(self._arguments)
        with waiting_for(f"{self._name.lower()} to import its libraries and load its models"):
            if not _answers_within(child, limit := self._timeout + START_ALLOWANCE):
                self.close()
                raise OnavError(
                    f"{self._name} did not start in {limit:g} s. If it only needs longer to load "
                    "its models, raise --timeout. The same command will continue."
                )
        if (error := child.connection.recv()) is not None:
            raise error
        return child

    def cancel(self) -> None:
        """From another thread: make `run` fail now and from now on."""
        with self._lock:
            self.is_cancelled = True
            if self._child is not None:
                self._child.kill()

    def close(self) -> int | None:
        with self._lock:
            child, self._child = self._child, None
        return None if child is None else child.close()


def _answers_within(child: Child, seconds: float) -> bool:
    return child.connection.poll(seconds if math.isfinite(seconds) else None)


def _serve(connection: Connection) -> None:
    global _report_alive
    with importing_libraries():
        job, runtime, index = connection.recv()
    sending, last_sent = threading.Lock(), time.monotonic()

    def report_alive() -> None:
        nonlocal last_sent
        with sending:
            if time.monotonic() - last_sent > min(1.0, runtime.timeout / 4):
                last_sent = time.monotonic()
                connection.send(None)

    with suppress(EOFError, ConnectionError):
        try:
            worker = LocalWorker(job, runtime, index)
        except Exception as error:
            connection.send(_explained(error))
            return
        connection.send(None)
        _report_alive = report_alive
        while True:
            unit = connection.recv()
            reply: bytes | Exception
            try:
                reply = worker.run(unit)
            except Exception as error:
                reply = _explained(error)
            connection.send(reply)


def _explained(error: Exception) -> Exception:
    if is_out_of_memory(error):
        return OnavError("A worker ran out of memory. Lower --workers and run this again.")
    return portable(error)


Worker = LocalWorker | WatchedWorker


def run_units(
    job: Job[Any], units: Sequence[Piece], runtime: Runtime, keep: Callable[[Piece, bytes], None]
) -> None:
    """Do every unit, calling `keep` with each result, one call at a time."""
    waiting, lock = list(units), threading.Lock()
    busy: dict[Worker, SceneFiles | None] = {}

    def next_unit(worker: Worker) -> Piece | None:
        """Loading a scene is slow: stay in the loaded one, or else take one that nobody has."""
        with lock:
            if not waiting:
                return None
            scenes = [unit.scene if isinstance(unit, Unit) else None for unit in waiting]
            same = (i for i, scene in enumerate(scenes) if scene == busy.get(worker))
            unclaimed = (i for i, scene in enumerate(scenes) if scene not in busy.values())
            chosen = next(same, next(unclaimed, 0))
            busy[worker] = scenes[chosen]
            return waiting.pop(chosen)

    def work(worker: Worker) -> None:
        with closing(worker):
            while unit := next_unit(worker):
                result = _persist(worker, unit) if isinstance(unit, Unit) else _twice(worker, unit)
                with lock:
                    keep(unit, result)

    count = min(worker_count(runtime), len(units))
    if count == 0:
        if units:
            work(LocalWorker(job, runtime, 0))
        return
    workers = [WatchedWorker(job, runtime, index) for index in range(count)]
    with ThreadPoolExecutor(count) as threads:
        try:
            running = [threads.submit(work, worker) for worker in workers]
            for finished in wait(running, return_when=FIRST_EXCEPTION).done:
                finished.result()
        finally:
            for worker in workers:
                worker.cancel()


def _twice(worker: Worker, piece: Piece) -> bytes:
    """With no simulator to blame, a worker that dies or hangs gets one more try."""
    try:
        return worker.run(piece)
    except SimulatorCrash as crash:
        if not worker.is_cancelled:
            log.warning(f"Restarted a worker at {piece.file}. {crash}")
    try:
        return worker.run(piece)
    except SimulatorCrash as crash:
        raise OnavError(
            f"Workers keep failing at {piece.file}. {crash} If memory ran out, lower --workers. "
            "Finished work is kept: the same command will continue."
        ) from None


def _persist(worker: Worker, unit: Unit) -> bytes:
    """Try a unit twice. If that fails, find the episodes to blame and do the others."""

    def attempt(variant: Unit) -> bytes | SimulatorCrash:
        try:
            return worker.run(variant)
        except SimulatorCrash as crash:
            if not worker.is_cancelled:
                log.warning(f"Restarted the simulator in {unit.scene_id}. {crash}")
            return crash

    def works_alone(position: int) -> bool:
        return isinstance(attempt(replace(unit, positions=(position,))), bytes)

    for _ in range(2):
        if isinstance(outcome := attempt(unit), bytes):
            return outcome
    if isinstance(attempt(replace(unit, positions=())), bytes):
        sound = tuple(p for p in unit.positions if works_alone(p) or works_alone(p))
        crashed = tuple(p for p in unit.positions if p not in sound)
        if sound or len(crashed) == 1:
            outcome = attempt(replace(unit, positions=sound, crashed=crashed))
    if isinstance(outcome, bytes):
        return outcome
    raise OnavError(
        f"The simulator keeps failing in {unit.scene.file}. {outcome}\n  Check that file and run "
        "`onav doctor`. Finished work is kept: the same command will continue."
    )
