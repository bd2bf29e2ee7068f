"""Reading a model's file, as coloured points on its surfaces."""

import io
import posixpath
import zipfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np
import trimesh

from onav.contrib.furnished.homes.entry import Entry
from onav.contrib.furnished.homes.model_limits import (
    check_file,
    check_instances,
    check_texture,
    read_member,
    shrink_textures,
)
from onav.sim.builtin.mesh import to_srgb
from onav.sim.builtin.raster import face_normals
from onav.support import limits

FORMATS = (".obj", ".glb", ".gltf", ".ply", ".stl")
_WIDEST = 3.6
_TALLEST = 2.4
_SMALLEST = 0.08
_GREY = (200, 200, 200, 255)
_WHITE = (255, 255, 255, 255)

Painter = Callable[[np.ndarray, np.ndarray], np.ndarray]
"""A painter takes triangles [K] and their corners' weights [K, 3], and gives RGBA [K, 4] to 255."""


class UnusableModel(Exception):
    """A model cannot be used. The text says why, as a clause."""


class Surface(NamedTuple):
    """A model's triangles [N, 3 corners, 3] in metres, with their box's corner at the origin."""

    triangles: np.ndarray
    paint: Painter


class _Files(trimesh.resolvers.Resolver):
    """A model's own files, and nothing outside its library or folder.

    trimesh passes over any error in a material or a texture, so the names that are `missing` and
    the `refusal` of a file that is past a limit are kept here.
    """

    def __init__(self, entry: Entry, stack: ExitStack) -> None:
        self._root = entry.source
        self._folder = posixpath.dirname(entry.file)
        self._archive = None
        if not entry.is_from_table:
            self._archive = stack.enter_context(zipfile.ZipFile(entry.source))
        self._contents: dict[str, bytes] = {}
        self.missing: list[str] = []
        self.refusal: limits.PastLimit | None = None

    def get(self, name: str) -> bytes:
        """Read a file. Exporters leave their own machines' paths, so its bare name is tried too."""
        if self.refusal:
            raise self.refusal
        for each in (name.strip().replace("\\", "/"), PureWindowsPath(name.strip()).name):
            inner = posixpath.normpath(posixpath.join(self._folder, each))
            if not self._holds(inner):
                continue
            try:
                if inner not in self._contents:
                    self._load_within_limits(inner)
            except limits.PastLimit as error:
                self.refusal = error
                raise
            return self._contents[inner]
        self.missing.append(name)
        raise FileNotFoundError(name)

    def _holds(self, name: str) -> bool:
        if name.startswith(("/", "../")):
            return False
        if self._archive:
            return name in self._archive.namelist()
        return (self._root / name).is_file()

    def _load_within_limits(self, name: str) -> None:
        if self._archive:
            data = read_member(self._archive, name, limits.MODEL_FILE_SIZE, name)
        else:
            path = self._root / name
            limits.MODEL_FILE_SIZE.check(path.stat().st_size / limits.MEBIBYTE, name)
            data = path.read_bytes()
        if not name.lower().endswith((*FORMATS, ".bin", ".mtl")):
            check_texture(data)
        self._contents[name] = data
        total = sum(map(len, self._contents.values()))
        limits.MODEL_SIZE.check(total / limits.MEBIBYTE, "the size of its files together")

    def keys(self) -> list[str]:
        return []

    def namespaced(self, namespace: str) -> "_Files":
        return self

    def write(self, name: str, data: Any) -> None:
        raise PermissionError(name)


def _load_scene(files: _Files, name: str, kind: str) -> trimesh.Scene:
    data = files.get(name)
    check_file(data, kind)
    scene = trimesh.load_scene(io.BytesIO(data), kind[1:], files, process=False)
    if files.refusal:
        raise files.refusal
    check_instances(scene)
    shrink_textures(scene)
    return scene


def read_surface(entry: Entry) -> tuple[Surface, list[str]]:
    """Return a model's surface, and the names of the materials and textures that are missing."""
    kind = Path(entry.file).suffix.lower()
    if entry.problem or kind not in FORMATS:
        raise UnusableModel(entry.problem or f"onav reads only {', '.join(FORMATS)}")
    with ExitStack() as stack:
        files = _Files(entry, stack)
        try:
            scene = _load_scene(files, posixpath.basename(entry.file), kind)
            parts: list[Any] = [part for part in scene.dump() if len(getattr(part, "faces", ()))]
            triangles = [part.vertices[part.faces] for part in parts]
            painters = [_painter(part, is_gltf=kind.startswith(".gl")) for part in parts]
        except limits.PastLimit as error:
            raise UnusableModel(str(error).rstrip(".")) from None
        except FileNotFoundError as error:
            raise UnusableModel(f"{error} is missing") from None
        except Exception as error:  # trimesh has no error type of its own.
            raise UnusableModel(f"it cannot be read ({error!s:.100})") from None
    firsts = np.cumsum([0, *map(len, triangles)])
    if not firsts[-1]:
        raise UnusableModel("it has no triangles")

    def paint(chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        colours = np.empty((len(chosen), 4))
        owners = firsts.searchsorted(chosen, "right") - 1
        for number, painter in enumerate(painters):
            own = owners == number
            colours[own] = painter(chosen[own] - firsts[number], weights[own])
        return colours

    return Surface(_in_metres(np.concatenate(triangles), entry), paint), files.missing


def _in_metres(triangles: np.ndarray, entry: Entry) -> np.ndarray:
    if not np.isfinite(triangles).all() or not face_normals(triangles).any():
        raise UnusableModel("its triangles have no area, or corners that are not numbers")
    triangles = triangles @ np.reshape(entry.rotation, (3, 3)).T
    triangles -= triangles.min(axis=(0, 1))
    extent = triangles.max(axis=(0, 1)).clip(1e-9)
    size = np.array(entry.size or extent * (entry.height or extent[1]) / extent[1])
    width, height, depth = size
    is_small = size.max() < _SMALLEST
    if is_small or max(width, depth) > _WIDEST or height > _TALLEST:
        problem = (
            f"it is {width:.3g} m wide, {height:.3g} m high and {depth:.3g} m deep, "
            f"which is too {'small' if is_small else 'large'} for a home"
        )
        if not (entry.size or entry.height):
            problem += ". If it is not in metres, give its height"
        raise UnusableModel(problem)
    return np.asarray(triangles * size / extent)


def _corner_colours(part: Any, has_texture: bool, is_gltf: bool) -> np.ndarray:
    """Return the sRGB colours [N, 3 corners, 4] by which a part's texture is multiplied."""
    visual = part.visual
    material = getattr(visual, "material", None)
    if material is None and visual.defined:
        corners = visual.vertex_colors[part.faces].astype(float)
    else:
        plain = getattr(material, "baseColorFactor" if is_gltf else "diffuse", _GREY)
        # An OBJ's texture takes the place of its colour.
        if plain is None or (has_texture and not is_gltf):
            plain = _WHITE
        corners = np.tile(np.array(plain, float), (len(part.faces), 3, 1))
        tints = getattr(visual, "vertex_attributes", {}).get("color")
        if tints is not None:
            corners *= trimesh.visual.color.to_rgba(tints)[part.faces] / 255
    if is_gltf:  # Its factors and vertex colours are linear.
        corners[..., :3] = to_srgb(corners[..., :3])
    corners[..., 3] = 255  # Glass is in the way like anything else.
    return np.asarray(corners)


def _painter(part: Any, is_gltf: bool) -> Painter:
    material = getattr(part.visual, "material", None)
    image = getattr(material, "image", None) or getattr(material, "baseColorTexture", None)
    corners = _corner_colours(part, image is not None, is_gltf)
    texture = np.asarray(image or [[_WHITE]])
    uv = getattr(part.visual, "uv", None)

    def paint(chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        texels = np.append(texture[..., :3].mean(axis=(0, 1)), 255)
        if uv is not None and len(uv) == len(part.vertices):
            at = np.nan_to_num(np.einsum("kc,kcd->kd", weights, uv[part.faces[chosen]])) % 1
            columns, rows = (at * len(texture)).astype(int).clip(max=len(texture) - 1).T
            texels = texture[::-1][rows, columns]
        return np.asarray(np.einsum("kc,kcd->kd", weights, corners[chosen]) * texels / 255)

    return paint
