"""Samples that cover many scenes, and that grow without losing a member."""

from collections import defaultdict
from collections.abc import Sequence

from onav.support.fingerprints import fingerprint


def spread_order(scenes: Sequence[str], names: Sequence[object], seed: int = 0) -> list[int]:
    """Return an order of the items, any beginning of which is spread over their `scenes`.

    Every scene comes once before any comes twice, and then each in proportion to its size. The
    lots are drawn from the items' `names`, so the order in which they are listed does not count.
    """
    lots = [fingerprint((seed, *item)) for item in zip(scenes, names, strict=True)]
    by_scene = defaultdict(list)
    for item in sorted(range(len(lots)), key=lots.__getitem__):
        by_scene[scenes[item]].append(item)
    turns = []
    for scene, items in by_scene.items():
        for place, item in enumerate(items):
            turns.append((place / len(items), fingerprint((seed, scene, place)), item))
    return [item for _, _, item in sorted(turns)]
