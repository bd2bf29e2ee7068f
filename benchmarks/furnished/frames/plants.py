"""Scripted plants of the kinds that the training models lack. Sizes are in metres."""

import numpy as np
from numpy.random import Generator

from onav.contrib.furnished.homes.models import any_colour
from onav.scenes.shapes import Colour, Solid, box, cone, hsv

_BARK = (0.35, 0.27, 0.15)


def any_plant(random: Generator) -> list[Solid]:
    """Draw a tree, a palm, a cactus or a bunch of flowers, in a pot or a vase."""
    green = hsv(random, (0.15, 0.45), (0.25, 1), (0.15, 0.8))
    rim = random.uniform(0.08, 0.3)
    top = rim + random.uniform(0.2, 0.55)
    grow = (_tree, _palm, _cactus, _flowers)[random.choice(4, p=(0.3, 0.25, 0.15, 0.3))]
    return [*_pot(random, rim), *grow(random, rim, top, green)]


def _pot(random: Generator, rim: float) -> list[Solid]:
    colour = any_colour(random)
    radius = random.uniform(0.04, 0.13)
    if random.random() < 0.25:
        return [box((-radius, radius), (0, rim), (-radius, radius), colour)]
    foot, belly, neck = radius * random.uniform((0.5, 0.7, 0.4), (1, 1.2, 1.2))
    middle = rim * random.uniform(0.3, 0.7)
    return [
        cone((0, 0), (0, middle), (foot, belly), colour),
        cone((0, 0), (middle, rim), (belly, neck), colour),
    ]


def _blade(start: np.ndarray, end: np.ndarray, breadth: float, colour: Colour) -> Solid:
    """Return a flat diamond from `start` to `end`, which is seen from both sides."""
    aside = np.cross(end - start, (0.3, 1, 0.2))
    aside *= breadth / np.linalg.norm(aside)
    middle = (start + end) / 2
    sheet = np.array([[start, middle + aside, end], [start, end, middle - aside]])
    return Solid(np.concatenate([sheet, sheet[:, ::-1]]), colour)


def _shade_of(random: Generator, colour: Colour) -> Colour:
    return tuple(np.multiply(colour, random.uniform(0.7, 1.3)))


def _tree(random: Generator, rim: float, top: float, green: Colour) -> list[Solid]:
    radii = random.uniform((0.08, 0.25 * (top - rim)), (0.24, 0.55 * (top - rim)))[[0, 1, 0]]
    centre = np.array([0, top - radii[1], 0])
    length = random.uniform(0.025, 0.07)
    solids = [cone((0, 0), (rim, centre[1]), (0.015, 0.01), _BARK)]
    for way in random.normal(size=(random.integers(30, 130), 3)):
        place = centre + radii * way / np.linalg.norm(way) * random.uniform(0.4, 1)
        tip = place + random.normal(size=3) * length
        solids.append(_blade(place, tip, 0.6 * length, _shade_of(random, green)))
    return solids


def _palm(random: Generator, rim: float, top: float, green: Colour) -> list[Solid]:
    crown = np.array([0, rim + (top - rim) * random.choice([0, random.uniform(0.2, 0.7)]), 0])
    breadth = random.uniform(0.012, 0.06)
    spread = random.uniform(0.1, 0.3)
    solids = [cone((0, 0), (rim, crown[1] + 0.01), (0.02, 0.015), _BARK)]
    for angle in random.uniform(0, 2 * np.pi, random.integers(6, 28)):
        out = spread * random.uniform(0.3, 1) * np.array([np.cos(angle), 0, np.sin(angle)])
        bend = crown + out / 2 + (0, (top - crown[1]) * random.uniform(0.4, 1), 0)
        tip = bend + out / 2 + (0, random.uniform(-0.12, 0.04), 0)
        colour = _shade_of(random, green)
        solids += [_blade(crown, bend, breadth, colour), _blade(bend, tip, breadth, colour)]
    return solids


def _cactus(random: Generator, rim: float, top: float, green: Colour) -> list[Solid]:
    radius = random.uniform(0.025, 0.07)
    solids = []
    for number in range(random.integers(1, 5)):
        place = tuple(random.uniform(-0.08, 0.08, 2) * (number > 0))
        shoulder = rim + (top - rim) * random.uniform(0.3, 0.9)
        colour = _shade_of(random, green)
        solids.append(cone(place, (rim, shoulder), (0.7 * radius, radius), colour))
        solids.append(cone(place, (shoulder, shoulder + radius), (radius, 0.4 * radius), colour))
    return solids


def _flowers(random: Generator, rim: float, top: float, green: Colour) -> list[Solid]:
    petals = [hsv(random, (0, 1), (0, 1), (0.7, 1)) for _ in range(random.integers(1, 4))]
    root = np.array([0, rim, 0])
    size = random.uniform(0.015, 0.045)
    spread = random.uniform(0.05, 0.18)
    solids = []
    for _ in range(random.integers(4, 20)):
        x, z = random.uniform(-spread, spread, 2)
        head = np.array([x, rim + (top - rim) * random.uniform(0.4, 0.9), z])
        leaf = root + (head - root) * random.uniform((0.8, 0.3, 0.8), (1.6, 0.7, 1.6))
        colour = _shade_of(random, petals[random.integers(len(petals))])
        solids += [_blade(root, head, 0.008, green), _blade(root, leaf, 0.025, green)]
        solids.append(cone((x, z), (head[1], head[1] + 1.3 * size), (0.5 * size, size), colour))
    return solids
