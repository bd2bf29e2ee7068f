"""A scripted demonstrator says STOP only where that succeeds."""

from dataclasses import replace

import numpy as np
import pytest

import onav
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.experts.frontier import Frontier, ObjectSearch
from onav.sim.experts.noise import Noisy
from onav.sim.experts.script import ScriptActor
from onav.sim.rollout import rollout
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import FLAT_EPISODES, HERE, SCENES, read_gz, write_gz


def play_with_few_view_points(script, houses):
    """Return whether each STOP that was advised would succeed, and each episode's success."""
    listed = read_split(houses / "val", 4).episodes
    simulator = BuiltinSimulator(load_protocol("hm3d-small"))
    simulator.load(*find_scenes(listed, houses / "scenes").values())
    episodes = []
    for episode in map(EpisodeFile(listed[0].file).episode, range(len(listed))):
        points = episode.goal.view_points
        kept = points[points[:, 0] > np.median(points[:, 0])]
        episodes.append(replace(episode, goal=replace(episode.goal, view_points=kept)))
    stops = []

    class Watched(script):
        def act(self, observation):
            action = super().act(observation)
            if action == Action.STOP:
                stops.append(self.environment.distance() < simulator.protocol.success_distance)
            return action

    frames = script.frames_needed(simulator.protocol)
    actor = Noisy(ScriptActor(Watched), 0.15)
    played = rollout(simulator, [actor], episodes, frames, 0, lambda *_: None)
    successes = [environment.scores().success for _, environment in played]
    return stops, successes


def test_where_the_goal_is_near_but_no_view_point_is_the_demonstrator_walks_on(houses):
    stops, _ = play_with_few_view_points(ObjectSearch, houses)
    assert not all(stops)
    stops, successes = play_with_few_view_points(Frontier, houses)
    assert all(stops)
    assert all(successes)


@pytest.mark.parametrize("is_labelling", [False, True])
def test_no_stop_is_advised_where_no_way_leads_to_the_goal(is_labelling, run, tmp_path):
    content = read_gz(FLAT_EPISODES)
    sealed = write_gz(tmp_path / "e.json.gz", content | {"episodes": content["episodes"][8:9]})
    options = {"demonstrator": "shortest-path", "policy": run if is_labelling else None}
    tally = onav.record(sealed, SCENES, tmp_path / "out", runtime=HERE, **options)
    assert tally["demonstrations"] == 1
    assert tally["steps"] == 0
