"""From a library or a folder to baked models."""

import csv
import re
import zipfile

import numpy as np
import pytest
import trimesh
from scipy.spatial import cKDTree

import onav
from onav.contrib.furnished.homes.baking import bake, spread_over
from onav.contrib.furnished.homes.catalogue import read_catalogues
from onav.contrib.furnished.homes.categories import category_of
from onav.contrib.furnished.homes.library import Library, bake_to_file
from onav.contrib.furnished.homes.model_files import read_surface
from tests.scenes.furniture import (
    as_obj,
    boxes,
    chair,
    one_chair,
    png,
    write_folder,
    write_library,
)

ONE_HOME = {"train": 1, "val": 0, "episodes_per_house": 2}


def surface_of(source):
    (entry,) = read_catalogues([source])
    return read_surface(entry)[0]


def points_on(triangles, count=4000):
    chosen, weights = spread_over(triangles, count)
    return np.einsum("kc,kcd->kd", weights, triangles[chosen])


def mean_colour(surface):
    return surface.paint(*spread_over(surface.triangles, 100))[:, :3].mean(axis=0)


def library_of(source, folder):
    entries = {folder / f"{n}.npy": e for n, e in enumerate(read_catalogues([source]))}
    for path, entry in entries.items():
        bake_to_file(entry, path)
    return Library(entries), {path.stem: entry.name for path, entry in entries.items()}


def credits_in(out):
    with (out / "furniture" / "credits.csv").open(encoding="utf-8-sig") as stream:
        return {row["file"]: row for row in csv.DictReader(stream)}


@pytest.mark.parametrize(
    ("name", "section", "category"),
    [
        ("Oak chair", "Kitchen", "chair"),
        ("Bedside table", "Bedroom", "chest_of_drawers"),
        ("Pool table", "Miscellaneous", None),
        ("Garden chair", "Exterior", None),
        ("Chair rail", "Living room", None),
    ],
)
def test_a_piece_is_known_by_the_end_of_its_name(name, section, category):
    assert category_of(name, section, 0.9, 0) == category


def test_a_librarys_model_is_turned_and_then_stretched_to_its_size(tmp_path):
    lying = chair()[..., [0, 2, 1]] * (7, -7, 7)  # Z is up, in some other unit.
    piece = {"name": "Chair", "model": "/a/c.obj", "height": 180, "creator": "Zoë Łoś"}
    piece["modelRotation"] = "1 0 0 0 0 1 0 -1 0"
    ignored = piece | {"name": "Old chair", "ignored": "true"}
    library = write_library(tmp_path / "a.sh3f", [piece, ignored], {"a/c.obj": as_obj(lying)})
    (entry,) = read_catalogues([library])
    assert (entry.creator, entry.license) == ("Zoë Łoś", "CC0")
    np.testing.assert_allclose(surface_of(library).triangles, chair() * (1, 2, 1), atol=1e-6)


@pytest.mark.parametrize("kind", ["obj", "glb", "ply", "stl"])
def test_a_folders_model_is_stood_up_turned_and_scaled_as_its_table_says(kind, tmp_path):
    x, y, z = np.moveaxis(100 * chair(), -1, 0)
    sideways = np.stack([z, x, y], axis=-1)  # In centimetres, with Z up and the front to +x.
    data = trimesh.Trimesh(**trimesh.triangles.to_kwargs(sideways)).export(file_type=kind)
    table = f"file,category,up,turn,height\nc.{kind},chair,z,-90,0.9\n"
    surface = surface_of(write_folder(tmp_path / "f", table, {f"c.{kind}": data}))
    np.testing.assert_allclose(surface.triangles, chair(), atol=1e-5)


def test_colours_come_from_materials_textures_and_linear_factors(tmp_path):
    obj = as_obj(chair(), "mtllib c.mtl\nusemtl paint\n")
    mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(chair()))
    material = trimesh.visual.material.PBRMaterial(baseColorFactor=(55, 0, 255, 255))
    mesh.visual = trimesh.visual.TextureVisuals(material=material)
    textured = "newmtl paint\nKd 1 0 0\nmap_Kd C:\\Users\\me\\wood.png\n"
    cases = [
        ({"c.obj": obj, "c.mtl": "newmtl paint\nKd 1 0 0\n"}, (255, 0, 0)),
        ({"c.obj": obj, "c.mtl": textured, "wood.png": png((0, 90, 0))}, (0, 90, 0)),
        ({"c.glb": mesh.export(file_type="glb")}, (128, 0, 255)),
    ]
    for number, (files, colour) in enumerate(cases):
        table = f"file,category\n{next(iter(files))},chair\n"
        folder = write_folder(tmp_path / str(number), table, files)
        np.testing.assert_allclose(mean_colour(surface_of(folder)), colour, atol=1.5)


def test_a_model_reads_nothing_outside_its_folder(tmp_path):
    (tmp_path / "outside.mtl").write_text("newmtl paint\nKd 1 0 0\n")
    files = {"c.obj": as_obj(chair(), "mtllib ../outside.mtl\nusemtl paint\n")}
    (entry,) = read_catalogues([write_folder(tmp_path / "f", "file,category\nc.obj,chair", files)])
    surface, missing = read_surface(entry)
    assert missing == ["../outside.mtl"] and np.ptp(mean_colour(surface)) == 0


def test_baking_keeps_the_shape_however_the_faces_are_wound(tmp_path):
    mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(chair())).subdivide(iterations=3)
    triangles = mesh.triangles.copy()
    triangles[::2] = triangles[::2, ::-1]
    folder = write_folder(
        tmp_path / "f", "file,category\nc.obj,chair", {"c.obj": as_obj(triangles)}
    )
    baked, colours = bake(surface_of(folder), 300)
    assert len(baked) == len(colours) <= 300 < len(triangles) / 10
    for one, other in ((baked, triangles), (triangles, baked)):
        assert cKDTree(points_on(one, 20_000)).query(points_on(other))[0].max() < 0.045
    volume = np.linalg.det(baked).sum() / 6  # Which is negative if faces look inward.
    assert mesh.volume < volume < 2.5 * mesh.volume


def test_a_creators_variants_of_one_shape_share_a_split(tmp_path):
    block = boxes(((0, 0.5), (0, 0.6), (0, 0.5)))
    shapes = {"chair": chair(), "wide": chair() * (1.3, 1, 1), "low": chair(0.8, 0.15)}
    shapes |= {"block": block}
    table = "file,category\n" + "".join(f"{name}.obj,chair\n" for name in shapes)
    files = {f"{name}.obj": as_obj(shape) for name, shape in shapes.items()}
    library, names = library_of(write_folder(tmp_path / "f", table, files), tmp_path)
    splits = {names[key]: each for key, each in library.splits.items()}
    assert splits == {"chair": ("train",), "wide": ("train",), "low": ("test",), "block": ("val",)}


def test_models_that_cannot_be_used_are_named_and_the_rest_are_credited(tmp_path, caplog):
    files = {
        "good.obj": as_obj(chair()),
        "cut.glb": trimesh.creation.box().export(file_type="glb")[:200],
        "centimetres.obj": as_obj(100 * chair()),
        "empty.obj": "",
        "nan.obj": as_obj(chair()).replace("v 0 ", "v nan ", 1),
    }
    reasons = {
        "cut.glb": "cannot be read",
        "centimetres.obj": "90 m high.*give its height",
        "empty.obj": "no triangles|cannot be read",
        "nan.obj": "not numbers",
    }
    rows = "".join(f"{name},chair,=Tests,CC-BY\n" for name in files)
    folder = write_folder(tmp_path / "f", "file,category,creator,license\n" + rows, files)
    onav.make_houses(tmp_path / "out", **ONE_HOME, furniture=folder)
    credits = credits_in(tmp_path / "out")
    for name, reason in reasons.items():
        assert re.search(f"{name} in .*({reason})", caplog.text), name
        assert credits[name]["note"].startswith("Left out") and not credits[name]["splits"]
    assert (credits["good.obj"]["creator"], credits["good.obj"]["license"]) == ("'=Tests", "CC-BY")
    assert "good.obj" not in caplog.text


def test_a_category_of_the_users_own_is_a_goal(tmp_path):
    files = {"r.obj": as_obj(boxes(((0, 0.4), (0, 1.2), (0, 0.4))))}
    folder = write_folder(tmp_path / "f", "file,category\nr.obj,coat stand\n", files)
    onav.make_houses(tmp_path / "out", **ONE_HOME, furniture=folder)
    where = (tmp_path / "out" / "train", tmp_path / "out" / "scenes", tmp_path / "e")
    summary = onav.evaluate("frontier", *where, runtime=onav.Runtime(sim="builtin", workers=0))
    assert summary["success"] == 1 and "coat stand" in (tmp_path / "e/episodes.jsonl").read_text()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("My models\nfile,category\nc.obj,chair", "must name the columns"),
        ("file,category,hieght\nc.obj,chair,1", "may name"),
        ("file,category\nc.obj,chair,red", "line 2 has too many cells"),
        ("file,category\nc.obj,chair\nc.obj,sofa", "line 3 lists c.obj again"),
        ("file,category,height\nc.obj,chair,90 cm", "line 2: height is in metres"),
        ("file,category,split\nc.obj,chair,dev", "line 2: split is any of"),
        ("file,category\n../c.obj,chair", "line 2"),
        ("file,category\nc.obj,wall", "onav's own"),
        ("file,category\n", "no model"),
    ],
)
def test_a_wrong_table_is_refused_before_anything_is_written(table, message, tmp_path):
    folder = write_folder(tmp_path / "f", table, {"c.obj": as_obj(chair())})
    with pytest.raises(onav.OnavError, match=message):
        onav.make_houses(tmp_path / "out", furniture=folder)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("separator", ";\t")
def test_a_table_as_a_spreadsheet_saves_it(separator, tmp_path):
    folder = one_chair(tmp_path / "f")
    clean = read_catalogues([folder])
    text = "File,Category,Creator,Remarks\r\nchair.obj,chair,Tests,new\r\n,,,\r\n"
    (folder / "furniture.csv").write_bytes(text.replace(",", separator).encode("utf-16"))
    assert read_catalogues([folder]) == clean


def test_what_is_not_a_library_is_told_from_one(tmp_path):
    whole = write_library(tmp_path / "a.sh3f", [{"name": "Chair", "model": "/c.obj"}], {})
    (tmp_path / "cut.sh3f").write_bytes(whole.read_bytes()[:-30])
    with zipfile.ZipFile(tmp_path / "download.zip", "w") as download:
        download.write(whole, "a.sh3f")
    (tmp_path / "bare").mkdir()
    cases = {"cut.sh3f": "not a whole", "download.zip": "Unzip it", "bare": "write that table"}
    for name, message in (cases | {"absent": "no furniture at"}).items():
        with pytest.raises(onav.OnavError, match=message):
            onav.make_houses(tmp_path / "out", furniture=tmp_path / name)


def test_test_homes_never_fall_back_on_training_models(tmp_path):
    with pytest.raises(onav.OnavError, match="No usable model of a goal is in the test split"):
        onav.make_houses(tmp_path / "out", **ONE_HOME, test=1, furniture=one_chair(tmp_path / "f"))


def test_a_missing_extra_and_another_task_each_get_their_cure(tmp_path, monkeypatch):
    folder = one_chair(tmp_path / "f")
    with pytest.raises(onav.OnavError, match="onav episodes"):
        onav.make_houses(tmp_path / "out", furniture=folder, task="pointnav")
    monkeypatch.setattr("onav.support.extras.find_spec", lambda name: None)
    with pytest.raises(onav.OnavError, match=r"pip install .*\[furniture\]"):
        onav.make_houses(tmp_path / "out", furniture=folder)
