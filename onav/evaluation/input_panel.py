"""The part of a video's frame that shows what a policy received, and the path that it predicted."""

import colorsys
import math
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from onav.support.errors import one_line

if TYPE_CHECKING:  # Importing it needs torch, which a film without a policy does not.
    from onav.acting.shown_inputs import Shown

_INK = "#111827"
_GREY = "#6b7280"
_PAPER = "#f3f4f6"
_ALERT = "#b91c1c"
_WAYPOINT_COLOUR = "#ea580c"
_POSITIVE = np.array([234, 88, 12])
_NEGATIVE = np.array([37, 99, 235])
_USUAL_HEIGHT = 320
"""The sizes of letters and gaps are given for a panel of this height."""
_LINE = 20
_NAMED_SHARE = 0.01
"""A category is named on its picture if it is likely in this share of the pixels."""
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2
_font = cache(ImageFont.load_default)


def draw_inputs(
    size: tuple[int, int],
    shown: Sequence["Shown"],
    waypoints: np.ndarray | None,
    remark: str,
    is_stale: bool,
) -> Image.Image:
    """Draw a tile for each image or grid, with the texts below. Stale inputs are drawn pale."""
    width, height = size
    zoom = height / _USUAL_HEIGHT
    line = round(_LINE * zoom)
    gap = round(8 * zoom)
    panel = Image.new("RGB", size, _PAPER)

    tiles = [each for each in shown if each.form != "text"]
    count = len(tiles) + (waypoints is not None)
    area = (width - gap, height - 3 * line - 2 * gap)
    columns, (cell_width, cell_height) = _grid_for(count, area, 2 * line)
    room = (max(1, cell_width - gap), max(1, cell_height - 2 * line))
    pictures = [(each.name, _size_of(each), _picture_of(each, room, zoom)) for each in tiles]
    if waypoints is not None:
        pictures.append(("predicted path", *_path_from_above(waypoints, room, zoom)))
    for number, (name, note, picture) in enumerate(pictures):
        left = gap + number % columns * cell_width
        top = line + gap + number // columns * cell_height
        _write(panel, (left, top), name, room[0], 13 * zoom, _INK)
        _write(panel, (left, top + line - gap // 2), note, room[0], 12 * zoom, _GREY)
        panel.paste(picture, (left, top + 2 * line - gap // 2))

    # An instruction is long, so it gets a line of its own.
    texts = [f"{each.name}: {each.values}" for each in shown if each.form == "text"]
    texts.sort(key=len)
    lines = ["    ".join(texts)]
    if _font(max(1, 14 * zoom)).getlength(one_line(lines[0])) > width - 2 * gap:
        lines = ["    ".join(texts[:-1]), texts[-1]]
    for number, text in enumerate(lines):
        top = height - (len(lines) - number) * line - gap // 2
        _write(panel, (gap, top), text, width - 2 * gap, 14 * zoom, _INK)

    if is_stale:
        panel = Image.blend(panel, Image.new("RGB", size, _PAPER), 0.35)
    title = remark or "What the policy received"
    _write(panel, (gap, gap // 2), title, width - 2 * gap, 15 * zoom, _ALERT if remark else _INK)
    return panel


def _grid_for(count: int, area: tuple[int, int], caption: int) -> tuple[int, tuple[int, int]]:
    """Return the number of columns, and the size of a cell, that make frames of 4 by 3 largest."""

    def cell(columns: int) -> tuple[int, int]:
        return area[0] // columns, area[1] // max(1, math.ceil(count / columns))

    def frame_width(columns: int) -> float:
        width, height = cell(columns)
        return min(width, (height - caption) * 4 / 3)

    columns = max(range(1, count + 2), key=frame_width)
    width, height = cell(columns)
    return columns, (min(width, round(1.5 * height)), height)


def _write(
    image: Image.Image, place: tuple[int, int], text: str, width: int, size: float, colour: str
) -> None:
    """Write one line, and cut it short if it is wider than `width`."""
    font = _font(max(1, size))
    text = one_line(text[:width])
    length = font.getlength(text)
    if length > width:
        text = text[: max(0, int(len(text) * width / length) - 3)] + "..."
    ImageDraw.Draw(image).text(place, text, colour, font)


def _size_of(shown: "Shown") -> str:
    values = np.asarray(shown.values)
    if shown.form == "numbers":
        return f"{values.size:,} values, {values.min():.2f} to {values.max():.2f}"
    return f"{values.shape[1]} by {values.shape[0]} pixels"


def _picture_of(shown: "Shown", room: tuple[int, int], zoom: float) -> Image.Image:
    values = np.asarray(shown.values)
    if shown.form == "categories":
        return _categories(values, shown.categories, room, zoom)
    if shown.form == "numbers":
        values = _as_colours(values)
    return _fitted(values, room)


def _fitted(pixels: np.ndarray, room: tuple[int, int]) -> Image.Image:
    """Enlarge without smoothing, so that each of the policy's pixels can be seen."""
    picture = Image.fromarray(np.ascontiguousarray(pixels)).convert("RGB")
    scale = min(room[0] / picture.width, room[1] / picture.height)
    size = (max(1, round(scale * picture.width)), max(1, round(scale * picture.height)))
    return picture.resize(size, Image.Resampling.NEAREST if scale > 1 else Image.Resampling.BOX)


def _as_colours(values: np.ndarray) -> np.ndarray:
    """Return a grid in which 0 is white, positive is orange and negative is blue."""
    values = np.nan_to_num(values.astype(float))
    if values.ndim != 2:
        columns = math.ceil(math.sqrt(2 * values.size))
        values = np.pad(values.ravel(), (0, -values.size % columns)).reshape(-1, columns)
    shares = values[..., None] / max(1.0, np.abs(values).max())
    full = np.where(shares > 0, _POSITIVE, _NEGATIVE)
    return np.asarray(255 + np.abs(shares) * (full - 255), np.uint8)


def _categories(
    values: np.ndarray, names: Sequence[str], room: tuple[int, int], zoom: float
) -> Image.Image:
    """Give each category a hue, which is as bright as the category is likely, and name it."""
    numbers = values[..., 0]
    odds = values[..., 1]
    hues = [colorsys.hsv_to_rgb(number / _GOLDEN_RATIO % 1, 0.7, 1) for number in range(len(names))]
    picture = _fitted((np.array(hues)[numbers] * odds[..., None]).astype(np.uint8), room)

    pen = ImageDraw.Draw(picture)
    font = _font(max(1, 12 * zoom))
    scale = picture.width / numbers.shape[1]
    is_likely = odds > 127
    for number in np.unique(numbers[is_likely]).tolist():
        places = np.argwhere(is_likely & (numbers == number))
        if len(places) >= _NAMED_SHARE * numbers.size:
            middle = np.linalg.norm(places - np.median(places, axis=0), axis=1).argmin()
            y, x = scale * (places[middle] + 0.5)
            name = one_line(names[number])
            half = font.getlength(name) / 2
            x = max(half, min(x, picture.width - half))
            pen.text((x, y), name, "white", font, "mm", stroke_width=1, stroke_fill=_INK)
    return picture


def _path_from_above(
    waypoints: np.ndarray, room: tuple[int, int], zoom: float
) -> tuple[str, Image.Image]:
    """Draw waypoints [K, 3] around the agent, which faces up, and return a note on the scale."""
    side = min(room)
    picture = Image.new("RGB", (side, side), "white")
    pen = ImageDraw.Draw(picture)
    metres = max(1, math.ceil(np.abs(waypoints[:, :2]).max()))
    scale = 0.46 * side / metres
    centre = side / 2
    for radius in (metres / 2, metres):
        pen.circle((centre, centre), radius * scale, outline="#d1d5db")
    points = [(centre - left * scale, centre - ahead * scale) for ahead, left, _ in waypoints]
    pen.line([(centre, centre), *points], _WAYPOINT_COLOUR, max(1, round(2 * zoom)))
    for (x, y), heading in zip(points, waypoints[:, 2], strict=True):
        tip = (x - 10 * zoom * math.sin(heading), y - 10 * zoom * math.cos(heading))
        pen.line([(x, y), tip], _GREY)
        pen.circle((x, y), 3 * zoom, _WAYPOINT_COLOUR)
    pen.regular_polygon((centre, centre, max(1, 6 * zoom)), 3, fill=_INK)
    return f"rings at {metres / 2:g} and {metres} m", picture
