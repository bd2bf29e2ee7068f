"""What must not be taught: a STOP that failed, and anything that validation holds out."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import msgspec

from onav.data.corpus import Stored
from onav.spec.actions import Action
from onav.spec.goal_names import goal_key
from onav.support.errors import OnavError


def corrected(
    pool: list[Stored], held: Sequence[Stored], others: Sequence[Stored], learns_failed_stops: bool
) -> tuple[list[Stored], dict[str, Any]]:
    """Return what is left of `pool` to train on, and what was done to it.

    Validation took `held` from the data, and left the `others`.
    """
    corrections: dict[str, Any] = {}
    is_twin = _twins_of(held, others)
    kept = [stored for stored in pool if not is_twin(stored)]
    if len(kept) < len(pool):
        corrections["held_out_twins"] = len(pool) - len(kept)
    if any(map(has_failed_stop, kept)):
        if learns_failed_stops:
            corrections["failed_stops"] = "learned"
        else:
            corrections["failed_stops"] = "dropped"
            kept = [stored for stored in map(without_failed_stop, kept) if stored is not None]
    if corrections and not kept:
        raise OnavError(
            "Every demonstration either failed with wrong STOPs, or is of an episode that "
            "validation holds out. Add data, hold out less, or set learn_failed_stops."
        )
    return kept, corrections


def _may_be_one_scene(first: str, second: str) -> bool:
    """Compare two names, of which one may have the folder that tells it from a namesake."""
    return first == second or first.endswith(f"/{second}") or second.endswith(f"/{first}")


def _episode_of(stored: Stored) -> tuple[object, ...]:
    """Return what all demonstrations of one episode in a scene share."""
    entry = stored.entry
    name = (entry.episode_id, goal_key(entry.goal))
    # Every writer of arrays numbers its recordings from 0, so their content must agree too.
    if "arrays" in stored.dataset.manifest.made_by and entry.episode_id.isdecimal():
        return (*name, entry.crc32)
    return name


def _twins_of(held: Sequence[Stored], others: Sequence[Stored]) -> Callable[[Stored], bool]:
    """Return a test for another demonstration of a held-out episode, or in a held-out scene."""
    episodes = defaultdict(set)
    for stored in held:
        episodes[stored.entry.scene].add(_episode_of(stored))
    whole_scenes = episodes.keys() - {stored.entry.scene for stored in others}

    @cache
    def held_names_of(scene: str) -> list[str]:
        return [name for name in episodes if _may_be_one_scene(name, scene)]

    def is_twin(stored: Stored) -> bool:
        episode = _episode_of(stored)
        names = held_names_of(stored.entry.scene)
        return any(name in whole_scenes or episode in episodes[name] for name in names)

    return is_twin


def has_failed_stop(stored: Stored) -> bool:
    return stored.entry.success is False and stored.entry.label_counts[Action.STOP] > 0


def without_failed_stop(stored: Stored) -> Stored | None:
    """Return the demonstration without its last step, or None if that would not mend it.

    A noisy script labels several STOPs near where it ends, and these are as wrong as the last.
    """
    entry = stored.entry
    if not has_failed_stop(stored):
        return stored
    if entry.label_counts[Action.STOP] > 1 or entry.steps == 1:
        return None
    shorter = msgspec.structs.replace(
        entry,
        steps=entry.steps - 1,
        unread_steps=1,
        label_counts=(0, *entry.label_counts[1:]),
        inflections=max(1, entry.inflections - 1),
    )
    return stored._replace(entry=shorter)
