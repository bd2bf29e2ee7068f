"""A protocol's rules for which episodes are played, and for when an agent is made to stop."""

from typing import Annotated, Literal

import msgspec

from onav.support.settings import PositiveInt, Settings

Role = Literal["guide", "follower"]
Language = Literal["en-IN", "en-US", "hi-IN", "te-IN"]

_NOT_EMPTY = msgspec.Meta(min_length=1)


class EpisodeChoice(Settings, frozen=True, omit_defaults=True):
    """The part of RxR that is played. Episodes without a role or a language are always played."""

    roles: Annotated[tuple[Role, ...], _NOT_EMPTY] | None = None
    """By default a folder stands for its guides' file."""
    languages: Annotated[tuple[Language, ...], _NOT_EMPTY] | None = None
    """By default all are played."""

    def __post_init__(self) -> None:
        for name, chosen in msgspec.structs.asdict(self).items():
            if chosen:
                msgspec.structs.force_setattr(self, name, tuple(sorted(set(chosen))))


class ForcedStop(Settings, frozen=True, omit_defaults=True):
    """When an evaluation takes STOP in place of the agent's action. Such a STOP can succeed."""

    after_steps: PositiveInt | None = None
    """It does so once the agent has taken so many steps."""
    after_idle_steps: PositiveInt | None = None
    """It does so once so many steps in a row have left the distance to the goal as it was."""

    def __post_init__(self) -> None:
        if self.after_steps is None and self.after_idle_steps is None:
            raise ValueError("give after_steps or after_idle_steps, or set forced_stop to null")
