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

from onav.contrib.furnished.homes.archives import read_member
from onav.contrib.furnished.homes.entry import Entry
from onav.contrib.furnished.homes.model_limits import (
    check_file,
    check_instances,
    check_texture,
    shrink_textures,
)
from onav.sim.builtin.mesh import to_srgb
from onav.sim.builtin.raster import face_normals
from onav.support import limits

FORMATS = (".obj", ".glb", ".gltf", ".ply", ".stl")
_WIDEST, _TALLEST, _SMALLEST = 3.6, 2.4, 0.08
_GREY = (200, 200, 200, 255)


class UnusableModel(Exception):
    """Its text says why, as a clause."""


class Surface(NamedTuple):
    triangles: np.ndarray  # [N, 3 corners, 3] in metres, with the box's corner at the origin
    paint: Callable[[np.ndarray, np.ndarray], np.ndarray]
    """From triangles [K] and their corners' weights [K, 3] to RGBA [K, 4], from 0 to 255."""


class _Files(trimesh.resolvers.Resolver):
    """A model's own files, and nothing outside its library or folder."""

    def __init__(self, entry: Entry, stack: ExitStack) -> None:
        self._root, self._folder = entry.source, posixpath.dirname(entry.file)
        is_library = entry.source.is_file()
        self._archive = stack.enter_context(zipfile.ZipFile(entry.source)) if is_library else None
        self._contents: dict[str, bytes] = {}
        self.missing: list[str] = []
        self.refusal: limits.PastLimit | None = None
        """It is kept here, since trimesh passes over any error in a material or texture."""

    def get(self, name: str) -> bytes:
        """Exporters leave their own machines' paths in files, so the bare name is tried too."""
        for each in (name.strip().replace("\\", "/"), PureWindowsPath(name.strip()).name):
            inner = posixpath.normpath(posixpath.join(self._folder, each))
            if not inner.startswith(("/", "../")) and (data := self._read(inner)) is not None:
                return data
        self.missing.append(name)
        raise FileNotFoundError(name)

    def _read(self, name: str) -> bytes | None:
        if name in self._contents:
            return self._contents[name]
        if self.refusal:
            raise self.refusal
        exists = (
            name in self._archive.namelist() if self._archive else (self._root / name).is_file()
        )
        if not exists:
            return None
        try:
            self._contents[name] = self._read_within_limit(name)
            if not name.lower().endswith((*FORMATS, ".bin", ".mtl")):
                check_texture(self._contents[name])
            total = sum(map(len, self._contents.values()))
            limits.MODEL_SIZE.check(total / limits.MEBIBYTE, "the size of its files together")
        except limits.PastLimit as error:
            self.refusal = error
            raise
        return self._contents[name]

    def _read_within_limit(self, name: str) -> bytes:
        if self._archive:
            return read_member(self._archive, name, limits.MODEL_FILE_SIZE, name)
        path = self._root / name
        limits.MODEL_FILE_SIZE.check(path.stat().st_size / limits.MEBIBYTE, name)
        return path.read_bytes()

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
    """With the names of the materials and textures that were not found."""
    kind = Path(entry.file).suffix.lower()
    if entry.problem or kind not in FORMATS:
        raise UnusableModel(entry.problem or f"onav reads only {', '.join(FORMATS)}")
    with ExitStack() as stack:
        files = _Files(entry, stack)
        try:
            scene = _load_scene(files, posixpath.basename(entry.file), kind)
            parts: list[Any] = [part for part in scene.dump() if len(getattr(part, "faces", ()))]
            triangles = [part.vertices[part.faces] for part in parts]
            painters = [_painter(part, is_linear=kind.startswith(".gl")) for part in parts]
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
        colours, owners = np.empty((len(chosen), 4)), firsts.searchsorted(chosen, "right") - 1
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
    size = np.array(entry.size) if entry.size else extent * (entry.height or extent[1]) / extent[1]
    if max(size[::2]) > _WIDEST or size[1] > _TALLEST or max(size) < _SMALLEST:
        hint = "" if entry.size or entry.height else ". If it is not in metres, give its height"
        raise UnusableModel(
            "it is {:.3g} m wide, {:.3g} m high and {:.3g} m deep, ".format(*size)
            + f"which is too {'small' if max(size) < _SMALLEST else 'large'} for a home{hint}"
        )
    return np.asarray(triangles * size / extent)


def _painter(part: Any, is_linear: bool) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """glTF's factors and vertex colours are linear, and all textures are sRGB."""
    visual, material = part.visual, getattr(part.visual, "material", None)
    image = getattr(material, "image", None) or getattr(material, "baseColorTexture", None)
    if material is None and visual.defined:
        corners = visual.vertex_colors[part.faces].astype(float)  # [N, 3, 4]
    else:
        # An OBJ's texture takes the place of its colour, and a glTF's is multiplied by it.
        plain = getattr(material, "baseColorFactor" if is_linear else "diffuse", _GREY)
        plain = (255,) * 4 if plain is None or (image and not is_linear) else plain
        corners = np.tile(np.array(plain, float), (len(part.faces), 3, 1))
        if (tints := getattr(visual, "vertex_attributes", {}).get("color")) is not None:
            corners *= trimesh.visual.color.to_rgba(tints)[part.faces] / 255
    if is_linear:
        corners[..., :3] = to_srgb(corners[..., :3])
    corners[..., 3] = 255  # Glass is in the way like anything else.
    texture = np.asarray(image) if image else np.full((1, 1, 4), 255)
    uv = getattr(visual, "uv", None)

    def paint(chosen: np.ndarray, weights: np.ndarray) -> np.ndarray:
        texels = np.append(texture[..., :3].mean(axis=(0, 1)), 255)
        if uv is not None and len(uv) == len(part.vertices):
            at = np.nan_to_num(np.einsum("kc,kcd->kd", weights, uv[part.faces[chosen]])) % 1
            columns, rows = (at * len(texture)).astype(int).clip(max=len(texture) - 1).T
            texels = texture[::-1][rows, columns]
        return np.asarray(np.einsum("kc,kcd->kd", weights, corners[chosen]) * texels / 255)

    return paint
