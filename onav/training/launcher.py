"""Starting and watching the ranks of one node.

Lightning's own launcher runs the user's whole script again in each rank, and hangs or exits 0 in
several ways when one of them dies.
"""

import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from typing import Any

from onav.support.children import Child, portable
from onav.support.errors import OnavError
from onav.training import signals
from onav.training.placement import Placement

_GRACE_SECONDS = 2.0


def launch(run_rank: Callable[[Placement], Any], ranks: int) -> Any:
    """Call `run_rank` in each of `ranks` new processes, and return what rank 0 returns."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # Children inherit the mask, so a signal that comes during their imports waits for them.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals.STOP_SIGNALS)
    try:
        children = [Child(_serve, {}) for _ in range(ranks)]
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        for rank, child in enumerate(children):
            with suppress(ConnectionError):
                child.connection.send((run_rank, Placement(rank, ranks, rank, ranks, port=port)))
        return _watch(children)
    finally:
        for child in children:
            child.close()


def _watch(children: list[Child]) -> Any:
    outcomes: dict[int, Any] = {}
    forwarded: set[int] = set()
    deadline = None
    while len(outcomes) < len(children) and (deadline is None or time.monotonic() < deadline):
        for number in signals.received - forwarded:
            forwarded.add(number)
            os.kill(children[0].process.pid, number)
        running = {c.connection: rank for rank, c in enumerate(children) if rank not in outcomes}
        for connection in wait(list(running), timeout=0.1):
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
        run_rank, placement = connection.recv()
        try:
            outcome = run_rank(placement)
        except signals.Interrupted as interruption:
            outcome = interruption
        except Exception as error:
            outcome = portable(error)
        connection.send(outcome)
