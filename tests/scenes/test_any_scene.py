"""`onav episodes`."""

import json
import shutil

import numpy as np
import pytest
import trimesh

import onav
from onav import OnavError
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import HERE, SCENES, json_lines, read_gz, write_gz


@pytest.fixture
def lab(tmp_path):
    """Only a mesh."""
    (tmp_path / "lab").mkdir()
    shutil.copy(SCENES / "houses/val/00000-flat/flat.basis.glb", tmp_path / "lab" / "my lab.glb")
    return tmp_path / "lab"


@pytest.mark.parametrize("task", ["pointnav", "imagenav"])
def test_a_bare_mesh_gives_episodes_that_can_be_solved(task, lab, tmp_path):
    made, options = tmp_path / "made", {"min_distance": 2, "max_distance": 5, "runtime": HERE}
    tally = onav.make_episodes(lab, made, task=task, episodes_per_scene=12, **options)
    assert tally == {"episodes": 12, "scenes": 1, "left_out": {}}
    assert onav.inspect(made)["task"] == task
    assert onav.evaluate("shortest-path", made, lab, tmp_path / "out", runtime=HERE)["success"] == 1
    distances = [each["start_distance"] for each in json_lines(tmp_path / "out" / "episodes.jsonl")]
    assert 2 <= min(distances) < max(distances) <= 5
    recorded = onav.record(made, lab, tmp_path / "demos", runtime=HERE)
    assert recorded["demonstrations"] == 12 and recorded["successes"] >= 10


def test_view_points_are_near_their_object_and_see_it(houses, tmp_path):
    scenes = min((houses / "scenes" / "houses" / "val").iterdir())
    onav.make_episodes(scenes, tmp_path, task="objectnav", episodes_per_scene=6, runtime=HERE)
    ours, usual = (
        EpisodeFile(read_split(each).episodes[0].file) for each in (tmp_path, houses / "val")
    )
    generated = {usual.episode(n).goal.category: usual.episode(n).goal for n in range(6)}
    assert {ours.episode(n).goal.category for n in range(6)} == generated.keys()
    for goal in (ours.episode(n).goal for n in range(6)):
        theirs = generated[goal.category]
        assert {each.id for each in goal.objects} == {each.id for each in theirs.objects}
        gaps = np.linalg.norm(goal.view_points[:, None] - theirs.view_points, axis=2)
        assert np.median(gaps.min(0)) < 0.1 and np.quantile(gaps.min(1), 0.9) < 0.3


def test_a_scene_without_annotations_is_named(lab, tmp_path):
    with pytest.raises(OnavError, match=r"my lab\.glb: it has no annotations"):
        onav.make_episodes(lab, tmp_path / "made", task="objectnav", runtime=HERE)


def test_a_mesh_that_is_no_scene_is_left_out(lab, tmp_path):
    trimesh.creation.box().export(lab / "chair.glb")
    tally = onav.make_episodes(lab, tmp_path / "made", task="pointnav", runtime=HERE)
    assert (tally["scenes"], [*tally["left_out"]]) == (1, ["chair.glb"])


def test_a_scene_with_no_room_is_named(lab, tmp_path):
    with pytest.raises(OnavError, match="no start is from 25 to 30 m"):
        onav.make_episodes(lab, tmp_path / "made", task="pointnav", min_distance=25, runtime=HERE)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"task": "vln"}, "Choose from: pointnav, imagenav, objectnav"),
        ({"task": "pointnav", "protocol": "hm3d-2022"}, "is not for pointnav"),
        ({"task": "pointnav", "categories": ["bed"]}, "only to --task objectnav"),
        ({"task": "pointnav", "max_distance": 1}, "--min_distance < --max_distance"),
    ],
)
def test_a_mistake_is_named_before_any_work(options, complaint, lab, tmp_path):
    with pytest.raises(OnavError, match=complaint):
        onav.make_episodes(lab, tmp_path / "made", **options, runtime=HERE)
    assert not (tmp_path / "made").exists()


def test_meshes_that_cannot_be_read_are_listed_and_the_rest_go_on(lab, tmp_path, caplog):
    whole = (lab / "my lab.glb").read_bytes()
    faults = {
        "cut.glb": (whole[: len(whole) // 2], "cannot be read"),
        "empty.glb": (b"", "cannot be read"),
        "garbage.gltf": (b"not JSON", "not valid JSON"),
        "pointer.glb": (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        "other.fbx": (b"", "export it as a GLB"),
    }
    for name, (content, _) in faults.items():
        (lab / name).write_bytes(content)
    (lab / "link.glb").symlink_to("gone.glb")
    reasons = {name: reason for name, (_, reason) in faults.items()} | {"link.glb": "not there"}
    options = {"task": "pointnav", "episodes_per_scene": 2, "runtime": HERE}
    tally = onav.make_episodes(lab, tmp_path / "made", **options)
    assert (tally["episodes"], tally["left_out"].keys()) == (2, reasons.keys())
    for name, reason in reasons.items():
        assert reason in tally["left_out"][name] and f"{name}: " in caplog.text


def as_release_2(folder):
    job = json.loads((folder / "job.json").read_text())
    del job["placement"]  # Nothing else tells release 2's folders from today's.
    (folder / "job.json").write_text(json.dumps(job))


def test_a_folder_of_release_2_continues_if_its_episodes_are_sound(lab, tmp_path, caplog):
    shutil.copy(lab / "my lab.glb", lab / "second.glb")
    made, options = tmp_path / "made", {"task": "imagenav", "episodes_per_scene": 1}
    half = onav.Runtime(sim="builtin", workers=0, part=(0, 2))
    tally = onav.make_episodes(lab, made, **options, runtime=HERE)
    onav.make_episodes(lab, tmp_path / "half", **options, runtime=half)
    for folder in (made, tmp_path / "half"):
        as_release_2(folder)
        assert onav.make_episodes(lab, folder, **options, runtime=HERE) == tally
    assert "WARNING" not in caplog.text


def test_a_folder_of_release_2_with_an_episode_on_the_roof_is_refused(lab, tmp_path):
    made, options = tmp_path / "made", {"task": "pointnav", "episodes_per_scene": 1}
    onav.make_episodes(lab, made, **options, runtime=HERE)
    as_release_2(made)
    (file,) = (made / "content").iterdir()
    content = read_gz(file)
    content["episodes"][0]["start_position"][1] += 3
    altered = write_gz(file, content).read_bytes()
    with pytest.raises(OnavError, match="release 2.* episode 0 is not on a floor indoors"):
        onav.make_episodes(lab, made, **options, runtime=HERE)
    assert file.read_bytes() == altered


@pytest.mark.parametrize(
    ("categories", "complaint"),
    [
        (["bed", "tiolet"], "No scene has an object labelled 'tiolet'"),
        (["bed,toilet"], "with spaces between them"),
        (["tv monitor", "TV_monitor"], "match the same labels"),
    ],
)
def test_a_category_that_matches_nothing_is_refused_first(categories, complaint, tmp_path):
    options = {"task": "objectnav", "categories": categories, "runtime": HERE}
    with pytest.raises(OnavError, match=complaint):
        onav.make_episodes(SCENES / "houses/val/00000-flat", tmp_path / "made", **options)
    assert not (tmp_path / "made").exists()


def test_a_category_that_is_never_in_view_is_refused(tmp_path):
    scenes = shutil.copytree(SCENES / "houses/val/00000-flat", tmp_path / "flat")
    with (scenes / "flat.semantic.txt").open("a") as table:
        table.write('99,123456,"piano",0\n')
    options = {"task": "objectnav", "episodes_per_scene": 1, "runtime": HERE}
    with pytest.raises(OnavError, match="No scene has 'piano' in view"):
        onav.make_episodes(scenes, tmp_path / "made", categories=["bed", "piano"], **options)
    assert not (tmp_path / "made" / "episodes.json.gz").exists()
