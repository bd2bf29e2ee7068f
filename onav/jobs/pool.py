"""Handing units to workers, and getting past crashes."""

import threading
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace

from onav.jobs.runtime import Runtime, worker_count
from onav.jobs.units import Task, Unit
from onav.jobs.worker import LocalWorker, WatchedWorker
from onav.sim.interface import SimulatorCrash
from onav.support.errors import OnavError, log
from onav.task.scenes import SceneFiles

Worker = LocalWorker | WatchedWorker


def run_units(
    task: Task, units: list[Unit], runtime: Runtime, keep: Callable[[Unit, bytes], None]
) -> None:
    """Do every unit, calling `keep` with each result, one call at a time."""
    waiting, lock = list(units), threading.Lock()
    busy: dict[Worker, SceneFiles] = {}

    def next_unit(worker: Worker) -> Unit | None:
        """Loading a scene is slow: stay in the loaded one, or else take one that nobody has."""
        with lock:
            if not waiting:
                return None
            same = (i for i, unit in enumerate(waiting) if unit.scene == busy.get(worker))
            unclaimed = (i for i, unit in enumerate(waiting) if unit.scene not in busy.values())
            unit = waiting.pop(next(same, next(unclaimed, 0)))
            busy[worker] = unit.scene
            return unit

    def work(worker: Worker) -> None:
        with closing(worker):
            while unit := next_unit(worker):
                result = _persist(worker, unit)
                with lock:
                    keep(unit, result)

    count = min(worker_count(runtime), len(units))
    if count == 0:
        if units:
            work(LocalWorker(task, runtime, 0))
        return
    workers = [WatchedWorker(task, runtime, index) for index in range(count)]
    with ThreadPoolExecutor(count) as threads:
        try:
            running = [threads.submit(work, worker) for worker in workers]
            for finished in wait(running, return_when=FIRST_EXCEPTION).done:
                finished.result()
        finally:
            for worker in workers:
                worker.cancel()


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
