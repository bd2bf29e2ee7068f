"""Labelled frames for the segmenter, from homes that are drawn as they are needed."""

import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import shapely

from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.homes.home import draw_home
from onav.contrib.furnished.homes.job import Furniture
from onav.contrib.furnished.homes.models import Stock
from onav.contrib.furnished.segmenter import COLUMNS, ROWS
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.house import furnish
from onav.scenes.house_files import as_mesh
from onav.scenes.layout import draw_layout
from onav.sim.builtin.mesh import Mesh
from onav.sim.builtin.raster import block_spheres, face_normals, rasterise
from onav.sim.builtin.walkable import NotFlat, find_walkable
from onav.spec.protocol import load_protocol

PROTOCOL = load_protocol("hm3d-small")
_HOMES_AT_ONCE, _FRAMES_PER_HOME = 32, 768
_BOX_HOUSES, _AIMED = 0.08, 0.7
_FAVOUR = 4
"""How much more often a frame is aimed at one of HM3D's goals than at another piece."""


def stock_of(furniture: list[Path], homes: Path, split: str) -> Stock:
    """From the models that `onav houses` baked into `homes`."""
    return Furniture(furniture, homes, [split]).stocks[split]


class Scene:
    def __init__(self, mesh: Mesh, categories: list[str]) -> None:
        walkable = find_walkable(mesh.triangles, PROTOCOL.body)
        self._drawn = (*mesh, block_spheres(mesh.triangles), face_normals(mesh.triangles))
        self._eye = walkable.height + PROTOCOL.camera.elevation
        self._classes = np.array(
            [0, *(GOALS.index(c) + 1 if c in GOALS else 0 for c in categories)]
        )
        left, top, right, bottom = walkable.area.bounds
        grid = np.mgrid[left:right:0.12, top:bottom:0.12].reshape(2, -1).T
        self._places = grid[shapely.contains_xy(walkable.area, grid)]
        self._targets = np.flatnonzero(self._classes)
        firsts = mesh.instances.searchsorted(np.arange(len(self._classes) + 1))
        centres = mesh.triangles[:, 0, ::2]
        self._middles = {n: centres[firsts[n] : firsts[n + 1]].mean(axis=0) for n in self._targets}
        names = [categories[n - 1] for n in self._targets]
        odds = np.array([_FAVOUR ** (n in GOAL_TABLE) / math.sqrt(names.count(n)) for n in names])
        self._odds = np.cumsum(odds) / odds.sum()

    def _look(self, random: np.random.Generator) -> tuple[np.ndarray, ...]:
        """Most frames show a piece, from some place that it can be seen from."""
        target = self._targets[self._odds.searchsorted(random.random())]
        is_aimed = random.random() < _AIMED
        for _ in range(3):
            places = self._places[random.integers(len(self._places), size=24)]
            yaw, (x, z) = random.uniform(-math.pi, math.pi), places[0]
            if is_aimed:
                offsets = self._middles[target] - places
                best = np.abs(np.hypot(*offsets.T) - random.uniform(0.6, 3.2)).argmin()
                yaw, (x, z) = math.atan2(*-offsets[best]) + yaw / 4, places[best]
            eye = (x, self._eye + random.uniform(-0.07, 0.12), z)
            view = (eye, yaw, 0.0, PROTOCOL.camera.focal_length, COLUMNS, ROWS)
            frames = rasterise(*self._drawn, *view)
            if not is_aimed or (frames[2] == target).any():
                break
        return frames

    def sample(self, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """A frame [48, 64, 4], and the class and weight [24, 32] of each of its blocks."""
        camera, (rgb, metres, instances) = PROTOCOL.camera, self._look(random)
        is_near = (metres > 0) & (metres < camera.max_depth)
        nearest = _blocks(np.where(is_near, metres, np.inf)).argmin(axis=-1)[..., None]
        shown = np.take_along_axis(_blocks(instances * is_near), nearest, -1)[..., 0]
        classes = self._classes[shown]
        # A toilet across the room matters as much as a bed that fills the frame.
        weights = np.sqrt(40 / np.bincount(shown.ravel())[shown]).clip(0.6, 2.5)
        weights = np.where(classes > 0, weights, 0.6) * (shown > 0)
        tint = random.uniform(0.75, 1.2) * random.uniform(0.94, 1.06, 3)
        shades = random.uniform(0.85, 1.15, (len(self._classes), 1)) * tint
        frame = np.empty((ROWS, COLUMNS, 4), np.float32)
        frame[..., :3] = np.minimum(rgb * shades.astype(np.float32).take(instances, axis=0), 255)
        stretched = metres * random.uniform(0.93, 1.07)
        frame[..., 3] = (stretched - camera.min_depth) / (camera.max_depth - camera.min_depth)
        frame[..., 3] = frame[..., 3].clip(0, 1)
        return frame, classes, weights.astype(np.float32)


def _blocks(image: np.ndarray) -> np.ndarray:
    return image.reshape(ROWS // 2, 2, COLUMNS // 2, 2).swapaxes(1, 2).reshape(ROWS // 2, -1, 4)


def draw_scene(random: np.random.Generator, stock: Stock, box_houses: float) -> Scene:
    while True:
        rooms = int(random.integers(4, 7))
        if random.random() < box_houses and (layout := draw_layout(random, rooms)):
            things = furnish(random, layout)
            return Scene(as_mesh(things), [thing.category for thing in things])
        with suppress(NotFlat):
            home = draw_home(random, rooms, stock)
            return Scene(home.mesh, [piece.category for piece in home.pieces])


class Views:
    """A batch follows from the seed and its number alone, so a resumed run sees the same."""

    def __init__(
        self, stock: Stock, seed: tuple[int, ...], box_houses: float = _BOX_HOUSES
    ) -> None:
        self._stock, self._seed, self._box_houses = stock, seed, box_houses
        self._scenes: dict[int, Scene] = {}

    def _scene(self, number: int) -> Scene:
        random = np.random.default_rng((*self._seed, 0, number))
        return self._scenes.get(number) or draw_scene(random, self._stock, self._box_houses)

    def batch(self, number: int, size: int) -> list[np.ndarray]:
        first = number * size // _FRAMES_PER_HOME
        self._scenes = {n: self._scene(n) for n in range(first, first + _HOMES_AT_ONCE)}
        random = np.random.default_rng((*self._seed, 1, number))
        samples = [self._scenes[first + n % _HOMES_AT_ONCE].sample(random) for n in range(size)]
        return [np.stack(each) for each in zip(*samples, strict=True)]
