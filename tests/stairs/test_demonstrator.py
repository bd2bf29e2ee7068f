"""The default demonstrator searches houses of several floors."""

from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest

import onav
from benchmarks.stairs import keep_those_that_change_floor
from onav.scenes import stairs
from onav.sim.environment import Environment
from onav.sim.experts.frontier import ObjectSearch
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import habitat_python, read_gz
from tests.rounds.test_labelling import play
from tests.stairs.walking import WalkingSimulator

IN_HABITAT = onav.Runtime(sim="habitat", habitat_python=habitat_python(), workers=0)


def house_with_stairs(folder, houses=1, **options):
    """Return the episodes that change floor, and the scenes."""
    onav.make_houses(folder, train=houses, val=0, floors=2, max_rooms=4, **options)
    keep_those_that_change_floor(folder / "train", folder / "changing")
    return folder / "changing", folder / "scenes"


@pytest.mark.parametrize("kind", get_args(stairs.Kind))
def test_it_finds_goals_up_and_down_stairs_from_its_observations_alone(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(stairs, "get_args", lambda _: (kind,))
    episodes, scenes = house_with_stairs(tmp_path, episodes_per_house=24)
    listed = read_split(episodes).episodes
    simulator = WalkingSimulator(load_protocol("hm3d-small"))
    simulator.load(*find_scenes(listed, scenes).values())
    file = EpisodeFile(listed[0].file)
    by_floor = {each.start.position[1]: each for each in map(file.episode, range(len(listed)))}
    assert sorted(by_floor) == pytest.approx([0.1, 2.9])
    for episode in by_floor.values():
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


@pytest.mark.habitat
@pytest.mark.parametrize("task", ["objectnav", "pointnav", "imagenav"])
def test_it_changes_floor_in_habitat(task, tmp_path):
    episodes, scenes = house_with_stairs(tmp_path, houses=2, task=task, episodes_per_house=8)
    tally = onav.record(episodes, scenes, tmp_path / "demos", limit=4, noise=0, runtime=IN_HABITAT)
    assert tally["successes"] == tally["demonstrations"] == 4
    assert tally["off_navmesh"] is None


@pytest.mark.habitat
def test_its_labels_lead_on_after_a_learner_has_blundered_about_on_the_stairs(tmp_path):
    chance = np.random.default_rng(0)
    blunders = {}
    is_there = {}

    def choose(environment):
        is_near = environment.distance() < environment.goal.success_distance
        is_there.setdefault(environment, []).append(is_near)
        is_on_stairs = 0.8 < environment.poses[-1].position[1] < 2.2
        if is_on_stairs or environment in blunders:
            blunders[environment] = blunders.get(environment, 0) + 1
        if 0 < blunders.get(environment, 0) <= 30:
            return int(chance.choice([*list(Action)[1:], Action.MOVE_FORWARD]))
        return None

    episodes, scenes = house_with_stairs(tmp_path, houses=4, episodes_per_house=6)
    runs = play(episodes, scenes, choose, runtime=IN_HABITAT, limit=6)
    assert len(runs) == len(blunders) == 6
    for played, labels, success in runs:
        assert success
        assert all(is_there[played][t] for t, label in enumerate(labels) if label == Action.STOP)


@pytest.mark.habitat
def test_every_floor_of_a_tall_house_is_reached_at_about_the_stated_distance(tmp_path):
    onav.make_houses(tmp_path, train=2, val=0, floors=3, task="pointnav", episodes_per_house=8)
    where = (tmp_path / "train", tmp_path / "scenes", tmp_path / "demos")
    tally = onav.record(*where, demonstrator="shortest-path", noise=0, runtime=IN_HABITAT)
    assert tally["successes"] == 16
    climbs = set()
    for file in tmp_path.glob("demos/content/*"):
        for episode in read_gz(file)["episodes"]:
            path = np.array([s["agent_state"]["position"] for s in episode["reference_replay"]])
            walked = np.linalg.norm(np.diff(path, axis=0), axis=1).sum()
            assert walked == pytest.approx(episode["info"]["geodesic_distance"], rel=0.15, abs=0.5)
            climbs.add(round(abs(path[-1, 1] - path[0, 1]) / 2.8))
    assert climbs == {0, 1, 2}
