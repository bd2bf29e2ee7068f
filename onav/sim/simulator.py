"""What onav asks of a simulator.

The agent's pose lives outside, so one loaded scene serves many episodes at once. Sensors and
metrics are computed above this interface, the same way for every back end.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from onav.sim.scene_files import SceneFiles
from onav.spec.action_space import DiscreteActions
from onav.spec.actions import Action
from onav.spec.episode import Goal, GoalObject, GoalView, InsertedObject
from onav.spec.pose import Pose, Vector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, scale_depth
from onav.support.errors import OnavError

PLAN_CELL = 0.1
"""A floor plan's cells are this many metres wide."""


class SimulatorCrash(OnavError):
    """The simulator's process died. Another try in a new one may succeed."""


class SimulatorCard(msgspec.Struct, frozen=True):
    """The simulator that made a result, as result files name it."""

    always_stored = ("tested", "no_sliding_workaround")

    name: str
    version: str
    tested: bool = True
    no_sliding_workaround: bool = False


class FloorPlan(NamedTuple):
    """The cells of one floor on which the body can stand."""

    navigable: np.ndarray  # bool [Z, X], in cells of PLAN_CELL
    origin: tuple[float, float]  # x and z of the first cell


class Furniture(NamedTuple):
    """An object of a scene instance."""

    instance_id: int
    """The semantic frames show it by this id."""
    handle: str
    written_ids: Sequence[int]
    """An episode may mean it by any of these ids."""
    position: Vector
    label: str
    """This is its category if its dataset has a lexicon, and otherwise the name of its model."""


class Simulator(ABC):
    """A back end, which holds one scene at a time. It moves poses, renders them and measures."""

    runs_elsewhere = False
    """If True, calls wait for another process, so that this one can work meanwhile."""
    is_flat = False
    """If True, each of its scenes is one level floor."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.frame_sources = protocol.frame_sources
        self._discrete_actions = DiscreteActions(protocol.tilt_degrees)
        self.has_semantics = False
        """This is True while the loaded scene has instance annotations."""
        self.furniture: list[Furniture] = []

    @abstractmethod
    def card(self) -> SimulatorCard: ...

    @abstractmethod
    def load(self, scene: SceneFiles) -> None: ...

    @abstractmethod
    def insert(self, objects: tuple[InsertedObject, ...]) -> None:
        """Put these into the scene and its navmesh, in place of the last. Then set goals again."""

    @abstractmethod
    def _render(self, pose: Pose, sensors: Collection[str]) -> Frames:
        """Return the frames. Depth is in metres along the optical axis, and 0 for nothing."""

    @abstractmethod
    def _render_freely(self, view: GoalView) -> np.ndarray:
        """Return uint8 [H, W, 3] from a camera that is not on the body."""

    @abstractmethod
    def navmesh_triangles(self) -> np.ndarray:
        """Return the navmesh as [N, 3 corners, 3]."""

    @abstractmethod
    def labels(self) -> dict[int, str]:
        """Return the label of each of a scan's annotated objects, by instance id."""

    @abstractmethod
    def set_goal(self, slot: int, view_points: np.ndarray) -> None:
        """Prepare to measure distances to `view_points` [N, 3], replacing the slot's last."""

    @abstractmethod
    def distance(self, slot: int, position: Vector) -> float:
        """Return the geodesic metres to the slot's nearest view point, or inf without a path."""

    @abstractmethod
    def shortest_path(self, slot: int, position: Vector) -> list[Vector]:
        """Return the corners of the path that `distance` measures with both ends, or else none."""

    @abstractmethod
    def navmesh_offsets(self, points: np.ndarray) -> np.ndarray:
        """Return the metres [N] from each of `points` [N, 3] to the navmesh."""

    @abstractmethod
    def floor_plan(self, height: float) -> FloorPlan: ...

    @abstractmethod
    def move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]: ...

    @abstractmethod
    def drive(
        self, pose: Pose, linear: float, angular: float, seconds: float
    ) -> tuple[Pose, bool]: ...

    def instance_ids(self, goal: Goal) -> tuple[int, ...]:
        """Return the goal's ids in the semantic frames, or none if they are not known."""
        if goal.is_inserted:
            ids = [item.id for item in goal.objects]
        elif self.has_semantics:
            ids = [self._instance_id(item) for item in goal.objects]
        else:
            return ()
        return tuple(dict.fromkeys(number for number in ids if number is not None))

    def _instance_id(self, item: GoalObject) -> int | None:
        """Find a goal's object among the furniture. HSSD and ProcTHOR give its handle and number.

        The number depends on Habitat's version, so the name or else the place decides.
        """
        meant = [piece for piece in self.furniture if piece.handle == item.name]
        if not meant:
            meant = [piece for piece in self.furniture if item.id in piece.written_ids]
        if not meant:
            return item.id
        place = item.position
        if place is not None:
            meant.sort(key=lambda piece: math.dist(piece.position, place))
        return meant[0].instance_id

    def observe(self, pose: Pose, sensors: Collection[str]) -> Frames:
        """Return frames as habitat-lab's sensors give them, with depth scaled to 0..1."""
        if not sensors:
            return {}
        frames = self._render(pose, sensors)
        for name, frame in frames.items():
            source = self.frame_sources[name]
            if source.modality == "depth":
                frames[name] = scale_depth(frame, source.camera)
        return frames

    def photograph(self, view: GoalView) -> np.ndarray:
        """Return a goal's image."""
        if view.size:
            return self._render_freely(view)
        return self.observe(Pose(view.position, view.rotation), ["rgb"])["rgb"]

    def move(self, pose: Pose, action: int) -> tuple[Pose, bool]:
        """Return the pose after a discrete action under any protocol, and any collision."""
        return self._discrete_actions.execute(action, pose, self)

    def close(self) -> None:  # noqa: B027
        """Free what lives outside this process."""
