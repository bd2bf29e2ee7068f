"""Checks of a robot's frames and heights. Wrong units would otherwise train without complaint."""

from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

import numpy as np

from onav.ingest.motion_checks import Moves
from onav.spec.actions import Action
from onav.spec.protocol import Camera

_FARTHER_THAN_ANY_WALL = 100.0
_HIGHER_THAN_ANY_STAIRS = 100.0
_NOTICEABLE_MOTION = 0.02
"""A move of so many metres, or a turn of so many radians, changes a frame that has any detail."""
_MOVES_OF_A_STALL = 3
_LEAST_DETAIL = 0.02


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
    check_metres(name, readings)
    if readings.max() <= 1:
        raise ValueError(f"{name} never exceeds 1, so it seems to be normalised. Give it in metres")


def check_metres(name: str, depth: np.ndarray) -> None:
    readings = depth[np.isfinite(depth) & (depth != 0)]
    if readings.size and (depth.dtype.kind != "f" or np.median(readings) > _FARTHER_THAN_ANY_WALL):
        raise ValueError(
            f"{name} must be floating-point metres, but it is {depth.dtype} with a median of "
            f"{np.median(readings):g}. If it is in millimetres, divide it by 1000"
        )


def check_heights(heights: np.ndarray, poses: np.ndarray) -> None:
    if np.isnan(poses).any():
        raise ValueError("heights are of no use without poses")
    if heights.shape != (len(poses),) or not np.isfinite(heights).all():
        raise ValueError(f"heights must be {len(poses)} finite numbers, not {heights.shape}")
    if np.ptp(heights) > _HIGHER_THAN_ANY_STAIRS:
        raise ValueError(f"heights must be in metres, but they span {np.ptp(heights):g}")


def moving_steps(poses: np.ndarray | None, actions: np.ndarray | None) -> np.ndarray:
    """Return a mask [T - 1] of the steps that surely moved the cameras."""
    if poses is not None and np.isfinite(poses).all():
        moves = Moves.of(poses)
        return np.asarray(np.maximum(moves.metres, abs(moves.leftward)) > _NOTICEABLE_MOTION)
    assert actions is not None
    return np.isin(actions[:-1], (Action.TURN_LEFT, Action.TURN_RIGHT))


def stalls_of_camera(
    repeats: Sequence[bool], is_moving: np.ndarray, frame_at: Callable[[int], np.ndarray]
) -> list[range]:
    """Return the stretches of frames that only repeat an earlier one, while the robot goes on.

    `repeats` [T - 1] says which steps left the frame as it was. A bare wall does that too, so a
    frame counts only if it has detail from left to right.
    """
    stalls = []
    first = 0
    for is_repeated, group in groupby(repeats):
        last = first + len(list(group))
        is_suspect = is_repeated and is_moving[first:last].sum() >= _MOVES_OF_A_STALL
        if is_suspect and _has_detail(frame_at(first)):
            stalls.append(range(first + 1, last + 1))
        first = last
    return stalls


def _has_detail(frame: np.ndarray) -> bool:
    values = np.nan_to_num(frame.astype(np.float32), posinf=0)
    return bool(values.std(axis=1).mean() > _LEAST_DETAIL * values.max())


def stalled_camera(name: str, frames: range) -> str:
    return (
        f"its {name} camera stalls: frames {frames[0] - 1} to {frames[-1]} are the same, while the "
        "robot goes on"
    )


def check_camera_runs(name: str, frames: np.ndarray, is_moving: np.ndarray) -> None:
    repeats = [each.tobytes() == later.tobytes() for each, later in pairwise(frames)]
    for stall in stalls_of_camera(repeats, is_moving, frames.__getitem__):
        raise ValueError(stalled_camera(name, stall))
