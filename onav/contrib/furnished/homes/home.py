"""One furnished home, from its plan to its scene and its episodes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from onav.contrib.furnished.homes.arrangement import Arrangement
from onav.contrib.furnished.homes.floor_plan import HomePlan, draw_plan
from onav.contrib.furnished.homes.furnishing import furnish
from onav.contrib.furnished.homes.models import Piece, Stock
from onav.contrib.furnished.homes.shell import build_shell, draw_style
from onav.scenes.episodes import GOAL_TABLE, VIEW_RANGE, Floor, draw_start, has_enough_starts
from onav.scenes.house_files import scene_fields, write_scene
from onav.sim.builtin.mesh import Mesh
from onav.sim.builtin.raster import face_normals
from onav.sim.builtin.walkable import NotFlat, Walkable, find_walkable
from onav.spec.protocol import Body
from onav.support.errors import OnavError
from onav.support.files import write_json
from onav.support.fingerprints import stable_seed
from onav.tasks.episode_file import goal_prefix, write_episode_file

MODELS_ENDING = "models.json"
_PLAY = 0.08
"""Metres to either side that the body has at least, on the way to any goal."""
_FEWEST_VIEW_POINTS = 8
_TRIES_FOR_ALL_SIX, _TRIES = 25, 50


class Home(NamedTuple):
    plan: HomePlan
    pieces: list[Piece]
    """A piece's instance id is its position here, plus 1."""
    mesh: Mesh


def draw_home(random: np.random.Generator, room_count: int, stock: Stock) -> Home:
    plan = draw_plan(random, room_count)
    style, shells, contents = draw_style(random), [], []
    for number, (kind, outline) in enumerate(plan.rooms):
        room = Arrangement(random, number, outline, style.ceiling)
        shells += build_shell(room, plan, style)
        contents += [*furnish(room, kind, stock), *room.pieces]
    pieces = shells + contents  # Walls are drawn first, so that what they hide can be skipped.
    return Home(plan, pieces, _lit_mesh(random, plan, pieces))


def _lit_mesh(random: np.random.Generator, plan: HomePlan, pieces: Sequence[Piece]) -> Mesh:
    """Scenes are unlit, so daylight and a lamp in each room are baked into the corners' colours."""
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
    def __init__(self, walkable: Walkable, home: Home) -> None:
        super().__init__(walkable, _PLAY)
        self.standing = np.vstack([self.standing, self.rim()])
        doorways = shapely.multilinestrings([door.ends for door in home.plan.doors])
        outlines = shapely.union_all([room.outline.exterior for room in home.plan.rooms])
        leaves = [_footprint(piece) for piece in home.pieces if piece.category == "door"]
        self._walls = shapely.union_all([outlines - doorways.buffer(0.01), *leaves])
        shapely.prepare(self._walls)
        self.passes_every_door = shapely.intersects(self.roomy, shapely.get_parts(doorways)).all()

    def view_points(self, piece: Piece) -> np.ndarray:
        """[N, 2]: within range of the piece, with no wall or door's leaf before all of it."""
        footprint = _footprint(piece)
        near = self.standing[shapely.contains_xy(footprint.buffer(VIEW_RANGE), self.standing)]
        sees, outline = np.zeros(len(near), bool), footprint.exterior
        for target in shapely.get_coordinates(
            outline.interpolate(np.arange(8) / 8, normalized=True)
        ):
            eyes = near[~sees]
            sights = shapely.linestrings(np.stack([eyes, np.broadcast_to(target, eyes.shape)], 1))
            sees[~sees] = ~shapely.intersects(self._walls, sights)
        return np.asarray(near[sees])

    def starts_for(self, view_points: Sequence[np.ndarray]) -> np.ndarray | None:
        """None if the goal is hard to get to, or is near everywhere."""
        points = np.concatenate([np.empty((0, 2)), *view_points])
        if shapely.contains_xy(self.roomy, points).sum() < _FEWEST_VIEW_POINTS:
            return None
        starts = self.starts_far_from(points)
        return starts if has_enough_starts(starts) else None


def _footprint(piece: Piece) -> shapely.Polygon:
    return shapely.convex_hull(shapely.linestrings(piece.triangles[..., ::2].reshape(-1, 2)))


class _Goals:
    """A home's goals, each worked out when an episode first asks for it."""

    def __init__(self, home: Home, floor: _HomeFloor) -> None:
        self._home, self.floor = home, floor
        self._views: dict[str, dict[int, np.ndarray]] = {}
        self._starts: dict[str, np.ndarray | None] = {}

    def starts(self, category: str) -> np.ndarray | None:
        if category not in self._starts:
            numbered = enumerate(self._home.pieces, start=1)
            views = {n: self.floor.view_points(p) for n, p in numbered if p.category == category}
            self._views[category] = {n: points for n, points in views.items() if len(points)}
            self._starts[category] = self.floor.starts_for(list(views.values()))
        return self._starts[category]

    def entries(self, category: str) -> list[dict[str, Any]]:
        found = []
        for number, points in self._views[category].items():
            corners = self._home.pieces[number - 1].triangles.reshape(-1, 3)
            centre = (corners.min(axis=0) + corners.max(axis=0)) / 2
            found.append(self.floor.entry_for(number, category, centre, points))
        return found


def write_home(
    stock: Stock,
    body: Body,
    rooms: tuple[int, int],
    episode_count: int,
    scenes: Path,
    scene_id: str,
    contents: Mapping[Path, dict[str, int]],
) -> None:
    """Each file of `contents` gets episodes for the goals in its table, which take turns."""
    random = np.random.default_rng(stable_seed(scene_id))
    room_count = int(random.integers(rooms[0], rooms[1] + 1))
    offered = {name for table in contents.values() for name in table} & {*stock.categories}
    for attempt in range(_TRIES):
        home = draw_home(random, room_count, stock)
        wanted = sorted(offered & GOAL_TABLE.keys()) if attempt < _TRIES_FOR_ALL_SIX else []
        if not {piece.category for piece in home.pieces}.issuperset(wanted):
            continue
        try:
            floor = _HomeFloor(find_walkable(home.mesh.triangles, body), home)
        except NotFlat:  # A model has a ledge that Habitat's agent would climb.
            continue
        goals = _Goals(home, floor)
        if (
            floor.passes_every_door
            and all(goals.starts(name) is not None for name in wanted)
            and any(goals.starts(name) is not None for name in sorted(offered))
        ):
            break
    else:
        raise OnavError(
            f"In {_TRIES} homes drawn for {scene_id}, none had a goal to walk to. Check the sizes "
            "of the models, or add some: a small one needs a table or shelves to stand on."
        )
    write_scene(scenes / scene_id, home.pieces, home.mesh)
    used = {n: piece.model.key for n, piece in enumerate(home.pieces, start=1) if piece.model.key}
    write_json(scenes / (scene_id.removesuffix("basis.glb") + MODELS_ENDING), used)
    for path, table in contents.items():
        _write_episodes(random, goals, episode_count, scene_id, path, table)


def _write_episodes(
    random: np.random.Generator,
    goals: _Goals,
    count: int,
    scene_id: str,
    path: Path,
    table: dict[str, int],
) -> None:
    starts: dict[str, np.ndarray] = {}
    for category in random.permutation(list(table)).tolist():
        if len(starts) < count and (found := goals.starts(category)) is not None:
            starts[category] = found
    episodes = [
        {"episode_id": str(number), **scene_fields(scene_id)}
        | draw_start(random, starts[category])
        | {"goals": [], "object_category": category}
        for number, category in enumerate((list(starts) * count)[:count])
    ]
    keyed = {goal_prefix(scene_id) + category: goals.entries(category) for category in starts}
    write_episode_file(path, table, episodes, keyed)
