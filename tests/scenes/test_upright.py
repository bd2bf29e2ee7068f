"""Meshes on their side are refused with the setting that mends them, and upright ones never."""

import json
import re

import numpy as np
import pytest
import trimesh

import onav
from onav.scenes.mesh_check import check_mesh
from onav.sim.scene_files import BadScene, SceneFiles
from onav.sim.stage import stage_of
from tests.helpers import HERE, read_gz
from tests.scenes import buildings as b

X, Y, Z = [1, 0, 0], [0, 1, 0], [0, 0, 1]
FURNISHED = b.room() + b.furniture()
UPRIGHT = {
    "tall and narrow": lambda: b.storeys(3, 3, 7),
    "no ceiling upstairs": lambda: b.storeys(2, 6, 8, has_roof=False),
    "high corridor": lambda: b.room(2.2, 12, 3.5),
    "tower": lambda: b.room(3, 3, 8),
    "nave": lambda: b.room(4, 14, 8) + [b.box((1.2, 2.8), (0, 0.5), (z, z + 1)) for z in (2, 5, 8)],
    "thick lintels": lambda: b.row_of_rooms(thickness=0.7),
    "lamps": lambda: b.room() + [b.box((x, x + 0.5), (1.9, 2.6), (3, 3.5)) for x in (2, 4, 6)],
    "cupboards on one wall": lambda: [
        *b.room(3, 4),
        b.box((0, 0.6), (0, 0.9), (0, 3)),
        b.box((0, 0.4), (1.5, 2.2), (0, 3)),
    ],
    "low walls": lambda: b.open_room(height=0.8),
    "rough scan": lambda: b.scanned(b.open_room(5, 4) + b.furniture(), yaw_degrees=35),
}


def complaint(path):
    try:
        check_mesh(SceneFiles(path, None))
    except BadScene as refusal:
        return str(refusal)
    return None


def follow(advice, folder):
    name, text = re.search(r"Put (.+?) beside it, with (\{.*?\})\.", advice).groups()
    (folder / name).write_text(text)
    return json.loads(text)


@pytest.mark.parametrize("name", UPRIGHT)
def test_an_upright_building_passes(name, tmp_path):
    assert complaint(b.save(UPRIGHT[name](), tmp_path / "lab.glb")) is None


@pytest.mark.parametrize(
    ("parts", "file", "up", "fault"),
    [
        (b.room, "lab.glb", Y, "on its side: it is Y-up, and is read as Z-up"),
        (b.room, "lab.ply", Z, "on its side: it is Z-up, and is read as Y-up"),
        (b.room, "lab.obj", Z, "on its side: it is Z-up, and is read as Y-up"),
        (b.row_of_rooms, "lab.glb", X, "on its side: it is X-up"),
        (b.row_of_rooms, "lab.obj", [0, -1, 0], "upside down: it is -Y-up"),
        (lambda: FURNISHED, "lab.glb", [0, 0, -1], "upside down: it is -Z-up"),
        (lambda: b.room(4, 3.5) + b.furniture(), "lab.glb", [0, -1, 0], "it is -Y-up"),
        (UPRIGHT["tall and narrow"], "lab.ply", Z, "on its side"),
        (UPRIGHT["rough scan"], "lab.ply", Z, "on its side"),
    ],
)
def test_a_turned_mesh_is_refused_with_its_true_up(parts, file, up, fault, tmp_path):
    path = b.save(parts(), tmp_path / file, up)
    assert fault in complaint(path)
    follow(complaint(path), tmp_path)
    assert stage_of(SceneFiles(path, None)).rotation[1].tolist() == up
    assert complaint(path) is None


@pytest.mark.parametrize(("scale", "is_upright"), [((-1, 1, 1), True), ((1, 1, -1), False)])
def test_a_mesh_is_judged_as_its_node_places_it(scale, is_upright, tmp_path):
    scene = trimesh.Scene()
    scene.add_geometry(b.with_up(FURNISHED, Z), transform=np.diag([*scale, 1.0]))
    scene.export(tmp_path / "lab.glb")
    said = complaint(tmp_path / "lab.glb")
    assert said is None if is_upright else "upside down" in said


def test_a_wrong_stage_config_is_refused_unless_it_vouches_for_the_mesh(tmp_path):
    path, config = b.save(b.room(), tmp_path / "lab.obj", Z), tmp_path / "lab.stage_config.json"
    settings = {"render_asset": "lab.obj", "up": Y, "front": [0, 0, -1]}
    config.write_text(json.dumps(settings))
    assert 'In lab.stage_config.json, set "up": [0, 0, 1], "front": [0, 1, 0].' in complaint(path)
    config.write_text(json.dumps(settings | {"user_defined": {"upright": True}}))
    assert complaint(path) is None


def test_a_plys_axes_alone_do_not_mend_it_since_habitat_ignores_them(tmp_path):
    path = b.save(b.room(), tmp_path / "lab.ply", Z)
    settings = {"render_asset": "lab.ply", "up": Z, "front": Y}
    (tmp_path / "lab.stage_config.json").write_text(json.dumps(settings))
    assert 'In lab.stage_config.json, set "render_asset_type": "semantic"' in complaint(path)
    coloured = b.with_up(b.room(), Z)
    trimesh.Trimesh(coloured.vertices, coloured.faces).export(path)
    assert "cannot turn a PLY without colours" in complaint(path)


def test_a_mesh_that_would_be_drawn_as_its_namesake_is_refused(tmp_path):
    first, second = (b.save(b.room(), tmp_path / f"lab.{n}.glb", Y) for n in (1, 2))
    follow(complaint(first), tmp_path)
    assert complaint(first) is None and "would draw lab.1.glb in its place" in complaint(second)


def test_a_mesh_in_millimetres_is_refused(tmp_path):
    path = b.save([b.joined(b.room()).apply_scale(1000)], tmp_path / "lab.ply")
    assert "measures 8,200 by 3,000 by 6,200 m. Export it in metres" in complaint(path)


def in_habitat(*values):
    return pytest.param(onav.Runtime(workers=0), *values, marks=pytest.mark.habitat)


def refused_then_mended(scenes, out, **options):
    """The same command is run again, into the same folder. Returns its file of episodes."""
    with pytest.raises(onav.OnavError, match="on its side|upside down") as refusal:
        onav.make_episodes(scenes, out, **options)
    follow(str(refusal.value), scenes)
    onav.make_episodes(scenes, out, **options)
    return read_gz(*out.glob("content/*"))


@pytest.mark.parametrize(
    ("runtime", "file", "up"),
    [
        (HERE, "lab.glb", Y),
        in_habitat("lab.glb", Y),
        in_habitat("lab.glb", [0, 0, -1]),
        in_habitat("my lab.ply", Z),
        in_habitat("lab.ply", [-1, 0, 0]),
        in_habitat("lab.obj", Z),
        in_habitat("lab.obj", [0, -1, 0]),
    ],
)
def test_the_setting_in_the_refusal_puts_episodes_on_the_floor(runtime, file, up, tmp_path):
    scenes = b.save(FURNISHED, tmp_path / "scenes" / file, up).parent
    options = {"task": "pointnav", "episodes_per_scene": 4, "runtime": runtime}
    made = refused_then_mended(scenes, tmp_path / "made", **options)
    heights = [episode["start_position"][1] for episode in made["episodes"]]
    assert len(heights) == 4 and 0 <= min(heights) <= max(heights) < 0.25


@pytest.mark.habitat
def test_a_mended_scan_keeps_its_annotations(tmp_path):
    things = {"wall": b.room(), "bed": b.furniture()[:1], "table": b.furniture()[1:]}
    b.save_annotated(things, tmp_path / "scenes" / "lab", Y)
    options = {"task": "objectnav", "episodes_per_scene": 2, "runtime": onav.Runtime(workers=0)}
    made = refused_then_mended(tmp_path / "scenes", tmp_path / "made", **options)
    (bed,) = made["goals_by_category"]["lab.basis.glb_bed"]
    assert bed["position"] == pytest.approx([1, 0.3, 0.8], abs=0.15)
