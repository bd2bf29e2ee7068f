"""Velocity commands as robots log them: their checks, and the rows that a dataset stores.

A row has the metres a second ahead, the radians a second to the left, and the seconds until the
next frame. What is not known is NaN.
"""

import numpy as np
from numpy.typing import ArrayLike

from onav.ingest.motion_checks import Moves

_FASTEST = (30.0, 10.0)
"""No ground robot that navigates is told to go or to turn faster than this."""
_ENOUGH_TO_COMPARE = 0.5
"""So many metres or radians of motion stand out from the noise of odometry."""
_LARGEST_RATIO = 4
_UNITS = "metres a second ahead, and radians a second to the left"


def velocity_rows(commands: ArrayLike | None, seconds: ArrayLike, steps: int) -> np.ndarray:
    """Return [T, 3] from any commands [T, 2], and from the seconds of all steps or of each."""
    durations = np.asarray(seconds, float)
    if (
        durations.shape not in ((), (steps,))
        or not (np.isfinite(durations) & (durations > 0)).all()
    ):
        raise ValueError(f"seconds must be one positive number, or {steps:,} of them")
    rows = np.full((steps, 3), np.nan)
    rows[:, 2] = durations
    if commands is not None:
        rows[:, :2] = commands
    return rows


def check_speeds(commands: np.ndarray) -> None:
    """Refuse commands [T, 2] that can only be in other units."""
    for step in np.flatnonzero((np.abs(commands) > _FASTEST).any(axis=1))[:1]:
        linear, angular = commands[step]
        raise ValueError(
            f"its velocities are {linear:.3g} and {angular:.3g} at step {step}. "
            f"They must be {_UNITS}"
        )


def _outcomes(poses: np.ndarray) -> np.ndarray:
    """Return [T - 1, 2]: the metres ahead and the radians to the left that each step made."""
    dx, dy = np.diff(poses[:, :2], axis=0).T
    leftward = Moves.of(poses).leftward
    heading = poses[:-1, 2] + leftward / 2
    return np.column_stack([dx * np.cos(heading) + dy * np.sin(heading), leftward])


def seconds_that_fit(commands: np.ndarray, poses: np.ndarray) -> float:
    """Return the time for each step in which the commands would cover the poses' path."""
    asked = np.abs(commands[:-1]).sum(axis=0)
    made = np.abs(_outcomes(poses)).sum(axis=0)
    column = 0 if made[0] >= _ENOUGH_TO_COMPARE else int(made.argmax())
    if not (asked[column] and made[column]):
        raise ValueError("its velocities are all 0, although its poses change")
    return float(made[column] / asked[column])


def check_velocities(rows: np.ndarray, poses: np.ndarray) -> None:
    """Compare the commands with what the poses did. A robot may lag, slip or be held up."""
    check_speeds(rows[:, :2])
    is_known = np.isfinite(rows[:-1, :2]).all(axis=1)
    asked = (rows[:-1, :2] * rows[:-1, 2:])[is_known]
    made = _outcomes(poses)[is_known]
    for column, name in enumerate(("linear", "angular")):
        in_all = np.abs(made[:, column]).sum()
        if in_all < _ENOUGH_TO_COMPARE:
            continue
        agreements = asked[:, column] * made[:, column]
        if agreements.sum() < -0.5 * np.abs(agreements).sum():
            step = np.flatnonzero(is_known)[agreements.argmin()]
            raise ValueError(
                f"its {name} velocity goes against its poses, most of all at step {step}. "
                f"Velocities must be {_UNITS}"
            )
        ratio = np.abs(asked[:, column]).sum() / in_all
        if ratio > _LARGEST_RATIO:
            raise ValueError(
                f"its {name} velocity asks for {ratio:.3g} times the motion of its poses. "
                f"Velocities must be {_UNITS}"
            )


def commanded_poses(rows: np.ndarray) -> np.ndarray:
    """Return the poses [T, 3] that the commands lead through, for a robot without odometry."""
    metres, radians = (rows[:-1, :2] * rows[:-1, 2:]).T
    yaw = np.append(0, np.cumsum(radians))
    heading = yaw[:-1] + radians / 2
    x = np.append(0, np.cumsum(metres * np.cos(heading)))
    y = np.append(0, np.cumsum(metres * np.sin(heading)))
    return np.column_stack([x, y, yaw])


def merged(rows: np.ndarray, kept: np.ndarray) -> np.ndarray:
    """Return a row for each of the rising steps in `kept`, with the mean command until the next."""
    seconds = np.add.reduceat(rows[:, 2:], kept)
    motion = np.add.reduceat(rows[:, :2] * rows[:, 2:], kept)
    return np.column_stack([motion / seconds, seconds])
