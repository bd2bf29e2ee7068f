"""Writing a house as HM3D's scenes are stored."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import trimesh

from onav.scenes.episodes import Entry
from onav.scenes.house import Thing
from onav.scenes.shapes import shaded
from onav.sim.builtin.mesh import Mesh, to_srgb
from onav.support.files import write_bytes, write_json

DATASET_CONFIG = "houses/houses.scene_dataset_config.json"
# The sRGB form of each of these linear values is near a whole number, so rounding changes no id.
_LABEL_LEVELS = np.array(
    [level for level in range(20, 120) if abs(to_srgb(np.array(level)) % 1 - 0.2) < 0.15]
)


class Instance(Protocol):
    """What a scene's annotations say of each thing in it."""

    @property
    def category(self) -> str: ...

    @property
    def room(self) -> int: ...


def numbered_episodes(episodes: list[Entry], scene_id: str, id_prefix: str = "") -> list[Entry]:
    """Give each episode its id, and name its house."""
    house = {
        "scene_id": scene_id,
        "scene_dataset_config": f"./data/scene_datasets/{DATASET_CONFIG}",
    }
    return [
        {"episode_id": f"{id_prefix}{number}", **house, **episode}
        for number, episode in enumerate(episodes)
    ]


def as_mesh(things: list[Thing]) -> Mesh:
    triangles, colours = shaded([solid for thing in things for solid in thing.solids])
    sizes = [sum(len(solid.triangles) for solid in thing.solids) for thing in things]
    return Mesh(
        triangles.astype(np.float32).astype(np.float64),  # They are rounded as in the file.
        np.repeat(colours[:, None], 3, axis=1),
        np.repeat(np.arange(1, len(things) + 1, dtype=np.int32), sizes),
    )


def write_scene(path: Path, things: Sequence[Instance], mesh: Mesh) -> None:
    """Write the NAME.basis.glb at `path`, and its annotations beside it."""
    digits = np.unravel_index(np.arange(len(things) + 1), (len(_LABEL_LEVELS),) * 3)
    labels = _LABEL_LEVELS[np.column_stack(digits)]  # [instances, 3]
    listed = to_srgb(labels).astype(np.uint8)
    table = "HM3D Semantic Annotations\n"
    for number, thing in enumerate(things, start=1):
        colour = listed[number].tobytes().hex().upper()
        table += f'{number},{colour},"{thing.category}",{thing.room}\n'
    stem = path.name.removesuffix(".basis.glb")
    label_colours = np.repeat(labels[mesh.instances][:, None], 3, axis=1)
    write_bytes(path.with_name(f"{stem}.semantic.txt"), table.encode())
    write_bytes(path.with_name(f"{stem}.semantic.glb"), _glb(mesh.triangles, label_colours))
    write_bytes(path, _glb(mesh.triangles, mesh.colours))


def _glb(triangles: np.ndarray, colours: np.ndarray) -> bytes:
    x, y, z = triangles.reshape(-1, 3).T
    mesh = trimesh.Trimesh(
        np.column_stack([x, -z, y]),  # Habitat takes files to be Z-up.
        np.arange(len(x)).reshape(-1, 3),
        vertex_colors=colours.reshape(-1, 3).astype(np.uint8),
        process=False,
    )
    return bytes(trimesh.exchange.gltf.export_glb(trimesh.Scene(mesh), tree_postprocessor=_unlit))


def _unlit(tree: dict[str, Any]) -> None:
    """Add a white unlit material, with which Habitat's pixels equal the vertex colours."""
    tree["extensionsUsed"] = ["KHR_materials_unlit"]
    tree["materials"] = [
        {
            "pbrMetallicRoughness": {"baseColorFactor": [1, 1, 1, 1]},
            "extensions": {"KHR_materials_unlit": {}},
        }
    ]
    tree["meshes"][0]["primitives"][0]["material"] = 0


def write_dataset_config(path: Path, splits: list[str]) -> None:
    stages = {
        "paths": {".glb": [f"{split}/*/*.basis.glb" for split in splits]},
        "default_attributes": {
            "shader_type": "flat",
            "up": [0, 0, 1],
            "front": [0, 1, 0],
            "origin": [0, 0, 0],
            "semantic_descriptor_filename": "%%CONFIG_NAME_AS_ASSET_FILENAME%%.semantic.txt",
            "semantic_asset": "%%CONFIG_NAME_AS_ASSET_FILENAME%%.semantic.glb",
            "has_semantic_textures": False,
        },
    }
    instances = {"default_attributes": {"default_lighting": "no_lights"}}
    write_json(path, {"stages": stages, "scene_instances": instances})
