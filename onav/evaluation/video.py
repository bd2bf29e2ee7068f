"""An episode as a video: its colour and depth, its map, and the choice of each action."""

import io
import math
import textwrap
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import imageio_ffmpeg
import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from onav.evaluation.pictures import House
from onav.formats.evaluation import Prediction
from onav.sim.environment import Environment
from onav.spec.actions import Action, Decision
from onav.spec.motions import Velocity
from onav.spec.pose import Vector
from onav.spec.sensors import Observation
from onav.support.errors import OnavError
from onav.support.files import draft_beside

_FRAMES_PER_SECOND = 8
_PATH_COLOUR = "#2563eb"
_GOAL_COLOUR = "#16a34a"
_WAYPOINT_COLOUR = "#ea580c"
_CAPTION_LINES = 6
"""A longer instruction is shortened, since it would cover the frame."""
_INK = "#111827"
_H264_BLOCK = 16
_STRIP_HEIGHT = 240
"""The sizes of marks and letters are given for a video of this height, and grow with a larger."""
_font = cache(ImageFont.load_default)


class _Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int


class _Layout(NamedTuple):
    """Where each part of a frame goes."""

    size: tuple[int, int]
    colour: _Box
    depth: _Box | None
    goal: _Box
    map: _Box
    choice: _Box
    inputs: _Box | None = None


def in_a_strip(aspect: float) -> _Layout:
    """Lay the parts out side by side, with the goal over the depth."""
    height = _STRIP_HEIGHT
    view = 8 * round(height * aspect / 8)
    colour = _Box(0, 0, view, height)
    depth = _Box(view, 0, view, height)
    plan = _Box(2 * view, 0, height, height)
    choice = _Box(2 * view + height, 0, 208, height)
    return _Layout((choice.left + choice.width, height), colour, depth, depth, plan, choice)


def for_a_talk(aspect: float, height: int) -> _Layout:
    """Let the colour fill the height. With a camera of 4 to 3, the whole is 16 to 9."""
    view = _in_whole_blocks(height * aspect)
    side = _in_whole_blocks(height * 4 / 9)
    inset = height // 4
    colour = _Box(0, 0, view, height)
    depth = _Box(0, height - inset, round(inset * aspect), inset)
    plan = _Box(view, 0, side, side)
    choice = _Box(view, side, side, height - side)
    return _Layout((view + side, height), colour, depth, colour, plan, choice)


def above_inputs(aspect: float, height: int) -> _Layout:
    """Leave the lower part for a policy's inputs. With a camera of 4 to 3, the whole is 16 to 9."""
    top = 6 * round(0.55 * height / 6)
    view = round(top * aspect)
    width = _in_whole_blocks(view + top + height * 0.494)
    colour = _Box(0, 0, view, top)
    plan = _Box(view, 0, top, top)
    choice = _Box(view + top, 0, width - view - top, top)
    inputs = _Box(0, top, width, height - top)
    return _Layout((width, height), colour, None, colour, plan, choice, inputs)


def _in_whole_blocks(length: float) -> int:
    return _H264_BLOCK * max(1, round(length / _H264_BLOCK))


class _Map:
    """Draws the floor that the agent is on, with its goals, the path so far, and any waypoints."""

    def __init__(self, house: House, box: _Box) -> None:
        self._house = house
        self._box = box
        self.zoom = box.width / _STRIP_HEIGHT
        self._x, self._z, width, depth = house.plans[0].bounds  # All floors share them.
        self._scale = 0.94 * box.width / max(width, depth)
        size = (round(width * self._scale), round(depth * self._scale))
        self._plans = [
            Image.open(io.BytesIO(plan.png)).resize(size, Image.Resampling.NEAREST)
            for plan in house.plans
        ]
        self._left = box.left + (box.width - size[0]) // 2
        self._top = box.top + (box.height - size[1]) // 2

    def _pixel(self, position: Vector) -> tuple[float, float]:
        x, _, z = position
        return self._left + (x - self._x) * self._scale, self._top + (z - self._z) * self._scale

    def draw(
        self, frame: Image.Image, played: Environment, predicted: Sequence[Prediction]
    ) -> None:
        poses = played.poses[:-1]  # The frames are from before the step.
        floor = self._house.floor_at(poses[-1].position[1])
        frame.paste(self._plans[floor], (self._left, self._top))
        pen = ImageDraw.Draw(frame)
        zoom = self.zoom
        thickness = round(2 * zoom)
        for position in self._house.goals_on(floor, played.episode.goal):
            pen.circle(self._pixel(position), 5 * zoom, _GOAL_COLOUR)
        for stretch in self._house.stretches_on(floor, [pose.position for pose in poses]):
            pen.line(list(map(self._pixel, stretch)), _PATH_COLOUR, thickness)

        x, y = self._pixel(poses[-1].position)
        yaw = poses[-1].yaw
        ahead = (x - 12 * zoom * math.sin(yaw), y - 12 * zoom * math.cos(yaw))
        pen.line([(x, y), ahead], _INK, thickness)
        pen.circle((x, y), 4 * zoom, _INK)
        latest = next((each for each in reversed(predicted) if each.step < len(poses)), None)
        if latest:
            waypoints = [self._pixel((across, 0, down)) for across, down in latest.path]
            pen.line(waypoints, _WAYPOINT_COLOUR, thickness)
            for waypoint in waypoints[1:]:
                pen.circle(waypoint, 2 * zoom, _WAYPOINT_COLOUR)
        if len(self._plans) > 1:
            place = (self._box.left + 8 * zoom, self._box.top + 4 * zoom)
            text = f"floor {floor + 1} of {len(self._plans)}"
            font = _font(13 * zoom)
            pen.text(place, text, _INK, font, stroke_width=thickness, stroke_fill="white")


def _bars_of(played: Environment, decision: Decision) -> list[tuple[str, float, bool]]:
    """Return a label, a length from 0 to 1, and whether it is chosen, for each action or speed."""
    action = decision.action
    if isinstance(action, Velocity) and decision.probabilities is not None:
        action = played.discrete_actions[-1]
    if isinstance(action, Velocity):
        control = played.simulator.protocol.required_velocity_control()
        linear, angular, *_ = control.clipped(action)
        fastest_turn = max(map(abs, control.angular_range))
        stops = control.is_stop(action)
        return [
            (f"ahead  {linear:.2f} m/s", max(linear, 0) / control.linear_range[1], True),
            (f"left  {max(angular, 0):.2f} rad/s", max(angular, 0) / fastest_turn, True),
            (f"right  {max(0, -angular):.2f} rad/s", max(0, -angular) / fastest_turn, True),
            ("STOP", float(stops), stops),
        ]
    if decision.probabilities is None:
        return [(each.name, float(each == action), each == action) for each in Action]
    shares = zip(Action, decision.probabilities.tolist(), strict=True)
    return [(f"{each.name}  {share:.2f}", share, each == action) for each, share in shares]


def _draw_choice(frame: Image.Image, box: _Box, played: Environment, decision: Decision) -> None:
    pen = ImageDraw.Draw(frame)
    zoom = box.height / _STRIP_HEIGHT
    left = box.left + round(12 * zoom)
    full_width = box.width - 24 * zoom
    title = f"goal: {played.episode.goal.category}\nstep {len(played.actions)}"
    pen.text((left, box.top + 8 * zoom), title, _INK, _font(15 * zoom))
    if isinstance(decision.action, Velocity) and decision.probabilities is not None:
        speeds = f"{decision.action.linear:.2f} m/s, {decision.action.angular:.2f} rad/s"
        pen.text((left, box.top + 45 * zoom), speeds, _INK, _font(11 * zoom))
    for row, (label, share, is_chosen) in enumerate(_bars_of(played, decision)):
        top = box.top + (60 + 29 * row) * zoom
        colour = "#93c5fd" if is_chosen else "#e5e7eb"
        pen.rectangle((left, top, left + share * full_width, top + 22 * zoom), colour)
        pen.text((left + 4 * zoom, top + 4 * zoom), label, _INK, _font(12 * zoom))


def _paste(frame: Image.Image, box: _Box, pixels: np.ndarray) -> None:
    view = Image.fromarray(pixels).resize((box.width, box.height), Image.Resampling.NEAREST)
    frame.paste(view, (box.left, box.top))


class Video:
    """An MP4 file that is written step by step, and gets its name only once it is whole."""

    def __init__(self, path: Path, house: House, layout: _Layout) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._draft = draft_beside(path)
        self._layout = layout
        self._map = _Map(house, layout.map)
        self._goal_image: Image.Image | None = None
        self._probabilities: np.ndarray | None = None
        self._frames = 0
        self._writer = imageio_ffmpeg.write_frames(
            self._draft,
            layout.size,
            fps=_FRAMES_PER_SECOND,
            macro_block_size=2,
            output_params=["-preset", "veryfast", "-f", "mp4"],
        )
        self._writer.send(None)

    def add(
        self,
        played: Environment,
        seen: Observation,
        decision: Decision,
        predicted: Sequence[Prediction] = (),
        inputs: Image.Image | None = None,
    ) -> None:
        """Add the frame of the step that has just been taken."""
        layout = self._layout
        frame = Image.new("RGB", layout.size, "white")
        _paste(frame, layout.colour, seen.frames["rgb"])
        if layout.depth:
            _paste(frame, layout.depth, (255 * seen.frames["depth"]).astype(np.uint8))
        if layout.inputs and inputs:
            frame.paste(inputs, (layout.inputs.left, layout.inputs.top))
        self._draw_goal(frame, played)
        self._map.draw(frame, played, predicted)

        # Under velocity control, a discrete action takes several steps, and only its first has any.
        if decision.probabilities is not None:
            self._probabilities = decision.probabilities
        decision = decision._replace(probabilities=self._probabilities)
        _draw_choice(frame, layout.choice, played, decision)
        try:
            self._writer.send(frame.tobytes())
        except OSError:
            raise self._failure() from None
        self._frames += 1

    def _draw_goal(self, frame: Image.Image, played: Environment) -> None:
        goal = played.episode.goal
        box = self._layout.goal
        if goal.view and self._goal_image is None:
            photograph = Image.fromarray(played.simulator.photograph(goal.view))
            self._goal_image = ImageOps.contain(photograph, (box.width // 3, box.height // 3))
        if self._goal_image:
            frame.paste(self._goal_image, (box.left, box.top))
        if goal.text:
            size = 12 * self._map.zoom
            text = textwrap.fill(goal.text, int(box.width / (0.6 * size)), max_lines=_CAPTION_LINES)
            place = (box.left + 4, box.top + 4)
            pen = ImageDraw.Draw(frame)
            pen.text(place, text, "white", _font(size), stroke_width=2, stroke_fill=_INK)

    def __enter__(self) -> "Video":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        """Keep the video only if the block raised nothing."""
        self.close(keep=error_type is None)

    def close(self, keep: bool) -> None:
        try:
            self._writer.close()
            if keep:
                self._require_every_frame()
                self._draft.replace(self._path)
        finally:
            self._draft.unlink(missing_ok=True)

    def _require_every_frame(self) -> None:
        """Count the file's frames, since imageio-ffmpeg does not look at how ffmpeg ended."""
        try:
            frames, _ = imageio_ffmpeg.count_frames_and_secs(self._draft)
        except RuntimeError:
            raise self._failure() from None
        if frames != self._frames:
            raise self._failure()

    def _failure(self) -> OnavError:
        return OnavError(
            f"ffmpeg could not write all of {self._path}. Free some space, then run this again."
        )
