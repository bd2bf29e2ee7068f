"""Other surfaces, light and cameras for a frame that was rendered in flat colours.

Patterns and light are functions of the place that each pixel shows, so they lie on the surfaces.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numba
import numpy as np
from numpy.random import Generator

from onav.contrib.furnished.homes.models import any_colour

_PATTERNS = 6
_PLAIN, _MOTTLED, _SPOTTED, _STRIPED, _CHECKED, _TILED = range(_PATTERNS)
_NOISE = np.random.default_rng(0).uniform(-1, 1, (32, 32, 32)).astype(np.float32)
_COLOURS = 255 * np.array([any_colour(np.random.default_rng(n)) for n in range(4096)])
_KEEPS_ITS_COLOUR = {"plant": 0.95, "tv_monitor": 0.8, "toilet": 0.75, "sink": 0.7, "bathtub": 0.7}
_LARGE_SURFACES = ("wall", "floor", "rug", "picture")
_GAPS = {"ceiling": 0.25, "window": 0.2}
"""With these chances there is nothing in their place, as in scans and in exported models."""


class Surfaces(NamedTuple):
    """What is known of each instance of a scene. Row 0 stands for empty space.

    Attributes:
        colours: The mean colours [I, 3], from 0 to 255.
        fashions: Instances with the same number [I] get one look, as a room's walls do.
        recolouring: The factors [I] of the chance of another colour.
        patterning: The factors [I] of the chance of a pattern.
        gaps: A mask [I] for each of `_GAPS`.
    """

    colours: np.ndarray
    fashions: np.ndarray
    recolouring: np.ndarray
    patterning: np.ndarray
    gaps: np.ndarray

    @classmethod
    def of(cls, colours: np.ndarray, categories: Sequence[str], rooms: Sequence[int]) -> "Surfaces":
        kinds = list(zip(categories, rooms, strict=True))
        fashions = np.array([kinds.index(kind) for kind in kinds])
        keeps = np.array([_KEEPS_ITS_COLOUR.get(category, 0) for category in categories])
        patterning = np.where(np.isin(categories, _LARGE_SURFACES), 1, 0.6 * (1 - keeps))
        gaps = np.array([np.equal(categories, category) for category in _GAPS])
        return cls(colours, fashions, 1 - keeps, patterning, gaps)


class View(NamedTuple):
    """A rendered frame, and the level camera that took it."""

    rgb: np.ndarray
    metres: np.ndarray
    instances: np.ndarray
    eye: tuple[float, float, float]
    yaw: float
    focal: float


def tinted(random: Generator, view: View, surfaces: Surfaces) -> np.ndarray:
    """Return the colours [H, W, 3] with only a little change."""
    tint = random.uniform(0.75, 1.2) * random.uniform(0.94, 1.06, 3)
    shades = random.uniform(0.85, 1.15, (len(surfaces.colours), 1)) * tint
    return np.minimum(view.rgb * shades.astype(np.float32).take(view.instances, axis=0), 255)


def with_gaps(random: Generator, view: View, surfaces: Surfaces) -> View:
    """Return the view without some ceilings and windows. A simulator gives 0 for empty space."""
    is_gone = surfaces.gaps[random.random(len(_GAPS)) < list(_GAPS.values())].any(axis=0)
    is_there = ~is_gone[view.instances]
    return view._replace(metres=view.metres * is_there, instances=view.instances * is_there)


def restyled(random: Generator, view: View, surfaces: Surfaces) -> np.ndarray:
    """Return the colours [H, W, 3] of other materials, under other light and by another camera."""
    materials = _draw_materials(random, surfaces)
    rgb = _painted(*view, materials, _draw_lamps(random, view.eye), _NOISE)
    return _photographed(random, rgb)


def _draw_materials(random: Generator, surfaces: Surfaces) -> np.ndarray:
    """Return a row for each instance: a gain [3], an offset [3], a pattern, its contrast [3] and
    its frequencies [3]."""
    count = len(surfaces.colours)
    lots = random.random((12, count))[:, surfaces.fashions]
    recolouring, flattening, patterning = random.random(3)

    fresh = _COLOURS[(lots[0] * len(_COLOURS)).astype(int)]
    if random.random() < 0.2:  # All is pale, so only depth tells one thing from another.
        fresh = 0.15 * fresh + 205
        recolouring = 1
    is_recoloured = lots[1] < recolouring * surfaces.recolouring
    colour = np.where(is_recoloured[:, None], fresh, surfaces.colours)
    # A flat material has no light baked in. Televisions and plants keep their two colours.
    is_flat = lots[2] < flattening * surfaces.recolouring
    detail = np.where(is_flat, 0.3 * lots[3] ** 2, 1)[:, None]
    gain = detail * ((colour + 25) / (surfaces.colours + 25)).clip(max=2.5)

    has_pattern = lots[4] < 1.3 * patterning * surfaces.patterning
    pattern = has_pattern * (1 + (lots[5] * (_PATTERNS - 1)).astype(int))
    hue = 1 + (lots[6] < 0.3)[:, None] * random.normal(0, 0.7, (count, 3))[surfaces.fashions]
    contrast = (0.05 + 0.5 * lots[7] ** 2)[:, None] * hue
    frequencies = 1.5 * 12 ** lots[8][:, None] * np.where(lots[9:].T < 0.3, 0.1, 1)
    offset = colour - gain * surfaces.colours
    return np.column_stack([gain, offset, pattern, contrast, frequencies]).astype(np.float32)


def _draw_lamps(random: Generator, eye: tuple[float, float, float]) -> np.ndarray:
    """Return the ambient light's row, and then two lamps'. A lamp has a place [3] and a colour [3].

    The first row has the strength of shadows, two zeros and the ambient colour.
    """
    lamps = np.zeros((3, 6), np.float32)
    lamps[0, 3:] = 1
    if random.random() < 0.65:
        directness = random.uniform(0.1, 0.75)
        lamps[0, 0] = random.choice([0, random.uniform(0.1, 0.5)])
        lamps[0, 3:] -= directness
        lamps[1:, :3] = eye + random.uniform((-3, -0.2, -3), (3, 2, 3), (2, 3))
        lamps[1:, 3:] = directness * random.uniform(0.4, 1.8, (2, 1))
        lamps[1:, 3:] *= np.exp(random.normal(0, 0.1, (2, 3)))
    return lamps


def _photographed(random: Generator, rgb: np.ndarray) -> np.ndarray:
    grey = np.full((3, 3), 1 / 3)
    mixing = grey + random.uniform(0.6, 1.3) * (np.eye(3) - grey)
    mixing *= np.exp(random.normal(0, 0.2) + random.normal(0, 0.05, 3))
    mixing *= min(1, 200 / (mixing.sum() / 3 * rgb.mean() + 1))  # No frame is all white.
    rgb = rgb @ mixing.astype(np.float32)
    if random.random() < 0.2:
        rgb[1:-1] += 0.25 * np.diff(rgb, 2, axis=0)
        rgb[:, 1:-1] += 0.25 * np.diff(rgb, 2, axis=1)
    if random.random() < 0.25:
        rgb += random.uniform(0, 20) * (random.random(rgb.shape, np.float32) - 0.5)
    rgb = rgb.clip(0, 255)
    if random.random() < 0.4:
        rgb = 255 * (rgb / 255) ** np.float32(np.exp(random.normal(0, 0.3)))
    return rgb


@numba.njit(cache=True, fastmath=True)
def _painted(rgb, metres, instances, eye, yaw, focal, materials, lamps, noise):
    rows, columns = metres.shape
    points = np.empty((rows, columns, 3), np.float32)
    sin = math.sin(yaw)
    cos = math.cos(yaw)
    for row, column in np.ndindex(rows, columns):
        ahead = metres[row, column]
        right = ahead * (column + 0.5 - columns / 2) / focal
        points[row, column, 0] = eye[0] + right * cos - ahead * sin
        points[row, column, 1] = eye[1] - ahead * (row + 0.5 - rows / 2) / focal
        points[row, column, 2] = eye[2] - right * sin - ahead * cos

    painted = np.zeros((rows, columns, 3), np.float32)
    for row, column in np.ndindex(rows, columns):
        instance = instances[row, column]
        if instance == 0:
            continue
        x = points[row, column, 0]
        y = points[row, column, 1]
        z = points[row, column, 2]
        material = materials[instance]
        shift = 100.25 + 0.37 * instance
        pattern = _pattern(
            int(material[6]),
            x * material[10] + shift,
            y * material[11] + shift,
            z * material[12] + shift,
            noise,
        )
        first = second = 0.0
        shadow = 1.0
        if lamps[1, 3] > 0:
            normal = _normal(points, metres, row, column)
            first = _incidence(lamps[1, 0] - x, lamps[1, 1] - y, lamps[1, 2] - z, normal)
            second = _incidence(lamps[2, 0] - x, lamps[2, 1] - y, lamps[2, 2] - z, normal)
        if lamps[0, 0] > 0:
            cloud = _smooth_noise(1.5 * x + 100, y + 100, 1.5 * z + 100, noise)
            shadow -= lamps[0, 0] * min(1, max(0, 4 * cloud))
        for channel in range(3):
            colour = rgb[row, column, channel] * material[channel] + material[3 + channel]
            colour *= 1 + pattern * material[7 + channel]
            light = lamps[0, 3 + channel] + first * lamps[1, 3 + channel]
            light += second * lamps[2, 3 + channel]
            painted[row, column, channel] = colour * light * shadow
    return painted


@numba.njit(inline="always", fastmath=True)
def _pattern(kind, x, y, z, noise):
    """Return a value from about -1 to 1. The coordinates are positive, and count its periods."""
    if kind == _MOTTLED:
        return 2 * _smooth_noise(x, y, z, noise)
    if kind == _SPOTTED:
        return -1.0 if _smooth_noise(x, y, z, noise) > 0.15 else 0.6
    if kind == _STRIPED:
        return 2.0 * (int(x + y + z) & 1) - 1
    if kind == _CHECKED:
        return 2.0 * ((int(x) + int(y) + int(z)) & 1) - 1
    if kind == _TILED:
        is_joint = min(x % 1, y % 1, z % 1) < 0.12
        return -1.5 if is_joint else 0.5 * noise[int(x) & 31, int(y) & 31, int(z) & 31]
    return 0.0


@numba.njit(inline="always", fastmath=True)
def _smooth_noise(x, y, z, noise):
    total = 0.0
    for i, j, k in np.ndindex(2, 2, 2):
        share = abs(1 - i - x % 1) * abs(1 - j - y % 1) * abs(1 - k - z % 1)
        total += share * noise[(int(x) + i) & 31, (int(y) + j) & 31, (int(z) + k) & 31]
    return total


@numba.njit(inline="always", fastmath=True)
def _normal(points, metres, row, column):
    """Return the unit normal at a pixel, from the neighbours whose depth is nearest to its own."""
    rows, columns = metres.shape
    here = metres[row, column]
    top = max(row - 1, 0)
    if row + 1 < rows and abs(metres[row + 1, column] - here) < abs(metres[top, column] - here):
        top = row
    left = max(column - 1, 0)
    if column + 1 < columns and abs(metres[row, column + 1] - here) < abs(metres[row, left] - here):
        left = column
    dx = points[top + 1, column, 0] - points[top, column, 0]
    dy = points[top + 1, column, 1] - points[top, column, 1]
    dz = points[top + 1, column, 2] - points[top, column, 2]
    ax = points[row, left + 1, 0] - points[row, left, 0]
    ay = points[row, left + 1, 1] - points[row, left, 1]
    az = points[row, left + 1, 2] - points[row, left, 2]
    x = dy * az - dz * ay
    y = dz * ax - dx * az
    z = dx * ay - dy * ax
    scale = 1 / math.sqrt(x * x + y * y + z * z + 1e-20)
    return x * scale, y * scale, z * scale


@numba.njit(inline="always", fastmath=True)
def _incidence(x, y, z, normal):
    """Return the light on a surface from a lamp at this offset, which falls with its distance."""
    squared = x * x + y * y + z * z + 0.01
    facing = (x * normal[0] + y * normal[1] + z * normal[2]) / math.sqrt(squared)
    return max(0, facing) / (1 + squared / 25)
