import json
from types import SimpleNamespace

import numpy as np
import pytest

import onav
from onav.scenes.house import Thing
from onav.scenes.house_files import as_mesh, write_scene
from onav.scenes.shapes import box
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.environment import Environment
from onav.sim.experts.frontier import ObjectSearch
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import HERE, read_gz, write_gz


def test_demonstrations_are_in_habitat_webs_format_with_labels_for_noise(demos):
    tally = json.loads((demos / "tally.json").read_text())
    assert tally["demonstrations"] == 36 and tally["successes"] >= 33
    episodes = [e for path in demos.glob("content/*") for e in read_gz(path)["episodes"]]
    steps = [step for episode in episodes for step in episode["reference_replay"][1:]]
    assert len(steps) == tally["steps"]
    for episode in episodes:
        first = episode["reference_replay"][0]
        assert (first["action"], first["agent_state"]["position"]) == (
            "STOP",
            episode["start_position"],
        )
    relabelled = [step for step in steps if "label" in step]
    assert all("STOP" != step["action"] != step["label"] for step in relabelled)
    put_off = sum(step["label"] == "STOP" for step in relabelled)
    assert len(episodes) < put_off < 3 * len(episodes)
    assert 0.07 < (len(relabelled) - put_off) / len(steps) < 0.15  # Some are right by luck.


def test_replaying_a_recording_scores_as_it_did(demos, houses, tmp_path):
    summary = onav.evaluate("replay", demos, houses / "scenes", tmp_path, runtime=HERE)
    assert summary["success"] * 36 == pytest.approx(
        json.loads((demos / "tally.json").read_text())["successes"]
    )


def test_shortest_paths_are_shorter(demos, houses, tmp_path):
    options = {"demonstrator": "shortest-path", "noise": 0, "runtime": HERE}
    tally = onav.record(houses / "train", houses / "scenes", tmp_path, **options)
    assert tally["successes"] == 36
    assert tally["steps"] < 0.75 * onav.inspect(demos)["steps"]


def test_the_frontier_demonstrator_needs_nothing_but_its_observations(houses):
    listed = read_split(houses / "val").episodes[0]
    episode, simulator = (
        EpisodeFile(listed.file).episode(0),
        BuiltinSimulator(load_protocol("hm3d-small")),
    )
    simulator.load(*find_scenes([listed], houses / "scenes").values())
    real = Environment(simulator, episode)
    blindfolded = SimpleNamespace(
        simulator=SimpleNamespace(protocol=simulator.protocol, is_flat=simulator.is_flat),
        episode=None,
        goal_ids=real.goal_ids,
        discrete_actions=real.discrete_actions,
    )
    agent = ObjectSearch(blindfolded, np.random.default_rng(0))
    while not real.done:
        real.step(agent.act(real.observe(agent.frames_needed(agent.protocol))))
    assert real.scores().success


def test_the_frontier_demonstrators_map_has_no_edge(tmp_path):
    """The bed is 46 m from the start, beyond walls that must be passed on alternate sides."""
    grey = (0.5, 0.5, 0.5)
    height = (0, 2.6)
    walls = [box((-0.1, 0), height, (0, 48), grey), box((3, 3.1), height, (0, 48), grey)]
    walls += [box((0, 3), height, ends, grey) for ends in ((-0.1, 0), (48, 48.1))]
    walls += [box((0, 2), height, (35, 35.1), grey), box((1, 3), height, (41, 41.1), grey)]
    things = [
        Thing("floor", 0, [box((0, 3), (-0.1, 0), (0, 48), grey)]),
        Thing("wall", 0, walls),
        Thing("bed", 0, [box((0, 3), (0, 0.6), (47, 48), grey)]),
    ]
    write_scene(tmp_path / "scenes" / "long.basis.glb", things, as_mesh(things))
    places = [(x / 10, 0.1, z / 10) for x in range(2, 29) for z in range(460, 469)]
    views = [{"agent_state": {"position": place}} for place in places]
    episode = {
        "episode_id": "0",
        "scene_id": "long.basis.glb",
        "object_category": "bed",
        "goals": [{"object_id": 3, "position": (1.5, 0.3, 47.5), "view_points": views}],
        "start_position": (1.5, 0.1, 1),
        "start_rotation": (0, 1, 0, 0),
    }
    content = {"episodes": [episode], "category_to_task_category_id": {"bed": 0}}
    episodes = write_gz(tmp_path / "long.json.gz", content)
    tally = onav.record(episodes, tmp_path / "scenes", tmp_path / "demos", noise=0, runtime=HERE)
    assert tally["successes"] == 1 and tally["steps"] < 260
