"""Finding scenes and objects in each dataset's layout. Needs no simulator."""

import shutil

import pytest

import onav
from onav.sim.scene_files import find_scenes
from onav.tasks.split import read_split
from tests.helpers import HERE, read_gz, write_gz
from tests.sim import scene_formats as formats

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n"


@pytest.fixture
def root(once, tmp_path):
    return shutil.copytree(once("scene formats", formats.write_all), tmp_path / "root")


def find(root, name, scenes="data/scene_datasets", objects=None, **changes):
    content = read_gz(root / f"{name}.json.gz")
    goals = content["goals_by_category"]
    for episode in content["episodes"]:
        own = goals.get(f"{episode['scene_id'].rpartition('/')[2]}_{episode['object_category']}")
        episode.update(goals=episode["goals"] or own, **changes)
    split = read_split(write_gz(root / "changed.json.gz", content))
    (scene,) = find_scenes(split.episodes, root / scenes, objects and root / objects).values()
    return scene


@pytest.mark.parametrize(
    ("scene_id", "scenes", "changes"),
    [
        ("1023", "", {}),
        ("1023", "hssd-hab", {}),
        ("1023", "hssd-hab", {"scene_dataset_config": "default"}),
        ("data/scene_datasets/hssd-hab/scenes/1023", "", {}),
        ("hssd-hab/scenes/1023.scene_instance.json", "", {"scene_dataset_config": None}),
        ("data/hssd-hab/scenes/1023.scene_instance.json", "hssd-hab", {}),
    ],
)
def test_a_scene_instance_by_handle_or_file(scene_id, scenes, changes, root):
    scene = find(root, "hssd", f"data/scene_datasets/{scenes}", scene_id=scene_id, **changes)
    folder = root / "data" / "scene_datasets" / "hssd-hab"
    assert scene.file == folder / "scenes" / "1023.scene_instance.json"
    everything = {path for path in folder.rglob("*.*") if "bare" not in path.name}
    assert set(scene.parts) == everything and scene.dataset_config in everything


def test_procthors_handles_have_a_folder_and_an_unclear_one_is_refused(root):
    folder = root / "data" / "scene_datasets" / "hssd-hab"
    for letter in "bc":
        shutil.copytree(folder / "scenes", folder / "ProcTHOR" / letter)
    listing = {"scene_instances": {"paths": {".json": ["ProcTHOR/*"]}}}
    formats.write(folder / "hssd-hab.scene_dataset_config.json", listing)
    assert find(root, "hssd", scene_id="c/1023").file.parent == folder / "ProcTHOR" / "c"
    with pytest.raises(onav.OnavError, match=r"(?s)could be any of these.*b/1023.*c/1023"):
        find(root, "hssd")
    with pytest.raises(onav.OnavError, match=r"(?s)not under.*\n  102$"):
        find(root, "hssd", scene_id="102")


@pytest.mark.parametrize("name", ["mp3d", "hm3d-v0.1", "hm3d-v0.2"])
def test_a_scan_without_a_config_gets_its_datasets(name, root):
    scene = find(root, name, scene_dataset_config=None)
    assert scene.dataset_config.name == f"{name}.scene_dataset_config.json"
    assert set(scene.parts) == {scene.dataset_config, *scene.file.parent.iterdir()}


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mp3d", "scene_datasets/mp3d/flat/flat_semantic.ply"),
        ("hssd", "scene_datasets/hssd-hab/objects/b/model15.glb"),
        ("replicacad", "scene_datasets/replica_cad/urdf/body.glb"),
        ("habitat-web", "objects/013_apple.glb"),
    ],
)
def test_a_git_lfs_pointer_among_a_scenes_files_is_named(name, file, root):
    formats.write(root / "data" / file, LFS_POINTER)
    with pytest.raises(onav.OnavError, match=f"{file} is a Git LFS pointer"):
        find(root, name, objects="data/objects")


def test_objects_are_found_by_name_and_all_that_are_missing_are_listed(root):
    found = dict(find(root, "habitat-web", objects="data").objects)
    assert [path.name for path in found.values()] == [
        "013_apple.object_config.json",
        "072-a_toy_airplane.glb",
    ]
    with pytest.raises(onav.OnavError, match=r"--objects.*\n  013_apple\n  072-a_toy_airplane"):
        find(root, "habitat-web", objects="data/scene_datasets")


@pytest.mark.parametrize("command", [["record"], ["eval", "--policy", "random"]])
def test_episodes_are_not_played_without_their_objects(command, root, cli):
    status, _, err = cli(
        *command, "--episodes", root / "habitat-web.json.gz", "--out", root / "out",
        "--scenes", root / "data" / "scene_datasets",
    )  # fmt: skip
    assert status == 1 and "2 episode(s) have inserted objects" in err and "--objects" in err


def test_the_builtin_simulator_refuses_what_only_habitat_does(root):
    scenes = root / "data" / "scene_datasets"
    (root / "shipped.yaml").write_text("base: hm3d-small\nnavmesh: shipped")
    attempts = {
        "is a scene instance": ("hssd", {}),
        "inserts objects": ("habitat-web", {"objects": root / "data"}),
        "reads a shipped navmesh": ("mp3d", {"protocol": root / "shipped.yaml"}),
    }
    for complaint, (name, options) in attempts.items():
        with pytest.raises(onav.OnavError, match=f"{complaint}. Use --sim habitat"):
            onav.evaluate(
                "random", root / f"{name}.json.gz", scenes, root / name, **options, runtime=HERE
            )
