"""Episodes seen from above."""

import io

import numpy as np
from PIL import Image

from onav.agents.environment import Environment
from onav.evaluation.results import Plan, Trace
from onav.sim.interface import PLAN_CELL, Simulator
from onav.task.episode import Episode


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


def trace_of(played: Environment, plan: str) -> Trace:
    def flat(positions: list[tuple[float, float, float]]) -> list[tuple[float, float]]:
        points = [(round(x, 2), round(z, 2)) for x, _, z in positions]
        return [point for i, point in enumerate(points) if i == 0 or point != points[i - 1]]

    return Trace(
        plan, flat([pose.position for pose in played.poses]), flat(played.episode.goal.positions)
    )
