"""The six actions, numbered as Habitat numbers them."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np


class Action(IntEnum):
    """What an agent can do in one step."""

    STOP = 0
    MOVE_FORWARD = 1
    TURN_LEFT = 2
    TURN_RIGHT = 3
    LOOK_UP = 4
    LOOK_DOWN = 5


# Recordings also hold actions that no policy can take. They get negative codes.
MOVE_BACKWARD = -1
NO_MOTION = -2

BODY_ACTIONS = (Action.MOVE_FORWARD, Action.TURN_LEFT, Action.TURN_RIGHT)

_CODES: dict[int | str, int] = {
    **{action.value: action.value for action in Action},
    **{str(action.value): action.value for action in Action},
    **{action.name: action.value for action in Action},
    "MOVE_BACKWARD": MOVE_BACKWARD,
    "GRAB_RELEASE": NO_MOTION,
    "NO_OP": NO_MOTION,
}


def action_code(written: int | str) -> int:
    """Return the code of an action that is given by number, or by name in any case."""
    code = _CODES.get(written)
    if code is None and isinstance(written, str):
        code = _CODES.get(written.strip().upper())
    if code is None:
        names = ", ".join(action.name for action in Action)
        raise ValueError(f"{written!r} is not an ObjectNav action ({names}, or 0 to 5)")
    return code


def inflections(actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return bool [T], which is True where repeating the last action would be wrong.

    The first step counts as such.
    """
    return np.concatenate([[True], labels[1:] != actions[:-1]])


class Decision(NamedTuple):
    """The action that an agent takes at one step."""

    action: Any
    """One of the six, a `Velocity`, or `Waypoints` that are yet to be followed."""
    label: int | None = None
    """This is what a demonstrator would have done, where noise made it do something else."""
    probabilities: np.ndarray | None = None  # [6]
    waypoints: np.ndarray | None = None
    """The path [K, 3] of the waypoints that this action begins to follow."""
