"""Matching a scan's free-text labels to goals, as HM3D's episodes do.

HM3D's goals are categories of Matterport's `mpcat40`, and habitat-sim ships the tables that map
labels to those. Its real episodes also count flowerpots, flower vases and decorative plants.
The tables' parts of things (a headboard) and plain mistakes (a whiteboard) are near misses here.
"""

import difflib
import re
from collections import Counter
from collections.abc import Collection, Iterable
from pathlib import Path

from onav.support.errors import OnavError
from onav.tasks.task import in_words

_KINDS_OF_CHAIR = (
    *("arm", "ball", "bar", "bean bag", "beanbag", "camping", "computer", "deck", "desk"),
    *("dining", "dinner", "easy", "folded", "folding", "garden", "high", "kitchen", "lounge"),
    *("office", "patio", "rocking", "round", "small", "sofa", "soft", "swivel", "table", "wooden"),
)
_OTHER_LABELS = {
    "chair": (
        *(f"{kind} chair" for kind in _KINDS_OF_CHAIR),
        *("armchair", "double armchair", "spa armchair", "highchair", "recliner", "chaise"),
        *("beanbag", "bean bag", "chairs", "stacked chairs", "stack of chairs"),
    ),
    "bed": ("bunk bed", "massage bed", "bed frame", "bedframe", "bedstead", "mattress"),
    "plant": (
        *("plants", "potted plant", "decorative plant", "ornamental plant", "table plant"),
        *("flower", "flowers", "flowerpot", "flower pot", "flower vase", "vase with flower"),
        *("tree", "bush"),
    ),
    "toilet": ("toilet seat", "toilet bowl", "bidet", "commode"),
    "tv monitor": (
        *("tv", "television", "led tv", "plasma tv", "wall tv"),
        *("monitor", "computer monitor", "computer screen", "display"),
    ),
    "sofa": ("couch", "sofa set", "circular sofa", "l shaped sofa", "l shape sofa", "loveseat"),
}
_CATEGORY_OF = {label: name for name, labels in _OTHER_LABELS.items() for label in labels}
_RELATED_WORDS = {
    "chair": ("stool", "seat", "bench", "lounger"),
    "bed": ("headboard", "cradle", "crib", "cot", "hammock"),
    "plant": ("flower", "vase", "tree", "grass", "vegetation"),
    "toilet": ("urinal", "potty", "wc"),
    "tv monitor": ("screen", "display", "whiteboard", "bulletin", "television"),
    "sofa": ("couch", "settee", "divan", "chaise"),
}
_MISSPELT = 0.85
"""A word that is this like a goal's, by difflib's ratio, is taken for a slip of the pen."""


def _plain(label: str) -> str:
    """Return a label's words, without the remarks that HM3D adds as in `chair /w clutter`."""
    words = re.findall(r"\w+", in_words(label.partition("/")[0]))
    return " ".join(words).casefold()


class GoalLabels:
    """The labels that count as each of some goals."""

    def __init__(self, goals: Collection[str]) -> None:
        self._goals: dict[str, str] = {}
        for goal in goals:
            earlier = self._goals.setdefault(_plain(goal), goal)
            if earlier != goal:
                raise OnavError(f"The categories {earlier!r} and {goal!r} match the same labels.")

    def goal_of(self, label: str) -> str | None:
        """Return a label's goal. Its own name comes first, so `armchair` may be a goal itself."""
        plain = _plain(label)
        return self._goals.get(plain) or self._goals.get(_CATEGORY_OF.get(plain, ""))

    def absent_from(self, annotations: Iterable[Path]) -> list[str]:
        """Return the goals that none of these files has words for, whatever its format."""
        absent = dict(self._goals)
        for path in annotations:
            text = path.read_text("utf-8", errors="replace").casefold()
            words = " ".join(["", *re.findall(r"[^\W_]+", text), ""])
            for name in list(absent):
                if any(f" {label} " in words for label in (name, *_OTHER_LABELS.get(name, ()))):
                    del absent[name]
            if not absent:
                break
        return list(absent.values())

    def near_misses(self, labels: Iterable[str]) -> dict[str, dict[str, int]]:
        """Count, for each goal, the objects that are no goal although their labels resemble it."""
        left_out = Counter(label for label in labels if self.goal_of(label) is None)
        misses = {}
        for name, goal in self._goals.items():
            similar = {label: n for label, n in left_out.items() if _resembles(label, name)}
            if similar:
                misses[goal] = similar
        return misses


def _resembles(label: str, goal: str) -> bool:
    category = _CATEGORY_OF.get(goal, goal)
    plain = _plain(label)
    if _CATEGORY_OF.get(plain, plain) == category:
        return True
    words = re.findall(r"\w+", in_words(label).casefold())
    for name in goal.split():
        if any(word.endswith(name) or word.startswith(name) for word in words):
            return True
        if difflib.get_close_matches(name, words, cutoff=_MISSPELT):
            return True
        if any(sorted(word) == sorted(name) for word in words):  # Two letters have changed places.
            return True
    return not set(words).isdisjoint(_RELATED_WORDS.get(goal, ()))
