"""The account of a packing: what became of every demonstration and every step."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from onav.formats.manifest import INDEX_FILE, MANIFEST_FILE, WrittenShard
from onav.formats.shards import Sample
from onav.ingest.rules import FAILED_REPLAY
from onav.sim.navmesh_check import Offsets, count_off_navmesh, warn_off_navmesh
from onav.support.errors import log

ACCOUNT_FILE = "account.json"
FINAL_FILES = (ACCOUNT_FILE, INDEX_FILE, MANIFEST_FILE)
CRASHED = "crashes the simulator"
_DRIFT_THAT_MATTERS = 0.1
_ALARMING_SHARE = 0.2


class PackingOutcome(msgspec.Struct, omit_defaults=True, gc=False):
    """The record of what became of one demonstration."""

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
    """What is wrong with a demonstration that is unusable."""

    def mark_packed(self, sample: Sample, dropped_steps: dict[str, int]) -> None:
        self.steps_packed = sample.steps
        self.dropped_steps = dropped_steps
        self.success = sample.success
        self.drift = sample.drift


class Packed(msgspec.Struct):
    """The result of one unit of packing."""

    shard: WrittenShard
    outcomes: list[PackingOutcome] = msgspec.field(name="fates")


def _totals(outcomes: Sequence[PackingOutcome]) -> dict[str, Any]:
    packed = [outcome for outcome in outcomes if outcome.left_out is None]
    dropped: Counter[str] = Counter()
    for outcome in outcomes:
        if outcome.left_out:
            dropped["left out"] += outcome.steps_read
        else:
            dropped.update(outcome.dropped_steps)
    drifts = [outcome.drift for outcome in packed if outcome.drift is not None]
    return {
        "demonstrations": len(outcomes),
        "packed": len(packed),
        "left_out": dict(Counter(outcome.left_out for outcome in outcomes if outcome.left_out)),
        "failed_replays_kept": sum(outcome.success is False for outcome in packed),
        "drifted": sum(drift > _DRIFT_THAT_MATTERS for drift in drifts),
        "largest_drift": max(drifts, default=None),
        "off_navmesh": count_off_navmesh(outcome.off_navmesh for outcome in outcomes),
        "steps_read": sum(outcome.steps_read for outcome in outcomes),
        "steps_packed": sum(outcome.steps_packed for outcome in outcomes),
        "steps_dropped": {reason: count for reason, count in dropped.items() if count},
    }


def draw_up(outcomes: Sequence[PackingOutcome]) -> dict[str, Any]:
    """Return the content of account.json."""
    by_scene = defaultdict(list)
    for outcome in outcomes:
        by_scene[outcome.scene].append(outcome)
    doubtful = [
        outcome
        for outcome in outcomes
        if outcome.left_out
        or outcome.success is False
        or (outcome.drift or 0) > _DRIFT_THAT_MATTERS
    ]
    return {
        **_totals(outcomes),
        "scenes": {scene: _totals(own) for scene, own in by_scene.items()},
        "left_out_failed_or_drifted": doubtful,
    }


def warn_about(account: dict[str, Any]) -> None:
    """Warn if so many replays went wrong that the protocol or the scenes are in doubt."""
    failed_left_out = account["left_out"].get(FAILED_REPLAY, 0)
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
