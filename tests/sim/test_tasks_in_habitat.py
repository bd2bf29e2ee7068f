"""The tasks under their benchmarks' own protocols, on habitat-sim and beside habitat-lab's Env."""

import json
import math
import os
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from onav.sim.environment import Environment
from onav.sim.experts.paths import ShortestPath
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import sensors_of, task_of
from tests.goals.conftest import MINILM
from tests.helpers import (
    HERE,
    REAL,
    SCENES,
    json_lines,
    needs_real_episodes,
    read_gz,
    run_with_habitat_lab,
    write_gz,
)

pytestmark = [pytest.mark.habitat, pytest.mark.xdist_group("tasks in Habitat")]
ONE, FRAMES = onav.Runtime(workers=0), ("rgb", "depth")
BENCHMARKS = {
    "pointnav": "pointnav/pointnav_gibson",
    "imagenav": "imagenav/imagenav_gibson",
    "instance-imagenav": "instance_imagenav/instance_imagenav_hm3d_v2",
}
REAL_SCENE = "17DRP5sb8fy"


def played_in_onav(protocol, split, scenes):
    """The first episode is walked to its goal. The others go into walls, and stop anywhere."""
    suite, file = sensors_of(protocol, {}), EpisodeFile(split, task_of(protocol))
    wandering = [*[1] * 14, 2, *[1] * 6, 3, *file.task.actions[1:][::-1], 0]
    with closing(open_simulator(ONE, protocol, FRAMES, gpu_of(0))) as simulator:
        if simulator.card().no_sliding_workaround:
            pytest.skip("this habitat-sim stops at walls differently from 0.3.3")
        simulator.load(*find_scenes(read_split(split).episodes, scenes).values())
        for number in range(len(file)):
            played, steps = Environment(simulator, file.episode(number)), []
            expert = ShortestPath(played, np.random.default_rng(0))
            while True:
                seen = played.observe(FRAMES, suite)
                pose = {"gps": seen.gps, "compass": seen.compass}
                steps.append(seen.frames | played.scores()._asdict() | pose)
                if played.done:
                    break
                played.step(int(wandering[len(played.actions)] if number else expert.act(seen)))
            yield played, steps


def assert_equal_to_habitat_lab(name, split, scenes, out):
    protocol = load_protocol(name)
    ours = list(played_in_onav(protocol, split, scenes))
    actions, gpu = json.dumps([each.actions for each, _ in ours]), -1 if gpu_of(0) is None else 0
    arguments = (BENCHMARKS[name], split, scenes, gpu, actions, out / "lab.npz")
    run_with_habitat_lab("habitat_lab_tasks.py", *arguments)
    lab = dict(np.load(out / "lab.npz"))
    compared = {key.partition("/")[2] for key in lab} - {"distance_to_goal_reward", "num_steps"}
    assert compared >= {*sensors_of(protocol, {}).streams, "success", "spl", "distance_to_goal"}
    for number, (_, steps) in enumerate(ours):
        for key in compared:
            mine, theirs = np.squeeze([s[key] for s in steps]), lab[f"{number}/{key}"].squeeze()
            assert mine.shape == theirs.shape, key
            if mine.ndim > 2:  # Poses differ in their last bit, which can move an edge.
                same = np.isclose(mine, theirs, atol=1e-4).reshape(len(steps), -1)
                assert same.mean(1).min() > 0.999, (number, key)
            elif key == "compass":
                np.testing.assert_allclose(np.exp(1j * mine), np.exp(1j * theirs), atol=1e-4)
            else:
                np.testing.assert_allclose(mine, theirs, atol=1e-4, err_msg=key)
    assert ours[0][0].scores().success and any(any(each.collisions) for each, _ in ours)


def only_content(folder, **changes):
    (path,) = folder.glob("content/*.json.gz")
    content = read_gz(path)
    for episode in content["episodes"]:
        episode.pop("scene_dataset_config", None)
        episode.update(changes)
    return content


@pytest.mark.parametrize("name", ["pointnav", "imagenav"])
def test_points_and_their_images_are_habitat_labs(name, tmp_path):
    scenes = shutil.copytree(SCENES / "houses/val/00001-split", tmp_path / "scenes")
    options = {"task": name, "protocol": name, "episodes_per_scene": 3, "max_distance": 6}
    onav.make_episodes(scenes, tmp_path / "made", **options, runtime=ONE)
    split = write_gz(tmp_path / "split.json.gz", only_content(tmp_path / "made", info={}))
    assert_equal_to_habitat_lab(name, split, scenes, tmp_path)


def test_instance_images_are_habitat_labs(tmp_path):
    houses = tmp_path / "houses"
    onav.make_houses(houses, train=0, val=1, episodes_per_house=3, task="instance-imagenav")
    content = only_content(houses / "val")
    for goal in content["goals"].values():
        for camera in goal["image_goals"]:  # As in the real files, and rolled, as few there are.
            rotation = np.add(camera["rotation"], [0.05, 0, 0.05, 0])
            camera["rotation"] = (rotation / np.linalg.norm(rotation)).tolist()
            camera["image_dimensions"] = [512, 512]
    split = write_gz(tmp_path / "split.json.gz", content)
    assert_equal_to_habitat_lab("instance-imagenav", split, houses / "scenes", tmp_path)


def test_both_simulators_take_the_same_goal_images(tmp_path):
    houses, images = tmp_path / "houses", []
    onav.make_houses(houses, train=0, val=1, episodes_per_house=3, task="instance-imagenav")
    onav.record(houses / "val", houses / "scenes", tmp_path / "demos", noise=0, runtime=ONE)
    for runtime in (ONE, HERE):
        onav.pack(tmp_path / "demos", houses / "scenes", tmp_path / runtime.sim, runtime=runtime)
        dataset = Dataset(tmp_path / runtime.sim)
        images.append([dataset.read(entry)["instance_imagegoal"][0] for entry in dataset.entries])
    assert len(images[0]) == 3 and (abs(np.subtract(*images, dtype=int)) <= 2).mean() > 0.98


def test_objectnav_episodes_for_an_annotated_scan_can_be_solved_by_searching(tmp_path):
    onav.make_houses(tmp_path / "houses", train=0, val=1, episodes_per_house=1)
    scenes, made = tmp_path / "houses" / "scenes", tmp_path / "made"
    options = {"task": "objectnav", "categories": ["bed", "toilet"], "episodes_per_scene": 4}
    onav.make_episodes(scenes, made, **options, runtime=ONE)
    summary = onav.evaluate("frontier", made, scenes, tmp_path / "out", runtime=ONE)
    assert (summary["success"], [*summary["by_goal"]]) == (1, ["bed", "toilet"])
    assert summary["off_navmesh"] is None


@pytest.fixture
def real_floor(tmp_path):
    """MP3D's own navmesh, under a stand-in for its mesh."""
    if "ONAV_MP3D_NAVMESH" not in os.environ:
        pytest.skip(f"name MP3D's {REAL_SCENE}.navmesh in ONAV_MP3D_NAVMESH")
    folder = tmp_path / "scenes" / "mp3d" / REAL_SCENE
    folder.mkdir(parents=True)
    shutil.copy(Path(os.environ["ONAV_MP3D_NAVMESH"]), folder / f"{REAL_SCENE}.navmesh")
    shutil.copy(SCENES / "houses/val/00000-flat/flat.basis.glb", folder / f"{REAL_SCENE}.glb")
    return tmp_path / "scenes"


def test_pointnav_keeps_a_real_scans_navmesh_as_habitat_lab_does(real_floor, tmp_path):
    options = {"task": "pointnav", "protocol": "pointnav", "episodes_per_scene": 5}
    onav.make_episodes(real_floor, tmp_path / "made", **options, runtime=ONE)
    split = write_gz(tmp_path / "split.json.gz", only_content(tmp_path / "made"))
    assert_equal_to_habitat_lab("pointnav", split, real_floor, tmp_path)


@needs_real_episodes
def test_r2rs_actions_lead_to_its_locations_on_the_real_navmesh(real_floor, tmp_path):
    content, truth = (read_gz(REAL / f"r2r_v1-3/val_seen/val_seen{s}.json.gz") for s in ("", "_gt"))
    content["episodes"] = [each for each in content["episodes"] if REAL_SCENE in each["scene_id"]]
    split, protocol = write_gz(tmp_path / "six.json.gz", content), load_protocol("r2r")
    write_gz(tmp_path / "six_gt.json.gz", truth)
    file, gaps = EpisodeFile(split, task_of(protocol)), []
    with closing(open_simulator(ONE, protocol, (), gpu_of(0))) as simulator:
        simulator.load(*find_scenes(read_split(split).episodes, real_floor).values())
        for episode in (file.episode(number, "reference_replay") for number in range(len(file))):
            played, visited = Environment(simulator, episode), [episode.start.position]
            for action in episode.demonstration.actions.tolist():
                played.step(action)
                visited += [played.poses[-1].position] * (action == Action.MOVE_FORWARD)
            recorded = truth[episode.episode_id]["locations"]
            gaps += [math.dist(*pair) for pair in zip(visited, recorded, strict=True)]
    print(f"The largest of {len(gaps)} gaps is {max(gaps):.1e} m.")
    assert max(gaps) < 1e-3
    for agent, least_ndtw in (("replay", 0.9999), ("reference-path", 0.9)):
        summary = onav.evaluate(agent, split, real_floor, tmp_path / agent, runtime=ONE)
        assert (summary["episodes"], summary["success"]) == (6, 1)
        results = json_lines(tmp_path / agent / "episodes.jsonl")
        assert min(result["task_scores"]["ndtw"] for result in results) > least_ndtw


@needs_real_episodes
def test_a_policy_is_scored_under_its_datas_protocol_on_r2r_and_on_rxr(real_floor, tmp_path):
    content, truth = (read_gz(REAL / f"r2r_v1-3/val_seen/val_seen{s}.json.gz") for s in ("", "_gt"))
    episode = next(each for each in content["episodes"] if REAL_SCENE in each["scene_id"])
    r2r = write_gz(tmp_path / "val.json.gz", {"episodes": [episode]})
    episode["instruction"]["language"] = "en-IN"
    rxr = write_gz(tmp_path / "val_guide.json.gz", {"episodes": [episode]})
    write_gz(tmp_path / "val_gt.json.gz", truth)

    shards = tmp_path / "shards"
    text = {"encoders.goal_text": {"class_path": "onav.encoders.Text", "name": MINILM}}
    onav.pack(r2r, real_floor, shards, overrides=text, protocol="r2r-streamvln", runtime=ONE)
    stops_at_once = {"stop_weight": 1000, "optimizer.learning_rate": 0.01}
    run = onav.train("tiny-gru", shards, tmp_path / "run", overrides=stops_at_once, steps=10)
    for path, name in ((r2r, "r2r-streamvln"), (rxr, "rxr-streamvln")):
        summary = onav.evaluate(run, path, real_floor, tmp_path / name, lanes=1, runtime=ONE)
        assert summary["benchmark_protocol"] == name and "unlike_benchmark" not in summary
        assert name in onav.report(tmp_path / name, columns=["protocol", "success"])
