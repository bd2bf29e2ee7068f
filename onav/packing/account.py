"""The account of a packing: what became of every demonstration and every step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from onav.sim.navmesh_check import Offsets, count_off_navmesh, warn_off_navmesh
from onav.support.errors import log

ACCOUNT_FILE = "account.json"
_DRIFT_THAT_MATTERS = 0.1
_ALARMING_SHARE = 0.2


class Fate(msgspec.Struct, omit_defaults=True, gc=False):
    scene: str
    episode_id: str
    steps_read: int
    steps_packed: int = 0
    dropped_steps: dict[str, int] = {}
    left_out: str | None = None
    success: bool | None = None
    drift: float | None = None
    off_navmesh: Offsets | None = None
    problem: str | None = None
    """Of an unusable demonstration."""


def _totals(fates: Sequence[Fate]) -> dict[str, Any]:
    packed = [fate for fate in fates if fate.left_out is None]
    dropped: Counter[str] = Counter()
    for fate in fates:
        dropped.update({"left out": fate.steps_read} if fate.left_out else fate.dropped_steps)
    drifts = [fate.drift for fate in packed if fate.drift is not None]
    return {
        "demonstrations": len(fates),
        "packed": len(packed),
        "left_out": dict(Counter(fate.left_out for fate in fates if fate.left_out)),
        "failed_replays_kept": sum(fate.success is False for fate in packed),
        "drifted": sum(drift > _DRIFT_THAT_MATTERS for drift in drifts),
        "largest_drift": max(drifts, default=None),
        "off_navmesh": count_off_navmesh(fate.off_navmesh for fate in fates),
        "steps_read": sum(fate.steps_read for fate in fates),
        "steps_packed": sum(fate.steps_packed for fate in fates),
        "steps_dropped": dict(+dropped),
    }


def draw_up(fates: Sequence[Fate]) -> dict[str, Any]:
    by_scene = defaultdict(list)
    for fate in fates:
        by_scene[fate.scene].append(fate)
    doubtful = [
        fate
        for fate in fates
        if fate.left_out or fate.success is False or (fate.drift or 0) > _DRIFT_THAT_MATTERS
    ]
    return {
        **_totals(fates),
        "scenes": {scene: _totals(own) for scene, own in by_scene.items()},
        "left_out_failed_or_drifted": doubtful,
    }


def warn_about(account: dict[str, Any]) -> None:
    failed_left_out = account["left_out"].get("failed replay", 0)
    replayed = account["packed"] + failed_left_out
    failed = account["failed_replays_kept"] + failed_left_out
    is_harmless = replayed > 0 and failed <= _ALARMING_SHARE * replayed
    warn_off_navmesh(account.get("off_navmesh"), account["demonstrations"], is_harmless)
    counts = {
        "FAILED TO REACH THEIR GOAL": failed,
        f"DRIFTED OVER {_DRIFT_THAT_MATTERS} m FROM THEIR RECORDED POSES": account["drifted"],
    }
    for fault, count in counts.items():
        if count > _ALARMING_SHARE * replayed:
            log.warning(
                f"{count} OF {replayed} REPLAYS {fault}. The protocol (body, sliding, step sizes) "
                f"or the scenes' version may differ from the recording's. See {ACCOUNT_FILE}."
            )
