"""The map of obstacles and sightings, fed by a segmenter that is told what to say."""

from contextlib import closing

import numpy as np
import pytest

import onav
from onav.data.pipeline import Pipeline, assemble
from onav.data.route_search import DIRECTIONS
from onav.data.routes import _OF_A_SIGHTING
from onav.data.sightings import MEASURES
from onav.scenes.furnished.categories import GOALS
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import open_simulator
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.protocol import load_protocol
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from tests.helpers import HERE

PROTOCOL, SENSORS = load_protocol("hm3d-small"), ("depth", "semantic")
STREAMS = {
    "rgb": onav.Stream("uint8", (24, 32, 4), "mask"),
    "depth": onav.Stream("uint8", (48, 64, 1), "depth"),
}


def pipeline_for(goals, streams=STREAMS):
    return Pipeline(onav.DataSpec(PROTOCOL, streams, goals), [{"class_path": "onav.Routes"}])


def one_step(is_goal, depth, goal, gps=(0, 0), compass=0, action=-1):
    """`is_goal` [48, 64] is read at the nearest pixel of each block, as a segmenter's label is."""
    blocks = [x.reshape(24, 2, 32, 2).swapaxes(1, 2).reshape(24, 32, 4) for x in (is_goal, depth)]
    marks = np.zeros((1, 24, 32, 4), np.uint8)
    marks[..., :2] = 22, GOALS.index(goal)
    marks[0, ..., 3:] = 255 * np.take_along_axis(blocks[0], blocks[1].argmin(-1)[..., None], -1)
    streams = {"rgb": marks, "depth": (255 * depth + 0.5).astype(np.uint8)[None, ..., None]}
    return assemble(streams, [gps], [compass], 0, [action])


def first_sighting(routes):
    """The way there, the confidence and the distance."""
    own = routes[3 * DIRECTIONS + 2 :][:_OF_A_SIGHTING]
    nearness = own[DIRECTIONS + MEASURES + 3]
    return own[:DIRECTIONS], own[DIRECTIONS] / 2, 1 / nearness - 0.5 if nearness else np.inf


def follow(routes, blocked):
    """The turns to the best heading, and a step."""
    way, confidence, metres = first_sighting(routes)
    if confidence > 0.5 and metres < 0.85:
        return [Action.STOP]
    turns = np.minimum(np.arange(DIRECTIONS), DIRECTIONS - np.arange(DIRECTIONS))
    liking = (way if confidence > 0.5 else routes[:DIRECTIONS]) * (1 - 0.1 * turns)
    liking = liking + 0.3 * (np.roll(liking, 1) + np.roll(liking, -1)) - 0.001 * turns
    best = (liking + 2 * routes[DIRECTIONS : 2 * DIRECTIONS] - 4 * blocked).argmax()
    return [Action.TURN_LEFT if best < 6 else Action.TURN_RIGHT] * turns[best] + [
        Action.MOVE_FORWARD
    ]


def play(simulator, episode):
    environment, goal = Environment(simulator, episode), episode.goal.category
    pipeline, history, steps, routes = pipeline_for((goal,)), {}, [], []
    action, plan, blocked = -1, [], np.zeros(DIRECTIONS)
    while not environment.done:
        seen = environment.observe(SENSORS)
        is_goal = np.isin(seen.frames["semantic"], environment.goal_ids)
        steps.append(one_step(is_goal, seen.frames["depth"], goal, seen.gps, seen.compass, action))
        routes.append(pipeline.step(steps[-1], history)["routes"][0])
        action, *plan = plan or follow(routes[-1], blocked)
        environment.step(action)
        blocked = np.roll(blocked, (action == Action.TURN_RIGHT) - (action == Action.TURN_LEFT))
        if action == Action.MOVE_FORWARD:
            blocked[0] = 1
            blocked *= environment.collisions[-1]
    whole = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    return environment.scores().success, pipeline.whole(whole, None)["routes"], routes


def test_following_the_routes_finds_goals_and_training_sees_the_same_routes(houses):
    listed, successes = read_split(houses / "val").episodes, []
    with closing(open_simulator(HERE, PROTOCOL, SENSORS, None)) as simulator:
        for (scene_id, _), scene in find_scenes(listed, houses / "scenes").items():
            simulator.load(scene)
            for each in (each for each in listed if each.scene_id == scene_id):
                success, whole, stepped = play(
                    simulator, EpisodeFile(each.file).episode(each.position)
                )
                np.testing.assert_array_equal(whole, stepped)
                successes.append(success)
    assert np.mean(successes) > 0.8


def wall_with_a_patch(metres):
    patch = np.zeros((48, 64), bool)
    patch[20:32, 8:16] = True  # To the left.
    return patch, np.full((48, 64), (metres - 0.5) / 4.5, np.float32)


def test_a_sighting_is_remembered_out_of_view_and_taken_back_by_later_views():
    (patch, depth), pipeline, history = wall_with_a_patch(2), pipeline_for(("bed",)), {}

    def look(is_goal, compass=0.0):
        step = one_step(is_goal, depth, "bed", compass=compass, action=Action.TURN_LEFT)
        return first_sighting(pipeline.step(step, history)["routes"][0])

    way, confidence, metres = look(patch)
    assert way.argmax() == 1 and confidence > 0.6 and metres == pytest.approx(2.2, abs=0.1)
    behind = look(patch & False, np.pi)
    assert behind[0].argmax() == 7 and behind[1] == confidence
    assert [look(patch & False)[1] for _ in range(4)][-1] < confidence / 2


def test_only_the_wanted_goal_is_sighted_and_one_that_the_segmenter_lacks_never_is():
    step = one_step(*wall_with_a_patch(2), "bed")
    for goal in ("sofa", "unicorn"):
        assert first_sighting(pipeline_for((goal,)).step(step, {})["routes"][0])[1] == 0


def test_other_streams_are_refused_with_the_encoders_that_are_needed():
    with pytest.raises(onav.OnavError, match="needs a Segmenter"):
        pipeline_for(("bed",), STREAMS | {"rgb": onav.Stream("uint8", (24, 32, 3), "color")})
