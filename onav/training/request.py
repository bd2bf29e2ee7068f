"""What a training run was asked to do."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from onav.data.plan import PlanStart
from onav.spec.recipe import Recipe
from onav.spec.written import Written
from onav.support.storage import Place

DEFAULT_TIMEOUT = 1800.0
Strategy = Literal["ddp", "fsdp"]
RoundsCommand = Literal["dagger", "reinforce"]


@dataclass(frozen=True)
class Rounds:
    """What is added to a run that stops after each round, and resumes with more data."""

    command: RoundsCommand
    last_step: int
    """The last step of the last round. One schedule spans them all."""
    goals: tuple[str, ...]
    """The goals of the episodes to collect, so that the policy has them all from the start."""
    collection: dict[str, Any]
    """The command's own settings, which a checkpoint must match."""
    datasets: tuple[Path, ...] = ()
    """The datasets that have been collected so far."""
    start: PlanStart = PlanStart()
    """Where the plan of the round at hand starts."""


@dataclass(frozen=True)
class Request:
    """The arguments of `train`, as every rank gets them."""

    recipe: Recipe
    data: tuple[Place, ...]
    out: Path
    steps: int | None = None
    init: Path | None = None
    resume: Path | None = None
    timeout: float = DEFAULT_TIMEOUT
    callbacks: tuple[Any, ...] = ()
    loggers: tuple[Any, ...] = ()
    """These and the callbacks join the recipe's. Each is an instance, or a class path."""
    rounds: Rounds | None = None
    written: Written = field(default_factory=Written)
    """Who wrote each of the recipe's settings."""
    takes_parts: bool = False
    """With this, `init` may be another kind of policy, and the parts that fit are taken."""
    allows_edits: bool = False
    """With this, the user vouches that edits of their classes alter no stored target or result."""
    strategy: Strategy = "ddp"

    @property
    def command(self) -> str:
        return self.rounds.command if self.rounds else "train"

    @property
    def is_last_round(self) -> bool:
        return self.rounds is None or self.steps == self.rounds.last_step
