"""What `onav episodes` made and what it left out, for tally.json and for the user."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec

from onav.support.errors import OnavError, log

TALLY_FILE = "tally.json"
_MOST_NAMED = 10


class Outcome(msgspec.Struct):
    """The result of one scene.

    Attributes:
        problem: The reason why the scene gave no episode.
        near_misses: The counts of the labels that resemble each goal, but are not one.
        goals: The categories that the scene has in view, if its receipt recorded them.
    """

    scene: str
    episodes: int
    problem: str | None = None
    near_misses: dict[str, dict[str, int]] = {}
    goals: list[str] | None = None


def tally_of(outcomes: list[Outcome], other_meshes: list[str], has_goals: bool) -> dict[str, Any]:
    left_out = {each.scene: each.problem for each in outcomes if each.problem}
    tally = {
        "episodes": sum(each.episodes for each in outcomes),
        "scenes": len(outcomes) - len(left_out),
        "left_out": left_out | dict.fromkeys(other_meshes, "export it as a GLB, glTF, OBJ or PLY"),
    }
    if has_goals:
        near_misses: dict[str, Counter[str]] = defaultdict(Counter)
        for outcome in outcomes:
            for goal, labels in outcome.near_misses.items():
                near_misses[goal].update(labels)
        tally["near_misses"] = {goal: dict(n.most_common()) for goal, n in near_misses.items()}
    return tally


def list_reasons(left_out: dict[str, str]) -> str:
    lines = [f"{scene}: {problem}." for scene, problem in left_out.items()][:_MOST_NAMED]
    if len(left_out) > _MOST_NAMED:
        lines.append(f"and {len(left_out) - _MOST_NAMED:,} more")
    return "".join(f"\n  {line}" for line in lines)


def warn_of_what_is_left_out(tally: dict[str, Any]) -> None:
    left_out = tally["left_out"]
    if left_out:
        log.warning(
            f"{len(left_out):,} scene(s) gave no episode, as {TALLY_FILE} lists."
            + list_reasons(left_out)
        )
    if tally.get("near_misses"):
        lines = (f"\n  {goal}: {', '.join(each)}" for goal, each in tally["near_misses"].items())
        log.warning(
            "Objects with these labels are not goals. To make one a goal, name it in --categories."
            + "".join(lines)
        )


def refuse_unseen(categories: Sequence[str], outcomes: Sequence[Outcome]) -> None:
    """Refuse a category that the user named, if no scene with episodes has it in view."""
    seen: set[str] = set()
    for outcome in outcomes:
        if outcome.goals is None:
            return
        if outcome.episodes:
            seen.update(outcome.goals)
    unseen = [category for category in categories if category not in seen]
    if unseen:
        raise OnavError(
            f"No scene has {' or '.join(map(repr, unseen))} in view from a floor indoors. "
            "Take that out of --categories; then choose another --out, or delete it."
        )
