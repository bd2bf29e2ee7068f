"""Starting and watching the ranks of one node.

Lightning's own launcher runs the user's whole script again in each rank, and hangs or exits 0 in
several ways when one of them dies.
"""

import math
import os
import pickle
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from onav.jobs.children import Child, portable
from onav.support import signals
from onav.support.errors import OnavError
from onav.support.imports import importing_libraries
from onav.training.launch import watchdog
from onav.training.launch.placement import Placement

_GRACE_SECONDS, _POLL_SECONDS = 2.0, 0.1


@contextmanager
def reserved_port() -> Iterator[int]:
    """Linux gives a bound port to no other program, yet lets a server that names it listen there.

    A port that was only found free could be taken while the ranks import their libraries.
    """
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


def launch(run_rank: Callable[[Placement], Any], ranks: int, timeout: float = math.inf) -> Any:
    """Call `run_rank` in each of `ranks` new processes, and return what rank 0 returns."""
    # Children inherit the mask, so a signal that comes during their imports waits for them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        children = [Child(_serve, {}) for _ in range(ranks)]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        with reserved_port() as port:
            for rank, child in enumerate(children):
                # `send` would share the memory of a callback's tensors, and each rank needs a copy.
                work = pickle.dumps((run_rank, Placement(rank, ranks, rank, ranks, port=port)))
                with suppress(ConnectionError):
                    child.connection.send_bytes(work)
            return _watch(children, timeout)
    finally:
        for child in children:
            child.close()


def _watch(children: list[Child], timeout: float) -> Any:
    stopped_polls = 0
    outcomes: dict[int, Any] = {}
    forwarded: set[int] = set()
    deadline = None
    while len(outcomes) < len(children) and (deadline is None or time.monotonic() < deadline):
        for number in signals.received.keys() - forwarded:
            forwarded.add(number)
            os.kill(children[0].process.pid, number)
        running = {c.connection: rank for rank, c in enumerate(children) if rank not in outcomes}
        # Ranks watch each other, unless none is left to.
        stopped_polls = (
            stopped_polls + 1 if all(children[r].is_stopped for r in running.values()) else 0
        )
        if stopped_polls * _POLL_SECONDS > timeout:
            ranks = ", ".join(map(str, running.values()))
            raise OnavError(f"Rank {ranks} stopped answering for {timeout:g} s (--timeout).")
        for connection in wait(list(running), timeout=_POLL_SECONDS):
            assert isinstance(connection, Connection)
            rank = running[connection]
            try:
                outcomes[rank] = connection.recv()
            except (EOFError, ConnectionError):
                outcomes[rank] = OnavError(
                    f"Rank {rank} died with status {children[rank].process.wait()}. If memory ran "
                    "out, lower step_budget. The same command continues from the last checkpoint."
                )
            # Its peers now fail too, with lost connections. Wait a moment for the real cause.
            if isinstance(outcomes[rank], Exception) and deadline is None:
                deadline = time.monotonic() + _GRACE_SECONDS
    failures = [outcome for outcome in outcomes.values() if isinstance(outcome, BaseException)]
    if failures:
        raise next((f for f in failures if isinstance(f, OnavError | OSError)), failures[0])
    return outcomes[0]


def _serve(connection: Connection) -> None:
    with signals.noting_signals():
        with importing_libraries():
            run_rank, placement = connection.recv()
        watchdog.give_up = connection.send
        try:
            outcome = run_rank(placement)
        except signals.Interrupted as interruption:
            outcome = interruption
        except Exception as error:
            outcome = portable(error)
        connection.send(outcome)
