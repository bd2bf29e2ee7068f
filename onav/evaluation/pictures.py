"""Episodes seen from above."""

import io
from collections.abc import Iterable

import msgspec
import numpy as np
from PIL import Image

from onav.evaluation.results import Plan, Trace
from onav.sim.environment import Environment
from onav.sim.simulator import PLAN_CELL, Simulator
from onav.spec.episode import Episode
from onav.spec.pose import Vector


class FloorPlans:
    """A scene's navigable area, drawn once for each floor on which an episode starts."""

    def __init__(self, simulator: Simulator, scene: str) -> None:
        self._simulator, self._scene = simulator, scene
        self.drawn: dict[str, Plan] = {}

    def key_of(self, episode: Episode) -> str:
        height = round(2 * episode.start.position[1]) / 2
        key = f"{self._scene} at {height:g} m"
        if key not in self.drawn:
            navigable, origin = self._simulator.floor_plan(height)
            png = io.BytesIO()
            Image.fromarray(np.where(navigable, 250, 190).astype(np.uint8)).save(png, "png")
            rows, columns = navigable.shape
            self.drawn[key] = Plan(png.getvalue(), (*origin, columns * PLAN_CELL, rows * PLAN_CELL))
        return key


def from_above(positions: Iterable[Vector]) -> list[tuple[float, float]]:
    points = [(round(x, 2), round(z, 2)) for x, _, z in positions]
    return [point for i, point in enumerate(points) if i == 0 or point != points[i - 1]]


def trace_of(played: Environment, plan: str, shortest: list[Vector], video: str | None) -> Trace:
    return Trace(
        plan,
        from_above(pose.position for pose in played.poses),
        from_above(played.episode.goal.positions),
        from_above(shortest),
        "".join(str(int(action)) for action in played.actions),
        video or msgspec.UNSET,
    )
