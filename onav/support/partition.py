"""Sharing work evenly."""

import heapq
from collections.abc import Sequence


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Indices into `costs` for each share. The dearest left goes to the lightest share."""
    shares: list[list[int]] = [[] for _ in range(count)]
    loads = [(0, share) for share in range(count)]
    for index in sorted(range(len(costs)), key=costs.__getitem__, reverse=True):
        load, share = loads[0]
        shares[share].append(index)
        heapq.heapreplace(loads, (load + costs[index], share))
    return shares
