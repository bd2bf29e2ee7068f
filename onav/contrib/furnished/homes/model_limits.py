"""Holding a model to the limits before each stage of reading it takes any memory."""

import io
import re
import zipfile
import zlib
from typing import Any

import msgspec
import trimesh
from PIL import Image

from onav.support import limits
from onav.support.json_files import parse_json

_TEXTURE_SIDE = 128
_UNUSED_TEXTURES = (
    "emissiveTexture",
    "metallicRoughnessTexture",
    "normalTexture",
    "occlusionTexture",
)
_GLB_HEADER_BYTES = 20
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
"""Sweet Home 3D knows no others, and Python would unpack those without bound."""


class _Accessor(msgspec.Struct):
    count: int = 0


class _Primitive(msgspec.Struct):
    attributes: dict[str, int] = {}
    indices: int | None = None


class _Mesh(msgspec.Struct):
    primitives: list[_Primitive] = []


class _Gltf(msgspec.Struct):
    """The parts of a glTF's header that say how much it holds."""

    accessors: list[_Accessor] = []
    meshes: list[_Mesh] = []
    nodes: list[msgspec.Raw] = []


def read_member(archive: zipfile.ZipFile, name: str, limit: limits.Limit, what: object) -> bytes:
    """Unpack a file within a `limit` in MiB, and no more of it than the archive says there is."""
    member = archive.getinfo(name)
    limit.check(member.file_size / limits.MEBIBYTE, what)
    if member.compress_type not in _ZIP_METHODS:
        raise zipfile.BadZipFile(f"{name} is not packed with Deflate")
    try:
        with archive.open(member) as stream:
            return stream.read(member.file_size + 1)
    except (zlib.error, EOFError, RuntimeError) as error:
        raise zipfile.BadZipFile(error) from None


def _check_counts(triangles: int, vertices: int, parts: int) -> None:
    limits.MODEL_TRIANGLES.check(triangles, "its size")
    limits.MODEL_VERTICES.check(vertices, "its size")
    limits.MODEL_PARTS.check(parts, "its size")


def check_file(data: bytes, suffix: str) -> None:
    """Count what a file holds without parsing it. An STL is held in check by its length."""
    if suffix == ".obj":
        _check_obj(data)
    elif suffix == ".ply":
        header = data.partition(b"end_header")[0]
        counts = dict(re.findall(rb"element\s+(\w+)\s+(\d+)", header))
        _check_counts(int(counts.get(b"face", 0)), int(counts.get(b"vertex", 0)), parts=1)
    elif suffix == ".gltf":
        _check_gltf(data)
    elif suffix == ".glb":
        length = int.from_bytes(data[12:16], "little")
        _check_gltf(data[_GLB_HEADER_BYTES : _GLB_HEADER_BYTES + length])


def check_texture(data: bytes) -> None:
    """Refuse an image that Pillow finds too large to open, which trimesh would leave grey."""
    try:
        Image.open(io.BytesIO(data))
    except Image.DecompressionBombError:
        most = limits.TEXTURE_AREA.most
        raise limits.PastLimit(f"a texture is far past the limit of {most:,} pixels") from None
    except OSError:  # It is some other file.
        pass


def _check_obj(data: bytes) -> None:
    vertices = max(data.count(start) for start in (b"\nv ", b"\nvt ", b"\nvn "))
    materials = {found[0] for found in re.finditer(rb"usemtl .*", data)}
    _check_counts(data.count(b"\nf"), vertices, len(materials))
    # A face may be a polygon, which has two triangles fewer than it has corners.
    triangles = 0
    for face in re.finditer(rb"\nf(.*)", data.replace(b"\\\n", b"")):
        triangles += len(face[1].split(maxsplit=2 * limits.MODEL_TRIANGLES.most)) - 2
    limits.MODEL_TRIANGLES.check(triangles, "its size")


def _check_gltf(text: bytes) -> None:
    content = parse_json(text, _Gltf, "its header")
    primitives = [primitive for mesh in content.meshes for primitive in mesh.primitives]
    corners = 0
    vertices = 0
    for primitive in primitives:
        counts = (content.accessors[number].count for number in primitive.attributes.values())
        own_vertices = max(counts, default=0)
        vertices += own_vertices
        if primitive.indices is None:
            corners += own_vertices
        else:
            corners += content.accessors[primitive.indices].count
    _check_counts(corners // 3, vertices, max(len(primitives), len(content.nodes)))


def check_instances(scene: trimesh.Scene) -> None:
    """Count a mesh as often as the file places it, since each of those is about to be copied."""
    placed = [scene.geometry[scene.graph[node][1]] for node in scene.graph.nodes_geometry]
    triangles = sum(len(getattr(part, "faces", ())) for part in placed)
    _check_counts(triangles, sum(len(part.vertices) for part in placed), len(placed))


def shrink_textures(scene: trimesh.Scene) -> None:
    """Replace each colour texture with a small RGBA one, and drop the others without decoding."""
    users: list[tuple[Any, str, Image.Image]] = []
    for part in scene.geometry.values():
        material = getattr(getattr(part, "visual", None), "material", None)
        for name in _UNUSED_TEXTURES:
            if hasattr(material, name):
                setattr(material, name, None)
        for name in ("image", "baseColorTexture"):
            image = getattr(material, name, None)
            if image:
                users.append((material, name, image))
    images = {id(image): image for _, _, image in users}
    areas = [image.width * image.height for image in images.values()]
    limits.TEXTURE_AREA.check(max(areas, default=0), "its largest texture")
    limits.MODEL_TEXTURES.check(sum(areas), "the area of its textures")
    shrunk = {}
    for key, image in images.items():
        shrunk[key] = image.convert("RGBA").resize((_TEXTURE_SIDE, _TEXTURE_SIDE))
        image.close()
    for material, name, image in users:
        setattr(material, name, shrunk[id(image)])
