"""Furniture as users bring it: Sweet Home 3D libraries, and folders with a table."""

import io
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from onav.scenes.shapes import box

DEBIAN = Path("/usr/share/sweethome3d/furniture")
needs_debian = pytest.mark.skipif(
    not DEBIAN.is_dir(), reason="the package sweethome3d-furniture is not installed"
)


def boxes(*spans):
    return np.concatenate([box(x, y, z, (0, 0, 0)).triangles for x, y, z in spans])


def chair(back=0.9, seat=0.45):
    """In metres, with its back at z = 0."""
    legs = [((x, x + 0.05), (0, seat), (z, z + 0.05)) for x in (0, 0.4) for z in (0, 0.4)]
    board = ((0, 0.45), (seat - 0.05, seat), (0, 0.45))
    return boxes(*legs, board, ((0, 0.45), (seat, back), (0, 0.05)))


def as_obj(triangles, first_lines=""):
    corners = "".join(f"v {x:g} {y:g} {z:g}\n" for x, y, z in triangles.reshape(-1, 3))
    faces = "".join(f"f {n + 1} {n + 2} {n + 3}\n" for n in range(0, 3 * len(triangles), 3))
    return first_lines + corners + faces


def png(colour):
    stream = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(stream, "png")
    return stream.getvalue()


def write_library(path, pieces, files):
    """As Sweet Home 3D's editor saves one: Latin-1 with escapes, and each key ending in #N."""
    lines = ["# PluginFurnitureCatalog.properties", "license=CC0", "provider=The library's"]
    for number, piece in enumerate(pieces, start=1):
        whole = {"category": "Living room", "width": 45, "depth": 45, "height": 90} | piece
        lines += [f"{key}#{number}={value}" for key, value in whole.items()]
    with zipfile.ZipFile(path, "w") as archive:
        text = "\r\n".join(lines).encode("latin-1", "backslashreplace")
        archive.writestr("PluginFurnitureCatalog.properties", text)
        for name, content in files.items():
            archive.writestr(name, content)
    return path


def write_folder(folder, table, files):
    folder.mkdir(parents=True)
    (folder / "furniture.csv").write_text(table)
    for name, content in files.items():
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def one_chair(folder):
    table = "file,category,creator\nchair.obj,chair,Tests\n"
    return write_folder(folder, table, {"chair.obj": as_obj(chair())})
