"""furniture.csv as people save it, and equal shapes in one split."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation

import onav
from onav.contrib.furnished.homes.catalogue import read_catalogues
from onav.contrib.furnished.homes.library import Library, bake_to_file
from onav.contrib.furnished.homes.twins import signature_of, twins_among
from tests.scenes.furniture import as_obj, boxes, chair, one_chair, write_folder, write_library

SHAPES = {
    "tall": chair(1.2, 0.3),
    "low": chair(0.8, 0.7),
    "block": boxes(((0, 0.5), (0, 0.6), (0, 0.5))),
    "step": boxes(((0, 0.5), (0, 0.4), (0, 0.2)), ((0, 0.5), (0, 0.1), (0.2, 0.6))),
}
"""By falling height, so they are dealt to train, test, val and train."""


def entries_of(text, tmp_path):
    (tmp_path / "furniture.csv").write_text(text)
    return read_catalogues([tmp_path])


def test_a_category_is_one_however_it_is_spelt(tmp_path):
    written = [
        "Chair",
        "TV\xa0monitor",
        "Chest of Drawers",
        "Coat Stand",
        "coat stand",
        "coat-Stand",
    ]
    rows = "".join(f"{number}.obj,{name}\n" for number, name in enumerate(written))
    entries = sorted(entries_of("file,category\n" + rows, tmp_path), key=lambda each: each.file)
    categories = [entry.category for entry in entries]
    assert categories[:3] == ["chair", "tv_monitor", "chest_of_drawers"]
    assert len(set(categories[3:])) == 1


@pytest.mark.parametrize(
    "text",
    [
        "File;Category;Height;Turn;Licence\na.obj;Chair;0,9;-22,5;CC0\n",
        'file,category,height,turn,license\na.obj,chair,"0,9","-22,5",CC0\n',
        "\n;;;;\nfile;category;height;turn;license\na.obj;chair;0.90;\N{MINUS SIGN}22.5;CC0\n",
        "sep=;\nfile;category;height;turn;license\na.obj;chair;0,9;-22,5;CC0\n",
    ],
)
def test_decimal_commas_and_other_habits_of_spreadsheets(text, tmp_path):
    (plain,) = entries_of("file,category,height,turn,license\na.obj,chair,0.9,-22.5,CC0", tmp_path)
    assert entries_of(text, tmp_path) == [plain] and plain.height == 0.9


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ("file,category,turn (degrees)\nc.obj,chair,90", "may name"),
        ("file,category\nc.obj,Wall", "onav's own"),
        ("file,category,turn\nc.obj,chair,nan", "turn in degrees"),
        ("file,category\nc.obj,chair\n./c.obj,sofa", "again"),
        ("file,category\nc.obj,chair\nC.obj,chair", "C.obj is not there"),
        ("file,category\nc.obj,chair\nc.fbx,chair", "c.fbx is not one of"),
    ],
)
def test_a_line_that_would_be_ignored_is_refused_before_any_work(table, complaint, tmp_path):
    folder = write_folder(tmp_path / "f", table, {"c.obj": as_obj(chair()), "c.fbx": "?"})
    with pytest.raises(onav.OnavError, match=complaint):
        onav.make_houses(tmp_path / "out", train=1, val=0, furniture=folder)
    assert not (tmp_path / "out").exists()


def test_a_source_that_would_add_nothing_is_refused(tmp_path):
    folder = one_chair(tmp_path / "f")
    cars = write_library(tmp_path / "cars.sh3f", [{"name": "Car", "model": "/c.obj"}], {})
    with pytest.raises(onav.OnavError, match=r"cars\.sh3f has no model"):
        read_catalogues([folder, cars])
    (folder / "other.csv").write_text("file,category,creator,split\nchair.obj,chair,Tests,test")
    with pytest.raises(onav.OnavError, match="Two tables"):
        read_catalogues([folder, folder / "other.csv"])
    library = write_library(folder / "a.sh3f", [{"name": "Sofa", "model": "/c.obj"}], {})
    with pytest.raises(onav.OnavError, match="holds both"):
        read_catalogues([folder])
    assert len(read_catalogues([folder, library])) == 2


def test_a_category_with_no_usable_model_is_refused(tmp_path):
    files = {"c.obj": as_obj(chair()), "s.obj": as_obj(100 * chair())}
    folder = write_folder(tmp_path / "f", "file,category\nc.obj,chair\ns.obj,sofa", files)
    with pytest.raises(onav.OnavError, match="(?s)No model of sofa can be used.*give its height"):
        onav.make_houses(tmp_path / "out", train=1, val=0, furniture=folder)


def test_a_shape_is_recognised_however_it_is_stretched_turned_or_cut():
    shape = SHAPES["tall"]
    mesh = trimesh.Trimesh(**trimesh.triangles.to_kwargs(shape))
    copies = {
        "in inches": shape[::-1] * 39.37 + 500,
        "mirrored and stretched": shape * (-1.4, 0.7, 1),
        "turned and rounded": (shape @ Rotation.from_rotvec((1, 2, 3)).as_matrix()).round(4),
        "subdivided": mesh.subdivide(face_index=np.arange(30)).triangles,
    }
    sheet = np.array([[(0, 0, 0), (1, 0, 0), (0, 1, 0)], [(1, 1, 0), (1, 0, 0), (0, 1, 0)]], float)
    shapes = SHAPES | copies | {"a flat sheet": sheet}
    signatures = {name: signature_of(each) for name, each in shapes.items()}
    assert twins_among(signatures) == [sorted(["tall", *copies])]


def folder_of(tmp_path, names, further_rows="", further_files=None):
    table = "file,category,creator,height,up,split\n"
    table += "".join(f"{name}.obj,chair,Our lab\n" for name in names)
    files = {f"{name}.obj": as_obj(SHAPES[name]) for name in names}
    return write_folder(tmp_path / "f", table + further_rows, files | (further_files or {}))


def baked(sources, tmp_path):
    entries = {tmp_path / f"{entry.name}.npy": entry for entry in read_catalogues(sources)}
    for path, entry in entries.items():
        bake_to_file(entry, path)
    return entries


def test_twins_share_a_split_across_formats_catalogues_and_categories(tmp_path):
    lying = 100 * SHAPES["low"][..., [0, 2, 1]] * (1, -1, 1)
    stl = trimesh.Trimesh(**trimesh.triangles.to_kwargs(lying)).export(file_type="stl")
    folder = folder_of(tmp_path, SHAPES, "copy.stl,stool,,0.5,z\n", {"copy.stl": stl})
    piece = {"name": "Sofa", "model": "/s.obj", "width": 150}
    library = write_library(tmp_path / "a.sh3f", [piece], {"s.obj": as_obj(SHAPES["step"])})
    entries = baked([folder, library], tmp_path)
    chairs = {path: entry for path, entry in entries.items() if entry.category == "chair"}
    alone = Library(chairs).splits
    assert alone == {"tall": ("train",), "low": ("test",), "block": ("val",), "step": ("train",)}
    splits = Library(entries).splits
    assert splits["low"] == splits["copy"] == splits["step"] == splits["Sofa"] == ("train", "val")
    assert splits["tall"] == ("train",)
    assert splits["block"] == ("test",)  # Or there would be no chair to test with.


def test_an_earlier_release_s_homes_continue_unless_they_leak(tmp_path):
    files = {"copy.obj": as_obj(SHAPES["tall"])}
    entries = baked([folder_of(tmp_path, ["tall", "block"], "copy.obj,chair\n", files)], tmp_path)
    splits = Library(entries).splits
    assert splits == {"tall": ("train", "val"), "copy": ("train", "val"), "block": ("test",)}
    for path in entries:
        data = path.read_bytes()
        path.write_bytes(data[: data.rindex(b"\x93NUMPY")])  # Release 2 stored no signature.
    with pytest.raises(onav.OnavError, match="equal furniture in different splits"):
        Library(entries)
    del entries[tmp_path / "copy.npy"]
    assert Library(entries).splits == {"tall": ("train", "val"), "block": ("test",)}


def test_a_twin_follows_a_chosen_split_and_two_choices_must_agree(tmp_path):
    files = dict.fromkeys(["a.obj", "b.obj"], as_obj(SHAPES["block"]))
    rows = "a.obj,chair,,,,test\nb.obj,box,,,,train\n"
    entries = baked([folder_of(tmp_path, ["block"], rows, files)], tmp_path)
    with pytest.raises(onav.OnavError, match=r"a\.obj and b\.obj have one shape"):
        Library(entries)
    del entries[tmp_path / "b.npy"]
    assert Library(entries).splits == {"a": ("test",), "block": ("test",)}
