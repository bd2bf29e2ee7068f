"""Episodes seen from above."""

import io
import math
import textwrap
from pathlib import Path

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageOps

from onav.evaluation.results import Plan, Trace
from onav.sim.environment import Environment
from onav.sim.simulator import PLAN_CELL, Simulator
from onav.spec.actions import Action, Decision
from onav.spec.episode import Episode
from onav.spec.sensors import Observation
from onav.support.errors import OnavError
from onav.support.files import draft_beside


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


_HEIGHT, _BARS_WIDTH, _FRAMES_PER_SECOND = 240, 208, 8
_PATH, _GOAL, _INK = "#2563eb", "#16a34a", "#111827"


class Video:
    def __init__(self, path: Path, plan: Plan, aspect: float) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._draft = path, draft_beside(path)
        self._view = (8 * round(_HEIGHT * aspect / 8), _HEIGHT)
        self._size = (2 * self._view[0] + _HEIGHT + _BARS_WIDTH, _HEIGHT)
        self._left, self._top, width, height = plan.bounds
        self._scale = _HEIGHT / max(width, height)
        size = (round(width * self._scale), round(height * self._scale))
        self._plan = Image.open(io.BytesIO(plan.png)).resize(size, Image.Resampling.NEAREST)
        self._writer = imageio_ffmpeg.write_frames(
            self._draft, self._size, fps=_FRAMES_PER_SECOND, output_params=["-f", "mp4"]
        )
        self._writer.send(None)
        self._frames = 0
        self._goal_image: Image.Image | None = None

    def add(self, played: Environment, seen: Observation, decision: Decision) -> None:
        frame = Image.new("RGB", self._size, "white")
        pictures = (seen.frames["rgb"], (255 * seen.frames["depth"]).astype(np.uint8))
        for column, picture in enumerate(pictures):
            enlarged = Image.fromarray(picture).resize(self._view, Image.Resampling.NEAREST)
            frame.paste(enlarged, (column * self._view[0], 0))
        frame.paste(self._plan, (2 * self._view[0], 0))
        self._draw_goal(frame, played)
        pen = ImageDraw.Draw(frame)
        self._draw_map(pen, played)
        self._draw_choice(pen, played, decision)
        try:
            self._writer.send(frame.tobytes())
        except OSError:
            raise self._failure() from None
        self._frames += 1

    def _draw_goal(self, frame: Image.Image, played: Environment) -> None:
        """Over the depth frame."""
        goal, (width, height) = played.episode.goal, self._view
        if goal.view and self._goal_image is None:
            self._goal_image = Image.fromarray(played.simulator.photograph(goal.view))
            self._goal_image = ImageOps.contain(self._goal_image, (width // 2, height // 2))
        if self._goal_image:
            frame.paste(self._goal_image, (width, 0))
        if goal.text:
            lines, pen = textwrap.fill(goal.text, width // 7), ImageDraw.Draw(frame)
            pen.text((width + 4, 4), lines, "white", font_size=12, stroke_width=2, stroke_fill=_INK)

    def _draw_map(self, pen: ImageDraw.ImageDraw, played: Environment) -> None:
        def pixel(position: tuple[float, float, float]) -> tuple[float, float]:
            x, _, z = position
            return 2 * self._view[0] + (x - self._left) * self._scale, (z - self._top) * self._scale

        for position in played.episode.goal.positions:
            pen.circle(pixel(position), 5, _GOAL)
        pen.line([pixel(pose.position) for pose in played.poses[:-1]], _PATH, 2)
        pose = played.poses[-2]  # The frames are from before the step.
        x, y = pixel(pose.position)
        pen.line([(x, y), (x - 12 * math.sin(pose.yaw), y - 12 * math.cos(pose.yaw))], _INK, 2)
        pen.circle((x, y), 4, _INK)

    def _draw_choice(
        self, pen: ImageDraw.ImageDraw, played: Environment, decision: Decision
    ) -> None:
        left = self._size[0] - _BARS_WIDTH + 12
        title = f"goal: {played.episode.goal.category}\nstep {len(played.actions)}"
        pen.text((left, 8), title, _INK, font_size=15)
        shares = decision.probabilities
        for action in Action:
            top, chosen = 60 + 29 * action, action == decision.action
            share = float(chosen) if shares is None else float(shares[action])
            bar = (left, top, left + share * (_BARS_WIDTH - 24), top + 22)
            pen.rectangle(bar, "#93c5fd" if chosen else "#e5e7eb")
            pen.text((left + 4, top + 4), f"{action.name}  {share:.2f}", _INK, font_size=12)

    def close(self, keep: bool) -> None:
        try:
            self._writer.close()
            if keep:
                if not self._is_whole():
                    raise self._failure()
                self._draft.replace(self._path)
        finally:
            self._draft.unlink(missing_ok=True)

    def _is_whole(self) -> bool:
        """imageio-ffmpeg does not look at how ffmpeg ended."""
        try:
            return bool(imageio_ffmpeg.count_frames_and_secs(self._draft)[0] == self._frames)
        except RuntimeError:
            return False

    def _failure(self) -> OnavError:
        return OnavError(
            f"ffmpeg could not write all of {self._path}. Free some space, then run this again."
        )
