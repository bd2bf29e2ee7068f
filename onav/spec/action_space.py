"""What an action is: how it is stored, how a body carries it out, and how it is mirrored."""

import math
import typing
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

    def drive(self, pose: Pose, linear: float, angular: float, seconds: float) -> tuple[Pose, bool]:
        """Return the pose after a move and then a turn at these speeds, and any collision."""


class ActionSpace(typing.Protocol):
    """The actions of a protocol. An episode knows them only through these methods."""

    def execute(self, action: Any, pose: Pose, mover: Mover) -> tuple[Pose, bool]:
        """Return the pose after an action, and whether the body collided."""

    def is_stop(self, action: Any, /) -> Any:
        """Return whether an action ends its episode."""


@dataclass(frozen=True)
class DiscreteActions:
    """Habitat's six actions. Demonstrations store these, as arrays of `stream`."""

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
        """Return the actions [T, ...] with left and right exchanged."""
        return _MIRRORED.take(actions)

    def is_stop(self, actions: Any) -> Any:
        return actions == Action.STOP

    def is_inflection(self, actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
        return inflections(actions, labels)
