"""What onav asks of a simulator.

The agent's pose lives outside, so one loaded scene serves many episodes at once. Sensors and
metrics are computed above this interface, the same way for every back end.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import NamedTuple

import msgspec
import numpy as np

from onav.support.errors import OnavError
from onav.task.actions import Action
from onav.task.pose import Pose, Vector, tilt_change
from onav.task.protocol import Protocol
from onav.task.scenes import SceneFiles
from onav.task.sensors import Frames, Sensor, scale_depth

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


class Simulator(ABC):
    runs_elsewhere = False
    """Whether calls wait for another process, so that this one can work meanwhile."""

    def __init__(self, protocol: Protocol) -> None:
        self.protocol = protocol
        self.has_semantics = False
        """Whether the loaded scene has instance annotations."""

    @abstractmethod
    def card(self) -> SimulatorCard: ...

    @abstractmethod
    def load(self, scene: SceneFiles) -> None: ...

    @abstractmethod
    def _render(self, pose: Pose, sensors: Collection[Sensor]) -> Frames:
        """Depth is in metres along the optical axis, and 0 where there is nothing."""

    @abstractmethod
    def set_goal(self, slot: int, view_points: np.ndarray) -> None:
        """Prepare to measure distances to `view_points` [N, 3], replacing the slot's last."""

    @abstractmethod
    def distance(self, slot: int, position: Vector) -> float:
        """Geodesic metres to the slot's nearest view point; inf if no path leads to one."""

    @abstractmethod
    def floor_plan(self, height: float) -> FloorPlan: ...

    @abstractmethod
    def _move_body(self, pose: Pose, action: Action) -> tuple[Pose, bool]: ...

    def observe(self, pose: Pose, sensors: Collection[Sensor]) -> Frames:
        """Frames as habitat-lab's sensors give them, with depth scaled to 0..1."""
        frames = self._render(pose, sensors) if sensors else {}
        if "depth" in frames:
            frames["depth"] = scale_depth(frames["depth"], self.protocol.camera)
        return frames

    def move(self, pose: Pose, action: int) -> tuple[Pose, bool]:
        """The pose after `action`, and whether the agent collided."""
        if action in (Action.STOP, Action.LOOK_UP, Action.LOOK_DOWN):
            tilt = pose.tilt + tilt_change(action, self.protocol.tilt_degrees)
            return pose._replace(tilt=tilt), False
        return self._move_body(pose, Action(action))

    def close(self) -> None:  # noqa: B027
        """Free what lives outside this process."""
