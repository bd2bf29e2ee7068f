"""Runs that releases 1 and 2 began."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from onav.spec.recipe import Recipe
from onav.spec.written import Written
from onav.support.errors import OnavError, log


def recipe_of_earlier_run(recipe: Recipe, written: Written, run: Path) -> Recipe:
    """Return the recipe as releases 1 and 2 read it. They learned from failed STOPs."""
    if written.is_own("learn_failed_stops") and not recipe.learn_failed_stops:
        raise OnavError(
            f"{run} began with learn_failed_stops true, which its release took for "
            "granted. Restore that, or choose another --out."
        )
    return msgspec.structs.replace(recipe, learn_failed_stops=True)


@contextmanager
def sparing_earlier_run(is_earlier_run: bool) -> Iterator[None]:
    """Turn a refusal into a warning for a run of release 1 or 2, which it would only strand."""
    try:
        yield
    except OnavError as fault:
        if not is_earlier_run:
            raise
        log.warning(f"This run goes on as it began, but a new one would be refused: {fault}")
