"""Doing the next piece of work in threads while the caller uses the last."""

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def prefetched(
    make: Callable[[T], R], items: Iterable[T], threads: int
) -> Generator[R, None, None]:
    """Yield `make` of each item in order, working `threads` items ahead. Errors wait their turn."""
    if threads == 0:
        yield from map(make, items)
        return
    pool = ThreadPoolExecutor(threads)
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(make, item))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def in_threads(calls: Sequence[Callable[[], R]], threads: int) -> list[R]:
    if min(threads, len(calls)) <= 1:
        return [call() for call in calls]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda call: call(), calls))


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Return each share's indices into `costs`. The dearest that is left goes to the lightest."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, share = loads[0]
        shares[share].append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return shares
