"""Habitat's JSON configs of scene datasets, scene instances, stages and objects.

They are read to find a scene by its handle, and to know which files it is made of.
"""

import glob
import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from onav.support.errors import OnavError
from onav.support.json_files import read_json, strings_in
from onav.support.settings import shipped_folder

DATASET = ".scene_dataset_config.json"
INSTANCE = ".scene_instance.json"
STAGE = ".stage_config.json"
OBJECT = ".object_config.json"
IMPLIED_CONFIGS = shipped_folder("configs") / "scene_datasets"
_ENDINGS = {
    "scene_instances": INSTANCE,
    "stages": STAGE,
    "objects": OBJECT,
    "articulated_objects": ".ao_config.json",
    "light_setups": ".lighting_config.json",
}
_BESIDE_A_MESH = (
    *(STAGE, ".navmesh", ".basis.navmesh", ".house", ".scn"),
    *("_semantic.ply", "_semantic.txt", ".semantic.glb", ".semantic.txt"),
)
"""Habitat finds the files with these endings by a mesh's name alone."""
_OWN_NAME = "%%CONFIG_NAME_AS_ASSET_FILENAME%%"
_MENTIONS = {
    ".obj": re.compile(r"^mtllib +(.+?)\s*$", re.MULTILINE),
    ".mtl": re.compile(r"^\s*(?:map_\w+|bump) .*?(\S+)\s*$", re.MULTILINE),
    ".urdf": re.compile(r'filename="([^"]+)"'),
}
_TEXT_HEAD_BYTES = 1 << 18
_GLB_HEADER_BYTES = 20
"""This covers the headers of the file and of its first chunk, which is the JSON."""


def beside(mesh: Path, ending: str) -> Path:
    return mesh.with_name(mesh.stem.removesuffix(".basis") + ending)


def config_beside(mesh: Path, ending: str) -> Path:
    """Return where Habitat looks for a mesh's config. It cuts two extensions, as `.basis.glb`."""
    return mesh.with_name(Path(mesh.stem).stem + ending)


def stage_config_of(file: Path) -> Path | None:
    """Return the stage config that Habitat reads, if the scene is one or has one beside it."""
    config = file if file.name.endswith(STAGE) else config_beside(file, STAGE)
    return config if config.is_file() else None


def implied_dataset_config(mesh: Path) -> Path | None:
    """Return onav's own config for a scan whose annotations Habitat would misread without one."""
    if mesh.suffix != ".glb" or stage_config_of(mesh):
        return None
    if beside(mesh, "_semantic.ply").is_file():
        return IMPLIED_CONFIGS / f"mp3d{DATASET}"
    labelled = beside(mesh, ".semantic.glb")
    if not (labelled.is_file() and beside(mesh, ".semantic.txt").is_file()):
        return None
    if gltf_header(labelled).get("textures"):
        return IMPLIED_CONFIGS / f"hm3d-v0.2{DATASET}"
    return IMPLIED_CONFIGS / f"hm3d-v0.1{DATASET}"


def gltf_header(mesh: Path) -> dict[str, Any]:
    """Return a GLB's or a glTF's JSON. It is empty if damaged, which the simulator reports."""
    with mesh.open("rb") as stream:
        start = stream.read(_GLB_HEADER_BYTES)
        if start.startswith(b"glTF"):
            text = stream.read(int.from_bytes(start[12:16], "little"))
        else:
            text = start + stream.read()
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return header if isinstance(header, dict) else {}


class SceneDataset:
    """The files that a scene dataset config lists. Without a config it lists none."""

    def __init__(self, config: Path | None) -> None:
        self.config = config
        self._content: dict[str, Any] = read_json(config, dict) if config else {}

    @property
    def stage_defaults(self) -> dict[str, Any]:
        return dict(self._section("stages").get("default_attributes") or {})

    def _section(self, name: str) -> dict[str, Any]:
        section = self._content.get(name)
        return section if isinstance(section, dict) else {}

    @cached_property
    def _listed(self) -> dict[tuple[str, str], list[Path]]:
        """Return the listed files by their section, and by their names up to the first dot."""
        listed = defaultdict(list)
        for section in _ENDINGS:
            for file in self._files_in(section):
                listed[section, file.name.partition(".")[0]].append(file)
        return listed

    def _files_in(self, section: str) -> Iterator[Path]:
        if self.config is None:
            return
        for pattern in strings_in(self._section(section).get("paths")):
            for found in sorted(glob.glob(pattern, root_dir=self.config.parent)):
                path = self.config.parent / found
                if path.is_dir():
                    yield from sorted(path.glob("*" + _ENDINGS[section]))
                else:
                    yield path

    def named(self, section: str, handle: str) -> list[Path]:
        """Return the listed files that `handle` names, with as many of its folders as any has.

        Habitat takes the first file that contains the handle, so `flat1` could mean `flat10`.
        """
        *folders, name = handle.split("/")
        candidates = [
            file
            for file in dict.fromkeys(self._listed.get((section, name.partition(".")[0]), ()))
            if file.name == name or file.name.startswith(name + ".")
        ]
        for depth in range(1, len(folders) + 1):
            closer = [c for c in candidates if list(c.parent.parts[-depth:]) == folders[-depth:]]
            candidates = closer or candidates
        return candidates

    def scene(self, handle: str) -> Path | None:
        found = self.named("scene_instances", handle) or self.named("stages", handle)
        if len(found) > 1:
            raise OnavError(
                f"The scene {handle} could be any of these in {self.config}. Name one by its path:"
                + "".join(f"\n  {path}" for path in found)
            )
        return next(iter(found), None)

    def files_of(self, scene: Path) -> list[Path]:
        """Return every existing file that the simulator may read for a scene or an object."""
        found: dict[Path, None] = {}
        waiting = [scene]
        while waiting:
            file = waiting.pop()
            if file not in found and _exists(file):
                found[file] = None
                waiting += self._mentioned_by(file)
        if self.config:
            return [*found, self.config]
        return list(found)

    def _mentioned_by(self, file: Path) -> Iterator[Path]:
        if file.name.endswith(INSTANCE):
            yield from self._parts_of_instance(file)
        elif file.name.endswith((*_ENDINGS.values(), ".gltf")):
            yield from (file.parent / text for text in strings_in(read_json(file, dict)))
        elif file.suffix in _MENTIONS:
            with file.open(errors="replace") as stream:
                names = _MENTIONS[file.suffix].findall(stream.read(_TEXT_HEAD_BYTES))
            yield from (file.parent / name for name in names)
        if file.suffix in (".glb", ".gltf", ".obj", ".ply"):
            yield from (beside(file, ending) for ending in _BESIDE_A_MESH)
            yield file.with_name(file.stem + STAGE)
            yield file.with_name("info_semantic.json")
            yield config_beside(file, STAGE)
            for text in strings_in(self.stage_defaults):
                yield file.parent / text.replace(_OWN_NAME, file.name.partition(".")[0])

    def _parts_of_instance(self, file: Path) -> Iterator[Path]:
        instance = read_json(file, dict)
        parts = {
            "stages": instance.get("stage_instance"),
            "objects": instance.get("object_instances"),
            "articulated_objects": instance.get("articulated_object_instances"),
            "light_setups": instance.get("default_lighting"),
        }
        for section, part in parts.items():
            for handle in dict.fromkeys(strings_in(part)):
                yield from self.named(section, handle)
        tables = {
            "navmesh_instance": "navmesh_instances",
            "semantic_scene_instance": "semantic_scene_descriptor_instances",
        }
        for key, table in tables.items():
            path = self._section(table).get(str(instance.get(key)))
            if self.config and path:
                yield self.config.parent / str(path)


def _exists(file: Path) -> bool:
    """Return True for a file. Any text in a config is tried, even a glTF's inline data."""
    try:
        return file.is_file()
    except (OSError, ValueError):
        return False
