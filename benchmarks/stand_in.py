"""A mesh that stands in for an HM3D scan, made from its navmesh, annotations and episodes.

python -m benchmarks.stand_in SCAN_FOLDER EPISODES.json.gz OUT

The navmesh becomes the floors and stairs, and its edges become walls. Each goal of the episodes
is a box at its real place. A wall is cut down to a kerb where a view point has to see past it.
"""

import csv
import gzip
import json
import shutil
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely
import trimesh

import onav
from onav.scenes.house_files import write_scene
from onav.scenes.shapes import Solid, box, shaded
from onav.sim.builtin.mesh import Mesh
from onav.sim.jobs.runtime import open_simulator
from onav.sim.scene_files import SceneFiles
from onav.spec.protocol import load_protocol

PROTOCOL = "base: hm3d-small\nnavmesh: shipped\n"
_NAVMESH_RADIUS = 0.1
_NAVMESH_FLOAT = 0.1
_WALL_HEIGHT = 2.4
_KERB_HEIGHT = 0.4
_VIEW_RANGE = 1.0
_SMALLEST_GOAL = 0.3


class Annotation(NamedTuple):
    category: str
    room: int


def make_stand_in(scan: Path, episodes: Path, out: Path, gap: float = _NAVMESH_RADIUS) -> None:
    """Write OUT/scenes and OUT/protocol.yaml. Walls stand `gap` metres beyond the navmesh."""
    content = json.loads(gzip.decompress(episodes.read_bytes()))
    mesh_file = out / "scenes" / content["episodes"][0]["scene_id"]
    mesh_file.parent.mkdir(parents=True, exist_ok=True)
    (out / "protocol.yaml").write_text(PROTOCOL)
    shutil.copy(next(scan.glob("*.navmesh")), mesh_file.with_suffix(".navmesh"))
    rows = list(csv.reader(next(scan.glob("*.semantic.txt")).read_text().splitlines()[1:]))
    labels = {int(number): Annotation(label, int(room)) for number, _, label, room in rows}
    annotations = [labels.get(n, Annotation("unknown", 0)) for n in range(1, max(labels) + 1)]
    categories = [annotation.category for annotation in annotations]

    goals = [goal for listed in content["goals_by_category"].values() for goal in listed]
    ground = _navmesh(mesh_file, out / "protocol.yaml")
    floors, walls = _shell(ground, goals, gap)
    solids = {
        categories.index("floor") + 1: Solid(_two_sided(floors), (0.55, 0.45, 0.35)),
        categories.index("wall") + 1: Solid(_two_sided(walls), (0.85, 0.85, 0.8)),
    }
    solids |= {goal["object_id"]: _goal_box(goal) for goal in goals}
    triangles, colours = shaded(list(solids.values()))
    instances = np.repeat(list(solids), [len(solid.triangles) for solid in solids.values()])
    mesh = Mesh(triangles, np.repeat(colours[:, None], 3, axis=1), instances)
    write_scene(mesh_file, annotations, mesh)


def _navmesh(mesh_file: Path, protocol: Path) -> trimesh.Trimesh:
    """Return the largest island of the navmesh, lowered to where the floor is."""
    trimesh.creation.box().export(mesh_file)  # Habitat reads a navmesh only beside a mesh.
    with closing(open_simulator(onav.Runtime(), load_protocol(protocol), (), None)) as simulator:
        simulator.load(SceneFiles(mesh_file, None))
        triangles = simulator.navmesh_triangles() - (0, _NAVMESH_FLOAT, 0)
    whole = trimesh.Trimesh(**trimesh.triangles.to_kwargs(triangles))
    return max(whole.split(only_watertight=False, repair=False), key=lambda part: part.area)


def _shell(
    ground: trimesh.Trimesh, goals: list[dict[str, Any]], gap: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the triangles of the floors and of the walls."""
    edges = ground.edges[trimesh.grouping.group_rows(ground.edges_sorted, require_count=1)]
    ends = ground.vertices[edges]  # [N, 2, 3]
    outward = np.cross(ends[:, 1] - ends[:, 0], (0, 1, 0))
    moved = ends + gap * trimesh.util.unitize(outward)[:, None]
    floors = [ground.triangles]
    feet = []
    for number, (_, last) in enumerate(edges):
        floors.append(_quad(ends[number], moved[number]))
        feet.append(moved[number])
        for following in np.flatnonzero(edges[:, 0] == last):
            corner = np.array([moved[number, 1], moved[following, 0]])
            floors.append(np.array([[ends[number, 1], *corner]]))
            feet.append(corner)
    walls = []
    for foot in feet:
        hides_a_goal = any(_hides(foot, goal) for goal in goals)
        height = _KERB_HEIGHT if hides_a_goal else _WALL_HEIGHT
        walls.append(_quad(foot, foot + np.array([0, height, 0])))
    return np.concatenate(floors), np.concatenate(walls)


def _quad(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.array([[first[0], first[1], second[1]], [first[0], second[1], second[0]]])


def _two_sided(triangles: np.ndarray) -> np.ndarray:
    triangles = triangles[trimesh.triangles.area(triangles) > 1e-8]
    return np.concatenate([triangles, triangles[:, ::-1]])


def _view_points(goal: dict[str, Any]) -> np.ndarray:
    return np.array([view["agent_state"]["position"] for view in goal["view_points"]])


def _hides(foot: np.ndarray, goal: dict[str, Any]) -> bool:
    views = _view_points(goal)
    views = views[abs(views[:, 1] - foot[:, 1].mean()) < 0.5][:, ::2]
    sights = np.stack([views, np.broadcast_to(goal["position"][::2], views.shape)], axis=1)
    return bool(
        shapely.intersects(shapely.linestrings(sights), shapely.LineString(foot[:, ::2])).any()
    )


def _goal_box(goal: dict[str, Any]) -> Solid:
    """Return a box that reaches to within viewing range of the goal's farthest view points."""
    centre = np.array(goal["position"])
    views = _view_points(goal)
    half = np.maximum(abs(views - centre).max(axis=0) - _VIEW_RANGE, _SMALLEST_GOAL / 2)
    floor = np.median(views[:, 1]) - _NAVMESH_FLOAT
    x, _, z = zip(centre - half, centre + half, strict=True)
    colour = np.random.default_rng(list(goal["object_category"].encode())).uniform(0.2, 0.9, 3)
    return box(x, (floor, 2 * centre[1] - floor), z, tuple(colour))


if __name__ == "__main__":
    make_stand_in(*map(Path, sys.argv[1:4]))
