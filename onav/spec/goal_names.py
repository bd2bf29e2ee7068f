"""Which names mean the same goal. Goals are matched through this module wherever they meet."""

import unicodedata
from collections.abc import Iterable
from functools import lru_cache

from onav.support.limits import TEXT

_SEPARATORS = ("Pc", "Pd", "Cf")
"""These are Unicode's classes of underscores, of hyphens and dashes, and of invisible marks."""


@lru_cache(maxsize=4096)
def goal_key(name: str) -> str:
    """Return what all spellings of a goal share: `TV-monitor` and `tv_monitor` give `tvmonitor`."""
    TEXT.check(len(name), "A goal's name")
    folded = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", name).casefold())
    return "".join(character for character in folded if not _is_separator(character))


NO_GOAL = "no goal"
"""The goal of a recording that has none, and of an agent that is to explore."""


def _is_separator(character: str) -> bool:
    return character.isspace() or unicodedata.category(character) in _SEPARATORS


class GoalNames:
    """A list of goals, in which any spelling finds its goal.

    If the list spells one goal in two ways, each of those spellings finds itself.
    """

    def __init__(self, names: Iterable[str]) -> None:
        self._rows: dict[str, int] = {}
        self._first_with_key: dict[str, str] = {}
        for row, name in enumerate(names):
            self._rows.setdefault(name, row)
            self._first_with_key.setdefault(goal_key(name), name)

    def __contains__(self, name: str) -> bool:
        return goal_key(name) in self._first_with_key

    def spelling(self, name: str) -> str:
        """Return the list's spelling of a goal. A goal that the list lacks keeps its own."""
        if name in self._rows:
            return name
        return self._first_with_key.get(goal_key(name), name)

    def row(self, name: str) -> int | None:
        """Return a goal's position in the list, or None if it has none."""
        return self._rows.get(self.spelling(name))


def distinct_goals(names: Iterable[str], known: Iterable[str] = ()) -> list[str]:
    """Return the first spelling of each goal among `names`, but for those that are `known`."""
    taken = set(map(goal_key, known))
    distinct = []
    for name in names:
        if goal_key(name) not in taken:
            taken.add(goal_key(name))
            distinct.append(name)
    return distinct
