"""Reading a vertex-coloured GLB, with HM3D-style annotations if it has them."""

import csv
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from onav.sim.scene_configs import beside
from onav.sim.scene_files import BadScene, SceneFiles
from onav.sim.stage import stage_of

_PLAIN_STAGE = {"scale": [1, 1, 1], "origin": [0, 0, 0], "units_to_meters": 1}


class Mesh(NamedTuple):
    """A scene's triangles, with their colours and their instance ids."""

    triangles: np.ndarray  # float64 [N, 3 corners, 3], Y up
    colours: np.ndarray  # uint8 [N, 3 corners, 3]
    instances: np.ndarray  # int32 [N]; all 0 without annotations


def unsupported(path: Path, reason: str) -> BadScene:
    return BadScene(
        f"The built-in simulator takes flat, vertex-coloured houses, and {path} {reason}. "
        "Use --sim habitat."
    )


def to_srgb(linear: np.ndarray) -> np.ndarray:
    """Convert a semantic mesh's colours as Habitat does, from and to 0..255, unrounded."""
    value = linear / 255
    curved = np.where(value <= 0.0031308, 12.92 * value, 1.055 * value ** (1 / 2.4) - 0.055)
    return np.asarray(255 * curved)


def _stage_of(scene: SceneFiles) -> tuple[Path, np.ndarray]:
    """Return the mesh's file, and the rotation [3, 3] from its axes to Habitat's."""
    stage = stage_of(scene)
    if stage is None:
        raise unsupported(scene.file, "is a scene instance")
    for name, plain in _PLAIN_STAGE.items():
        if stage.settings.get(name, plain) != plain:
            raise unsupported(stage.mesh, f"has a stage config that sets its {name}")
    return stage.mesh, stage.rotation


def read_mesh(scene: SceneFiles) -> Mesh:
    path, rotation = _stage_of(scene)
    triangles, colours = _read_glb(path, rotation)
    labelled = beside(path, ".semantic.glb")
    table = beside(path, ".semantic.txt")
    if not (labelled.is_file() and table.is_file()):
        return Mesh(triangles, colours, np.zeros(len(triangles), np.int32))
    labelled_triangles, labels = _read_glb(labelled, rotation)
    if not np.array_equal(labelled_triangles, triangles):
        raise unsupported(path, "has a semantic mesh with other triangles than its own")
    return Mesh(triangles, colours, _instances(labels[:, 0], table))


def read_labels(scene: SceneFiles) -> dict[int, str]:
    """Return the labels by instance id, for a scene whose mesh was read with annotations."""
    mesh, _ = _stage_of(scene)
    rows = _rows_of(beside(mesh, ".semantic.txt"))
    return {int(row[0]): row[2] for row in rows if len(row) > 2}


def _rows_of(table: Path) -> list[list[str]]:
    """Return the id, the colour, the label and the region of each object in an HM3D table."""
    lines = table.read_text("utf-8").splitlines()[1:]
    return [next(csv.reader([line])) for line in lines if line.strip()]


def _instances(labels: np.ndarray, table: Path) -> np.ndarray:
    """Return the id [N] that the table gives each colour of `labels` [N, 3], or else 0."""
    try:
        rows = _rows_of(table)
        if not rows:
            raise ValueError("it lists no object")
        ids = np.array([int(row[0]) for row in rows], np.int32)
        listed = np.array([list(bytes.fromhex(row[1])) for row in rows]).reshape(len(rows), 3)
    except (ValueError, IndexError, csv.Error) as error:
        raise BadScene(f"{table} is not an HM3D annotation table ({error}).") from None
    # Each colour is packed into one integer, which np.unique sorts far faster than rows.
    shifts = np.array([16, 8, 0])
    used, inverse = np.unique(labels.astype(int) @ (1 << shifts), return_inverse=True)
    colours = to_srgb((used[:, None] >> shifts) & 255)
    gaps = np.abs(colours[:, None] - listed).max(axis=2)  # [used, listed]
    id_of_used = np.where(gaps.min(axis=1) < 1, ids[gaps.argmin(axis=1)], 0)
    return id_of_used.astype(np.int32)[inverse]


def _read_glb(path: Path, rotation: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    try:
        scene = trimesh.load_scene(path, file_type="glb", process=False, skip_materials=True)
    except Exception as error:  # trimesh has no error type of its own
        raise unsupported(path, f"cannot be read as a GLB file ({error})") from None
    triangles = []
    colours = []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        part = scene.geometry[name]
        if getattr(part.visual, "kind", None) != "vertex" or not hasattr(part, "faces"):
            raise unsupported(path, "has no vertex colours")
        vertices = trimesh.transform_points(part.vertices, transform) @ rotation.T
        triangles.append(vertices[part.faces])
        colours.append(part.visual.vertex_colors[part.faces][..., :3])
    if not triangles:
        raise unsupported(path, "is empty")
    return np.concatenate(triangles), np.ascontiguousarray(np.concatenate(colours))
