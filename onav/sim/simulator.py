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
from onav.spec.actions import Action
from onav.spec.episode import Goal, GoalObject, GoalView, InsertedObject
from onav.spec.pose import Pose, Vector
from onav.spec.protocol import Protocol
from onav.spec.sensors import Frames, scale_depth
from onav.support.errors import OnavError

PLAN_CELL = 0.1
"""Metres."""


class SimulatorCrash(OnavError):
    """The simulator's process died. Another try in a new one may succeed."""


class SimulatorCard(msgspec.Struct, frozen=True):
    always_stored = ("tested", "no_sliding_workaround")

    name: str
    version: str
    tested: bool = True
    no_sliding_workaround: bool = False


class FloorPlan(NamedTuple):
    navigable: np.ndarray  # bool [Z, X], in cells of PLAN_CELL
    origin: tuple[float, float]  # x and z of the first cell


class Furniture(NamedTuple):
    """An object of a scene instance."""

    instance_id: int
    """In the semantic frames."""
    handle: str
    written_ids: Sequence[int]
    """The ids by which an episode may mean it."""
    position: Vector


class Simulator(ABC):
    runs_elsewhere = False
    """Whether calls wait for another process, so that this one can work meanwhile."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol, self.frame_sources = protocol, protocol.frame_sources
        self.action_space = protocol.action_space
        self.has_semantics = False
        """Whether the loaded scene has instance annotations."""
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
        """Depth is in metres along the optical axis, and 0 where there is nothing."""

    @abstractmethod
    def _render_freely(self, view: GoalView) -> np.ndarray:
        """uint8 [H, W, 3], from a camera of its own."""

    @abstractmethod
    def navmesh_triangles(self) -> np.ndarray:
        """[N, 3 corners, 3]."""

    @abstractmethod
    def labels(self) -> dict[int, str]:
        """Of a scan's annotated objects, by instance id."""

    @abstractmethod
    def set_goal(self, slot: int, view_points: np.ndarray) -> None:
        """Prepare to measure distances to `view_points` [N, 3], replacing the slot's last."""

    @abstractmethod
    def distance(self, slot: int, position: Vector) -> float:
        """Geodesic metres to the slot's nearest view point; inf if no path leads to one."""

    @abstractmethod
    def shortest_path(self, slot: int, position: Vector) -> list[Vector]:
        """The corners of the path that `distance` measures, with both ends. Empty if none."""

    @abstractmethod
    def navmesh_offsets(self, points: np.ndarray) -> np.ndarray:
        """[N]: how far each of `points` [N, 3] is from the navmesh, in metres."""

    @abstractmethod
    def floor_plan(self, height: float) -> FloorPlan: ...

    @abstractmethod
    def move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]: ...

    def instance_ids(self, goal: Goal) -> tuple[int, ...]:
        """What the goal's pixels are in the semantic frames. Empty if that is not known."""
        if not (self.has_semantics or goal.is_inserted):
            return ()
        ids = (item.id if goal.is_inserted else self._instance_id(item) for item in goal.objects)
        return tuple(dict.fromkeys(number for number in ids if number is not None))

    def _instance_id(self, item: GoalObject) -> int | None:
        """HSSD's and ProcTHOR's goals have Habitat's handle as a name, and its number as an id.

        The number depends on Habitat's version, so the name or else the place decides.
        """
        meant = [piece for piece in self.furniture if piece.handle == item.name]
        meant = meant or [piece for piece in self.furniture if item.id in piece.written_ids]
        if (place := item.position) is not None:
            meant.sort(key=lambda piece: math.dist(piece.position, place))
        return meant[0].instance_id if meant else item.id

    def observe(self, pose: Pose, sensors: Collection[str]) -> Frames:
        """Frames as habitat-lab's sensors give them, with depth scaled to 0..1."""
        frames = self._render(pose, sensors) if sensors else {}
        for name, frame in frames.items():
            if (source := self.frame_sources[name]).modality == "depth":
                frames[name] = scale_depth(frame, source.camera)
        return frames

    def photograph(self, view: GoalView) -> np.ndarray:
        """A goal's image."""
        if view.size:
            return self._render_freely(view)
        return self.observe(Pose(view.position, view.rotation), ["rgb"])["rgb"]

    def move(self, pose: Pose, action: int) -> tuple[Pose, bool]:
        """The pose after `action`, and whether the agent collided. Recordings' codes count too."""
        return self.action_space.execute(action, pose, self)

    def close(self) -> None:  # noqa: B027
        """Free what lives outside this process."""
