"""Reading a vertex-coloured GLB, with HM3D-style annotations if it has them."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh

from onav.support.errors import OnavError


class Mesh(NamedTuple):
    triangles: np.ndarray  # float64 [N, 3 corners, 3], Y up
    colours: np.ndarray  # uint8 [N, 3 corners, 3]
    instances: np.ndarray  # int32 [N]; all 0 without annotations


def unsupported(path: Path, reason: str) -> OnavError:
    return OnavError(
        f"The built-in simulator takes flat, vertex-coloured houses, and {path} {reason}. "
        "Use --sim habitat."
    )


def to_srgb(linear: np.ndarray) -> np.ndarray:
    """Habitat's conversion of a semantic mesh's colours, from and to 0..255, unrounded."""
    value = linear / 255
    curved = np.where(value <= 0.0031308, 12.92 * value, 1.055 * value ** (1 / 2.4) - 0.055)
    return np.asarray(255 * curved)


def read_mesh(path: Path) -> Mesh:
    triangles, colours = _read_glb(path)
    stem = path.stem.removesuffix(".basis")
    labelled, table = (path.with_name(f"{stem}.semantic.{kind}") for kind in ("glb", "txt"))
    if not (labelled.is_file() and table.is_file()):
        return Mesh(triangles, colours, np.zeros(len(triangles), np.int32))
    labelled_triangles, labels = _read_glb(labelled)
    if not np.array_equal(labelled_triangles, triangles):
        raise unsupported(path, "has a semantic mesh with other triangles than its own")
    return Mesh(triangles, colours, _instances(labels[:, 0], table))


def _instances(labels: np.ndarray, table: Path) -> np.ndarray:
    try:
        rows = [line.split(",") for line in table.read_text("utf-8").splitlines()[1:] if line]
        ids = np.array([int(row[0]) for row in rows], np.int32)
        listed = np.array([list(bytes.fromhex(row[1])) for row in rows]).reshape(len(rows), 3)
        used, inverse = np.unique(labels.astype(int) @ [1 << 16, 1 << 8, 1], return_inverse=True)
        colours = to_srgb(used[:, None] >> np.array([16, 8, 0]) & 255)
        gaps = np.abs(colours[:, None] - listed).max(axis=2)  # [used, listed]
        return np.where(gaps.min(axis=1) < 1, ids[gaps.argmin(axis=1)], 0).astype(np.int32)[inverse]
    except (ValueError, IndexError) as error:
        raise OnavError(f"{table} is not an HM3D annotation table ({error}).") from None


def _read_glb(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        scene = trimesh.load_scene(path, file_type="glb", process=False, skip_materials=True)
    except Exception as error:  # trimesh has no error type of its own
        raise unsupported(path, f"cannot be read as a GLB file ({error})") from None
    triangles, colours = [], []
    for node in scene.graph.nodes_geometry:
        transform, name = scene.graph[node]
        part = scene.geometry[name]
        if getattr(part.visual, "kind", None) != "vertex" or not hasattr(part, "faces"):
            raise unsupported(path, "has no vertex colours")
        x, y, z = trimesh.transform_points(part.vertices, transform).T
        triangles.append(np.stack([x, z, -y], axis=1)[part.faces])  # Files are Z-up.
        colours.append(part.visual.vertex_colors[part.faces][..., :3])
    if not triangles:
        raise unsupported(path, "is empty")
    return np.concatenate(triangles), np.ascontiguousarray(np.concatenate(colours))
