"""Settings, episode files, frames and furniture that are past a limit are refused at once."""

import gzip
import io
import json
import re
import struct
import zipfile
import zlib

import numpy as np
import pytest
import simplejpeg
import trimesh
from PIL import Image

from onav import OnavError, Stream
from onav.contrib.furnished.homes.catalogue import read_catalogues
from onav.contrib.furnished.homes.model_files import read_surface
from onav.formats.codecs import FrameCodec
from onav.formats.npy import as_npy, view_npy
from onav.spec.protocol import load_protocol
from onav.spec.recipe import FrameFormat
from onav.support import limits
from tests.defaults.under_a_cap import refusal_under_a_cap
from tests.helpers import FLAT_EPISODES, ROOT, SCENES, read_gz, write_gz
from tests.scenes.furniture import as_obj, chair, write_folder

PLAY = ("--scenes", SCENES, "--sim", "builtin", "--workers", 0, "--policy", "frontier")
CATALOGUE = "PluginFurnitureCatalog.properties"


def nested_aliases(form):
    rows = ["a0: &a0 {k: 1}"]
    for level in range(1, 12):
        rows.append(f"a{level}: &a{level} " + form(f"*a{level - 1}"))
    return "\n".join(rows)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (nested_aliases(lambda a: "[" + ", ".join([a] * 9) + "]"), "limit is 100,000"),
        (nested_aliases(lambda a: "{<<: [" + ", ".join([a] * 9) + "]}"), "limit is 100,000"),
        ("policy: &p {inner: *p}", "inside its own anchor"),
        ("policy: " + "[" * 100_000, "limit is 32"),
        ("policy" + ".a" * 400 + ": 1", "limit is 32"),
        ("#" * (5 << 20), "5.0 MiB, and the limit is 4"),
    ],
    ids=["aliases", "merge keys", "a circle", "brackets", "dots", "length"],
)
def test_a_recipe_that_would_run_away(text, complaint, tmp_path):
    (tmp_path / "r.yaml").write_text(f"base: tiny-gru\n{text}")
    options = ("--config", tmp_path / "r.yaml", "--data", tmp_path / "d", "--out", tmp_path / "out")
    assert complaint in refusal_under_a_cap("train", *options)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("camera: {width: 64000, height: 48000}", "64,000 pixels, and the limit is 8,192"),
        ("camera: {width: 6400, height: 4800}", "at 6400 by 4800, a frame is 30,720,000 pixels"),
        ("cameras: {back: {height: 48000}}", "48,000 pixels"),
        ("max_steps: 500000000", "max_steps is 500,000,000 steps"),
        ("forward_step: 1e-9", "forward_step of 1e-09"),
        ("forward_step: 250", "forward_step is 250.0 m"),
        ("turn_degrees: 1e-7", "turn_degrees of 1e-07"),
        ("camera: {hfov_degrees: 1e-6}", "hfov_degrees of 1e-06"),
        ("camera: {hfov_degrees: 179.999}", "the limit is 170"),
        ("camera: {max_depth: 5000}", "max_depth is 5,000.0 m"),
        ("body: {radius: 18}", "radius is 18.0 m"),
        ("body: {navmesh_cell_height: 1e-9}", "navmesh_cell_height of 1e-09"),
    ],
)
def test_a_protocol_that_would_run_away(text, complaint, tmp_path):
    (tmp_path / "p.yaml").write_text(f"base: hm3d-small\n{text}")
    options = ("--episodes", FLAT_EPISODES, "--protocol", tmp_path / "p.yaml")
    assert complaint in refusal_under_a_cap("eval", *PLAY, *options, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_4k_frames_pass_either_way_up(tmp_path):
    text = "base: hm3d-small\ncamera: {width: 4096, height: 2160}\n"
    (tmp_path / "p.yaml").write_text(text + "cameras: {tall: {width: 2160, height: 4096}}")
    assert load_protocol(tmp_path / "p.yaml").cameras["tall"].height == 4096
    codec = FrameCodec("rgb", FrameFormat(width=4096, height=2160))
    assert codec.stream.shape == (2160, 4096, 3)


def test_stored_frames_and_streams_have_the_same_limits():
    with pytest.raises(OnavError, match="30,720,000 pixels"):
        FrameCodec("rgb", FrameFormat(width=6400, height=4800))
    with pytest.raises(OnavError, match="30,720,000 pixels"):
        Stream("uint8", (4800, 6400, 1), "mask")
    with pytest.raises(OnavError, match="10,000,000,000 values"):
        Stream("float32", (100_000, 100_000), "tokens")


def test_the_protocol_in_an_episode_file_is_held_to_them_too(tmp_path):
    (source,) = (ROOT / "tests/data/release_2/finished/episodes/content").glob("000000-*")
    content = read_gz(source)
    content["onav_protocol"]["camera"]["width"] = 64_000
    episodes = write_gz(tmp_path / "val.json.gz", content)
    said = refusal_under_a_cap("eval", *PLAY, "--episodes", episodes, "--out", tmp_path / "out")
    assert "64,000 pixels" in said


def test_an_episode_file_that_unpacks_to_gigabytes(tmp_path):
    (tmp_path / "val.json.gz").write_bytes(gzip.compress(b" " * (1 << 20)) * 6000)
    assert "times its packed size" in refusal_under_a_cap("inspect", tmp_path / "val.json.gz")


@pytest.mark.parametrize(
    "arguments",
    [
        ("houses", "--train", 10**8),
        ("houses", "--episodes_per_house", 10**9),
        ("episodes", "--scenes", SCENES, "--task", "pointnav", "--episodes_per_scene", 10**9),
    ],
    ids=lambda arguments: arguments[-2],
)
def test_counts_with_too_many_zeros(arguments, tmp_path):
    assert "the limit is 100,000" in refusal_under_a_cap(*arguments, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_floor_in_millimetres(tmp_path):
    """It is too thin for its height to give it away."""
    (tmp_path / "lab").mkdir()
    floor = trimesh.creation.box((8000, 6000, 20))
    floor.visual.vertex_colors = (200, 200, 200, 255)
    floor.export(tmp_path / "lab" / "floor.glb")
    options = ("--task", "pointnav", "--sim", "builtin", "--workers", 0, "--out", tmp_path / "out")
    said = refusal_under_a_cap("episodes", "--scenes", tmp_path / "lab", *options)
    assert "Export it in metres. Its area is 48,000,000" in said


def png_claiming(width, height):
    stream = io.BytesIO()
    Image.new("RGB", (8, 8)).save(stream, "png")
    header = b"IHDR" + struct.pack(">II", width, height) + stream.getvalue()[24:29]
    data = stream.getvalue()
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def jpeg_claiming(width, height):
    data = simplejpeg.encode_jpeg(np.zeros((8, 8, 3), np.uint8))
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


@pytest.mark.parametrize(
    ("modality", "lossless", "data", "complaint"),
    [
        ("rgb", False, jpeg_claiming(9000, 8000), r"damaged: .*\(8000, 9000"),
        ("rgb", True, png_claiming(9000, 8000), r"shape is \(8000, 9000\)"),
        ("depth", True, gzip.compress(as_npy(np.zeros((900, 900), np.float32))), "too short"),
        ("rgb", False, jpeg_claiming(4, 4), r"shape is \(4, 4\)"),
    ],
    ids=["jpeg", "png", "array", "a smaller jpeg"],
)
def test_a_stored_frame_of_another_size_is_not_decoded(modality, lossless, data, complaint):
    codec = FrameCodec(modality, FrameFormat(width=8, height=8, lossless=lossless))
    with pytest.raises(OnavError, match=complaint):
        codec.write_step(data, np.empty(codec.stream.shape, np.uint8))


def test_an_array_whose_header_claims_too_much():
    data = as_npy(np.zeros(3)).replace(b"(3,)", b"(%d,)" % 10**30)
    with pytest.raises(ValueError, match="too short"):
        view_npy(data)


def refusal_of_furniture(source, tmp_path):
    options = ("--train", 1, "--val", 0, "--out", tmp_path / "out")
    return refusal_under_a_cap("houses", "--furniture", source, *options)


@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2])
def test_a_catalogue_that_unpacks_to_too_much(method, tmp_path):
    size = 17 << 20 if method == zipfile.ZIP_DEFLATED else 9
    with zipfile.ZipFile(tmp_path / "a.sh3f", "w", method) as library:
        library.writestr(CATALOGUE, b"#" * size)
    said = refusal_of_furniture(tmp_path / "a.sh3f", tmp_path)
    assert ("the limit is 16" if size > 9 else "not packed with Deflate") in said


def gltf(count, placings):
    """Its one accessor has no data, so it stands for zeros."""
    return json.dumps(
        {
            "asset": {"version": "2.0"},
            "scenes": [{"nodes": list(range(placings))}],
            "nodes": [{"mesh": 0}] * placings,
            "meshes": [{"primitives": [{"attributes": {"POSITION": 0}}]}],
            "accessors": [{"componentType": 5126, "type": "VEC3", "count": count}],
        }
    )


def placed_many_times():
    scene = trimesh.Scene()
    scene.add_geometry(trimesh.creation.icosphere(6), geom_name="ball")
    for number in range(400):
        scene.graph.update(f"copy {number}", geometry="ball")
    return scene.export(file_type="glb")


def textured(image):
    obj = as_obj(chair(), "mtllib c.mtl\nusemtl paint\n")
    return {"c.obj": obj, "c.mtl": "newmtl paint\nmap_Kd wood.png\n", "wood.png": image}


CORNERS = "v 0 0 0\nv 1 0 0\nv 0 1 1\n"
OUTSIZE_MODELS = {
    "faces": (lambda: {"c.obj": CORNERS + "f 1 2 3\n" * 6_000_000}, "6,000,000 triangles"),
    "a polygon": (lambda: {"c.obj": CORNERS + "f" + " 1 2 3" * 5_000_000}, "limit is 1,000,000"),
    "a header": (lambda: {"c.gltf": gltf(3 * 10**9, 1)}, "1,000,000,000 triangles"),
    "nodes": (lambda: {"c.gltf": gltf(3, 20_000)}, "20,000 parts"),
    "instances": (lambda: {"c.glb": placed_many_times()}, "32,849,920 triangles"),
    "a ply": (lambda: {"c.ply": "ply\nelement vertex 900000000\nend_header\n"}, "0 vertices"),
    "a texture": (lambda: textured(png_claiming(9000, 9000)), "texture is 81,000,000 pixels"),
    "a vast texture": (lambda: textured(png_claiming(60_000, 60_000)), "far past the limit"),
}


@pytest.mark.parametrize("name", OUTSIZE_MODELS)
def test_an_outsize_model(name, tmp_path):
    make, complaint = OUTSIZE_MODELS[name]
    files = make()
    folder = write_folder(tmp_path / "f", f"file,category\n{next(iter(files))},chair", files)
    assert complaint in refusal_of_furniture(folder, tmp_path)


def test_a_texture_that_many_parts_share_is_decoded_once(tmp_path, monkeypatch):
    mesh = trimesh.creation.box((0.4, 0.4, 0.4))
    image = Image.new("RGB", (512, 512), (0, 90, 0))
    material = trimesh.visual.material.PBRMaterial(baseColorTexture=image, normalTexture=image)
    mesh.visual = trimesh.visual.TextureVisuals(np.zeros((8, 2)), material)
    scene = trimesh.Scene({"box": mesh})
    for number in range(5):
        scene.graph.update(f"copy {number}", geometry="box")
    files = {"c.glb": scene.export(file_type="glb")}
    (entry,) = read_catalogues([write_folder(tmp_path / "f", "file,category\nc.glb,box", files)])
    widths = []
    new = Image.Image._new
    monkeypatch.setattr(Image.Image, "_new", lambda s, im: widths.append(im.size[0]) or new(s, im))
    surface, _ = read_surface(entry)
    (colour,) = surface.paint(np.array([70]), np.full((1, 3), 1 / 3))
    assert colour.tolist() == pytest.approx([0, 90, 0, 255])
    assert 1 <= widths.count(512) <= 2  # Converted to RGBA, and then premultiplied.


def test_the_manual_states_every_limit():
    page = (ROOT / "docs" / "limits.md").read_text()
    stated = {int(n.replace(",", "")) for n in re.findall(r"\d[\d,]*\d|\d", page)}
    for name, limit in vars(limits).items():
        assert not isinstance(limit, limits.Limit) or limit.most in stated, name
