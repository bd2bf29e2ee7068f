"""The poses and actions that are given to the writer, checked against each other."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from onav.ingest import velocities
from onav.ingest.motion_checks import check_motion, check_path, is_constant_in_motion
from onav.ingest.robot_log import WrittenActions, action_codes, label_codes
from onav.spec.actions import NO_MOTION, Action
from onav.spec.protocol import Protocol
from onav.tasks.task import task_of


class Motion(NamedTuple):
    """These are the arrays of a `RobotLog` that say how it moved."""

    actions: np.ndarray
    labels: np.ndarray
    planar_poses: np.ndarray
    velocities: np.ndarray | None = None

    @property
    def has_poses(self) -> bool:
        return not np.isnan(self.planar_poses).any()


def checked_motion(
    protocol: Protocol,
    actions: WrittenActions | None,
    labels: WrittenActions | None,
    poses: ArrayLike | None,
    seconds: ArrayLike | None,
) -> Motion:
    """Return the motion of discrete actions, of velocities, or of poses alone."""
    planar = None if poses is None else np.asarray(poses, float)
    if actions is not None and np.shape(actions)[1:] != (2,):
        motion = _discrete(protocol, actions, labels, planar)
        if seconds is not None:
            raise ValueError("seconds are of no use with discrete actions")
        return motion
    if labels is not None or (actions is None and planar is None):
        raise ValueError("give its discrete actions, or else its poses or velocities and no labels")
    rows = None
    if actions is not None:
        rows = _commanded(np.asarray(actions, float), planar, seconds)
    if planar is None:
        assert rows is not None
        planar = velocities.commanded_poses(rows)
        _check_commanded_path(planar, rows)
    else:
        if rows is None and seconds is not None:
            rows = velocities.velocity_rows(None, seconds, len(planar))
        check_path(planar, None if rows is None else rows[:, 2])
    if rows is not None:
        velocities.check_odometry_lasts(rows, planar)
        velocities.check_velocities(rows, planar)
        rows = velocities.without_overruled(rows, planar)
    no_actions = np.full(len(planar), NO_MOTION, np.int8)
    return Motion(no_actions, no_actions, planar, rows)


def _check_commanded_path(poses: np.ndarray, rows: np.ndarray) -> None:
    try:
        check_path(poses, rows[:, 2])
    except ValueError as error:
        raise ValueError(
            f"with {np.median(rows[:, 2]):g} seconds between frames, its velocities lead along a "
            f"path that cannot be: {str(error).partition('. ')[0]}"
        ) from None


def _commanded(
    commands: np.ndarray, poses: np.ndarray | None, seconds: ArrayLike | None
) -> np.ndarray:
    """Return the stored rows of velocities. Poses show the seconds, if those are not given."""
    velocities.check_finite(commands)
    velocities.check_speeds(commands)
    if poses is not None and len(poses) != len(commands):
        raise ValueError(f"it has {len(commands):,} actions and {len(poses):,} poses")
    if seconds is None:
        if poses is None:
            raise ValueError("velocities need its poses, or the `seconds` between its frames")
        check_path(poses)
        seconds = velocities.seconds_that_fit(commands, poses)
    return velocities.velocity_rows(commands, seconds, len(commands))


def _discrete(
    protocol: Protocol,
    actions: WrittenActions,
    labels: WrittenActions | None,
    poses: np.ndarray | None,
) -> Motion:
    """Its poses are all NaN if there are none, or if they never change."""
    done = action_codes(actions)
    to_learn = done if labels is None else label_codes(labels, len(done))
    task = task_of(protocol)
    others = {*done.tolist(), *to_learn.tolist()}.difference(task.actions)
    if others:
        raise ValueError(f"{type(task).__name__} has no {Action(min(others)).name}")
    if poses is None or is_constant_in_motion(poses, done):
        return Motion(done, to_learn, np.full((len(done), 3), np.nan))
    check_motion(poses, done, protocol)
    return Motion(done, to_learn, poses)
