"""Checks of a robot's frames and heights. Wrong units would otherwise train without complaint."""

from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from onav.ingest.motion_checks import Moves, stretches_of, turn_sides
from onav.spec.protocol import Camera

_FARTHER_THAN_ANY_WALL = 100.0
_HIGHER_THAN_ANY_STAIRS = 100.0
_NOTICEABLE_MOTION = 0.2
"""So many metres or radians change a frame that has any detail."""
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
    check_depth_units(name, depth[:, ::4, ::4])


def check_depth_units(name: str, sampled: np.ndarray) -> None:
    readings = sampled[np.isfinite(sampled) & (sampled != 0)]
    if not readings.size or readings.min() < 0:
        raise ValueError(f"{name} must be positive, with 0 or NaN only where there is no reading")
    if sampled.dtype.kind != "f" or np.median(readings) > _FARTHER_THAN_ANY_WALL:
        raise ValueError(
            f"{name} must be floating-point metres, but it is {sampled.dtype} with a median of "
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


def known_poses(poses: np.ndarray | None, actions: np.ndarray | None) -> np.ndarray:
    """Return the poses [T, 3]. Without odometry only the turns are sure, since walls stop moves."""
    if poses is not None and np.isfinite(poses).all():
        return poses
    assert actions is not None
    yaw = np.append(0, np.cumsum(turn_sides(actions[:-1]))) * _NOTICEABLE_MOTION
    return np.outer(yaw, (0, 0, 1))


def stalls_of_camera(
    repeats: Sequence[bool], poses: np.ndarray, frame_at: Callable[[int], np.ndarray]
) -> list[range]:
    """Return the stretches of frames that only repeat an earlier one, while the robot goes on.

    `repeats` [T - 1] says which steps left the frame as it was. A bare wall does that too, so a
    frame counts only if it has detail from left to right.
    """
    stalls = []
    for steps in stretches_of(np.array(repeats, bool)):
        passed = poses[steps.start : steps.stop + 1]
        moves = np.count_nonzero(~Moves.of(passed).is_frozen)
        extent = max(*np.ptp(passed[:, :2], axis=0), np.ptp(np.unwrap(passed[:, 2])))
        is_suspect = moves >= _MOVES_OF_A_STALL and extent >= _NOTICEABLE_MOTION
        if is_suspect and _has_detail(frame_at(steps.start)):
            stalls.append(range(steps.start + 1, steps.stop + 1))
    return stalls


def _has_detail(frame: np.ndarray) -> bool:
    values = np.nan_to_num(frame.astype(np.float32), posinf=0)
    return bool(values.std(axis=1).mean() > _LEAST_DETAIL * values.max())


def stalled_camera(name: str, first: int, last: int) -> str:
    return (
        f"its {name} camera stalls: frames {first} to {last} are the same, while the robot goes on"
    )


def check_camera_runs(name: str, frames: np.ndarray, poses: np.ndarray) -> None:
    repeats = [each.tobytes() == later.tobytes() for each, later in pairwise(frames)]
    for stall in stalls_of_camera(repeats, poses, frames.__getitem__):
        raise ValueError(stalled_camera(name, stall[0] - 1, stall[-1]))
