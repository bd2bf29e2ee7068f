"""What follows each step of a demonstration: its next actions, and its next poses.

A future counts only as far as the demonstrator did what its labels say. Where noise or a learner
did something else, all that follows is masked.
"""

import numpy as np

from onav.spec.actions import Action
from onav.spec.motions import seen_from
from onav.spec.odometer import LONGEST_MOVE
from onav.spec.streams import Arrays

MASKED = -1


def planar_poses(gps: np.ndarray, compass: np.ndarray) -> np.ndarray:
    """Return [T, 3] with the axes of waypoints. The heading goes on counting past half a turn."""
    return np.column_stack([gps[:, 0], -gps[:, 1], np.unwrap(compass)]).astype(np.float32)


def _first_at_or_after(is_marked: np.ndarray) -> np.ndarray:
    """Return for each step the first marked one from there on, or else the last step."""
    steps = np.arange(len(is_marked))
    marked = np.where(is_marked, steps, steps[-1])
    return np.minimum.accumulate(marked[::-1])[::-1]


def _ends_of_futures(labels: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Return for each step the last one that its labels are known to lead to."""
    return _first_at_or_after((labels != actions) | (labels == Action.STOP))


def chunks(labels: np.ndarray, actions: np.ndarray, length: int) -> np.ndarray:
    """Return each step's label and those that follow it, as [T, length]."""
    ends = _ends_of_futures(labels, actions)[:, None]
    later = np.arange(len(labels))[:, None] + np.arange(length)
    return np.where(later <= ends, labels[np.minimum(later, ends)], MASKED)


def waypoints(
    poses: np.ndarray, labels: np.ndarray, actions: np.ndarray, horizon: int, spacing: int
) -> Arrays:
    """Return `waypoints` [T, horizon, 3], `is_known` [T, horizon] and `stops` [T, horizon].

    A STOP between two waypoints is the last waypoint. `stops` is 1 at the place of a STOP, and
    its places are the step's own and all waypoints but the last.
    """
    moves = np.linalg.norm(np.diff(poses[:, :2], axis=0, append=poses[-1:, :2]), axis=1)
    before_jumps = _first_at_or_after(moves > LONGEST_MOVE)
    ends = np.minimum(_ends_of_futures(labels, actions), before_jumps)[:, None]
    ends_in_stop = labels[ends] == Action.STOP
    earlier = np.arange(len(labels))[:, None] + spacing * np.arange(horizon)
    later = earlier + spacing
    is_known = (later <= ends) | (ends_in_stop & (earlier < ends))
    path = seen_from(poses[:, None], poses[np.minimum(later, ends)])

    is_reached = np.column_stack([np.ones(len(labels), bool), is_known[:, :-1]])
    stops = np.where(is_reached, ends_in_stop & (earlier >= ends), MASKED)
    return {"waypoints": path * is_known[..., None], "is_known": is_known, "stops": stops}


def looks(is_shown: np.ndarray, stride: int, random: np.random.Generator | None) -> np.ndarray:
    """Return the steps that a policy sees if it looks every `stride` steps, and where `is_shown`.

    With `random`, a quarter of its gaps are drawn anew, since a collision cuts a gap short when it
    acts.
    """
    steps = len(is_shown)
    gaps = np.full(steps, stride)
    if random is not None:
        is_drawn = random.random(steps) < 0.25
        gaps[is_drawn] = random.integers(1, stride + 1, is_drawn.sum())
    seen = [0]
    for step in range(1, steps):
        if is_shown[step] or step == seen[-1] + gaps[seen[-1]]:
            seen.append(step)
    return np.array(seen)
