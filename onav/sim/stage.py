"""A scene's own mesh, and how Habitat's configs say to read it."""

import mmap
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from onav.sim.scene_configs import (
    INSTANCE,
    SceneDataset,
    config_beside,
    gltf_header,
    stage_config_of,
)
from onav.sim.scene_files import BadScene, SceneFiles
from onav.spec.pose import Vector
from onav.support.errors import OnavError
from onav.support.json_files import read_json

Z_UP = {"up": [0, 0, 1], "front": [0, 1, 0]}
Y_UP = {"up": [0, 1, 0], "front": [0, 0, -1]}
_FROM_Z_UP = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])
_GLTF = (".glb", ".gltf")
_FACE_OR_MATERIAL = re.compile(rb"^[ \t]*(f|usemtl)[ \t]", re.MULTILINE)


class Stage(NamedTuple):
    """A scene's mesh, with its stage config if it has one."""

    mesh: Path
    config: Path | None
    settings: dict[str, Any]
    """These are the stage config's settings, laid over the dataset's defaults."""

    @property
    def is_ply(self) -> bool:
        return self.mesh.suffix.lower() == ".ply"

    @property
    def is_read_as_semantic(self) -> bool:
        """Return True if Habitat's reader of annotations reads it. It is then drawn unlit."""
        if "render_asset_type" in self.settings:
            return str(self.settings["render_asset_type"]).lower() == "semantic"
        return self.mesh.name.endswith("_semantic.ply")

    @property
    def rotation(self) -> np.ndarray:
        """Return the rotation [3, 3] from the mesh's axes to Habitat's."""
        if self.is_ply and not self.is_read_as_semantic:
            return np.eye(3)  # Habitat's usual reader ignores the axes of such a file.
        if self.mesh.suffix == ".ply":
            return np.asarray(_FROM_Z_UP @ self._stated_rotation())
        return self._stated_rotation()

    def _stated_rotation(self) -> np.ndarray:
        axes = Y_UP
        if self.mesh.suffix == ".glb" and not self.settings:
            axes = Z_UP
        axes = axes | self.settings
        try:
            stated = msgspec.convert((axes["up"], axes["front"]), tuple[Vector, Vector])
        except msgspec.ValidationError:
            raise BadScene(f"The up and front of {self.mesh} must each be three numbers.") from None
        up, front = np.array(stated)
        return np.array([np.cross(front, up), up, -front])


def stage_of(scene: SceneFiles) -> Stage | None:
    """Return the scene's stage, or None for a scene instance, which has many meshes."""
    if scene.file.name.endswith(INSTANCE):
        return None
    settings = SceneDataset(scene.dataset_config).stage_defaults
    config = stage_config_of(scene.file)
    if config is None:
        return Stage(scene.file, None, settings)
    try:
        settings |= read_json(config, dict)
    except OnavError as error:
        raise BadScene(str(error)) from None
    return Stage(config.parent / str(settings.get("render_asset")), config, settings)


def lacks_material(mesh: Path) -> bool:
    """Return True if some faces have no material. Habitat lights those even in a flat stage."""
    suffix = mesh.suffix.lower()
    if not mesh.is_file() or mesh.stat().st_size == 0:
        return False
    if suffix in _GLTF:
        return _has_bare_primitive(gltf_header(mesh))
    if suffix == ".obj":
        with mesh.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
            first = _FACE_OR_MATERIAL.search(text)
            return first is not None and first[1] == b"f"
    return suffix == ".ply"


def _has_bare_primitive(header: dict[str, Any]) -> bool:
    try:
        primitives = [each for mesh in header.get("meshes", ()) for each in mesh["primitives"]]
        return any("material" not in each for each in primitives)
    except (KeyError, TypeError):
        return False  # The simulator reports the damage.


def may_be_lit(scene: SceneFiles) -> bool:
    """Return False only for a lone glTF mesh with materials throughout, which can be drawn flat.

    What the other formats' materials become depends on the importers in Habitat's build.
    """
    stage = stage_of(scene)
    if stage is None or has_objects(scene):
        return True
    return stage.mesh.suffix.lower() not in _GLTF or lacks_material(stage.mesh)


def has_objects(scene: SceneFiles) -> bool:
    # Habitat loads NAME.scene_instance.json in place of a NAME.glb beside it.
    has_instance = config_beside(scene.file, INSTANCE).is_file()
    return scene.file.name.endswith(INSTANCE) or has_instance or bool(scene.objects)
