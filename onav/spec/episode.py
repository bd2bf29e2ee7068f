"""Episodes and demonstrations, whatever form their file had."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import numpy as np

from onav.spec.pose import Pose, Quaternion, Vector
from onav.support.fingerprints import fingerprint
from onav.support.limits import TEXT

MAX_DEMONSTRATION_STEPS = 50_000

Source = Literal["reference_replay", "shortest_paths"]
"""The field that demonstrations are taken from."""

_NAMES_OF_NO_SCENE = {"mesh", "mesh_semantic", "habitat", "scene", "model"}


def file_stem(scene_id: str) -> str:
    """`hm3d/val/00800-TEEsavR23oF/TEEsavR23oF.basis.glb` is `TEEsavR23oF`."""
    return PurePosixPath(scene_id).stem.removesuffix(".basis").removesuffix(".scene_instance")


def scene_name(scene_id: str) -> str:
    """Its file's stem, or else its folder's: `room_0/habitat/mesh_semantic.ply` is `room_0`."""
    names = [file_stem(scene_id), *reversed(PurePosixPath(scene_id).parent.parts)]
    return next((name for name in names if name not in _NAMES_OF_NO_SCENE), names[0])


def _digest(*arrays: np.ndarray | None) -> str:
    return hashlib.sha256(b"|".join(b"" if a is None else a.tobytes() for a in arrays)).hexdigest()


class GoalObject(NamedTuple):
    id: int | None
    name: str | None
    position: Vector | None


class InsertedObject(NamedTuple):
    """An object that Habitat-Web puts into the scene for one episode."""

    id: int
    template: str
    category: str | None
    scale: float
    position: Vector
    rotation: Quaternion


class GoalView(NamedTuple):
    """Where a goal's image is taken."""

    position: Vector
    rotation: Quaternion
    hfov_degrees: float | None = None
    size: tuple[int, int] | None = None
    """Height and width of a free camera. Without them, it is the agent's, standing there."""


@dataclass(frozen=True, eq=False)
class Goal:
    """What an episode asks for.

    Args:
        category: Its name. Policies embed it, and scores are broken down by it.
        view_points: [N, 3]. Distances are measured to the nearest, and STOP near one succeeds.
        objects: The annotated objects that it stands for, each with an `id` and a `position`.
        is_inserted: Whether it is one of Habitat-Web's inserted objects, to which distances are
            straight lines.
        details: Anything else that the task's sensors or scores need, as JSON could hold it.
        is_point: Whether its one view point is the goal itself.
        told: What agents are told in place of the category, where that is secret.
        text: An instruction, or any other words for it than its name.
        view: Where its image is taken.
        route: The positions that an instruction leads along.
    """

    category: str
    view_points: np.ndarray
    objects: tuple[GoalObject, ...] = ()
    is_inserted: bool = False
    details: Any = None
    is_point: bool = False
    told: str | None = None
    text: str | None = None
    view: GoalView | None = None
    route: tuple[Vector, ...] = ()

    def __post_init__(self) -> None:
        TEXT.check(len(self.category), "A goal's name")
        TEXT.check(len(self.text or ""), "A goal's text")
        points = np.asarray(self.view_points, np.float32).reshape(-1, 3)
        object.__setattr__(self, "view_points", points)

    @property
    def name(self) -> str:
        """What agents know it by."""
        return self.told or self.category

    @property
    def positions(self) -> list[Vector]:
        """Of its objects."""
        return [item.position for item in self.objects if item.position]

    @property
    def is_located(self) -> bool:
        """Whether there is anything to measure a distance to."""
        return len(self.positions if self.is_inserted else self.view_points) > 0

    @cached_property
    def digest(self) -> str:
        """Of its view points."""
        return _digest(self.view_points)

    @cached_property
    def objects_digest(self) -> str:
        """Of its objects, and of all else that describes it."""
        details = [] if self.details is None else [self.details]
        details += filter(None, (self.text, self.view, self.route))
        return fingerprint((self.objects, self.is_inserted, *details))


@dataclass(frozen=True, eq=False)
class Demonstration:
    actions: np.ndarray  # int8 [T]: what was done, ending at the first STOP if there is one
    labels: np.ndarray  # int8 [T]: what to learn
    poses: np.ndarray | None  # float64 [T, 7]: position and rotation after each action
    """A rotation that was not recorded is NaN."""
    steps_after_stop: int = 0
    is_relabelled: bool = False
    """Whether a policy acted. How it ended then says nothing of its labels' worth."""


@dataclass(frozen=True, eq=False)
class Episode:
    episode_id: str
    scene_id: str
    """Relative to the folder of scenes."""
    scene_config: str | None
    start: Pose
    goal: Goal
    has_inserted_objects: bool = False
    inserted_objects: tuple[InsertedObject, ...] = ()
    """Empty also if it has some, but the file does not say what and where each is."""
    demonstration: Demonstration | None = None

    @property
    def scene(self) -> str:
        return scene_name(self.scene_id)

    @property
    def identity(self) -> str:
        """A digest of the problem posed. Ids repeat in real files, so they cannot serve."""
        start = (self.start.position, self.start.rotation, self.start.tilt)
        return fingerprint(
            (file_stem(self.scene_id), self.episode_id, start, self.goal.category, self.goal.digest)
        )

    @property
    def demonstration_digest(self) -> str:
        shown = self.demonstration
        if shown is None:
            return ""
        return _digest(shown.actions, shown.labels, shown.poses) + "policy" * shown.is_relabelled
