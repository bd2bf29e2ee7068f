"""An episode as a video: its colour and depth, its map, and the choice of each action."""

import io
import math
import textwrap
from functools import cache
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from onav.evaluation.pictures import House
from onav.sim.environment import Environment
from onav.spec.actions import Action, Decision
from onav.spec.sensors import Observation
from onav.support.errors import OnavError
from onav.support.files import draft_beside

_FRAMES_PER_SECOND = 8
_PATH, _GOAL, _INK = "#2563eb", "#16a34a", "#111827"
_BLOCK = 16  # H.264's.
_font = cache(ImageFont.load_default)


def _blocks(length: float) -> int:
    return _BLOCK * max(1, round(length / _BLOCK))


class _Layout(NamedTuple):
    """Each part's left, top, width and height."""

    size: tuple[int, int]
    colour: tuple[int, int, int, int]
    depth: tuple[int, int, int, int]
    map: tuple[int, int, int, int]
    choice: tuple[int, int, int, int]


def in_a_strip(aspect: float) -> _Layout:
    view = 8 * round(240 * aspect / 8)
    views = (0, 0, view, 240), (view, 0, view, 240)
    others = (2 * view, 0, 240, 240), (2 * view + 240, 0, 208, 240)
    return _Layout((2 * view + 448, 240), *views, *others)


def for_a_talk(aspect: float, height: int) -> _Layout:
    """The colour fills the height. With a camera of 4 to 3, the whole is 16 to 9."""
    view, side, inset = _blocks(height * aspect), _blocks(height * 4 / 9), height // 4
    depth = (0, height - inset, round(inset * aspect), inset)
    others = (view, 0, side, side), (view, side, side, height - side)
    return _Layout((view + side, height), (0, 0, view, height), depth, *others)


class Video:
    def __init__(self, path: Path, house: House, layout: _Layout) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._draft, self._layout = path, draft_beside(path), layout
        self._house = house
        self._left, self._top, width, height = house.plans[0].bounds  # All floors share them.
        left, top, side, _ = layout.map
        self._scale, self._zoom = 0.94 * side / max(width, height), side / 240
        size = (round(width * self._scale), round(height * self._scale))
        self._plans = [
            Image.open(io.BytesIO(plan.png)).resize(size, Image.Resampling.NEAREST)
            for plan in house.plans
        ]
        self._corner = (left + (side - size[0]) // 2, top + (side - size[1]) // 2)
        self._writer = imageio_ffmpeg.write_frames(
            self._draft,
            layout.size,
            fps=_FRAMES_PER_SECOND,
            macro_block_size=2,
            output_params=["-preset", "veryfast", "-f", "mp4"],
        )
        self._writer.send(None)
        self._frames = 0
        self._goal_image: Image.Image | None = None

    def add(self, played: Environment, seen: Observation, decision: Decision) -> None:
        layout = self._layout
        frame = Image.new("RGB", layout.size, "white")
        depth = (255 * seen.frames["depth"]).astype(np.uint8)
        for box, picture in ((layout.colour, seen.frames["rgb"]), (layout.depth, depth)):
            frame.paste(Image.fromarray(picture).resize(box[2:], Image.Resampling.NEAREST), box[:2])
        floor = self._house.floor_at(played.poses[-2].position[1])
        frame.paste(self._plans[floor], self._corner)
        self._draw_goal(frame, played)
        pen = ImageDraw.Draw(frame)
        self._draw_map(pen, played, floor)
        self._draw_choice(pen, played, decision)
        try:
            self._writer.send(frame.tobytes())
        except OSError:
            raise self._failure() from None
        self._frames += 1

    def _draw_goal(self, frame: Image.Image, played: Environment) -> None:
        """Over the depth frame in a strip, and otherwise over the colour."""
        goal, layout, size = played.episode.goal, self._layout, 12 * self._zoom
        left, top, width, height = layout.depth if layout.depth[0] else layout.colour
        if goal.view and self._goal_image is None:
            photograph = Image.fromarray(played.simulator.photograph(goal.view))
            self._goal_image = ImageOps.contain(photograph, (width // 3, height // 3))
        if self._goal_image:
            frame.paste(self._goal_image, (left, top))
        if goal.text:
            lines = textwrap.fill(goal.text, int(width / (0.6 * size)))
            ImageDraw.Draw(frame).text(
                (left + 4, top + 4),
                lines,
                "white",
                font=_font(size),
                stroke_width=2,
                stroke_fill=_INK,
            )

    def _draw_map(self, pen: ImageDraw.ImageDraw, played: Environment, floor: int) -> None:
        def pixel(position: tuple[float, float, float]) -> tuple[float, float]:
            (x, _, z), (left, top) = position, self._corner
            return left + (x - self._left) * self._scale, top + (z - self._top) * self._scale

        reach, thickness = 12 * self._zoom, round(2 * self._zoom)
        for position in self._house.goals_on(floor, played.episode.goal):
            pen.circle(pixel(position), 5 * self._zoom, _GOAL)
        path = [pose.position for pose in played.poses[:-1]]
        for stretch in self._house.stretches_on(floor, path):
            pen.line(list(map(pixel, stretch)), _PATH, thickness)
        pose = played.poses[-2]  # The frames are from before the step.
        x, y = pixel(pose.position)
        ahead = (x - reach * math.sin(pose.yaw), y - reach * math.cos(pose.yaw))
        pen.line([(x, y), ahead], _INK, thickness)
        pen.circle((x, y), 4 * self._zoom, _INK)
        if len(self._plans) > 1:
            left, top, _, _ = self._layout.map
            pen.text(
                (left + 8 * self._zoom, top + 4 * self._zoom),
                f"floor {floor + 1} of {len(self._plans)}",
                _INK,
                font=_font(13 * self._zoom),
                stroke_width=thickness,
                stroke_fill="white",
            )

    def _draw_choice(
        self, pen: ImageDraw.ImageDraw, played: Environment, decision: Decision
    ) -> None:
        (left, top, width, height), shares = self._layout.choice, decision.probabilities
        unit = height / 240
        left, full = left + round(12 * unit), width - 24 * unit
        title = f"goal: {played.episode.goal.category}\nstep {len(played.actions)}"
        pen.text((left, top + 8 * unit), title, _INK, font=_font(15 * unit))
        for action in Action:
            y, chosen = top + (60 + 29 * action) * unit, action == decision.action
            share = float(chosen) if shares is None else float(shares[action])
            colour = "#93c5fd" if chosen else "#e5e7eb"
            pen.rectangle((left, y, left + share * full, y + 22 * unit), colour)
            label = action.name + f"  {share:.2f}" * (shares is not None)
            pen.text((left + 4 * unit, y + 4 * unit), label, _INK, font=_font(12 * unit))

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
