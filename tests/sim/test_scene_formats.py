"""Each dataset's way of storing a scene, on real habitat-sim and beside habitat-lab's own Env."""

import json
import math
import shutil
import subprocess
from contextlib import closing

import msgspec
import numpy as np
import pytest

import onav
from onav.evaluation.wrong_stops import SceneObjects
from onav.formats.dataset import Dataset
from onav.scenes.sampling import Sampler
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import SceneFiles, find_scenes
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import (
    FLAT_DEMOS,
    SCENES,
    habitat_python,
    json_lines,
    read_gz,
    run_with_habitat_lab,
    write_gz,
)
from tests.sim import scene_formats as formats

pytestmark = [pytest.mark.habitat, pytest.mark.xdist_group("scene formats")]
SMALL, ONE = load_protocol("hm3d-small"), onav.Runtime(workers=0)
SENSORS = ("rgb", "depth", "semantic")
OWN_NAME = formats.OWN_NAME
MP3D_CONFIG = formats.Z_UP | {
    "semantic_up": [0, 1, 0],
    "semantic_front": [0, 0, -1],
    "semantic_asset": f"{OWN_NAME}_semantic.ply",
    "semantic_descriptor_filename": f"{OWN_NAME}.house",
}
"""What habitat-lab's users must download for MP3D, and onav's need not."""


@pytest.fixture(scope="module")
def root(once):
    return once("scene formats", formats.write_all)


def opened(sensors, **changes):
    protocol = msgspec.structs.replace(SMALL, **changes)
    return closing(open_simulator(onav.Runtime(), protocol, sensors, gpu_of(0)))


@pytest.fixture(scope="module")
def simulator():
    with opened(SENSORS) as simulator:
        yield simulator


def load(simulator, split, scenes, objects=None):
    (scene,) = find_scenes(read_split(split).episodes, scenes, objects).values()
    simulator.load(scene)
    file = EpisodeFile(split)
    return [file.episode(position, "reference_replay") for position in range(len(file))]


def load_format(simulator, root, name):
    data = root / "data"
    return load(simulator, root / f"{name}.json.gz", data / "scene_datasets", data / "objects")


def in_habitat_lab(root, name, out):
    benchmark, scenes, config = "objectnav_hm3d", "data/scene_datasets", ""
    content = read_gz(root / f"{name}.json.gz")
    if name in ("mp3d", "habitat-web"):
        stages = {"paths": {".glb": []}, "default_attributes": MP3D_CONFIG}
        benchmark = "objectnav_mp3d"
        config = formats.write(out / "mp3d.scene_dataset_config.json", {"stages": stages})
    if name == "hssd":  # Habitat would take 1023-bare, the first scene that contains the handle.
        benchmark, scenes = "objectnav_hssd-hab", "data/scene_datasets/hssd-hab/scenes"
        content = json.loads(json.dumps(content).replace('"1023', '"1023.scene_instance.json'))
    split, gpu = write_gz(out / "split.json.gz", content), -1 if gpu_of(0) is None else 0
    arguments = (benchmark, split, scenes, gpu, out / "lab.npz", config)
    run_with_habitat_lab("habitat_lab_replay.py", *arguments, cwd=root)
    return dict(np.load(out / "lab.npz"))


@pytest.mark.parametrize("name", ["mp3d", "hm3d-v0.1", "hm3d-v0.2", "hssd", "habitat-web"])
def test_habitat_labs_env_gives_the_same_frames_distances_and_metrics(
    name, simulator, root, tmp_path
):
    if simulator.card().no_sliding_workaround:
        pytest.skip("this habitat-sim stops at walls differently from 0.3.3")
    lab = in_habitat_lab(root, name, tmp_path)
    for number, episode in enumerate(load_format(simulator, root, name)):
        simulator.insert(episode.inserted_objects)
        played = Environment(simulator, episode)
        on_foot = played.goal.on_foot(episode.start.position)
        assert on_foot == pytest.approx(lab[f"{number}/on_foot"], abs=1e-5)
        for step, action in enumerate([None, *episode.demonstration.actions.tolist()]):
            if action is not None:
                played.step(action)
            seen = played.observe(SENSORS)
            ours = seen.frames | played.scores()._asdict() | {"gps": seen.gps}
            for key, value in ours.items():
                theirs = lab[f"{number}/{key}"][step].squeeze()
                if key in SENSORS:  # Poses differ in their last bit, which can move an edge.
                    assert np.isclose(value, theirs, atol=1e-4).mean() > 0.999, (number, step, key)
                else:
                    np.testing.assert_allclose(value, theirs, atol=1e-5, err_msg=key)
        assert (
            np.isin(played.goal_ids, lab[f"{number}/semantic"]).any() or not played.scores().success
        )


@pytest.fixture(scope="module")
def truth(simulator):
    """The original flat along its demonstrations: (episode's number, pose, goal's ids, all ids)."""
    views = []
    for number, episode in enumerate(load(simulator, FLAT_DEMOS, SCENES)):
        played = Environment(simulator, episode)
        for action in episode.demonstration.actions.tolist()[:40]:
            ids = played.observe(["semantic"]).frames["semantic"]
            views.append((number, played.poses[-1], played.goal_ids, ids))
            played.step(action)
    assert sum(np.isin(ids, goal).any() for _, _, goal, ids in views) > 20
    return views


@pytest.mark.parametrize("sensors", [["semantic"], ["depth", "semantic"]])
def test_instance_ids_are_right_without_colour_and_without_a_config(sensors, truth, root, tmp_path):
    with opened(sensors) as simulator:
        for name in ("mp3d", "hm3d-v0.1", "hm3d-v0.2"):
            for config in ("as released", None, "data/scene_datasets/never/downloaded.json"):
                content = read_gz(root / f"{name}.json.gz")
                for episode in content["episodes"] if config != "as released" else ():
                    episode["scene_dataset_config"] = config
                load(
                    simulator,
                    write_gz(tmp_path / "e.json.gz", content),
                    root / "data/scene_datasets",
                )
                assert simulator.has_semantics
                same = [
                    simulator.observe(pose, sensors)["semantic"] == ids for _, pose, _, ids in truth
                ]
                assert np.mean(same) > 0.999, (name, config)


@pytest.mark.parametrize("names", ["handles", "none"])
def test_a_goal_is_its_own_piece_of_furniture(names, simulator, truth, root, tmp_path):
    content = read_gz(root / "hssd.json.gz")
    for goal in (goal for objects in content["goals_by_category"].values() for goal in objects):
        goal.update({} if names == "handles" else {"object_name": None})
    split = write_gz(tmp_path / "e.json.gz", content)
    episodes = load(simulator, split, root / "data" / "scene_datasets")
    for number, pose, goal_ids, ids in truth:
        seen = simulator.observe(pose, ["semantic"])["semantic"]
        ours = np.isin(seen, simulator.instance_ids(episodes[number].goal))
        assert np.mean(ours == np.isin(ids, goal_ids)) > 0.998


def distance_walked_into(simulator, episode, place):
    pose = episode.start
    dx, _, dz = np.subtract(place, pose.position)
    pose = pose.facing(math.atan2(-dx, -dz))
    for _ in range(round(math.hypot(dx, dz) / 0.25)):
        pose, _ = simulator.move(pose, 1)
    return math.dist(pose.position[::2], place[::2])


def test_furniture_is_in_the_way_if_it_is_static_or_the_protocol_holds_it_still(simulator, root):
    def gap_to_the_bed(simulator, name):
        episode = load_format(simulator, root, name)[0]
        return distance_walked_into(simulator, episode, episode.goal.positions[0])

    assert gap_to_the_bed(simulator, "hssd") > 0.8 > 0.2 > gap_to_the_bed(simulator, "replicacad")
    assert len(simulator.furniture) == len(formats.FURNITURE)
    probe = [habitat_python(), "-c", "import habitat_sim as h; assert h.built_with_bullet"]
    with opened(["semantic"], furniture=load_protocol("replicacad").furniture) as holding:
        if subprocess.run(probe, capture_output=True).returncode:
            with pytest.raises(onav.OnavError, match="articulated furniture.*withbullet"):
                load_format(holding, root, "replicacad")
            return
        assert gap_to_the_bed(holding, "replicacad") > 3  # It stops at the cupboard.
        start, cupboard = load_format(holding, root, "replicacad")[0].start, holding.furniture[-1]
        assert cupboard.instance_id in holding.observe(start, ["semantic"])["semantic"]
        assert (
            distance_walked_into(
                holding, load_format(holding, root, "replicacad")[1], cupboard.position
            )
            > 0.3
        )


def test_a_shipped_navmesh_is_used_as_it_is(simulator, root):
    def gap_to_the_bed(simulator):
        episode = load_format(simulator, root, "mp3d")[0]
        return distance_walked_into(simulator, episode, episode.goal.positions[0])

    with opened(["depth"], navmesh="shipped") as shipped:
        # That one is for a body of 0.1 m, and the protocol's is eroded as 0.2 m.
        assert gap_to_the_bed(simulator) - gap_to_the_bed(shipped) == pytest.approx(0.1, abs=0.03)
        assert load_format(shipped, root, "hm3d-v0.2")
        with pytest.raises(onav.OnavError, match="1023.scene_instance.json comes with no navmesh"):
            load_format(shipped, root, "hssd")


def test_a_table_without_its_semantic_mesh_is_no_annotation(simulator, root, tmp_path):
    for ending in ("glb", "house"):
        source = root / "data" / "scene_datasets" / "mp3d" / "flat" / f"flat.{ending}"
        formats.write(tmp_path / source.name, source.read_bytes())
    simulator.load(SceneFiles(tmp_path / "flat.glb", None))
    assert not simulator.has_semantics


def test_inserted_objects_are_packed_scored_and_searched_for(root, tmp_path):
    data, split = root / "data", root / "habitat-web.json.gz"
    places = {"scenes": data / "scene_datasets", "objects": data / "objects", "runtime": ONE}
    overrides = {"auxiliary.categories": 1, "packing.replay": "action"}
    account = onav.pack(split, out=tmp_path / "shards", overrides=overrides, **places)
    dataset = Dataset(tmp_path / "shards")
    assert (account["packed"], account["left_out"]) == (7, {})
    assert [(e.success, e.drift > 0.5) for e in dataset.entries[-2:]] == [
        (True, False),
        (False, True),
    ]
    fruit, toy = map(dataset.manifest.categories.index, ("fruit", "plaything"))
    seen = [
        dataset.read(e)["target_categories"][:, [fruit, toy]].max(0) > 0.01 for e in dataset.entries
    ]
    assert [tuple(each) for each in seen[-3:-1]] == [(False, False), (True, False)] and seen[-1][1]

    content = read_gz(split)
    content["episodes"] = [content["episodes"][i] for i in (6, 0, 5)]
    mixed = write_gz(tmp_path / "mixed.json.gz", content)
    onav.evaluate("replay", mixed, out=tmp_path / "replay", **places)
    results = json_lines(tmp_path / "replay" / "episodes.jsonl")
    assert [(r["success"], r["collisions"] > 0) for r in results] == [
        (0, True),
        (1, False),
        (1, False),
    ]
    assert results[2]["saw_goal"] and 0.1 < results[2]["distance_to_goal"] < 1
    tally = onav.record(
        mixed, out=tmp_path / "demos", demonstrator="shortest-path", noise=0, **places
    )
    assert tally["successes"] == 3


@pytest.mark.parametrize("name", ["mp3d", "hm3d-v0.1", "hm3d-v0.2"])
def test_annotated_objects_are_found_with_their_labels(name, simulator, root):
    goals = [episode.goal for episode in load_format(simulator, root, name)]
    wanted = {item.id: (goal.category, item.position) for goal in goals for item in goal.objects}
    boxes = Sampler(simulator, np.random.default_rng(0), (1, 2)).boxes(wanted)
    assert len(boxes) > 1
    for number, box in boxes.items():
        assert simulator.labels()[number] == wanted[number][0]
        np.testing.assert_allclose(box.mean(axis=0), wanted[number][1], atol=0.25)


def test_frames_are_the_same_before_and_after_the_lighting_tables_are_built(root):
    def frames(simulator, name):
        episode = load_format(simulator, root, name)[0]
        return simulator.observe(episode.start, SENSORS)

    scans = ("mp3d", "hm3d-v0.1", "hm3d-v0.2")
    with opened(SENSORS) as simulator:
        before = [frames(simulator, name) for name in scans]
        frames(simulator, "hssd")
        np.testing.assert_equal([frames(simulator, name) for name in scans], before)
    assert all(each["rgb"].std() > 5 for each in before)


@pytest.mark.parametrize("name", ["mp3d", "hm3d-v0.2", "hssd", "hssd with a lexicon"])
def test_a_stop_names_the_object_ahead(name, simulator, root, tmp_path):
    scenes = root / "data" / "scene_datasets"
    if name == "hssd with a lexicon":
        scenes = shutil.copytree(scenes / "hssd-hab", tmp_path / "hssd-hab").parent
        labels = sorted(set(formats.FURNITURE.values()))
        classes = [{"id": number, "name": label} for number, label in enumerate(labels, start=2)]
        formats.write(scenes / "hssd-hab" / "lexicon.json", {"classes": classes})
        config = scenes / "hssd-hab" / "hssd-hab.scene_dataset_config.json"
        described = {"semantic_scene_descriptor_instances": {"lexicon": "lexicon.json"}}
        formats.write(config, json.loads(config.read_text()) | described)
        instance = scenes / "hssd-hab" / "scenes" / "1023.scene_instance.json"
        named = {"semantic_scene_instance": "lexicon"}
        formats.write(instance, json.loads(instance.read_text()) | named)
    episode = load(simulator, root / f"{name.split()[0]}.json.gz", scenes)[0]
    played = Environment(simulator, episode)
    for action in episode.demonstration.actions:
        played.step(int(action))
    found = SceneObjects(simulator).faced_by(played)
    assert (found.kind, found.label) == ("goal", "model15" if name == "hssd" else "bed")
