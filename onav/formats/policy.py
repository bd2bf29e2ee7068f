"""A policy's config.json: how to build it, what it is fed, and where it came from."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, Literal

import msgspec

from onav.formats.inputs import Inputs
from onav.formats.run import Choice
from onav.spec.actions import Action
from onav.support.components import Component
from onav.support.sharing import shareable
from onav.support.stored_code import require_own_code

POLICY_FORMAT = "onav-policy"
POLICY_VERSION = 3

ActionName = Literal["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "LOOK_UP", "LOOK_DOWN"]


class Training(msgspec.Struct, frozen=True, kw_only=True):
    """The record of where a policy came from."""

    step: int | None
    seed: int | None
    settings: dict[str, Any]
    """Whatever else decided its weights. Policies that share these differ only in their seed."""
    scenes: list[str] = []
    precision: str = "float32"
    inflection_weight: float = 1.0
    stop_weight: float | None = None
    wandb: dict[str, str | None] | None = None
    held_out_goals: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The goals of the policy that no demonstration in training had."""
    rounds: list[str] | msgspec.UnsetType = msgspec.UNSET
    """The fingerprints of the datasets that its rounds had collected."""
    chosen: Choice | msgspec.UnsetType = msgspec.UNSET
    begun_by: str | msgspec.UnsetType = msgspec.UNSET
    """The version of onav that began its run, if that was recorded."""
    init_family: str | msgspec.UnsetType = msgspec.UNSET
    """The family of its --init. It is equal for policies that differ only in their seed."""


class PolicyCard(msgspec.Struct, frozen=True, kw_only=True):
    """All that is stored of a policy beside its weights."""

    format: str = POLICY_FORMAT
    version: int = POLICY_VERSION
    policy: Component
    goals: tuple[str, ...]
    goal_vector_size: int | None = None
    inputs: Inputs
    training: Training
    weights_sha256: str = ""
    transforms: list[Component] | msgspec.UnsetType = msgspec.UNSET
    """The transforms that acting needs too."""
    backbones: dict[str, Component] | msgspec.UnsetType = msgspec.UNSET
    """The encoders that run inside it, by stream. Their weights are among its own."""
    spare_vectors: str | msgspec.UnsetType = msgspec.UNSET
    """The digest of a file under encoders/ with the vectors of goals that training lacked."""
    height: Literal["optional", "required"] | msgspec.UnsetType = msgspec.UNSET
    """It is set if its trail tells floors apart by height.

    An agent must be given the height if any demonstration changed floor.
    """
    actions: tuple[ActionName, ...] | msgspec.UnsetType = msgspec.UNSET
    """The actions that it is kept to. It is set if those are fewer than all."""

    def __post_init__(self) -> None:
        """Give the card the current version, whichever version it was read from."""
        msgspec.structs.force_setattr(self, "version", POLICY_VERSION)

    @property
    def trained_goals(self) -> set[str]:
        return set(self.goals).difference(self.training.held_out_goals or ())

    def allowed_actions(self, of_task: Collection[Action] = tuple(Action)) -> list[Action]:
        """Return those of a task's actions that the policy may take."""
        return [action for action in of_task if not self.actions or action.name in self.actions]

    def kept_to(self, actions: Collection[Action]) -> "PolicyCard":
        """Return the card of a policy that takes only these actions."""
        if len(actions) == len(Action):
            return msgspec.structs.replace(self, actions=msgspec.UNSET)
        return msgspec.structs.replace(self, actions=tuple(each.name for each in sorted(actions)))

    def require_own_code(self, source: Path, opened: Path) -> None:
        """Refuse a card that would run code that came with it. Training's classes are not built."""
        require_own_code(msgspec.to_builtins(self) | {"training": None}, source, opened)

    def shared(self) -> "PolicyCard":
        """Return the card as it is stored, with nothing private among training's settings."""
        settings = shareable(self.training.settings)
        training = msgspec.structs.replace(self.training, settings=settings)
        return msgspec.structs.replace(self, training=training)
