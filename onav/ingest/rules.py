"""The packing rules: which of them a command works by, and which steps they keep."""

from pathlib import Path

import msgspec
import numpy as np

from onav.formats.migrate import kept_failures_by_default
from onav.spec.goal_names import NO_GOAL
from onav.spec.protocol import SMALL_CAMERA_PROTOCOL
from onav.spec.recipe import PackingRules, Recipe
from onav.spec.written import Written
from onav.support.errors import OnavError

FAILED_REPLAY = "failed replay"


class LeftOut(Exception):
    """A demonstration is not packed. The message is the reason, as the account gives it."""


def rules_with_objects(rules: PackingRules, written: Written) -> PackingRules:
    """Return the rules of a job that has the models of inserted objects."""
    for origin in written.under("packing.inserted_objects"):
        if origin.is_own and origin.value == "leave-out":
            raise OnavError(f"--objects inserts what {origin} leaves out. Drop one.")
    return msgspec.structs.replace(rules, inserted_objects="keep")


def rules_as_begun(rules: PackingRules, out: Path) -> PackingRules:
    """Return the rules by which the job in `out` goes on as it began."""
    if rules.failed == "auto" and kept_failures_by_default(out):
        return msgspec.structs.replace(rules, failed="keep")
    return rules


def protocol_asked_by(recipe: Recipe, written: Written) -> str | None:
    """Return None for a shipped recipe's hm3d-small, which leaves the choice to the episodes."""
    if recipe.protocol == SMALL_CAMERA_PROTOCOL and not written.is_own("protocol"):
        return None
    return recipe.protocol


def steps_to_keep(
    rules: PackingRules,
    max_steps: int,
    blocked: np.ndarray,
    unknown: np.ndarray | bool = False,
    wrong_stops: np.ndarray | bool = False,
) -> tuple[np.ndarray, dict[str, int]]:
    """Return the places of the steps that stay, and how many go for each reason.

    The arrays are masks [T]. A step with several faults counts for the first of them.
    """
    faults = {
        "unknown action": unknown,
        "blocked": blocked & (rules.blocked_steps == "drop"),
        "labelled STOP away from the goal": wrong_stops,
    }
    is_kept = np.ones(len(blocked), bool)
    dropped = {}
    for reason, has_fault in faults.items():
        dropped[reason] = int(np.sum(is_kept & has_fault))
        is_kept &= np.logical_not(has_fault)
    kept = np.flatnonzero(is_kept)

    if len(kept) > max_steps and rules.overlong != "keep":
        if rules.overlong == "leave-out":
            raise LeftOut("overlong")
        dropped["over the step limit"] = len(kept) - max_steps
        kept = kept[:max_steps]
    if not len(kept):
        raise LeftOut("no steps left")
    return kept, {reason: count for reason, count in dropped.items() if count}


def require_own_end(goal: str, dropped: dict[str, int]) -> None:
    """Refuse to cut a recording that has a goal and no actions, since its end is taught as STOP."""
    if goal != NO_GOAL and any(dropped.values()):
        raise OnavError(
            f"A recording for {goal} has no actions and is over the step limit. If it were cut, it "
            "would teach a STOP in the wrong place. Set packing.overlong to keep or leave-out."
        )
