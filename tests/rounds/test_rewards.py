"""What the default reward prefers."""

import pytest

from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.environment import Environment
from onav.sim.rewards import Judge
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.rounds import Reinforce
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import task_of

DITHERING = [Action.TURN_LEFT, Action.TURN_RIGHT] * 25


def test_dithering_costs_a_success_and_giving_up_early_gains_nothing(houses, demos):
    split = read_split(demos)
    simulator = BuiltinSimulator(split.protocol)
    simulator.load(*find_scenes(split.episodes[:1], houses / "scenes").values())
    file = EpisodeFile(split.episodes[0].file, task_of(split.protocol))
    episode = file.episode(0, "reference_replay")
    judge = Judge(Reinforce().reward, split.protocol)

    def reward_of(actions):
        played = Environment(simulator, episode)
        for action in actions:
            played.step(action)
        return judge.reward_of(played)

    to_the_goal = list(episode.demonstration.actions)
    cost = reward_of(to_the_goal) - reward_of(DITHERING + to_the_goal)
    assert cost == pytest.approx(len(DITHERING) / split.protocol.max_steps)
    assert reward_of([Action.STOP]) == reward_of([*DITHERING, Action.STOP]) == 0
