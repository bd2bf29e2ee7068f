"""Checks of a recording's poses, alone and against its actions. Each fault names its step.

Poses are [T, 3]: x and y in metres and yaw in radians, with the axes of ROS. Step t leads from
pose t to the next.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onav.spec.actions import BODY_ACTIONS, Action
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.protocol import Protocol

_LONGEST_USUAL_MOVE = 3
_STRETCH = 0.15
"""Over so many metres, the way that a robot moves stands out from the noise of its poses."""
_STRETCHES_TO_BE_SURE = 10
_SIDEWAYS = math.cos(math.radians(25))
_TURNS_OF_A_STALL = 3
"""Something can block a turn, but hardly so many with no motion at all between them."""
_SMALLEST_CATCHING_UP = 0.1
_NEIGHBOURS = 3
AXES = "x forward and y to the left in metres, and yaw in radians, anticlockwise from x"


class _Bounds(NamedTuple):
    """No change of pose within these is a jump."""

    step: float
    """This holds for a step whose time is not known."""
    slack: float
    speed: float


_METRES = _Bounds(step=1, slack=0.3, speed=1)
_RADIANS = _Bounds(step=2, slack=0.8, speed=2)


class Moves(NamedTuple):
    """What each step but the last did. Both are [T - 1]."""

    metres: np.ndarray
    leftward: np.ndarray

    @classmethod
    def of(cls, poses: np.ndarray) -> "Moves":
        dx, dy, turned = np.diff(poses, axis=0).T
        return cls(np.hypot(dx, dy), (turned + math.pi) % math.tau - math.pi)

    @property
    def is_frozen(self) -> np.ndarray:
        return np.asarray((self.metres == 0) & (self.leftward == 0))

    def frozen_since(self, step: int) -> int:
        """Return the first of the steps just before this one that changed nothing, or else it."""
        moving = np.flatnonzero(~self.is_frozen[:step])
        return int(moving[-1]) + 1 if len(moving) else 0


def is_constant_in_motion(poses: np.ndarray, actions: np.ndarray) -> bool:
    """Return True if the poses stay the same through moves or turns, as made-up ones do."""
    moves = np.isin(actions[:-1], BODY_ACTIONS).any()
    return bool(moves and poses.shape == (len(actions), 3) and (poses == poses[0]).all())


def check_motion(poses: np.ndarray, actions: np.ndarray, protocol: Protocol) -> None:
    """Compare what the poses did with what the actions say, allowing for collisions and slip."""
    if poses.shape != (len(actions), 3) or not np.isfinite(poses).all():
        raise ValueError(
            f"poses must be {len(actions)} finite rows of x, y and yaw, not {poses.shape}"
        )
    moves = Moves.of(poses)
    done = actions[:-1]
    _check_rows(moves, done, protocol)
    _check_stalls(moves, done, protocol)
    _check_turns(moves, done, protocol)
    _check_strides(poses, moves, done, protocol)
    _check_each_step(moves, done, protocol)


def turn_sides(done: np.ndarray) -> np.ndarray:
    """Return 1 for a turn to the left, -1 for one to the right, and 0 for any other action."""
    return np.subtract(done == Action.TURN_LEFT, done == Action.TURN_RIGHT, dtype=int)


def _contradicts(moves: Moves, done: np.ndarray, protocol: Protocol) -> np.ndarray:
    """Return a mask of the steps that did what their action cannot. Doing less is a collision."""
    has_turned = np.abs(moves.leftward) > math.radians(protocol.turn_degrees) / 2
    has_moved = moves.metres > protocol.forward_step / 2
    turns_wrongly = has_turned & (np.sign(moves.leftward) != turn_sides(done))
    # A turn also moves a sensor that is off the robot's axis.
    moves_wrongly = has_moved & ~has_turned & (done != Action.MOVE_FORWARD)
    return np.asarray(turns_wrongly | moves_wrongly)


def _check_rows(moves: Moves, done: np.ndarray, protocol: Protocol) -> None:
    """Refuse poses that fit the actions far better if they are moved by one row."""
    wrong = np.flatnonzero(_contradicts(moves, done, protocol))
    if not len(wrong) or len(done) < 2:
        return
    shifted = {
        "early, as if each were from after its action": (slice(None, -1), slice(1, None)),
        "late, as if each were from before the previous action": (slice(1, None), slice(None, -1)),
    }
    for fault, (of_poses, of_actions) in shifted.items():
        other_moves = Moves(moves.metres[of_poses], moves.leftward[of_poses])
        if _contradicts(other_moves, done[of_actions], protocol).sum() < len(wrong) / 4:
            raise ValueError(
                f"its poses are a row {fault}. They contradict {len(wrong)} action(s), first at "
                f"step {wrong[0]}. Row t must be from just before action t"
            )


def _check_stalls(moves: Moves, done: np.ndarray, protocol: Protocol) -> None:
    """Refuse poses that stand still through several turns, or stand still and then catch up."""
    if not moves.is_frozen.any():
        return
    stretches = np.cumsum(~moves.is_frozen)
    frozen_turns = stretches[moves.is_frozen & (turn_sides(done) != 0)]
    stalled = np.flatnonzero(np.bincount(frozen_turns) >= _TURNS_OF_A_STALL)
    if len(stalled):
        steps = np.flatnonzero(moves.is_frozen & (stretches == stalled[0]))
        raise ValueError(stalled_odometry(steps[0], steps[-1] + 1))
    for step in np.flatnonzero(_overshoots(moves, protocol)).tolist():
        first = moves.frozen_since(step)
        has_own_units = np.mean(_overshoots(moves, protocol)[~moves.is_frozen]) > 0.25
        if first < step and not has_own_units:
            raise ValueError(stalled_odometry(first, step))


def stalled_odometry(first: int, last: int) -> str:
    return f"its odometry stalls: poses {first} to {last} are the same, while the robot goes on"


def _overshoots(moves: Moves, protocol: Protocol) -> np.ndarray:
    """Return a mask of the steps that did nearly as much as two actions can, or more."""
    too_far = moves.metres > 1.9 * protocol.forward_step
    return np.asarray(too_far | (abs(moves.leftward) > 1.9 * math.radians(protocol.turn_degrees)))


def _check_turns(moves: Moves, done: np.ndarray, protocol: Protocol) -> None:
    sides = turn_sides(done)
    turns = (moves.leftward * sides)[sides != 0]
    expected = math.radians(protocol.turn_degrees)
    if len(turns) and not 0.55 < np.median(turns) / expected < 1.5:
        raise ValueError(
            f"a turn should change yaw by {expected:.2f} toward its side, as the protocol's "
            f"turn_degrees says, but changes it by {np.median(turns):.2f}. Poses must be {AXES}, "
            "each from before its action"
        )


def _check_strides(poses: np.ndarray, moves: Moves, done: np.ndarray, protocol: Protocol) -> None:
    forward = done == Action.MOVE_FORWARD
    if not forward.any():
        return
    usual = float(np.median(moves.metres[forward]))
    # Collisions shorten many strides, and a jump lengthens only one.
    longest = float(np.quantile(moves.metres[forward], 0.9, method="higher"))
    if longest < 0.5 * protocol.forward_step or usual > 1.5 * protocol.forward_step:
        raise ValueError(
            f"MOVE_FORWARD should move {protocol.forward_step} m, but moves {longest:.3g}. "
            f"Poses must be {AXES}"
        )
    # A stride that slides along a wall is shorter, so only whole ones show the direction.
    full = forward & (moves.metres > 0.9 * min(longest, max(usual, protocol.forward_step)))
    dx, dy = np.diff(poses[:, :2], axis=0)[full].T
    yaw = poses[:-1, 2][full]
    alignment = (dx * np.cos(yaw) + dy * np.sin(yaw)) / moves.metres[full]
    if np.mean(alignment < _SIDEWAYS) > 0.25:
        raise ValueError(f"MOVE_FORWARD does not go where yaw points. Poses must be {AXES}")


def _check_each_step(moves: Moves, done: np.ndarray, protocol: Protocol) -> None:
    jumps = _overshoots(moves, protocol)
    for step in np.flatnonzero(jumps | _contradicts(moves, done, protocol))[:1]:
        action = Action(done[step]).name
        degrees = math.degrees(moves.leftward[step])
        change = f"moves {moves.metres[step]:.2f} m and turns {degrees:.0f} degrees to the left"
        if done[step] == Action.MOVE_FORWARD and moves.metres[step] < 1.9 * protocol.forward_step:
            raise ValueError(f"its yaw changes under {action} at step {step}, which {change}")
        if jumps[step]:
            raise ValueError(f"its pose jumps at step {step}, where {action} {change}")
        raise ValueError(f"its poses contradict step {step}, where {action} {change}")


def check_path(poses: np.ndarray, seconds: np.ndarray | None = None) -> None:
    """Check poses that come with no actions. `seconds` [T] is the time that each step takes."""
    if poses.ndim != 2 or poses.shape[1] != 3:
        raise ValueError(f"poses must be rows of x, y and yaw, not of shape {poses.shape}")
    if not 2 <= len(poses) <= MAX_DEMONSTRATION_STEPS:
        raise ValueError(f"it must have 2 to {MAX_DEMONSTRATION_STEPS:,} poses, not {len(poses):,}")
    if not np.isfinite(poses).all():
        raise ValueError(f"pose {np.isfinite(poses).all(1).argmin()} is not finite")
    if (poses == poses[0]).all():
        raise ValueError("its poses never change, and it has no actions")
    check_axes(poses)
    moves = Moves.of(poses)
    for step in np.flatnonzero(jumps_in(moves, seconds))[:1]:
        first = moves.frozen_since(step)
        if first < step:
            raise ValueError(stalled_odometry(first, step))
        raise ValueError(
            f"it jumps by {moves.metres[step]:.3g} m and {abs(moves.leftward[step]):.2f} radians "
            f"after pose {step}, as when a robot is localised anew. Add the parts before and after "
            "that as two demonstrations"
        )


def check_axes(*runs: np.ndarray) -> None:
    """Refuse other units and axes, by how far the robot moves and whether it faces that way."""
    usual = _high(np.concatenate([Moves.of(poses).metres for poses in runs]))
    if usual > _LONGEST_USUAL_MOVE:
        raise ValueError(
            f"it moves {usual:.3g} between frames, and the limit is {_LONGEST_USUAL_MOVE} m. Give "
            "poses in metres, or more frames a second"
        )
    cosines = np.concatenate(list(map(_alignments, runs)))
    if len(cosines) and np.mean(np.abs(cosines) < _SIDEWAYS) > 0.25:
        raise ValueError(f"it does not move the way that yaw points. Poses must be {AXES}")
    if len(cosines) >= _STRETCHES_TO_BE_SURE and (cosines < 0).all():
        raise ValueError(f"it only ever moves backwards. Poses must be {AXES}")


def jumps_in(moves: Moves, seconds: np.ndarray | None) -> np.ndarray:
    """Return a mask [T - 1] of the steps that go far beyond what this robot does otherwise."""
    too_far = _is_sudden(moves.metres, seconds, _METRES)
    too_wide = _is_sudden(np.abs(moves.leftward), seconds, _RADIANS)
    is_jump = too_far | too_wide

    # Odometry that has stalled catches up in one step, which need not be long.
    frozen = moves.is_frozen
    follows_stall = np.append([False, False], frozen[:-2] & frozen[1:-1])[: len(frozen)]
    if follows_stall.any():
        for amounts in (moves.metres, np.abs(moves.leftward)):
            usual = _high(amounts[amounts > 0])
            is_jump |= follows_stall & (amounts > max(_SMALLEST_CATCHING_UP, 2.5 * usual))
    return np.asarray(is_jump)


def _is_sudden(amounts: np.ndarray, seconds: np.ndarray | None, bounds: _Bounds) -> np.ndarray:
    """Compare each step with the whole recording, and with its neighbours, which may be faster."""
    durations = 1 if seconds is None else seconds[:-1]
    speeds = amounts / durations

    def exceeds(usual: np.ndarray | float) -> np.ndarray:
        if seconds is None:
            return np.asarray(amounts > np.maximum(bounds.step, 10 * usual))
        return np.asarray(amounts > bounds.slack + durations * np.maximum(bounds.speed, 3 * usual))

    is_sudden = exceeds(_high(speeds))
    if is_sudden.any():
        around = sliding_window_view(np.pad(speeds, _NEIGHBOURS), 2 * _NEIGHBOURS + 1)
        is_sudden &= exceeds(np.median(around, axis=1))
    return is_sudden


def _high(values: np.ndarray) -> float:
    """Return a value that a tenth of them exceed. It is never the largest of several."""
    return float(np.sort(values)[(len(values) - 1) * 9 // 10]) if len(values) else 0.0


def _alignments(poses: np.ndarray) -> np.ndarray:
    """Return the cosine between each stretch of the path and the yaw on it that fits best."""
    places = poses[:, :2].tolist()
    ends = [0]
    for step, place in enumerate(places):
        if math.dist(places[ends[-1]], place) >= _STRETCH:
            ends.append(step)
    if len(ends) == 1:
        return np.empty(0)
    dx, dy = np.diff(poses[ends, :2], axis=0).T
    directions = np.arctan2(dy, dx)
    of_yaws = np.cos(np.repeat(directions, np.diff(ends)) - poses[: ends[-1], 2])
    at_ends = np.cos(directions - poses[ends[1:], 2])
    highest = np.maximum(np.maximum.reduceat(of_yaws, ends[:-1]), at_ends)
    lowest = np.minimum(np.minimum.reduceat(of_yaws, ends[:-1]), at_ends)
    return np.where(highest >= -lowest, highest, lowest)


def stretches_of(mask: np.ndarray) -> list[slice]:
    """Return each longest row of steps for which the mask is True."""
    edges = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
    return [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True)]
