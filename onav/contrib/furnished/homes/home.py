"""One furnished home, from its plan to its scene and its episodes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import shapely

from onav.contrib.furnished.homes.arrangement import Arrangement
from onav.contrib.furnished.homes.floor_plan import HomePlan, draw_plan
from onav.contrib.furnished.homes.furnishing import furnish
from onav.contrib.furnished.homes.models import Piece, Stock
from onav.contrib.furnished.homes.shell import build_shell, draw_style
from onav.scenes.episodes import (
    FEWEST_STARTS,
    GOAL_TABLE,
    VIEW_RANGE,
    VIEW_SPACING,
    Entry,
    Floor,
    draw_object_episodes,
)
from onav.scenes.house_files import numbered_episodes, write_scene
from onav.scenes.house_kind import HouseId, HouseRequest
from onav.sim.builtin.mesh import Mesh
from onav.sim.builtin.raster import face_normals
from onav.sim.builtin.walkable import NotFlat, find_walkable
from onav.spec.protocol import Body
from onav.support.errors import OnavError
from onav.support.files import write_json
from onav.support.fingerprints import stable_seed
from onav.tasks.episode_file import goal_prefix, write_episode_file

MODELS_ENDING = "models.json"
_PLAY = 0.08
"""On the way to any goal, the body has at least so many metres to either side."""
_FEWEST_VIEW_POINTS = 8
_TRIES_FOR_ALL_SIX = 25
_TRIES = 50


class Home(NamedTuple):
    """A drawn home. A piece's instance id is its position in `pieces`, plus 1."""

    plan: HomePlan
    pieces: list[Piece]
    mesh: Mesh


def draw_home(random: np.random.Generator, room_count: int, stock: Stock) -> Home:
    plan = draw_plan(random, room_count)
    style = draw_style(random)
    shells = []
    contents = []
    for number, (kind, outline) in enumerate(plan.rooms):
        room = Arrangement(random, number, outline, style.ceiling)
        shells += build_shell(room, plan, style)
        contents += furnish(room, kind, stock)
    pieces = shells + contents  # Walls are drawn first, so that what they hide can be skipped.
    return Home(plan, pieces, lit_mesh(random, plan, pieces))


def lit_mesh(random: np.random.Generator, plan: HomePlan, pieces: Sequence[Piece]) -> Mesh:
    """Bake daylight and a lamp in each room into the corners' colours, since scenes are unlit."""
    sizes = [len(piece.model.triangles) for piece in pieces]
    triangles = np.concatenate([piece.triangles for piece in pieces]).astype(np.float32)
    colours = np.concatenate([piece.model.colours for piece in pieces])
    rooms = np.repeat([piece.room for piece in pieces], sizes)
    normals = face_normals(triangles.astype(float))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True).clip(1e-12)

    middles = shapely.get_coordinates(shapely.point_on_surface([r.outline for r in plan.rooms]))
    to_lamp = np.insert(middles, 1, 2.0, axis=1)[rooms, None] - triangles  # [N, 3 corners, 3]
    metres = np.linalg.norm(to_lamp, axis=2).clip(0.1)
    lamp = np.einsum("ncd,nd->nc", to_lamp, normals).clip(0) / metres / (1 + (metres / 4) ** 2)
    sun = random.normal((0, 0.1, 0), 0.08)
    light = 0.72 + (normals @ sun)[:, None] + random.uniform(0, 0.4) * lamp

    tints = random.uniform(0.85, 1.15, (len(middles), 1)) * random.uniform(0.96, 1.04, 3)
    lit = 255 * light[..., None] * (colours * tints[rooms])[:, None]
    instances = np.repeat(np.arange(1, len(pieces) + 1, dtype=np.int32), sizes)
    return Mesh(triangles.astype(float), lit.round().clip(0, 255).astype(np.uint8), instances)


class _HomeFloor(Floor):
    """A home's floor and its goals. Each goal is worked out when it is first asked for."""

    def __init__(self, home: Home, body: Body) -> None:
        self.home = home
        self._doorways = shapely.multilinestrings([door.ends for door in home.plan.doors])
        outlines = shapely.union_all([room.outline.exterior for room in home.plan.rooms])
        leaves = [_footprint(piece) for piece in home.pieces if piece.category == "door"]
        walls = shapely.union_all([outlines - self._doorways.buffer(0.01), *leaves])
        super().__init__(find_walkable(home.mesh.triangles, body), walls, _PLAY)
        # An agent at the floor's edge may be too far from all the grid's points to succeed.
        edge = self.inner.boundary.simplify(0.01).segmentize(VIEW_SPACING)
        rim = np.unique(shapely.get_coordinates(edge).round(3), axis=0)
        self.standing = np.vstack([self.standing, rim])
        self._views: dict[str, dict[int, np.ndarray]] = {}
        self._starts: dict[str, np.ndarray] = {}

    def passes_every_door(self) -> bool:
        return bool(shapely.intersects(self.roomy, shapely.get_parts(self._doorways)).all())

    def has_goal(self, category: str) -> bool:
        """Return False if the category is absent, is hard to get to, or is near everywhere."""
        return len(self.starts_for(category)) >= FEWEST_STARTS

    def starts_for(self, category: str) -> np.ndarray:
        if category in self._starts:
            return self._starts[category]
        numbered = enumerate(self.home.pieces, start=1)
        views = {n: self._view_points(piece) for n, piece in numbered if piece.category == category}
        self._views[category] = views
        points = np.concatenate([np.empty((0, 2)), *views.values()])
        starts = np.empty((0, 4))
        if shapely.contains_xy(self.roomy, points).sum() >= _FEWEST_VIEW_POINTS:
            starts = self.starts_far_from(points)
        self._starts[category] = starts
        return starts

    def goals_of(self, category: str) -> list[Entry]:
        """Describe the pieces of a category whose starts have been found."""
        goals = []
        for number, points in self._views[category].items():
            if len(points):
                corners = self.home.pieces[number - 1].triangles.reshape(-1, 3)
                centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
                goals.append(self.goal_seen_from(points, number, category, centre))
        return goals

    def _view_points(self, piece: Piece) -> np.ndarray:
        """Return the points [N, 2] in range, unless a wall or a door's leaf hides all the piece."""
        footprint = _footprint(piece)
        near = self.standing[shapely.contains_xy(footprint.buffer(VIEW_RANGE), self.standing)]
        targets = footprint.exterior.interpolate(np.arange(8) / 8, normalized=True)
        return np.asarray(near[self.sees_any(near, shapely.get_coordinates(targets))])


def _footprint(piece: Piece) -> shapely.Polygon:
    return shapely.convex_hull(shapely.linestrings(piece.triangles[..., ::2].reshape(-1, 2)))


def write_home(
    request: HouseRequest, house: HouseId, stock: Stock, tables: Mapping[str, dict[str, int]]
) -> None:
    """Write a home. Each folder in `tables` gets episodes for the goals in its table."""
    random = np.random.default_rng(stable_seed(house.scene_id))
    offered = set().union(*tables.values()).intersection(stock.categories)
    floor = _draw_home_with_goals(random, request, stock, offered)
    if floor is None:
        raise OnavError(
            f"In {_TRIES} homes drawn for {house.scene_id}, none had a goal to walk to. Check the "
            "sizes of the models, or add some: a small one needs a table or shelves to stand on."
        )
    home = floor.home
    write_scene(request.out / house.scene_file(), home.pieces, home.mesh)
    used = {n: piece.model.key for n, piece in enumerate(home.pieces, start=1) if piece.model.key}
    write_json(request.out / house.scene_file(MODELS_ENDING), used)
    for folder, table in tables.items():
        starts: dict[str, np.ndarray] = {}
        for category in random.permutation(list(table)).tolist():
            if len(starts) < request.episodes_per_house and floor.has_goal(category):
                starts[category] = floor.starts_for(category)
        episodes = draw_object_episodes(random, starts, request.episodes_per_house)
        episodes = numbered_episodes(episodes, house.scene_id)
        goals = {goal_prefix(house.scene_id) + name: floor.goals_of(name) for name in starts}
        write_episode_file(request.out / house.episode_file(folder), table, episodes, goals)


def _draw_home_with_goals(
    random: np.random.Generator, request: HouseRequest, stock: Stock, offered: set[str]
) -> _HomeFloor | None:
    """Draw homes until one has all of HM3D's goals that are `offered`, or at last any goal."""
    room_count = int(random.integers(*request.rooms, endpoint=True))
    wanted = sorted(offered.intersection(GOAL_TABLE))
    for attempt in range(_TRIES):
        if attempt == _TRIES_FOR_ALL_SIX:
            wanted = []
        home = draw_home(random, room_count, stock)
        if not {piece.category for piece in home.pieces}.issuperset(wanted):
            continue
        try:
            floor = _HomeFloor(home, request.protocol.body)
        except NotFlat:  # A model has a ledge that Habitat's agent would climb.
            continue
        is_sound = floor.passes_every_door() and all(map(floor.has_goal, wanted))
        if is_sound and any(map(floor.has_goal, sorted(offered))):
            return floor
    return None
