"""Velocity commands as robots log them: their checks, and the rows that a dataset stores.

A row has the metres a second ahead, the radians a second to the left, and the seconds until the
next frame. What is not known is NaN.
"""

import numpy as np
from numpy.typing import ArrayLike

from onav.ingest.motion_checks import Moves, stalled_odometry, stretches_of

_FASTEST = (30.0, 10.0)
"""No ground robot that navigates is told to go or to turn faster than this."""
_ENOUGH_TO_COMPARE = 0.5
"""So many metres or radians of motion stand out from the noise of odometry."""
_LARGEST_RATIO = 4
_SHORTEST_STEP = 0.01
_SLOWEST_DRIVING = 0.05
_LONGEST_BRAKING = 2.0
"""A robot that goes on for more seconds while it is told to stand has another driver."""
_UNITS = "metres a second ahead, and radians a second to the left"


def velocity_rows(
    commands: ArrayLike | None, seconds: ArrayLike, steps: int, longest: float = 60
) -> np.ndarray:
    """Return [T, 3] from any commands [T, 2], and from the seconds of all steps or of each."""
    durations = np.asarray(seconds, float)
    is_plausible = (durations > 0) & (durations <= longest)
    if durations.shape not in ((), (steps,)) or not is_plausible.all():
        raise ValueError(
            "seconds must be the time from one frame to the next, and not a clock's reading: one "
            f"number or {steps:,}, above 0 and at most {longest:g}"
        )
    rows = np.full((steps, 3), np.nan)
    rows[:, 2] = durations
    if commands is not None:
        rows[:, :2] = commands
    return rows


def check_finite(commands: np.ndarray) -> None:
    is_finite = np.isfinite(commands).all(axis=1)
    if not is_finite.all():
        raise ValueError(f"action {is_finite.argmin()} is not finite")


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
    seconds = float(made[column] / asked[column])
    if seconds < _SHORTEST_STEP:
        raise ValueError(
            f"its velocities would cover a step of its poses in {seconds:.2g} s. They must be "
            f"{_UNITS}. If its frames do come so fast, give their `seconds`"
        )
    return seconds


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
        if not 1 / _LARGEST_RATIO <= ratio <= _LARGEST_RATIO:
            raise ValueError(
                f"its {name} velocity asks for {ratio:.3g} times the motion of its poses. "
                f"Velocities must be {_UNITS}"
            )


def check_odometry_lasts(rows: np.ndarray, poses: np.ndarray) -> None:
    """Refuse poses that stay the same to the end while the commands go on."""
    last = len(poses) - 1
    first = Moves.of(poses).frozen_since(last)
    asked = np.nansum(np.abs(rows[first:last, :2]) * rows[first:last, 2:], axis=0)
    if asked.max() >= _ENOUGH_TO_COMPARE:
        raise ValueError(stalled_odometry(first, last))


def without_overruled(rows: np.ndarray, poses: np.ndarray) -> np.ndarray:
    """Return the rows with NaN for commands to stand that the robot was not following."""
    rows = rows.copy()
    made = np.abs(_outcomes(poses)).max(axis=1)
    is_told_to_stand = (rows[:-1, :2] == 0).all(axis=1)
    for steps in stretches_of(is_told_to_stand & (made > _SLOWEST_DRIVING * rows[:-1, 2])):
        if rows[steps, 2].sum() > _LONGEST_BRAKING:
            rows[steps, :2] = np.nan
    return rows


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
