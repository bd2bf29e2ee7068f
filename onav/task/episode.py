"""Episodes and demonstrations, whatever form their file had."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath

import numpy as np

from onav.support.fingerprints import fingerprint
from onav.task.pose import Pose, Vector


def scene_name(scene_id: str) -> str:
    """`hm3d/val/00800-TEEsavR23oF/TEEsavR23oF.basis.glb` is `TEEsavR23oF`."""
    return PurePosixPath(scene_id).stem.removesuffix(".basis")


def _digest(*arrays: np.ndarray | None) -> str:
    return hashlib.sha256(b"|".join(b"" if a is None else a.tobytes() for a in arrays)).hexdigest()


@dataclass(frozen=True, eq=False)
class Goal:
    """Every object of one category in one scene."""

    category: str
    object_ids: tuple[int, ...]
    positions: tuple[Vector, ...]
    view_points: np.ndarray  # float32 [N, 3]

    @cached_property
    def digest(self) -> str:
        return _digest(self.view_points)


@dataclass(frozen=True, eq=False)
class Demonstration:
    actions: np.ndarray  # int8 [T]: what was done, ending at the first STOP if there is one
    labels: np.ndarray  # int8 [T]: what to learn
    poses: np.ndarray | None  # float64 [T, 7]: position and rotation after each action
    steps_after_stop: int = 0


@dataclass(frozen=True, eq=False)
class Episode:
    episode_id: str
    scene_id: str
    """Relative to the folder of scenes."""
    scene_config: str | None
    start: Pose
    goal: Goal
    has_inserted_objects: bool = False
    demonstration: Demonstration | None = None

    @property
    def scene(self) -> str:
        return scene_name(self.scene_id)

    @property
    def identity(self) -> str:
        """A digest of the problem posed. Ids repeat in real files, so they cannot serve."""
        start = (self.start.position, self.start.rotation, self.start.tilt)
        return fingerprint(
            (self.scene, self.episode_id, start, self.goal.category, self.goal.digest)
        )

    @property
    def demonstration_digest(self) -> str:
        shown = self.demonstration
        return "" if shown is None else _digest(shown.actions, shown.labels, shown.poses)
