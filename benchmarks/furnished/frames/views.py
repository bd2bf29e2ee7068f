"""Batches of labelled frames, from homes that are drawn as they are needed."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from numpy.random import Generator

from benchmarks.furnished.frames import looks
from benchmarks.furnished.frames.homes import VariedStock, draw_varied_home
from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.homes.home import Home, draw_home
from onav.contrib.furnished.homes.models import Stock
from onav.contrib.furnished.segmenter import COLUMNS, ROWS
from onav.scenes.episodes import GOAL_TABLE
from onav.scenes.house import furnish
from onav.scenes.house_files import as_mesh
from onav.scenes.layout import draw_layout
from onav.sim.builtin.mesh import Mesh
from onav.sim.builtin.raster import block_spheres, face_normals, rasterise
from onav.sim.builtin.walkable import find_walkable
from onav.spec.protocol import load_protocol

PROTOCOL = load_protocol("hm3d-small")
_HOMES_AT_ONCE = 32
_FRAMES_PER_HOME = 1152
_BOX_HOUSES = 0.05
_AIMED = 0.7
_FAVOUR = 4
"""A frame is aimed so much more often at one of HM3D's goals than at another piece."""
_SPACING = 0.12
_FLAT = ("floor", "ceiling", "rug", "wall", "window")
_NAVMESH_HEIGHT = 0.1
"""The navmesh, and so the camera, floats so far above the floor of a generated home."""


class Labelled(NamedTuple):
    """A frame [48, 64, 4], and the class and the weight [24, 32] of each of its blocks."""

    frame: np.ndarray
    classes: np.ndarray
    weights: np.ndarray


class Scene:
    """A mesh, the places [N, 2] where the agent can stand, and what each instance is."""

    def __init__(
        self, mesh: Mesh, places: np.ndarray, categories: Sequence[str], rooms: Sequence[int]
    ) -> None:
        self._drawn = (*mesh, block_spheres(mesh.triangles), face_normals(mesh.triangles))
        self._places = places
        classes = (GOALS.index(each) + 1 if each in GOALS else 0 for each in categories)
        self._classes = np.array([0, *classes])

        firsts = mesh.instances.searchsorted(np.arange(1, len(self._classes)))
        sizes = np.diff([*firsts, len(mesh.instances)])[:, None]
        self._middles = np.add.reduceat(mesh.triangles[:, 0, ::2], firsts) / sizes
        colours = np.add.reduceat(mesh.colours[:, 0].astype(float), firsts) / sizes
        colours = np.vstack([np.zeros(3), colours])
        self._surfaces = looks.Surfaces.of(colours, ["", *categories], [0, *rooms])

        odds = [_FAVOUR ** (n in GOAL_TABLE) / math.sqrt(categories.count(n)) for n in categories]
        odds = np.multiply(odds, np.isin(categories, (*GOALS, "clutter", "picture")))
        self._odds = np.cumsum(odds) / odds.sum()

    @classmethod
    def of_home(cls, home: Home) -> "Scene":
        doorways = shapely.multilinestrings([door.ends for door in home.plan.doors])
        outlines = [room.outline for room in home.plan.rooms]
        obstacles = [
            shapely.union_all([each.exterior for each in outlines]) - doorways.buffer(0.01)
        ]
        for piece in home.pieces:
            if piece.category not in _FLAT and piece.elevation < PROTOCOL.body.height:
                width, _, depth = piece.model.size
                obstacles.append(piece.frame.rectangle((-width / 2, width / 2), (0, depth)))
        taken = shapely.union_all(obstacles).buffer(PROTOCOL.body.radius + 0.04, quad_segs=2)
        places = _grid_in(shapely.union_all(outlines) - taken)
        categories = [piece.category for piece in home.pieces]
        return cls(home.mesh, places, categories, [piece.room for piece in home.pieces])

    def _look(self, random: Generator) -> looks.View:
        """Most frames are aimed at a piece. One that shows nothing is mostly drawn again."""
        target = self._odds.searchsorted(random.random())
        is_aimed = random.random() < _AIMED
        lift = random.uniform(-0.04, 0.04) if random.random() < 0.6 else random.uniform(-0.12, 0.14)
        height = _NAVMESH_HEIGHT + PROTOCOL.camera.elevation + lift
        focal = PROTOCOL.camera.focal_length
        for _ in range(3):
            places = self._places[random.integers(len(self._places), size=24)]
            yaw = random.uniform(-math.pi, math.pi)
            chosen = 0
            if is_aimed:
                offsets = self._middles[target] - places
                chosen = np.abs(np.hypot(*offsets.T) - random.uniform(0.6, 3.2)).argmin()
                yaw = math.atan2(*-offsets[chosen]) + yaw / 4
            eye = (places[chosen, 0], height, places[chosen, 1])
            rgb, metres, instances = rasterise(*self._drawn, eye, yaw, 0.0, focal, COLUMNS, ROWS)
            is_shown = instances == target + 1 if is_aimed else self._classes[instances]
            if is_shown.any() or random.random() < 0.2:
                break
        return looks.View(rgb, metres, instances, eye, yaw, focal)

    def sample(self, random: Generator, restyled: float) -> Labelled:
        """Draw a frame, which gets other surfaces and light with the chance `restyled`."""
        camera = PROTOCOL.camera
        view = self._look(random)
        frame = np.empty((ROWS, COLUMNS, 4), np.float32)
        if random.random() < restyled:
            view = looks.with_gaps(random, view, self._surfaces)
            frame[..., :3] = looks.restyled(random, view, self._surfaces)
        else:
            frame[..., :3] = looks.tinted(random, view, self._surfaces)
        beyond_nearest = view.metres * random.uniform(0.93, 1.07) - camera.min_depth
        frame[..., 3] = (beyond_nearest / (camera.max_depth - camera.min_depth)).clip(0, 1)

        is_near = (view.metres > 0) & (view.metres < camera.max_depth)
        nearest = _blocks(np.where(is_near, view.metres, np.inf)).argmin(axis=-1)[..., None]
        shown = np.take_along_axis(_blocks(view.instances * is_near), nearest, -1)[..., 0]
        classes = self._classes[shown]
        # A toilet across the room matters as much as a bed that fills the frame.
        weights = np.sqrt(40 / np.bincount(shown.ravel())[shown]).clip(0.6, 2.5)
        weights = np.where(classes > 0, weights, 0.6)
        weights *= (shown > 0) | (_blocks(view.metres).max(axis=-1) == 0)
        return Labelled(frame, classes, weights.astype(np.float32))


def _blocks(image: np.ndarray) -> np.ndarray:
    return image.reshape(ROWS // 2, 2, COLUMNS // 2, 2).swapaxes(1, 2).reshape(ROWS // 2, -1, 4)


def _grid_in(area: shapely.Geometry) -> np.ndarray:
    left, top, right, bottom = area.bounds
    grid = np.mgrid[left:right:_SPACING, top:bottom:_SPACING].reshape(2, -1).T
    return grid[shapely.contains_xy(area, grid)]


def training_scene(stock: VariedStock, random: Generator) -> Scene:
    """Draw a varied home, or now and then a box house."""
    rooms = int(random.integers(4, 7))
    layout = random.random() < _BOX_HOUSES and draw_layout(random, rooms)
    if not layout:
        return Scene.of_home(draw_varied_home(random, rooms, stock))
    things = furnish(random, layout)
    mesh = as_mesh(things)
    places = _grid_in(find_walkable(mesh.triangles, PROTOCOL.body).area)
    return Scene(mesh, places, [thing.category for thing in things], range(len(things)))


def benchmark_scene(stock: Stock, random: Generator) -> Scene:
    """Draw a home as `onav houses` does."""
    return Scene.of_home(draw_home(random, int(random.integers(4, 7)), stock))


class Views:
    """A batch follows from the seed and its number alone, so a resumed run sees the same."""

    def __init__(
        self, draw_scene: Callable[[Generator], Scene], seed: tuple[int, ...], restyled: float
    ) -> None:
        self._draw_scene = draw_scene
        self._seed = seed
        self._restyled = restyled
        self._scenes: dict[int, Scene] = {}

    def _scene(self, number: int) -> Scene:
        random = np.random.default_rng((*self._seed, 0, number))
        return self._scenes.get(number) or self._draw_scene(random)

    def batch(self, number: int, size: int) -> Labelled:
        first = number * size // _FRAMES_PER_HOME
        self._scenes = {n: self._scene(n) for n in range(first, first + _HOMES_AT_ONCE)}
        random = np.random.default_rng((*self._seed, 1, number))
        scenes = (self._scenes[first + n % _HOMES_AT_ONCE] for n in range(size))
        samples = [scene.sample(random, self._restyled) for scene in scenes]
        return Labelled(*map(np.stack, zip(*samples, strict=True)))
