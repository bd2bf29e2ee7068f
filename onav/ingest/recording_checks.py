"""Checks of a robot's arrays. Wrong units and axes would otherwise train without complaint."""

import math

import numpy as np

from onav.spec.actions import BODY_ACTIONS, Action
from onav.spec.episode import MAX_DEMONSTRATION_STEPS
from onav.spec.pose import wrap_angle
from onav.spec.protocol import Camera, Protocol

_FARTHER_THAN_ANY_WALL = 100.0
_HIGHER_THAN_ANY_STAIRS = 100.0
_LONGEST_USUAL_MOVE = 3
_STRETCH = 0.15
"""Over so many metres, the way that a robot moves stands out from the noise of its poses."""
_STRETCHES_TO_BE_SURE = 10
_AXES = "x forward and y to the left in metres, and yaw in radians, anticlockwise from x"


def check_rgb(name: str, rgb: np.ndarray, steps: int, camera: Camera) -> None:
    shape = (steps, camera.height, camera.width, 3)
    if rgb.shape != shape or rgb.dtype != np.uint8:
        raise ValueError(
            f"{name} must be uint8 of shape {shape}, not {rgb.dtype} of {rgb.shape}. That is a "
            "frame for each step, at the size of the camera in the recipe's protocol"
        )


def check_depth(name: str, depth: np.ndarray, steps: int, camera: Camera) -> None:
    shape = (steps, camera.height, camera.width)
    if depth.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {depth.shape}")
    sampled = depth[:, ::4, ::4]
    readings = sampled[np.isfinite(sampled) & (sampled != 0)]
    if not readings.size or readings.min() < 0:
        raise ValueError(f"{name} must be positive, with 0 or NaN only where there is no reading")
    if depth.dtype.kind != "f" or np.median(readings) > _FARTHER_THAN_ANY_WALL:
        raise ValueError(
            f"{name} must be floating-point metres, but it is {depth.dtype} with a median of "
            f"{np.median(readings):g}. If it is in millimetres, divide it by 1000"
        )
    if readings.max() <= 1:
        raise ValueError(f"{name} never exceeds 1, so it seems to be normalised. Give it in metres")


def check_heights(heights: np.ndarray, poses: np.ndarray) -> None:
    if np.isnan(poses).any():
        raise ValueError("heights are of no use without poses")
    if heights.shape != (len(poses),) or not np.isfinite(heights).all():
        raise ValueError(f"heights must be {len(poses)} finite numbers, not {heights.shape}")
    if np.ptp(heights) > _HIGHER_THAN_ANY_STAIRS:
        raise ValueError(f"heights must be in metres, but they span {np.ptp(heights):g}")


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
    _check_turns(poses, actions[:-1], protocol)
    _check_strides(poses, actions[:-1], protocol)


def check_path(poses: np.ndarray) -> None:
    """Check poses that come with no actions, by whether the robot moves the way that it faces."""
    if poses.ndim != 2 or poses.shape[1] != 3:
        raise ValueError(f"poses must be rows of x, y and yaw, not of shape {poses.shape}")
    if not 2 <= len(poses) <= MAX_DEMONSTRATION_STEPS:
        raise ValueError(f"it must have 2 to {MAX_DEMONSTRATION_STEPS:,} poses, not {len(poses):,}")
    if not np.isfinite(poses).all():
        raise ValueError(f"pose {np.isfinite(poses).all(1).argmin()} is not finite")
    if (poses == poses[0]).all():
        raise ValueError("its poses never change, and it has no actions")
    _check_moves(np.linalg.norm(np.diff(poses[:, :2], axis=0), axis=1))

    cosines = _alignments(poses)
    is_sideways = np.abs(cosines) < math.cos(math.radians(25))
    if len(cosines) and np.mean(is_sideways) > 0.25:
        raise ValueError(f"it does not move the way that yaw points. Poses must be {_AXES}")
    if len(cosines) >= _STRETCHES_TO_BE_SURE and (cosines < 0).all():
        raise ValueError(f"it only ever moves backwards. Poses must be {_AXES}")


def _check_moves(metres: np.ndarray) -> None:
    usual = float(np.quantile(metres, 0.9))
    if usual > _LONGEST_USUAL_MOVE:
        raise ValueError(
            f"it moves {usual:.3g} between frames, and the limit is {_LONGEST_USUAL_MOVE} m. Give "
            "poses in metres, or more frames a second"
        )
    if metres.max() > max(1, 10 * usual):
        raise ValueError(
            f"it jumps by {metres.max():.3g} m after pose {metres.argmax()}, as when a robot is "
            "localised anew. Add the parts before and after that as two demonstrations"
        )


def _alignments(poses: np.ndarray) -> np.ndarray:
    """Return the cosine between each stretch of the path and the yaw on it that fits best."""
    cosines = []
    places = poses[:, :2].tolist()
    start = 0
    for end, place in enumerate(places):
        if math.dist(places[start], place) >= _STRETCH:
            dx, dy = np.subtract(place, places[start])
            of_yaws = np.cos(math.atan2(dy, dx) - poses[start : end + 1, 2])
            cosines.append(of_yaws[np.abs(of_yaws).argmax()])
            start = end
    return np.array(cosines)


def _check_turns(poses: np.ndarray, done: np.ndarray, protocol: Protocol) -> None:
    leftward = np.array([wrap_angle(angle) for angle in np.diff(poses[:, 2])])
    left_turns = leftward[done == Action.TURN_LEFT]
    right_turns = -leftward[done == Action.TURN_RIGHT]
    turns = np.concatenate([left_turns, right_turns])
    expected = math.radians(protocol.turn_degrees)
    if len(turns) and not 0.5 < np.median(turns) / expected < 1.5:
        raise ValueError(
            f"a turn should change yaw by {expected:.2f} toward its side, but changes it by "
            f"{np.median(turns):.2f}. Poses must be {_AXES}, each from before its action"
        )


def _check_strides(poses: np.ndarray, done: np.ndarray, protocol: Protocol) -> None:
    forward = done == Action.MOVE_FORWARD
    if not forward.any():
        return
    dx, dy = np.diff(poses[:, :2], axis=0).T
    yaw = poses[:-1, 2]
    lengths = np.hypot(dx, dy)
    stride = float(np.quantile(lengths[forward], 0.9, method="higher"))
    if not 0.5 < stride / protocol.forward_step < 1.5:
        raise ValueError(
            f"MOVE_FORWARD should move {protocol.forward_step} m, but moves {stride:.3g}. "
            f"Poses must be {_AXES}"
        )
    full = forward & (lengths > stride / 2)
    alignment = (dx * np.cos(yaw) + dy * np.sin(yaw))[full] / lengths[full]
    if np.mean(alignment < math.cos(math.radians(25))) > 0.25:
        raise ValueError(f"MOVE_FORWARD does not go where yaw points. Poses must be {_AXES}")
