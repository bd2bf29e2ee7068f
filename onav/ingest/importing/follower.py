"""Discrete actions for a recording that has only poses.

A body that has the protocol's steps and turns is steered along the recorded path. It corrects its
own errors as it goes, so a replay of its actions stays near that path however long it is. Each
action labels the recorded frame that was taken nearest to where the body then stood.
"""

import math
from typing import NamedTuple

import numpy as np

from onav.spec.actions import Action
from onav.spec.motions import seen_from
from onav.spec.protocol import Protocol

FARTHEST_STEPS = 2
"""The body is lost once it is so many steps from the robot, as when that reverses."""
_LOOK_AHEAD_STEPS = 2
_TURNS_AFTER = 0.7
"""It turns once its heading is off by this share of a turn. At a half it would turn to and fro."""


class Followed(NamedTuple):
    """The actions that follow a path from its first pose, as far as they can."""

    actions: np.ndarray
    frames: np.ndarray
    """These are the steps of the recording that the actions label. One may come several times."""
    replay: np.ndarray
    """This has the body's pose before each action, and after the last."""
    end: int
    """The poses from this one on were not followed."""
    drift: float
    """The body was at most so many metres from the path."""


def follow(poses: np.ndarray, protocol: Protocol) -> Followed:
    """Follow poses [T, 3] until they end, or until the body is lost."""
    path = np.column_stack([poses[:, :2], np.unwrap(poses[:, 2])])
    body = _Body(path, protocol)
    end = len(path)
    for step in range(1, len(path)):
        taken = len(body.actions)
        body.catch_up_with(step)
        if math.dist(body.pose[:2], path[step, :2]) > FARTHEST_STEPS * protocol.forward_step:
            del body.actions[taken:], body.frames[taken:], body.replay[taken + 1 :]
            end = step
            break
    replay = np.array(body.replay)
    drift = max((_distance_from(path[:end], place) for place in replay[1:, :2]), default=0.0)
    actions = np.array(body.actions, np.int8)
    return Followed(actions, np.array(body.frames, int), replay, end, drift)


class _Body:
    """Takes discrete actions, and notes the frame of each and the pose that it led to."""

    def __init__(self, path: np.ndarray, protocol: Protocol) -> None:
        self._path = path
        self._step = protocol.forward_step
        self._turn = math.radians(protocol.turn_degrees)
        self.pose = path[0].copy()
        self.actions: list[Action] = []
        self.frames: list[int] = []
        self.replay = [self.pose.copy()]

    def catch_up_with(self, step: int) -> None:
        target = self._path[step]
        # The robot has turned for part of the way to this pose, and so its chord shows the way.
        midway = np.append(target[:2], (self._path[step - 1, 2] + target[2]) / 2)
        while seen_from(midway, self.pose)[0] < -self._step / 2:
            self._face(midway, step)
            if seen_from(self.pose, target)[0] <= self._step / 2:
                break
            self._take(Action.MOVE_FORWARD, step)
        self._face(target, step)

    def _face(self, pose: np.ndarray, step: int) -> None:
        """Turn to a pose's heading, and towards its line if the body is beside that."""
        _, beside, _ = seen_from(pose, self.pose)
        heading = pose[2] - math.atan2(beside, _LOOK_AHEAD_STEPS * self._step)
        while abs(heading - self.pose[2]) > _TURNS_AFTER * self._turn:
            self._take(Action.TURN_LEFT if heading > self.pose[2] else Action.TURN_RIGHT, step)

    def _take(self, action: Action, step: int) -> None:
        self.actions.append(action)
        self.frames.append(self._nearest_frame(step))
        heading = self.pose[2]
        if action == Action.MOVE_FORWARD:
            self.pose[:2] += self._step * np.array([math.cos(heading), math.sin(heading)])
        else:
            self.pose[2] += self._turn if action == Action.TURN_LEFT else -self._turn
        self.replay.append(self.pose.copy())

    def _nearest_frame(self, step: int) -> int:
        """Return the frame from the last one to before `step` that is nearest to the body."""
        first = self.frames[-1] if self.frames else 0
        errors = (self._path[first:step] - self.pose) / (self._step, self._step, self._turn)
        latest_first = np.square(errors).sum(axis=1)[::-1]
        return step - 1 - int(latest_first.argmin())


def _distance_from(path: np.ndarray, place: np.ndarray) -> float:
    starts = path[:-1, :2]
    sides = np.diff(path[:, :2], axis=0)
    shares = ((place - starts) * sides).sum(axis=1) / np.maximum(
        np.square(sides).sum(axis=1), 1e-12
    )
    nearest = starts + sides * shares.clip(0, 1)[:, None]
    return float(np.linalg.norm(nearest - place, axis=1).min())
