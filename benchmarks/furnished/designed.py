"""Homes that other people designed: python -m benchmarks.furnished.designed OUT

They are the five example flats of Sweet Home 3D, by Véronique and Emmanuel Puybaret (CC BY 3.0),
from Debian's package sweethome3d. None of their models is in the libraries that onav trains on.
Closed inner doors and all glass are taken out, and nothing in them can be climbed.
"""

import argparse
import math
import posixpath
import re
import zipfile
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np
import shapely

import onav
from onav.contrib.furnished.homes.models import Frame
from onav.scenes.house import SLAB, Thing
from onav.scenes.house_files import DATASET_CONFIG, as_mesh, write_dataset_config, write_scene
from onav.scenes.shapes import Colour, Solid, Span, box
from onav.sim.builtin.raster import face_normals

JAR = Path("/usr/share/sweethome3d/sweethome3d.jar")
_EXAMPLES = "com/eteks/sweethome3d/io/resources/examples/"
_WITH_USUAL_MATERIALS = "com/eteks/sweethome3d/j3d/OBJLoader.class"
_GOALS = {
    "chair": "chair armchair",
    "bed": "bed bed140x190 bed90x190 bunkBed90x190 cornerBunkBed90x190",
    "plant": "plant flowers",
    "toilet": "toiletUnit",
    "tv_monitor": "flatTV",
    "sofa": "sofa cornerSofa",
}
_CATEGORY_OF = {model: goal for goal, models in _GOALS.items() for model in models.split()}
_PLAIN = (0.8, 0.8, 0.8)
_CEILING = 2.5
_EPISODES_PER_FLAT = 60


class _Material(NamedTuple):
    colour: Colour
    is_opaque: bool


def _metres(element: Element, *names: str) -> list[float]:
    return [float(element.get(name, 0)) / 100 for name in names]


def _colour(element: Element, name: str, default: Colour = _PLAIN) -> Colour:
    """Read a colour that is written as AARRGGBB."""
    if name not in element.attrib:
        return default
    return tuple(value / 255 for value in bytes.fromhex(element.attrib[name])[1:])


def _materials_in(text: str) -> dict[str, _Material]:
    materials = {}
    for name, lines in re.findall(r"newmtl (\S+)(.*?)(?=newmtl|\Z)", text, re.DOTALL):
        diffuse = re.search(r"^Kd +([\d.]+) +([\d.]+) +([\d.]+)", lines, re.MULTILINE)
        opacity = re.search(r"^d +([\d.]+)", lines, re.MULTILINE)
        if diffuse:
            is_opaque = opacity is None or float(opacity[1]) > 0.9
            materials[name] = _Material(tuple(map(float, diffuse.groups())), is_opaque)
    return materials


def _parts_of(text: str) -> dict[str, np.ndarray]:
    """Return an OBJ's triangles [N, 3, 3] by material. trimesh drops names that have no file."""
    vertices = []
    faces: dict[str, list[list[int]]] = {}
    material = "default"
    for kind, *fields in filter(None, map(str.split, text.replace("\\\n", " ").splitlines())):
        if kind == "v":
            vertices.append([float(each) for each in fields[:3]])
        elif kind == "usemtl":
            material = fields[0]
        elif kind == "f":
            first, *others = (int(each.partition("/")[0]) - 1 for each in fields)
            faces.setdefault(material, []).extend([first, *edge] for edge in pairwise(others))
    return {name: np.array(vertices)[corners] for name, corners in faces.items()}


def _frame_of(piece: Element) -> Frame:
    return Frame(*_metres(piece, "x", "y"), -float(piece.get("angle", 0)))


def _placed(solids: list[Solid], frame: Frame) -> list[Solid]:
    for solid in solids:
        solid.triangles[..., ::2] = frame.on_plan(solid.triangles[..., ::2])
    return solids


def _furniture(piece: Element, jar: zipfile.ZipFile) -> list[Solid]:
    """Return a piece's model, stretched to its size and in its place and colours."""
    file = piece.attrib["model"]
    own = posixpath.splitext(file)[0] + ".mtl"
    sources = [_WITH_USUAL_MATERIALS, *([own] if own in jar.namelist() else [])]
    materials = _materials_in("\n".join(jar.read(each).decode("latin-1") for each in sources))
    chosen = {each.attrib["name"]: each for each in piece.findall("material")}

    rotation = np.array(piece.get("modelRotation", "1 0 0 0 1 0 0 0 1").split(), float)
    parts = _parts_of(jar.read(file).decode("latin-1"))
    parts = {name: triangles @ rotation.reshape(3, 3).T for name, triangles in parts.items()}
    corners = np.concatenate(list(parts.values())).reshape(-1, 3)
    size = np.array(_metres(piece, "width", "height", "depth"))
    size[0] *= -1 if piece.get("modelMirrored") == "true" else 1

    solids = []
    for name, triangles in parts.items():
        colour, is_opaque = materials.get(name, _Material(_PLAIN, True))
        if name in chosen:
            colour = _colour(chosen[name], "color", colour)
            is_opaque &= chosen[name].get("color") != "00000000"
        unit = (triangles - corners.min(axis=0)) / np.ptp(corners, axis=0) - (0.5, 0, 0.5)
        shaped = unit * size + (0, *_metres(piece, "elevation"), 0)
        shaped = shaped[np.linalg.norm(face_normals(shaped), axis=1) > 1e-9]
        if is_opaque and len(shaped):
            both_sides = np.concatenate([shaped, shaped[:, ::-1]])
            solids.append(Solid(both_sides, _colour(piece, "color", colour)))
    return _placed(solids, _frame_of(piece))


def _course_of(wall: Element) -> np.ndarray:
    """Return the points [N, 2] along a wall's middle. A round one has several."""
    start, end = (complex(*_metres(wall, f"x{each}", f"y{each}")) for each in ("Start", "End"))
    arc = float(wall.get("arcExtent", 0))
    shares = np.array([0, 1], complex)
    if arc:
        shares = np.expm1(1j * arc * np.linspace(0, 1, 9)) / np.expm1(1j * arc)
    points = start + (end - start) * shares
    return np.column_stack([points.real, points.imag])


def _openings(frame: Frame, strip: shapely.Polygon, home: Element) -> Iterator[tuple[Span, Span]]:
    """Yield the span along a wall, and the heights, of each door or window in it."""
    for piece in home.iter("doorOrWindow"):
        width, depth, height, elevation = _metres(piece, "width", "depth", "height", "elevation")
        own = _frame_of(piece)
        footprint = own.rectangle((-width / 2, width / 2), (-depth / 2, depth / 2))
        if abs(math.sin(own.yaw - frame.yaw)) < 0.4 and footprint.intersects(strip):
            middle = frame.from_plan(np.array(own[:2]))[0]
            yield (middle - width / 2, middle + width / 2), (elevation, elevation + height)


def _wall(wall: Element, home: Element) -> list[Solid]:
    thickness, top = _metres(wall, "thickness", "height")
    half = thickness / 2
    sides = {(-half, 0): _colour(wall, "leftSideColor"), (0, half): _colour(wall, "rightSideColor")}
    solids = []
    for start, end in pairwise(_course_of(wall)):
        frame = Frame(*start, math.atan2(start[1] - end[1], end[0] - start[0]))
        first = -0.98 * half * ("wallAtStart" in wall.attrib)
        last = math.dist(start, end) + 0.98 * half * ("wallAtEnd" in wall.attrib)
        holes = list(_openings(frame, frame.rectangle((first, last), (-half, half)), home))
        cuts = np.unique(
            np.clip([first, last, *(x for span, _ in holes for x in span)], first, last)
        )
        for x in pairwise(cuts):
            gaps = sorted(heights for span, heights in holes if span[0] < sum(x) / 2 < span[1])
            edges = [0, *(height for gap in gaps for height in gap), top]
            for y in zip(edges[::2], edges[1::2], strict=True):
                if y[1] - y[0] > 0.02:
                    solids += _placed([box(x, y, z, each) for z, each in sides.items()], frame)
    return solids


def _sheet(area: shapely.Geometry, height: float, faces_up: bool, colour: Colour) -> Solid:
    parts = shapely.get_parts(shapely.constrained_delaunay_triangles(area))
    triangles = np.insert(shapely.get_coordinates(parts).reshape(-1, 4, 2)[:, :3], 1, height, 2)
    is_wrong = (face_normals(triangles)[:, 1] > 0) != faces_up
    triangles[is_wrong] = triangles[is_wrong, ::-1]
    return Solid(triangles, colour)


def _floors_and_ceilings(home: Element) -> Iterator[Thing]:
    outlines = []
    for room in home.iter("room"):
        outline = shapely.Polygon([_metres(each, "x", "y") for each in room.iter("point")]).buffer(
            0
        )
        outlines.append(outline)
        yield Thing("floor", 0, [_sheet(outline, 0, True, _colour(room, "floorColor"))])
        if room.get("ceilingVisible") != "false":
            ceiling = _sheet(outline, _CEILING, False, _colour(room, "ceilingColor"))
            yield Thing("ceiling", 0, [ceiling])
    with_sills = shapely.union_all(outlines).buffer(0.2, join_style="mitre")
    slab = [_sheet(with_sills, -0.005, True, _PLAIN), _sheet(with_sills, -SLAB, False, _PLAIN)]
    yield Thing("floor", 0, slab)


def _things_of(home: Element, jar: zipfile.ZipFile) -> list[Thing]:
    things = list(_floors_and_ceilings(home))
    things += [Thing("wall", 0, _wall(wall, home)) for wall in home.iter("wall")]
    for piece in home.iterfind(".//*[@model]"):
        model = piece.get("catalogId", "").partition("#")[2]
        if model != "door":
            things.append(Thing(_CATEGORY_OF.get(model, "other"), 0, _furniture(piece, jar)))
    things = [thing for thing in things if thing.solids]
    return [*things, Thing("other", 0, [_lids(things)])]


def _lids(things: list[Thing]) -> Solid:
    """Return a sheet over every low ledge, which keeps agents off it. It is unseen from above."""
    triangles = np.concatenate([solid.triangles for thing in things for solid in thing.solids])
    heights = triangles[..., 1]
    is_low = (heights.max(axis=1) > 0.09) & (heights.min(axis=1) < 0.31)
    lids = triangles[is_low & (face_normals(triangles)[:, 1] > 1e-6), ::-1]
    lids[..., 1] = 0.6
    return Solid(lids, _PLAIN)


def make_benchmark(out: Path, jar_file: Path = JAR) -> None:
    """Write OUT/scenes, and the episodes of OUT/test."""
    scenes = out / "scenes"
    with zipfile.ZipFile(jar_file) as jar:
        files = [name for name in jar.namelist() if re.fullmatch(f"{_EXAMPLES}.*xml", name)]
        for file in sorted(files):
            home = ElementTree.fromstring(jar.read(file))
            name = Path(file).stem
            path = scenes / "houses" / "test" / name / f"{name}.basis.glb"
            if home.find("level") is None and not path.exists():
                things = _things_of(home, jar)
                write_scene(path, things, as_mesh(things))
    write_dataset_config(scenes / DATASET_CONFIG, ["test"])
    options = {"episodes_per_scene": _EPISODES_PER_FLAT, "runtime": onav.Runtime(sim="builtin")}
    onav.make_episodes(scenes, out / "test", task="objectnav", **options)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--jar", type=Path, default=JAR)
    given = parser.parse_args()
    make_benchmark(given.out, given.jar)
