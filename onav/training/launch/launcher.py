"""Starting and watching the ranks of one node.

Lightning's own launcher runs the user's whole script again in each rank, and hangs or exits 0 in
several ways when one of them dies.
"""

import math
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from onav.jobs.children import Child
from onav.jobs.process import Died
from onav.support import signals
from onav.support.errors import OnavError
from onav.support.imports import importing_libraries
from onav.training.launch.placement import Placement

_GRACE_SECONDS = 2.0
_POLL_SECONDS = 0.1


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a port that is kept from other programs, yet on which a rank may listen.

    A port that was only found free could be taken while the ranks import their libraries.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def launch(run_rank: Callable[[Placement], Any], ranks: int, timeout: float = math.inf) -> Any:
    """Call `run_rank` in each of `ranks` new processes, and return what rank 0 returns."""
    pickled = pickle.dumps(run_rank)
    # On the way out the ranks are killed, which frees the threads, and are closed last.
    with ExitStack() as stack:
        children = _start_ranks(ranks, stack)
        port = stack.enter_context(reserved_port())
        threads = stack.enter_context(ThreadPoolExecutor(ranks))
        calls = []
        for rank, child in enumerate(children):
            stack.callback(child.kill)
            placement = Placement(rank, ranks, local_rank=rank, local_ranks=ranks, port=port)
            calls.append(threads.submit(_call_rank, child, pickled, placement))
        failures = _watch(dict(zip(calls, children, strict=True)), timeout)
    if failures:
        explained = (each for each in failures if isinstance(each, OnavError | OSError))
        raise next(explained, failures[0])
    return calls[0].result()


def _start_ranks(count: int, stack: ExitStack) -> list[Child]:
    # Children inherit the mask, so a signal waits until they are ready to note it.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        return [stack.enter_context(closing(Child(f"Rank {rank}", {}))) for rank in range(count)]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _call_rank(child: Child, pickled: bytes, placement: Placement) -> Any:
    try:
        return child.call(partial(_run_rank, pickled, placement))
    except Died:
        raise OnavError(
            f"{child.name} died with status {child.status}. If memory ran out, lower step_budget. "
            "The same command continues from the last checkpoint."
        ) from None
    finally:
        child.hang_up()  # The rank exits, so that no peer goes on waiting for it.


def _run_rank(pickled: bytes, placement: Placement) -> Any:
    """Run one rank. It notes signals from before the slow imports that unpickling brings."""
    signals.start_noting()
    with importing_libraries():
        run_rank = pickle.loads(pickled)
    return run_rank(placement)


def _watch(calls: Mapping[Future[Any], Child], timeout: float) -> list[BaseException]:
    """Pass signals on to rank 0 until the calls end, and return their errors, earliest first."""
    first_rank = next(iter(calls.values()))
    running = dict(calls)
    failures: list[BaseException] = []
    forwarded: set[int] = set()
    suspended_polls = 0
    deadline = math.inf
    while running and time.monotonic() < deadline:
        for number in signals.received.keys() - forwarded:
            forwarded.add(number)
            first_rank.send_signal(number)

        # Ranks watch each other, unless none is left to.
        suspended_polls += 1
        if not all(child.is_suspended for child in running.values()):
            suspended_polls = 0
        if suspended_polls * _POLL_SECONDS > timeout:
            names = ", ".join(child.name for child in running.values())
            raise OnavError(f"{names} stopped answering for {timeout:g} s (--timeout).")

        for call in wait(running, _POLL_SECONDS, FIRST_COMPLETED).done:
            del running[call]
            failure = call.exception()
            if failure is not None:
                failures.append(failure)
            # Its peers now fail too, with lost connections. Wait a moment for the real cause.
            if isinstance(failure, Exception):
                deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
    return failures
