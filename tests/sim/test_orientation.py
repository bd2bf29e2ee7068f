"""Which way up a mesh is read, and episodes that do not fit their navmesh, on both back ends."""

import json
from contextlib import closing

import numpy as np
import pytest

import onav
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import FLAT_DEMOS, SCENES, json_lines, read_gz, write_gz
from tests.sim.scene_formats import FLAT, FOLDER, Y_UP, Z_UP, episodes_in, write, y_up_glb

both = pytest.mark.parametrize(
    "sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)]
)
Y_UP_MESH = y_up_glb(FLAT.triangles, FLAT.colours)
Z_UP_MESH = (FOLDER / "flat.basis.glb").read_bytes()
STAGE = {"render_asset": "lab.glb"}


def defaults(attributes):
    return {"stages": {"paths": {".glb": ["*.glb"]}, "default_attributes": attributes}}


WAYS = {
    # name: (mesh, configs, scene id)
    "beside the mesh": (Y_UP_MESH, {"lab.stage_config.json": STAGE | Y_UP}, "lab.glb"),
    "named": (Y_UP_MESH, {"x.stage_config.json": STAGE | Y_UP}, "x.stage_config.json"),
    "no axes": (Y_UP_MESH, {"lab.stage_config.json": STAGE}, "lab.glb"),
    "z up": (Z_UP_MESH, {"lab.stage_config.json": STAGE | Z_UP}, "lab.glb"),
    "dataset's": (Y_UP_MESH, {"d.scene_dataset_config.json": defaults(Y_UP)}, "lab.glb"),
    "by handle": (Y_UP_MESH, {"d.scene_dataset_config.json": defaults(Y_UP)}, "lab"),
}


@both
def test_a_stage_config_says_which_way_is_up(sim, tmp_path):
    start = EpisodeFile(FLAT_DEMOS).episode(0).start
    runtime, protocol = onav.Runtime(sim=sim), load_protocol("hm3d-small")

    def depth(split, scenes):
        simulator.load(*find_scenes(read_split(split).episodes, scenes).values())
        assert simulator.navmesh_offsets(np.array([start.position]))[0] < 1e-3
        return simulator.observe(start, ["depth"])["depth"]

    with closing(open_simulator(runtime, protocol, ["depth"], gpu_of(0))) as simulator:
        upright = depth(FLAT_DEMOS, SCENES)
        for name, (mesh, configs, scene_id) in WAYS.items():
            for file, content in {"lab.glb": mesh, **configs}.items():
                write(tmp_path / name / file, content)
            config = next((file for file in configs if "dataset" in file), None)
            split = write_gz(tmp_path / f"{name}.json.gz", episodes_in(scene_id, config))
            assert np.isclose(depth(split, tmp_path / name), upright, atol=1e-3).mean() > 0.999, (
                name
            )


@both
def test_a_bare_y_up_mesh_is_named_as_the_likely_cause(sim, tmp_path, cli):
    write(tmp_path / "lab.glb", Y_UP_MESH)
    split = write_gz(tmp_path / "e.json.gz", episodes_in("lab.glb"))
    _, _, err = cli(
        "record", "--demonstrator", "shortest-path", "--episodes", split, "--scenes", tmp_path,
        "--out", tmp_path / "out", "--sim", sim, "--workers", 0, "--limit", 1,
    )  # fmt: skip
    assert "For a Y-up NAME.glb, put a NAME.stage_config.json beside it" in err


def raised(path, starts, view_points):
    content = read_gz(FLAT_DEMOS)
    content["episodes"] = content["episodes"][:2]
    content["episodes"][0]["start_position"][1] += starts
    for goal in content["goals_by_category"]["flat.basis.glb_bed"]:
        for view in goal["view_points"]:
            view["agent_state"]["position"][1] += view_points
    return write_gz(path, content)


@both
def test_episodes_off_the_navmesh_are_reported_with_their_offset(sim, tmp_path, caplog):
    runtime, split = onav.Runtime(sim=sim, workers=0), raised(tmp_path / "e.json.gz", 0.15, 0.3)
    offsets = {"start": 0.15, "view_points": 0.3}
    no_colour = {"encoders.rgb": None}
    results = [
        onav.record(
            split, SCENES, tmp_path / "demos", demonstrator="shortest-path", runtime=runtime
        ),
        onav.pack(split, SCENES, tmp_path / "shards", overrides=no_colour, runtime=runtime),
        onav.evaluate("replay", split, SCENES, tmp_path / "eval", runtime=runtime),
    ]
    assert [result["off_navmesh"] for result in results] == [{"episodes": 1, **offsets}] * 3
    said = "1 OF 2 EPISODES ARE OFF THE NAVMESH: starts by 0.15 m and view points by 0.30 m"
    assert caplog.text.count(said) == 3
    first, second = json_lines(tmp_path / "eval" / "episodes.jsonl")
    assert (first["off_navmesh"], second["off_navmesh"]) == (offsets, None)
    # The built-in simulator's distances ignore height.
    assert first["cause"] == ("off the navmesh" if sim == "habitat" else None)
    listed = json.loads((tmp_path / "shards" / "account.json").read_text())
    assert listed["scenes"]["flat"]["off_navmesh"] == {"episodes": 1, **offsets}
    onav.report(tmp_path / "eval", tmp_path / "page.html")
    assert "starts by 0.15 m" in (tmp_path / "page.html").read_text()
