"""A benchmark's episodes get its rules, a question, or a mark."""

import json
import shutil

import pytest

import onav
from onav.spec.protocol import load_protocol
from onav.tasks.split import read_split
from tests.helpers import FLAT_EPISODES, HERE, REAL, SCENES, needs_real_episodes, read_gz, write_gz

OVON = {"children_object_categories": []}


def episodes_in(path, folder, config=None, **fields):
    """The test flat's first episode, as if its scene were in `folder`."""
    content = read_gz(FLAT_EPISODES)
    place = {"scene_id": f"{folder}/flat.basis.glb", "scene_dataset_config": config}
    content["episodes"] = [content["episodes"][0] | place | fields]
    return write_gz(path, content)


@pytest.fixture
def scenes(tmp_path):
    shutil.copytree(SCENES / "houses/val/00000-flat", tmp_path / "scenes" / "hm3d")
    return tmp_path / "scenes"


@pytest.mark.parametrize(
    ("folder", "config", "fields", "expected"),
    [
        ("data/scene_datasets/mp3d/x", None, {}, "mp3d-2021"),
        ("hm3d/val/x", None, {}, "hm3d-2022"),
        ("hm3d/val/x", None, OVON, "hm3d-ovon"),
        ("hm3d_v0.2/val/x", None, OVON, "hm3d-ovon"),
        ("x", "data/scene_datasets/hssd-hab/hssd-hab.scene_dataset_config.json", {}, "hssd"),
        ("x", "ai2thor-hab/ai2thor-hab.scene_dataset_config.json", {}, "procthor"),
        ("houses/val/x", None, OVON, "hm3d-small"),
        ("my-lab", None, {}, "hm3d-small"),
    ],
)
def test_episodes_get_their_benchmarks_protocol(folder, config, fields, expected, tmp_path):
    path = episodes_in(tmp_path / "a.json.gz", folder, config, **fields)
    split = read_split(path, protocols=None)
    assert split.protocol == load_protocol(expected)
    assert split.benchmarks == ([] if expected == "hm3d-small" else [expected])
    small = load_protocol("hm3d-small")
    assert read_split(path, protocols=[small]).protocol == small


def test_a_benchmark_with_two_bodies_is_asked_about_but_can_be_inspected(tmp_path):
    path = episodes_in(tmp_path / "a.json.gz", "hm3d_v0.2/val/x")
    with pytest.raises(onav.OnavError, match="hm3d-2022 or --protocol hm3d-2023-discrete"):
        onav.evaluate("random", path, SCENES, tmp_path / "out", runtime=HERE)
    for job in (onav.record, onav.pack):
        with pytest.raises(onav.OnavError, match="hm3d-2022 or --protocol hm3d-2023-discrete"):
            job(path, SCENES, tmp_path / "out", runtime=HERE)
    assert onav.inspect(path)["benchmark"] == "hm3d-2022 or hm3d-2023-discrete or hm3d-2023"


def test_files_of_two_benchmarks_do_not_share_the_first_ones_rules(tmp_path):
    episodes_in(tmp_path / "content" / "a.json.gz", "mp3d/x")
    episodes_in(tmp_path / "content" / "b.json.gz", "hm3d/x", **OVON)
    with pytest.raises(onav.OnavError, match="b.json.gz is meant for another protocol"):
        read_split(tmp_path / "content", protocols=None)


def test_episodes_that_onav_makes_in_a_benchmarks_scenes_are_no_benchmark(scenes, tmp_path):
    options = {"task": "objectnav", "categories": ["bed"], "episodes_per_scene": 1}
    onav.make_episodes(scenes, tmp_path / "made", **options, runtime=HERE)
    split = read_split(tmp_path / "made", protocols=None)
    assert split.episodes[0].scene_id.startswith("hm3d/")
    assert (split.protocol, split.benchmarks) == (load_protocol("hm3d-small"), [])


@needs_real_episodes
@pytest.mark.parametrize(
    ("folder", "expected"),
    [
        ("mp3d_v1/val_mini", "mp3d-2021"),
        ("mp3d_v1/train", "mp3d-2021"),
        ("mp3d_early", "mp3d-2021"),
        ("hm3d_v1/val_mini", "hm3d-2022"),
        ("instance_imagenav_v3/val_mini", "instance-imagenav"),
        ("r2r_v1-3/val_seen", "r2r"),
        ("pointnav_gibson_v2/val_mini", None),
        ("imagenav_gibson", None),
    ],
)
def test_the_real_splits_get_their_protocol_or_a_question(folder, expected):
    if expected is None:
        with pytest.raises(onav.OnavError, match="--protocol pointnav or --protocol imagenav"):
            read_split(REAL / folder, 1, protocols=None)
    else:
        split = read_split(REAL / folder, 1, protocols=None)
        assert (split.protocol, split.benchmarks) == (load_protocol(expected), [expected])


def test_a_policy_with_another_camera_than_the_benchmarks_is_marked(run, scenes, tmp_path):
    path = episodes_in(tmp_path / "a.json.gz", "hm3d")
    onav.evaluate(run, path, scenes, tmp_path / "own", sample=True, lanes=1, runtime=HERE)
    mark = "not the benchmark's protocol (hm3d-2022 has another camera.width, camera.height)"
    assert mark in onav.report(tmp_path / "own", columns=["success"])


def test_a_policy_does_not_bring_the_houses_rules_to_a_benchmark(run, scenes, tmp_path):
    where = (run, episodes_in(tmp_path / "a.json.gz", "hm3d", **OVON), scenes, tmp_path / "out")
    with pytest.raises(onav.OnavError, match="--protocol hm3d-ovon, with --insist"):
        onav.evaluate(*where, runtime=HERE)
    with pytest.raises(onav.OnavError, match="--protocol hm3d-ovon, with --insist"):
        onav.record(*where[1:], policy=run, runtime=HERE)
    onav.evaluate(*where, protocol="hm3d-small", sample=True, lanes=1, runtime=HERE)
    departure = json.loads((tmp_path / "out" / "summary.json").read_text())["unlike_benchmark"]
    assert departure["protocol"] == "hm3d-ovon" and "success_distance" in departure["settings"]


def test_a_row_under_the_benchmarks_protocol_has_no_mark(scenes, tmp_path):
    path = episodes_in(tmp_path / "a.json.gz", "hm3d")
    summary = onav.evaluate("shortest-path", path, scenes, tmp_path / "out", runtime=HERE)
    assert summary["protocol"]["camera"]["width"] == 640
    assert "Caution" not in onav.report(tmp_path / "out")
