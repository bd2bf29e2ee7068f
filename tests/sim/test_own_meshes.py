"""Meshes as users bring them: how they are lit, and those that cannot be read."""

import json
import os
import signal
import subprocess
from contextlib import closing

import numpy as np
import pytest
import trimesh
from PIL import Image

import onav
from onav.sim.habitat_process import HabitatProcess
from onav.sim.jobs.runtime import open_simulator
from onav.sim.scene_files import SceneFiles
from onav.sim.stage import lacks_material, may_be_lit
from onav.spec.pose import Pose
from onav.spec.protocol import load_protocol
from tests.helpers import ROOT, SCENES, habitat_python, write_gz
from tests.scenes import buildings as b
from tests.sim.scene_formats import Y_UP, Z_UP, write

ONE = onav.Runtime(workers=0)
ROOM = b.room() + b.furniture()
POSE = Pose((2.2, 0.1, 5.5), (0, 0, 0, 1))
WITH_MATERIALS = ("unlit.glb", "pbr.glb", "textured.glb", "gltf/textured.gltf", "obj/textured.obj")
WITHOUT = ("bare.glb", "normals.glb", "mixed.glb", "ply/bare.ply", "ply/normals.ply", "bare.obj")
CONFIGURED = ("y-up.glb", "lit.glb", "ply/z-up.ply", "turned.stage_config.json")


def write_meshes(folder):
    def mesh(parts=ROOM, is_z_up=True):
        turn = trimesh.transformations.rotation_matrix(np.pi / 2 * is_z_up, [1, 0, 0])
        return b.joined(parts).apply_transform(turn)

    def textured(plain):
        image = Image.fromarray(np.random.default_rng(0).integers(0, 255, (8, 8, 3), np.uint8))
        plain.visual = trimesh.visual.TextureVisuals(uv=plain.vertices[:, ::2] / 8, image=image)
        return plain

    def with_material(material):
        def add(tree):
            tree["extensionsUsed"] = ["KHR_materials_unlit"]
            tree["materials"] = [material]
            tree["meshes"][0]["primitives"][0]["material"] = 0

        return mesh().export(file_type="glb", tree_postprocessor=add)

    for name in ("gltf", "obj", "ply"):
        (folder / name).mkdir(parents=True)
    write(folder / "unlit.glb", with_material({"extensions": {"KHR_materials_unlit": {}}}))
    pbr = with_material({"pbrMetallicRoughness": {"baseColorFactor": [1, 0.8, 0.6, 1]}})
    write(folder / "pbr.glb", pbr)
    textured(mesh()).export(folder / "textured.glb")
    for name, data in (
        textured(mesh(is_z_up=False)).export(file_type="gltf", merge_buffers=True).items()
    ):
        write(folder / "gltf" / name.replace("model", "textured"), data)
    textured(mesh(is_z_up=False)).export(folder / "obj" / "textured.obj")
    mesh().export(folder / "bare.glb", include_normals=False)
    mesh().export(folder / "normals.glb", include_normals=True)
    trimesh.Scene([textured(mesh(b.room())), mesh(b.furniture())]).export(folder / "mixed.glb")
    mesh(is_z_up=False).export(folder / "ply" / "bare.ply", vertex_normal=False)
    mesh(is_z_up=False).export(folder / "ply" / "normals.ply", vertex_normal=True)
    mesh(is_z_up=False).export(folder / "bare.obj")
    mesh(is_z_up=False).export(folder / "y-up.glb")
    write(folder / "y-up.stage_config.json", {"render_asset": "y-up.glb", **Y_UP})
    mesh().export(folder / "ply" / "z-up.ply")
    z_up = {"render_asset": "z-up.ply", "render_asset_type": "semantic"}
    write(folder / "ply" / "z-up.stage_config.json", z_up)
    write(folder / "lit.glb", pbr)
    lit = {"render_asset": "lit.glb", "shader_type": "pbr", "force_flat_shading": False}
    write(folder / "lit.stage_config.json", lit | Z_UP)
    # One stage config shares its mesh with another scene, and one has a copy to itself.
    write(folder / "copy.glb", (folder / "unlit.glb").read_bytes())
    for name, asset in (("turned", "copy.glb"), ("shared", "unlit.glb")):
        turned = {"render_asset": asset, "up": [0, 0, 1], "front": [0.28, 0.96, 0]}
        write(folder / f"{name}.stage_config.json", turned)


@pytest.fixture(scope="module")
def meshes(once):
    return once("own meshes", write_meshes)


def test_faces_without_a_material_are_found(meshes):
    assert [name for name in WITH_MATERIALS + WITHOUT if lacks_material(meshes / name)] == [
        *WITHOUT
    ]


def test_houses_and_textured_scans_need_no_lighting(meshes):
    flat = (SCENES / "houses/val/00000-flat/flat.basis.glb", meshes / "textured.glb")
    assert not any(may_be_lit(SceneFiles(file, None)) for file in flat)
    assert all(may_be_lit(SceneFiles(meshes / name, None)) for name in (*WITHOUT, "y-up.glb"))


@pytest.mark.habitat
def test_frames_equal_plain_habitats_in_any_order(meshes, tmp_path):
    names = WITH_MATERIALS + WITHOUT + CONFIGURED
    script = (ROOT / "tests/sim/plain_habitat.py", tmp_path / "plain.npy", str(list(POSE.position)))
    subprocess.run([habitat_python(), *script, *(meshes / name for name in names)], check=True)
    plain = dict(zip(names, np.load(tmp_path / "plain.npy"), strict=True))
    assert all(frame.mean() > 10 for frame in plain.values())
    plain["shared.stage_config.json"] = plain["turned.stage_config.json"]
    orders = [("shared.stage_config.json", *names, *WITH_MATERIALS), ("pbr.glb", "mixed.glb")]
    for order in orders:
        with closing(open_simulator(ONE, load_protocol("hm3d-small"), ["rgb"], None)) as simulator:
            for name in order:
                simulator.load(SceneFiles(meshes / name, None))
                frame = simulator.observe(POSE, ["rgb"])["rgb"]
                np.testing.assert_array_equal(frame, plain[name], err_msg=name)


def episodes_in(scene, folder):
    episode = {"episode_id": "0", "scene_id": scene, "goals": [{"position": [5, 0.1, 5]}]}
    episode |= {"start_position": POSE.position, "start_rotation": POSE.rotation}
    episode["reference_replay"] = [{"action": name} for name in ("STOP", "TURN_LEFT", "STOP")]
    return write_gz(folder / "episodes.json.gz", {"episodes": [episode]})


@pytest.mark.habitat
def test_shards_that_release_2_packed_black_are_not_taken_as_done(meshes, tmp_path):
    where = (episodes_in("ply/bare.ply", tmp_path), meshes, tmp_path / "shards")
    options = {"config": "tiny-gru", "protocol": "houses-pointnav", "runtime": ONE}
    assert onav.pack(*where, **options) == onav.pack(*where, **options)
    job = json.loads((tmp_path / "shards" / "job.json").read_text())
    del job["sources"]["scenes: the lighting of bare"]  # Release 2 wrote all the rest.
    write(tmp_path / "shards" / "job.json", job)
    with pytest.raises(onav.OnavError, match=r"release 2, which drew .*bare\.ply black"):
        onav.pack(*where, **options)


def write_unreadable(folder):
    needs = ["VENDOR_unknown"]
    glb, ply = (b.joined(ROOM).export(file_type=kind) for kind in ("glb", "ply"))
    files = {
        "extension.gltf": {"asset": {"version": "2.0"}, "extensionsRequired": needs},
        "cut.glb": glb[: len(glb) // 2],
        "empty.glb": b"",
        "garbage.ply": bytes(range(256)),
        "short.ply": ply[: len(ply) // 2],
        "wild index.ply": ply[:-4] + (2**30).to_bytes(4, "little"),
    }
    return [write(folder / name, content).name for name, content in files.items()]


@pytest.mark.habitat
def test_what_habitat_cannot_read_is_listed_with_its_reason(tmp_path):
    scenes = b.save(ROOM, tmp_path / "scenes" / "lab.glb").parent
    names = [*write_unreadable(scenes), b.save(ROOM, scenes / "notepad.obj").name]
    (scenes / "notepad.stage_config.json").write_text(
        '{"render_asset": "notepad.obj"}', "utf-8-sig"
    )
    options = {"task": "pointnav", "episodes_per_scene": 2, "runtime": onav.Runtime(workers=1)}
    tally = onav.make_episodes(scenes, tmp_path / "made", **options)
    assert (tally["episodes"], sorted(tally["left_out"])) == (2, sorted(names))
    assert all("Habitat cannot read" in reason for reason in tally["left_out"].values())
    assert "byte-order mark" in tally["left_out"]["notepad.obj"]
    assert "VENDOR_unknown" in tally["left_out"]["extension.gltf"]


@pytest.mark.habitat
def test_a_stray_part_far_away_is_refused_before_its_navmesh_fills_the_memory(tmp_path):
    far = (1e5, 1e5 + 1)
    path = b.save([*ROOM, b.box(far, (0, 1), far)], tmp_path / "lab.glb")
    simulator = open_simulator(ONE, load_protocol("hm3d-small"), ["depth"], None)
    with closing(simulator), pytest.raises(onav.OnavError, match=r"lab\.glb is too wide"):
        simulator.load(SceneFiles(path, None))


@pytest.mark.habitat
@pytest.mark.parametrize("command", ["record", "pack", "eval"])
def test_the_other_commands_name_an_unreadable_mesh(command, tmp_path, cli):
    write_unreadable(tmp_path / "scenes")
    split = episodes_in("empty.glb", tmp_path)
    own = {
        "record": ["--episodes", split],
        "pack": ["--demos", split, "--config", "tiny-gru"],
        "eval": ["--episodes", split, "--policy", "shortest-path"],
    }
    common = ["--scenes", tmp_path / "scenes", "--protocol", "houses-pointnav", "--workers", 0]
    status, _, err = cli(command, *own[command], *common, "--out", tmp_path / "out")
    assert status and f"Habitat cannot read {tmp_path}/scenes/empty.glb" in err
    assert "memory" not in err


@pytest.mark.habitat
@pytest.mark.parametrize(("ending", "times"), [(signal.SIGKILL, 9), (signal.SIGSEGV, 1)])
def test_a_failure_of_the_machine_is_not_blamed_on_the_mesh(ending, times, tmp_path, monkeypatch):
    """The kernel kills a process that takes too much memory, and a driver may crash by chance."""
    ask, endings = HabitatProcess.ask, [ending] * times

    def ended_while_loading(process, **request):
        if request.get("call") == "load" and endings:
            os.kill(process._process.pid, endings.pop())
        return ask(process, **request)

    monkeypatch.setattr(HabitatProcess, "ask", ended_while_loading)
    scenes = b.save(ROOM, tmp_path / "scenes" / "lab.glb").parent
    options = {"task": "pointnav", "episodes_per_scene": 2, "runtime": ONE}
    if ending == signal.SIGKILL:
        with pytest.raises(onav.OnavError, match="status -9.*If memory ran out"):
            onav.make_episodes(scenes, tmp_path / "made", **options)
        endings.clear()
    tally = onav.make_episodes(scenes, tmp_path / "made", **options)
    assert tally == {"episodes": 2, "scenes": 1, "left_out": {}}
