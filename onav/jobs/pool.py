"""A pool that hands tasks to workers in child processes, and replaces those that die or stall."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Hashable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from onav.jobs.children import ONE_THREAD, Child
from onav.jobs.process import ProcessFailure, Stalled
from onav.support.errors import OnavError
from onav.support.progress import START_ALLOWANCE, waiting_for

T = TypeVar("T")


class Worker(Protocol):
    """An object that does one task at a time, and keeps what it has loaded between them."""

    def run(self, task: Any) -> Any: ...

    def close(self) -> None: ...


def _run_once(worker: Worker, task: Any) -> Any:
    return worker.run(task)


def run_tasks(
    tasks: Sequence[T],
    make_worker: Callable[[int], Worker],
    processes: int,
    timeout: float,
    *,
    attempt: Callable[[Worker, T], Any] = _run_once,
    group_of: Callable[[T], Hashable] = lambda task: None,
    tasks_per_process: int | None = None,
) -> Generator[tuple[T, Any], None, None]:
    """Yield each task with its result as it ends. An error, or closing this, ends every worker.

    Args:
        tasks: The tasks, which must pickle.
        make_worker: Makes the worker with a given number, in that worker's process.
        processes: The most child processes to start. With 0, one worker runs here, unwatched.
        timeout: The seconds for which a worker may be silent. Starting gets a minute more.
        attempt: Gets a task's result from a worker. When `run` raises ProcessFailure, this may
            call it again, which starts a new process.
        group_of: Names what a task has to load. Workers stay with one group while it lasts.
        tasks_per_process: A process is replaced after this many tasks.
    """
    backlog = _Backlog(tasks, group_of)
    if processes == 0 and tasks:
        with closing(make_worker(0)) as here:
            while backlog:
                task = backlog.take_for(here)
                yield task, attempt(here, task)
    elif tasks:
        workers = [
            _WatchedWorker(number, make_worker, timeout, tasks_per_process)
            for number in range(min(processes, len(tasks)))
        ]
        yield from _share_out(backlog, workers, attempt)


class _Backlog(Generic[T]):
    """The tasks that no worker has taken yet, by group."""

    def __init__(self, tasks: Sequence[T], group_of: Callable[[T], Hashable]) -> None:
        self._waiting: dict[Hashable, deque[T]] = {}
        self._loaded: dict[Worker, Hashable] = {}
        for task in tasks:
            self._waiting.setdefault(group_of(task), deque()).append(task)

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def take_for(self, worker: Worker) -> T:
        """Take a task of the worker's group, or else of a group that nobody has, or else any."""
        group = self._loaded.get(worker)
        if group not in self._waiting:
            unclaimed = (each for each in self._waiting if each not in self._loaded.values())
            group = next(unclaimed, next(iter(self._waiting)))
        self._loaded[worker] = group
        task = self._waiting[group].popleft()
        if not self._waiting[group]:
            del self._waiting[group]
        return task


def _share_out(
    backlog: _Backlog[T], workers: Sequence["_WatchedWorker"], attempt: Callable[[Worker, T], Any]
) -> Iterator[tuple[T, Any]]:
    """Keep every worker busy. A thread waits for each."""
    running: dict[Future[Any], tuple[Worker, T]] = {}

    def employ(worker: Worker) -> None:
        if backlog:
            task = backlog.take_for(worker)
            running[threads.submit(attempt, worker, task)] = (worker, task)
        else:
            worker.close()

    # On the way out the processes are killed, which frees the threads, and are closed last.
    with ExitStack() as stack:
        for worker in workers:
            stack.callback(worker.close)
        threads = stack.enter_context(ThreadPoolExecutor(len(workers)))
        for worker in workers:
            stack.callback(worker.cancel)
            employ(worker)
        while running:
            done = wait(running, return_when=FIRST_COMPLETED).done
            # Finished work is handed over before a failure is raised.
            for future in sorted(done, key=lambda each: each.exception() is not None):
                freed, task = running.pop(future)
                yield task, future.result()
                employ(freed)


class _WatchedWorker:
    """A stand-in for a worker in a child process. It starts one whenever there is none."""

    def __init__(
        self,
        number: int,
        make_worker: Callable[[int], Worker],
        timeout: float,
        tasks_per_process: int | None,
    ) -> None:
        self._name = f"Worker {number}"
        self._set_up = partial(_set_up_worker, make_worker, number)
        self._timeout = timeout
        self._tasks_per_process = tasks_per_process
        self._tasks_done = 0
        self._child: Child | None = None
        self._is_cancelled = False
        self._lock = threading.Lock()

    def run(self, task: Any) -> Any:
        try:
            child = self._child or self._start()
            result = child.call(partial(_run_task, task), self._timeout)
        except ProcessFailure:
            self.close()
            raise
        finally:
            if self._is_cancelled:  # What the kill brought about is no failure to report.
                raise CancelledError
        self._tasks_done += 1
        if self._tasks_done == self._tasks_per_process:
            self.close()
        return result

    def _start(self) -> Child:
        with self._lock:
            if self._is_cancelled:
                raise CancelledError
            child = Child(self._name, ONE_THREAD)
            self._child = child
        self._tasks_done = 0
        limit = self._timeout + START_ALLOWANCE
        try:
            with waiting_for(f"{self._name.lower()} to import its libraries and load its models"):
                child.call(self._set_up, limit)
        except Stalled:
            raise OnavError(
                f"{self._name} did not start in {limit:g} s. If it only needs longer to load "
                "its models, raise --timeout. The same command will continue."
            ) from None
        except Exception:
            self.close()
            raise
        return child

    def cancel(self) -> None:
        """Make `run` fail now and from now on. It is called from another thread."""
        with self._lock:
            self._is_cancelled = True
            if self._child is not None:
                self._child.kill()

    def close(self) -> None:
        with self._lock:
            if self._child is not None:
                self._child.close()
            self._child = None


_worker: Worker
"""In a child, this is the worker that lives there."""


def _set_up_worker(make_worker: Callable[[int], Worker], number: int) -> None:
    global _worker
    _worker = make_worker(number)


def _run_task(task: Any) -> Any:
    return _worker.run(task)


def call_in_children(
    calls: Sequence[Callable[[], None]], count: int, timeout: float
) -> Iterator[int]:
    """Make `calls` in `count` children, or here if that is under 2. Yield each index as it ends."""
    processes = count if count > 1 else 0
    # A child's first call may import and compile, and so gets the allowance of a start.
    patience = timeout + START_ALLOWANCE
    try:
        for index, _ in run_tasks(range(len(calls)), partial(_Caller, calls), processes, patience):
            yield index
    except ProcessFailure as failure:
        raise OnavError(f"{failure} The same command will continue.") from None


class _Caller:
    """A worker that holds all the calls, so that what they share is unpickled once."""

    def __init__(self, calls: Sequence[Callable[[], None]], number: int) -> None:
        self._calls = calls

    def run(self, task: int) -> None:
        self._calls[task]()

    def close(self) -> None:
        pass
