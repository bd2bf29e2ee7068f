"""What a training run was asked to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onav.spec.recipe import Recipe
from onav.support.storage import Place

DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    data: tuple[Place, ...]
    out: Path
    steps: int | None = None
    init: Path | None = None
    resume: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    callbacks: tuple[Any, ...] = ()
    loggers: tuple[Any, ...] = ()
    """Both beside the recipe's: instances, or class paths with options."""
