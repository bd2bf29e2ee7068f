"""The account of an import: what became of every episode and every frame."""

from collections import Counter
from collections.abc import Iterable
from statistics import median
from typing import Any

import msgspec

from onav.formats.manifest import WrittenShard

STEP_LIMIT = "step limit"


class Outcome(msgspec.Struct, omit_defaults=True, gc=False):
    """What became of one episode of the source."""

    scene: str
    episode: str
    demonstrations: int = 0
    steps: int = 0
    """A path that has several instructions counts once."""
    files_copied: int = 0
    files_encoded: int = 0
    commands_dropped: int = 0
    frames_dropped: dict[str, int] = {}
    cuts: dict[str, int] = {}
    drift: float | None = None
    seconds: float | None = None
    """This is the usual time between its stored frames, if that is known."""
    left_out: str | None = None
    """This is the reason, if it gave no demonstration."""
    problem: str | None = None
    """This is the first thing that was wrong with it, or with a part of it."""

    def drop(self, reason: str, frames: int) -> None:
        if frames:
            self.frames_dropped[reason] = self.frames_dropped.get(reason, 0) + frames

    def leave_out(self, reason: str) -> None:
        dropped = ", ".join(f"{why} {count:,}" for why, count in self.frames_dropped.items())
        if self.problem is None:
            self.problem = (
                f"all of its frames are dropped: {dropped}" if dropped else "it has no frames"
            )
        self.left_out = reason
        self.frames_dropped = {}
        self.files_copied = self.files_encoded = self.commands_dropped = 0

    def cut(self, reason: str) -> None:
        self.cuts[reason] = self.cuts.get(reason, 0) + 1


class Imported(msgspec.Struct):
    """The result of one piece of an import."""

    shard: WrittenShard
    outcomes: list[Outcome]
    stamp: str
    """This is a digest of the sizes and the times of the files that it was read from."""


def draw_up(outcomes: Iterable[Outcome]) -> dict[str, Any]:
    """Return the content of account.json."""
    totals: Counter[str] = Counter()
    left_out: Counter[str] = Counter()
    dropped: Counter[str] = Counter()
    cuts: Counter[str] = Counter()
    commands_dropped = 0
    drifts = []
    intervals = []
    troubled = []
    for outcome in outcomes:
        totals["episodes"] += 1
        totals["imported"] += outcome.left_out is None
        for name in ("demonstrations", "steps", "files_copied", "files_encoded"):
            totals[name] += getattr(outcome, name)
        dropped.update(outcome.frames_dropped)
        commands_dropped += outcome.commands_dropped
        cuts.update(outcome.cuts)
        if outcome.left_out:
            left_out[outcome.left_out] += 1
        if outcome.drift is not None:
            drifts.append(outcome.drift)
        if outcome.seconds:
            intervals.append(outcome.seconds)
        if outcome.problem or outcome.cuts.keys() - {STEP_LIMIT}:
            troubled.append(outcome)
    return {
        **totals,
        "frames_a_second": round(1 / median(intervals), 2) if intervals else None,
        "left_out": dict(left_out),
        "frames_dropped": dict(dropped),
        "commands_dropped": commands_dropped or None,
        "cuts": dict(cuts),
        "largest_drift": max(drifts, default=None),
        "left_out_or_cut": troubled,
    }


def examples_of(outcomes: Iterable[Outcome]) -> str:
    """Return an indented line for each reason, with the first episode that was left out for it."""
    first: dict[str, Outcome] = {}
    counts: Counter[str] = Counter()
    for outcome in outcomes:
        if outcome.left_out:
            first.setdefault(outcome.left_out, outcome)
            counts[outcome.left_out] += 1
    return "".join(
        f"\n  {reason}: {counts[reason]:,}, such as {each.episode}: {each.problem}."
        for reason, each in first.items()
    )
