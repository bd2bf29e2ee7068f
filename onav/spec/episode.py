"""Episodes and demonstrations, whatever form their file had."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from onav.spec.pose import Pose, Quaternion, Vector
from onav.support.fingerprints import fingerprint
from onav.support.limits import TEXT

MAX_DEMONSTRATION_STEPS = 50_000

Source = Literal["reference_replay", "shortest_paths"]
"""Demonstrations are taken from one of these fields."""

_NAMES_OF_NO_SCENE = {"mesh", "mesh_semantic", "habitat", "scene", "model"}


def file_stem(scene_id: str) -> str:
    """Return a scene's file without its endings: `hm3d/TEEsavR23oF.basis.glb` is `TEEsavR23oF`."""
    return PurePosixPath(scene_id).stem.removesuffix(".basis").removesuffix(".scene_instance")


def scene_name(scene_id: str) -> str:
    """Return the file's stem, or else its folder: `room_0/habitat/mesh.ply` is `room_0`."""
    names = [file_stem(scene_id), *reversed(PurePosixPath(scene_id).parent.parts)]
    return next((name for name in names if name not in _NAMES_OF_NO_SCENE), names[0])


def _digest(*arrays: np.ndarray | None) -> str:
    parts = [b"" if array is None else array.tobytes() for array in arrays]
    return hashlib.sha256(b"|".join(parts)).hexdigest()


class GoalObject(NamedTuple):
    """An annotated object that a goal stands for."""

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
    """A free camera has this height and width. Without them the agent stands there and looks."""


@dataclass(frozen=True, eq=False)
class Goal:
    """What an episode asks for.

    Args:
        category: The goal's name. Policies embed it, and scores are broken down by it.
        view_points: The places [N, 3] near which STOP succeeds. Distances are to the nearest.
        objects: The annotated objects that it stands for, each with an `id` and a `position`.
        is_inserted: Whether it is one of Habitat-Web's inserted objects, to which distances are
            straight lines.
        details: Anything else that the task's sensors or scores need, as JSON could hold it.
        is_point: Whether its one view point is the goal itself.
        told: The name that agents are told in place of the category, where that is secret.
        text: An instruction, or any other words for it than its name.
        view: The place where its image is taken.
        route: The positions that an instruction leads along.
        language: The language of its text, such as `hi-IN`. Scores are broken down by it.
        text_id: The number by which RxR's leaderboard knows its text.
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
    language: str | None = None
    text_id: int | None = None

    def __post_init__(self) -> None:
        TEXT.check(len(self.category), "A goal's name")
        TEXT.check(len(self.text or ""), "A goal's text")
        points = np.asarray(self.view_points, np.float32).reshape(-1, 3)
        object.__setattr__(self, "view_points", points)

    @property
    def name(self) -> str:
        """Return the name that agents know the goal by."""
        return self.told or self.category

    @property
    def positions(self) -> list[Vector]:
        """Return the positions of its objects."""
        return [item.position for item in self.objects if item.position]

    @property
    def is_located(self) -> bool:
        """Return True if there is anything to measure a distance to."""
        if self.is_inserted:
            return len(self.positions) > 0
        return len(self.view_points) > 0

    @cached_property
    def digest(self) -> str:
        """Return a digest of its view points."""
        return _digest(self.view_points)

    @cached_property
    def objects_digest(self) -> str:
        """Return a digest of its objects, and of all else that describes it."""
        parts: list[Any] = [self.objects, self.is_inserted]
        if self.details is not None:
            parts.append(self.details)
        parts += filter(None, (self.text, self.view, self.route, self.language, self.text_id))
        return fingerprint(parts)


class Outcome(msgspec.Struct, frozen=True, gc=False):
    """How one rollout did. Those of one episode are in one shard, and have the same `group`."""

    group: int
    reward: float


@dataclass(frozen=True, eq=False)
class Demonstration:
    """The steps that somebody took in an episode."""

    actions: np.ndarray
    """This is what was done, as int8 [T]. It ends at the first STOP if there is one."""
    labels: np.ndarray
    """This is what to learn, as int8 [T]."""
    poses: np.ndarray | None
    """These are the position and rotation after each action [T, 7]. An unknown rotation is NaN."""
    steps_after_stop: int = 0
    is_relabelled: bool = False
    """If True, a policy acted. How it ended then says nothing of its labels' worth."""
    outcome: Outcome | None = None
    of_play: Mapping[str, np.ndarray] = field(default_factory=dict)
    """A rollout that is packed as it is played has these further arrays, [T, ...] each."""


@dataclass(frozen=True, eq=False)
class Episode:
    """A start and a goal in a scene."""

    episode_id: str
    scene_id: str
    """This path is relative to the folder of scenes."""
    scene_config: str | None
    start: Pose
    goal: Goal
    has_inserted_objects: bool = False
    inserted_objects: tuple[InsertedObject, ...] = ()
    """These are also empty if it has some, but the file does not say what and where each is."""
    demonstration: Demonstration | None = None

    @property
    def scene(self) -> str:
        return scene_name(self.scene_id)

    @property
    def identity(self) -> str:
        """Return a digest of the problem posed. Ids repeat in real files, so they cannot serve."""
        start = (self.start.position, self.start.rotation, self.start.tilt)
        return fingerprint(
            (file_stem(self.scene_id), self.episode_id, start, self.goal.category, self.goal.digest)
        )

    @property
    def demonstration_digest(self) -> str:
        shown = self.demonstration
        if shown is None:
            return ""
        digest = _digest(shown.actions, shown.labels, shown.poses)
        if shown.is_relabelled:
            digest += "policy"
        return digest
