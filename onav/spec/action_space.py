"""What an action is: how it is stored, how a body carries it out, and how it is mirrored."""

import math
import typing
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from onav.spec.actions import MOVE_BACKWARD, NO_MOTION, Action, inflections
from onav.spec.pose import Pose, tilt_change
from onav.spec.streams import Stream

_MIRRORED = np.array(
    [
        Action.STOP,
        Action.MOVE_FORWARD,
        Action.TURN_RIGHT,
        Action.TURN_LEFT,
        Action.LOOK_UP,
        Action.LOOK_DOWN,
    ]
)


class Mover(typing.Protocol):
    """A simulator, as far as an action needs one."""

    def move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]:
        """Return the pose after one step or one turn, and whether the body collided."""


class ActionSpace(ABC):
    """The actions of a protocol. Training and the simulators know them only through this class."""

    stream: Stream
    """This describes one action as an array. Labels have this stream."""

    @abstractmethod
    def execute(self, action: Any, pose: Pose, mover: Mover) -> tuple[Pose, bool]:
        """Return the pose after an action, and whether the body collided."""

    @abstractmethod
    def mirrored(self, actions: np.ndarray) -> np.ndarray:
        """Return the actions [T, ...] with left and right exchanged."""

    @abstractmethod
    def is_stop(self, actions: Any) -> Any:
        """Return whether an action ends its episode, or an array of that for [T, ...]."""

    @abstractmethod
    def is_inflection(self, actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """Return bool [T], which is True where repeating the last action would be wrong."""


@dataclass(frozen=True)
class DiscreteActions(ActionSpace):
    """Habitat's six actions."""

    tilt_degrees: float = 30.0
    stream = Stream("int64", (), "category", classes=len(Action))

    def execute(self, action: int, pose: Pose, mover: Mover) -> tuple[Pose, bool]:
        """Carry out an action. A replayed recording may also step backward, or do nothing."""
        if action == NO_MOTION:
            return pose, False
        if action == MOVE_BACKWARD:
            turned = pose.facing(pose.yaw + math.pi)
            behind, collided = mover.move_body(turned, Action.MOVE_FORWARD)
            return pose._replace(position=behind.position), collided
        if action in (Action.STOP, Action.LOOK_UP, Action.LOOK_DOWN):
            tilt = pose.tilt + tilt_change(action, self.tilt_degrees)
            return pose._replace(tilt=tilt), False
        return mover.move_body(pose, Action(action))

    def mirrored(self, actions: np.ndarray) -> np.ndarray:
        return _MIRRORED.take(actions)

    def is_stop(self, actions: Any) -> Any:
        return actions == Action.STOP

    def is_inflection(self, actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return inflections(actions, labels)
