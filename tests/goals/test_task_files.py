"""Telling a file's task, and what is wrong with it."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onav
from onav import OnavError
from onav.spec.protocol import load_protocol
from onav.tasks.split import read_split
from tests.helpers import HERE, read_gz, write_gz
from tests.mutations import mutated

START = {
    "episode_id": "0",
    "scene_id": "a/a.basis.glb",
    "start_position": [0, 0, 0],
    "start_rotation": [0, 0, 0, 1],
}
POINT = START | {"goals": [{"position": [1, 0, 2], "radius": None}]}
INSTRUCTION = POINT | {"instruction": {"instruction_text": "Go."}, "reference_path": [[1, 0, 2]]}
CAMERA = {"position": [0, 1, 0], "rotation": [0, 0, 0, 1], "hfov": 60, "image_dimensions": [8, 8]}
INSTANCE = {
    "position": [1, 0, 2],
    "object_id": 7,
    "object_category": "bed",
    "view_points": [{"agent_state": {"position": [1, 0, 1], "rotation": [0, 0, 0, 1]}}],
    "image_goals": [CAMERA],
}
FILES = [
    [POINT],
    {"episodes": [POINT | {"info": {"goal_yaw": 1}}]},
    {"episodes": [INSTRUCTION]},
    {"episodes": [START | {"goal_object_id": "7", "goal_image_id": 0}], "goals": {"a_7": INSTANCE}},
]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"goals": [], "tasks": [["bed", "object", None]]}, "GOAT"),
        ({"goals": [], "instructions": ["The bed by the window."]}, "LanguageNav"),
        ({"question": {"question_text": "What colour?"}}, "question answering"),
        ({"rigid_objs": []}, "rearrangement"),
    ],
)
def test_another_task_is_refused_by_name(fields, name, tmp_path, cli):
    status, _, err = cli(
        "inspect", write_gz(tmp_path / "a.json.gz", {"episodes": [POINT | fields]})
    )
    assert status == 1 and name in err


def test_streamvlns_annotations_are_pointed_to_their_importer(tmp_path, cli):
    entry = {"id": 7, "video": "images/a_r2r_000007", "instructions": ["Go."], "actions": [-1, 1]}
    (tmp_path / "annotations.json").write_text(json.dumps([entry]))
    for path in (tmp_path, tmp_path / "annotations.json"):
        status, _, err = cli("pack", "--scenes=.", "--out=x", "--demos", path)
        assert status == 1 and "StreamVLN's annotations" in err
        assert f"`onav import streamvln {tmp_path} --out DIR`" in err


def test_points_do_not_say_their_task_so_it_is_asked_for(houses_for, tmp_path):
    houses = houses_for("imagenav")
    content = read_gz(next((houses / "val" / "content").iterdir()))
    split, scenes = write_gz(tmp_path / "a.json.gz", content["episodes"]), houses / "scenes"
    with pytest.raises(OnavError, match="--protocol pointnav or --protocol imagenav"):
        onav.evaluate("random", split, scenes, tmp_path / "a", runtime=HERE)
    for protocol, goal in (("houses-pointnav", "point"), ("houses-imagenav", "image")):
        out = tmp_path / goal
        summary = onav.evaluate("random", split, scenes, out, protocol=protocol, runtime=HERE)
        assert [*summary["by_goal"]] == [goal]


def test_a_file_that_says_its_task_gets_its_benchmarks_protocol(tmp_path):
    for content, name in ((FILES[2], "r2r"), (FILES[3], "instance-imagenav")):
        path = write_gz(tmp_path / "a.json.gz", content)
        assert read_split(path, protocols=None).protocol == load_protocol(name)
        with pytest.raises(OnavError, match=f"protocol is for objectnav. Use --protocol {name}"):
            read_split(path, protocols=[load_protocol("hm3d-2022")])


def test_a_file_cannot_name_a_class_to_import(tmp_path):
    stated = read_split(write_gz(tmp_path / "a.json.gz", FILES[2])).protocol
    named = msgspec.to_builtins(stated) | {"task": {"class_path": "no_such_module.Task"}}
    path = write_gz(tmp_path / "b.json.gz", FILES[2] | {"onav_protocol": named})
    assert read_split(path).protocol == stated


@settings(max_examples=600)
@given(content=st.sampled_from(FILES).flatmap(mutated))
def test_any_damage_gives_a_result_or_a_clear_error(content, tmp_path):
    path = tmp_path / "val.json"
    path.write_text(json.dumps(content))
    try:
        assert len(read_split(path).episodes) == 1
    except OnavError as error:
        assert str(path) in str(error)
