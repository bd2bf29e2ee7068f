import copy
import gzip
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import onav
from onav import OnavError
from onav.sim.scene_files import find_scenes
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import (
    FLAT_DEMOS,
    HERE,
    REAL,
    SCENES,
    json_lines,
    needs_real_episodes,
    read_gz,
    write_gz,
)
from tests.mutations import mutated
from tests.sim.scene_formats import habitat_web

NAMES = ["STOP", "MOVE_FORWARD", "TURN_LEFT", "TURN_RIGHT", "LOOK_UP", "LOOK_DOWN"]


def small_file():
    content = read_gz(FLAT_DEMOS)
    content["episodes"] = content["episodes"][:2]
    for goals in content["goals_by_category"].values():
        for goal in goals:
            del goal["view_points"][3:]
    return content


CLEAN = small_file()


def read(path):
    return read_split(path, source="reference_replay")


@pytest.fixture
def clean(tmp_path):
    return read(write_gz(tmp_path / "clean" / "val.json.gz", CLEAN)).fingerprint


def each_step(change):
    return lambda episode: [change(step) for step in episode["reference_replay"]]


def inline_goals(episode):
    episode["goals"] = CLEAN["goals_by_category"][
        "flat.basis.glb_" + episode.pop("object_category")
    ]


EPISODE_FORMS = {
    "prefixed scene": lambda e: e.update(scene_id="data/scene_datasets/" + e["scene_id"]),
    "doubled slash": lambda e: e.update(
        scene_id="./data/scene_datasets//" + e["scene_id"].replace("/", "//")
    ),
    "default config": lambda e: e.update(scene_dataset_config="default"),
    "no config": lambda e: e.pop("scene_dataset_config"),
    "inline goals": inline_goals,
    "infinite info": lambda e: e.update(
        info={"geodesic_distance": float("inf"), "x": float("nan")}
    ),
    "paths of integers": lambda e: e.update(shortest_paths=[[1, 2, None]]),
    "lower case": each_step(lambda s: s.update(action=s["action"].lower())),
    "numbers": each_step(lambda s: s.update(action=NAMES.index(s["action"]))),
    "null for STOP": each_step(
        lambda s: s.update(action=None if s["action"] == "STOP" else s["action"])
    ),
    "sensor data": each_step(
        lambda s: s["agent_state"].update(sensor_data={"rgb": {"position": [1, 2, 3]}})
    ),
    "Habitat-Web's fields": lambda e: e.update(
        is_thda=None, scene_state=None, scene_dataset=None, start_room=None, info=None
    ),
    "PIRLNav's fields": lambda e: e.update(
        start_position=list(map(str, e["start_position"])),
        scene_dataset="hm3d",
        scene_dataset_config="",
        additional_obj_config_paths=[],
        attempts=1,
        _shortest_path_cache=None,
    ),
    "no objects": lambda e: e.update(is_thda=False, scene_state={"objects": None}),
    "no children": lambda e: e.update(children_object_categories=["absent", e["object_category"]]),
    "placeholder's pose": lambda e: e["reference_replay"][0].update(
        agent_state=e["reference_replay"][1]["agent_state"]
    ),
}


@pytest.mark.parametrize("form", EPISODE_FORMS)
def test_every_form_of_an_episode_reads_as_the_clean_one(form, clean, tmp_path):
    content = copy.deepcopy(CLEAN)
    for episode in content["episodes"]:
        EPISODE_FORMS[form](episode)
    split = read(write_gz(tmp_path / "val.json.gz", content))
    assert split.fingerprint == clean
    assert [scene.file.name for scene in find_scenes(split.episodes, SCENES).values()] == [
        "flat.basis.glb"
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("zipped", [False, True])
def test_any_encoding_with_crlf_zipped_or_not(encoding, zipped, clean, tmp_path):
    data = json.dumps(CLEAN, indent=1).replace("\n", "\r\n").encode(encoding)
    path = tmp_path / "dé mos [1]" / "val.json"  # Browsers unzip files and keep the name, or not.
    path.parent.mkdir()
    path.write_bytes(gzip.compress(data) if zipped else data)
    assert read(path).fingerprint == read(path.parent).fingerprint == clean


@pytest.mark.parametrize("template", [None, "{data_path}/else where/{scene}_x.json.gz"])
def test_content_files_are_found_once_among_archive_litter(template, clean, tmp_path):
    top = write_gz(tmp_path / "s" / "s.json.gz", {"episodes": [], "content_scenes_path": template})
    content = write_gz(
        top.parent / ("else where/flat_x.json.gz" if template else "content/flat.json.gz"), CLEAN
    )
    content.with_suffix("").write_text(json.dumps(CLEAN))
    for litter in (content, top):
        litter.with_name("._" + litter.name).write_bytes(b"\0\5\x16\7")
    assert {read(path).fingerprint for path in (top, top.parent, content)} == {clean}


def test_repeated_ids_and_underscores_in_both_halves_of_a_goal_key(tmp_path):
    content = copy.deepcopy(CLEAN)
    content["goals_by_category"] = {
        "a_b.glb_tv_monitor": CLEAN["goals_by_category"]["flat.basis.glb_bed"]
    }
    for episode in content["episodes"]:
        episode.update(episode_id=7, scene_id="x/a_b.glb", object_category="tv_monitor")
    file = EpisodeFile(write_gz(tmp_path / "val.json.gz", content))
    assert file.episode(0).episode_id == "7"
    assert file.episode(0).identity != file.episode(1).identity
    assert [goal.category for goal in file.scene_goals("x/a_b.glb")] == ["tv_monitor"]


@pytest.mark.parametrize("path", [[1, 2, None], [{"action": 1}, {"action": 2}, {"action": None}]])
def test_shortest_paths_serve_as_demonstrations(path, tmp_path):
    content = copy.deepcopy(CLEAN)
    content["episodes"][0]["shortest_paths"] = [path]
    file = EpisodeFile(write_gz(tmp_path / "val.json.gz", content))
    assert file.episode(0, "shortest_paths").demonstration.actions.tolist() == [1, 2, 0]
    assert file.episode(1, "shortest_paths").demonstration is None


@pytest.mark.parametrize(
    ("change", "field"),
    [
        (lambda e: e.pop("start_position"), "start_position"),
        (lambda e: e.update(start_position=[1, 2]), "start_position"),
        (lambda e: e.update(start_position=[1, float("nan"), 2]), r"start_position\[1\]"),
        (lambda e: e.update(start_rotation=[0, 90, 0, 0]), "start_rotation"),
        (
            lambda e: e.update(object_category="piano"),
            "goals_by_category has no 'flat.basis.glb_piano'",
        ),
        (
            lambda e: e.update(object_category=None, goals=[{"position": [0, 0, 0]}]),
            "not an ObjectNav",
        ),
        (lambda e: e["reference_replay"].pop(0), r"reference_replay\[0\].action"),
        (lambda e: e["reference_replay"][2].update(action="JUMP"), "reference_replay: 'JUMP'"),
        (
            lambda e: e["reference_replay"].extend([{"action": 2}] * 50_000),
            "over the limit of 50,000",
        ),
    ],
)
def test_a_fault_is_named_with_its_file_episode_and_field(change, field, tmp_path):
    content = copy.deepcopy(CLEAN)
    change(content["episodes"][1])
    path = write_gz(tmp_path / "val.json.gz", content)
    place = re.escape(f"{path}, episode 'FLAT:direct.1' (episodes[1])")
    split = read(path)
    assert len(split.episodes) == 1 and re.search(f"{place}.*{field}", str(split.unusable[0].error))
    with pytest.raises(OnavError, match=f"{place}.*{field}"):
        onav.evaluate("replay", path, SCENES, tmp_path / "out", runtime=HERE)


@pytest.mark.parametrize(
    "state", [None, {}, {"position": None, "rotation": None}, {"position": [0, 0, 0]}]
)
def test_an_empty_agent_state_is_no_pose(state, tmp_path):
    content = copy.deepcopy(CLEAN)
    each_step(lambda step: step.update(agent_state=state))(content["episodes"][0])
    file = EpisodeFile(write_gz(tmp_path / "val.json.gz", content))
    shown = file.episode(0, "reference_replay").demonstration
    assert shown.poses is None and shown.actions.tolist() == [1] * 16 + [0]


@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: [state]])
def test_inserted_objects_as_released_and_as_saved_again(wrap, tmp_path):
    content = habitat_web(tmp_path / "scenes", tmp_path / "objects")
    written = content["episodes"][-1]
    written["scene_state"]["objects"][1].update(scale=None, rotation=None)
    written["scene_state"] = wrap(written["scene_state"])
    episode = EpisodeFile(write_gz(tmp_path / "val.json.gz", content)).episode(6)
    assert [(*item[:4], item.rotation) for item in episode.inserted_objects] == [
        (65536, "013_apple", "fruit", 5, (0, 0.6, 0, 0.8)),
        (65537, "072-a_toy_airplane", "plaything", 5, (0, 0, 0, 1)),
    ]
    assert episode.goal.is_inserted and episode.goal.objects[0].id == 65536


def test_gibsons_goals_get_mp3ds_names(tmp_path):
    content = copy.deepcopy(CLEAN)
    goals = content["goals_by_category"]
    goals["flat.basis.glb_potted plant"] = goals.pop("flat.basis.glb_plant")
    content["episodes"][0].update(object_category="potted plant", scene_dataset="gibson")
    assert read(write_gz(tmp_path / "val.json.gz", content)).episodes[0].category == "plant"


def test_ovons_object_ids_and_kinds_of_a_goal(tmp_path):
    content = read_gz(FLAT_DEMOS)
    del content["category_to_task_category_id"], content["episodes"][1:]
    goals = content["goals_by_category"]
    for goal in (goal for objects in goals.values() for goal in objects):
        goal["object_id"] = f"{goal['object_category']}_{goal['object_id']}"
    goals["flat.basis.glb_place to lie"] = goals["flat.basis.glb_sofa"]
    content["episodes"][0].update(
        object_category="place to lie", children_object_categories=["hammock", "bed"]
    )
    path = write_gz(tmp_path / "val.json.gz", content)
    assert [item.id for item in EpisodeFile(path).episode(0).goal.objects] == [14, 15]
    onav.evaluate("replay", path, SCENES, tmp_path / "eval", runtime=HERE)
    (result,) = json_lines(tmp_path / "eval" / "episodes.jsonl")
    assert (result["goal"], result["success"], result["saw_goal"]) == ("place to lie", 1, True)
    assert onav.record(path, SCENES, tmp_path / "demos", noise=0, runtime=HERE)["successes"] == 1

    for goal in goals["flat.basis.glb_sofa"] + goals["flat.basis.glb_bed"]:
        goal["object_id"] = "unnumbered"
    with pytest.raises(OnavError, match="no place to lie .* has an object_id"):
        onav.record(write_gz(path, content), SCENES, tmp_path / "blind", runtime=HERE)


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (b"", "not valid JSON"),
        (b'{"episodes": [', "not valid JSON"),
        ('{"é": 1}'.encode("latin-1"), "not UTF-8"),
        (gzip.compress(b'{"episodes": []}')[:-9], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b'{"episodes": []}', "holds no episodes"),
        (b'{"episodes": ' + b"[" * 100_000, "levels deep, and the limit is 32"),
        (gzip.compress(b" " * (1 << 20)) * 80, "packed size, and the limit is 500"),
        (b'{"episodes": [], "content_scenes_path": "../{scene}.json"}', "stays inside"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_hostile_file_is_refused(data, complaint, tmp_path):
    (tmp_path / "val.json.gz").write_bytes(data)
    with pytest.raises(OnavError, match=complaint):
        read(tmp_path / "val.json.gz")


def test_brackets_in_names_do_not_count_as_nesting(tmp_path):
    content = copy.deepcopy(CLEAN)
    content["episodes"][0]["episode_id"] = name = '\\"' + "[" * 99 + "\\"
    assert EpisodeFile(write_gz(tmp_path / "val.json.gz", content)).episode(0).episode_id == name


@pytest.mark.parametrize("scene_id", ["../flat.basis.glb", "/elsewhere/flat.basis.glb"])
def test_a_scene_cannot_lie_outside_the_folder_of_scenes(scene_id, tmp_path):
    content = copy.deepcopy(CLEAN)
    content["episodes"][0]["scene_id"] = scene_id
    with pytest.raises(OnavError, match="stays inside"):
        find_scenes(read(write_gz(tmp_path / "val.json.gz", content)).episodes, SCENES)


@settings(max_examples=300)
@given(content=mutated(CLEAN), cut=st.none() | st.integers(0, 3000))
def test_any_damage_gives_a_sound_result_or_a_clear_error(content, cut, tmp_path):
    path = tmp_path / "val.json"
    path.write_text(json.dumps(content)[:cut])
    try:
        split = read(path)
    except OnavError as error:
        assert str(path) in str(error)
        return
    assert len(split.episodes) + len(split.unusable) == len(content["episodes"])
    for listed in split.episodes:
        written = content["episodes"][listed.position]
        episode = EpisodeFile(path).episode(listed.position, "reference_replay")
        assert list(episode.start.position) == [float(x) for x in written["start_position"]]
        if shown := episode.demonstration:
            assert (
                len(shown.actions) + shown.steps_after_stop == len(written["reference_replay"]) - 1
            )


@needs_real_episodes
@pytest.mark.parametrize(
    ("folder", "task", "episodes", "scenes"),
    [
        ("mp3d_v1/val_mini", "objectnav", 30, 1),
        ("mp3d_early", "objectnav", 30, 1),
        ("mp3d_v1/train", "objectnav", 50_000, 1),
        ("hm3d_v1/val_mini", "objectnav", 30, 2),
        ("pointnav_gibson_v2/val_mini", "pointnav or imagenav", 213, 3),
        ("instance_imagenav_v3/val_mini", "instance-imagenav", 48, 2),
        ("imagenav_gibson", "pointnav or imagenav", 400, 1),
        ("r2r_v1-3/val_seen", "vln", 778, 53),
    ],
)
def test_the_real_benchmark_splits_load(folder, task, episodes, scenes, cli):
    status, out, _ = cli("inspect", REAL / folder, "--json")
    found = [json.loads(out)[key] for key in ("task", "episodes", "scenes", "unusable")]
    assert (status, found) == (0, [task, episodes, scenes, 0])
    assert json.loads(out)["demonstrations"] == (episodes if task == "vln" else 0)
