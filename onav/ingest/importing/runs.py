"""A robot's continuous recording as runs without a break, and the frames to keep of each."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from onav.ingest.importing.source import Recording
from onav.ingest.motion_checks import Moves, jumps_in

LONGEST_WAIT = 2.0
"""The rest of a wait of more seconds is left out, or a policy would learn to wait."""
_STILL_METRES = 0.02
_STILL_RADIANS = math.radians(2)
_STILL_COSINE = math.cos(_STILL_RADIANS)
_TURN_BETWEEN_FRAMES = math.radians(15)
"""Where frames are taken by distance, so much turning takes one too."""
_SLACK = 0.999
"""Rounding must not make a robot fall just short of a distance that it went."""

_SHORTEST_GAP = 0.5
_INTERVALS_OF_A_GAP = 2.5

GAP = "gap in time"
JUMP = "jump in pose"


def longest_silence(interval: float) -> float:
    """Return the most seconds that are no gap, for a sensor that usually has this interval."""
    return max(_SHORTEST_GAP, _INTERVALS_OF_A_GAP * interval)


def breaks_in(recording: Recording) -> dict[int, str]:
    """Return the cause of each break, by the first step after it."""
    is_jump = jumps_in(Moves.of(recording.planar_poses), recording.seconds)
    breaks = dict.fromkeys((np.flatnonzero(is_jump) + 1).tolist(), JUMP)
    return dict(sorted((breaks | dict.fromkeys(recording.gaps, GAP)).items()))


def unbroken_runs(recording: Recording, breaks: dict[int, str]) -> Iterator[Recording]:
    """Cut at the breaks. Poses that stood still before a jump had stalled, and are in no run."""
    moves = Moves.of(recording.planar_poses)
    for start, end in pairwise([0, *breaks, len(recording)]):
        if breaks.get(end) == JUMP:
            end = max(start, moves.frozen_since(end - 1)) + 1
        yield recording.only(slice(start, end))


def _times(seconds: np.ndarray) -> np.ndarray:
    return np.append(0, np.cumsum(seconds[:-1]))


def at_rate(seconds: np.ndarray, rate: float) -> np.ndarray:
    """Return the steps that are nearest to the ticks of a clock with this rate."""
    times = _times(seconds)
    bounds = np.concatenate([[0], (times[:-1] + times[1:]) / 2, [times[-1] + seconds[-1] / 2]])
    ticks_before = np.ceil(bounds * rate)
    return np.flatnonzero(np.diff(ticks_before) > 0)


def _on_leaving(poses: np.ndarray, metres: float, radians: float) -> np.ndarray:
    """Return the first step, and each that has moved or turned so far from the last such."""
    rows = poses.tolist()
    steps = [0]
    for step, (x, y, yaw) in enumerate(rows):
        last_x, last_y, last_yaw = rows[steps[-1]]
        turned = abs(math.remainder(yaw - last_yaw, math.tau))
        if math.hypot(x - last_x, y - last_y) >= metres * _SLACK or turned >= radians * _SLACK:
            steps.append(step)
    return np.array(steps)


def at_distance(poses: np.ndarray, metres: float) -> np.ndarray:
    """Return steps that lie so far apart, with further ones where it turns."""
    return _on_leaving(poses, metres, _TURN_BETWEEN_FRAMES)


def without_long_waits(poses: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Return the steps that come within `LONGEST_WAIT` of the robot's latest motion."""
    times = _times(seconds)
    arrivals = _on_leaving(poses, _STILL_METRES, _STILL_RADIANS)
    latest = arrivals[np.searchsorted(arrivals, np.arange(len(poses)), side="right") - 1]
    return np.flatnonzero(times - times[latest] <= LONGEST_WAIT)


def is_standing(poses: np.ndarray) -> bool:
    """Return True if the robot never leaves its first pose."""
    x, y, turned = (poses - poses[0]).T
    return bool(np.hypot(x, y).max() < _STILL_METRES and np.cos(turned).min() > _STILL_COSINE)
