"""Goals are matched by name, so `Bed` beside `bed` would quietly be a goal of its own."""

from collections import defaultdict
from collections.abc import Iterable

from onav.support.errors import OnavError, log


def _lookalikes(goals: Iterable[str], source: object) -> str | None:
    spellings = defaultdict(list)
    for goal in sorted(set(goals)):
        spellings[" ".join(goal.casefold().split())].append(repr(goal))
    alike = [" and ".join(each) for each in spellings.values() if len(each) > 1]
    if not alike:
        return None
    return f"{source}: the goals {', '.join(alike)} differ only in case or spaces."


def refuse_lookalike_goals(goals: Iterable[str], source: object) -> None:
    if problem := _lookalikes(goals, source):
        raise OnavError(f"{problem} Spell each goal one way.")


def warn_of_lookalike_goals(goals: Iterable[str], source: object) -> None:
    if problem := _lookalikes(goals, source):
        log.warning(f"{problem} They count as different goals.")
