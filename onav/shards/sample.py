"""One demonstration as it is stored."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Sample:
    scene: str
    episode_id: str
    goal: str
    arrays: dict[str, np.ndarray]
    """actions, labels, any gps and compass, then streams and targets; all [T, ...]."""
    success: bool | None = None
    drift: float | None = None


def inflections(actions: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """bool [T]: where repeating the last action would be wrong. The first step counts."""
    return np.concatenate([[True], labels[1:] != actions[:-1]])


def step_arrays(
    actions: np.ndarray, labels: np.ndarray, gps: np.ndarray, compass: np.ndarray
) -> dict[str, np.ndarray]:
    """The arrays that every sample has, in their stored types."""
    arrays: dict[str, np.ndarray] = {
        "actions": actions.astype(np.int8),
        "labels": labels.astype(np.int8),
        "gps": gps.astype(np.float32),
        "compass": compass.astype(np.float32),
    }
    for name in ("gps", "compass"):
        if len(faults := np.argwhere(~np.isfinite(arrays[name]))):
            raise ValueError(f"its {name} is not finite at step {faults[0][0]}")
    return arrays
