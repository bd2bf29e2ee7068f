"""The map of obstacles and sightings, fed by a segmenter that is told what to say."""

from contextlib import closing

import numpy as np
import pytest

import onav
from onav.contrib.furnished.homes.categories import GOALS
from onav.contrib.furnished.route_search import DIRECTIONS
from onav.contrib.furnished.routes import _TO_SIGHTING, REPEATS
from onav.data.pipeline import Pipeline, assemble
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


def pipeline_for(goals, streams=STREAMS, patience=0.5):
    routes = {"class_path": "onav.Routes", "patience": patience}
    return Pipeline(onav.DataSpec(PROTOCOL, streams, goals), [routes])


def one_step(is_goal, depth, goal, gps=(0, 0), compass=0, action=-1):
    """`is_goal` [48, 64] is read at the nearest pixel of each block, as a segmenter's label is."""
    blocks = [x.reshape(24, 2, 32, 2).swapaxes(1, 2).reshape(24, 32, 4) for x in (is_goal, depth)]
    marks = np.zeros((1, 24, 32, 4), np.uint8)
    marks[..., :2] = 22, GOALS.index(goal)
    marks[0, ..., 3:] = 255 * np.take_along_axis(blocks[0], blocks[1].argmin(-1)[..., None], -1)
    streams = {"rgb": marks, "depth": (255 * depth + 0.5).astype(np.uint8)[None, ..., None]}
    return assemble(streams, [gps], [compass], 0, [action])


def sighting_in(made):
    """The way there and the distance."""
    nearness = made["prospects"][0, 4]
    return made["routes"][0, :, _TO_SIGHTING], 1 / nearness - 0.5 if nearness else np.inf


def follow(made, blocked):
    """The turns to the best heading, and a step."""
    (way, metres), (unseen, clear) = sighting_in(made), made["routes"][0].T[:2]
    if metres < 0.85:
        return [Action.STOP]
    turns = np.minimum(np.arange(DIRECTIONS), DIRECTIONS - np.arange(DIRECTIONS))
    liking = (way if way.any() else unseen) * (1 - 0.1 * turns)
    liking = liking + 0.3 * (np.roll(liking, 1) + np.roll(liking, -1)) - 0.001 * turns
    best = (liking + 2 * clear - 4 * blocked).argmax()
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
        routes.append(pipeline.step(steps[-1], history))
        action, *plan = plan or follow(routes[-1], blocked)
        environment.step(action)
        blocked = np.roll(blocked, (action == Action.TURN_RIGHT) - (action == Action.TURN_LEFT))
        if action == Action.MOVE_FORWARD:
            blocked[0] = 1
            blocked *= environment.collisions[-1]
    whole = {name: np.concatenate([step[name] for step in steps]) for name in steps[0]}
    return environment.scores().success, pipeline.whole(whole, None), routes


def test_following_the_routes_finds_goals_and_training_sees_the_same_routes(houses):
    listed, successes = read_split(houses / "val").episodes, []
    with closing(open_simulator(HERE, PROTOCOL, SENSORS, None)) as simulator:
        for (scene_id, _), scene in find_scenes(listed, houses / "scenes").items():
            simulator.load(scene)
            for each in (each for each in listed if each.scene_id == scene_id):
                success, whole, stepped = play(
                    simulator, EpisodeFile(each.file).episode(each.position)
                )
                for name in onav.Routes.writes:
                    np.testing.assert_array_equal(whole[name], [made[name][0] for made in stepped])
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
        return sighting_in(pipeline.step(step, history))

    way, metres = look(patch)
    assert way.argmax() == 1 and metres == pytest.approx(2.2, abs=0.1)
    way, behind = look(patch & False, np.pi)
    assert way.argmax() == 7 and behind == metres
    assert [look(patch & False)[1] for _ in range(4)][-1] == np.inf


def test_a_doubtful_sighting_waits_until_the_search_has_gone_on():
    (patch, depth), pipeline, history = wall_with_a_patch(2), pipeline_for(("bed",), patience=1), {}
    step = one_step(0.3 * patch, depth, "bed", action=Action.TURN_LEFT)
    is_shown = [sighting_in(pipeline.step(step, history))[1] < np.inf for _ in range(400)]
    assert not any(is_shown[:100]) and all(is_shown[-50:])


def test_a_step_that_is_taken_again_is_counted_in_its_direction():
    (patch, depth), pipeline, history = wall_with_a_patch(4), pipeline_for(("bed",)), {}

    def arrive(forward, compass):
        step = one_step(patch & False, depth, "bed", (forward, 0), compass, Action.MOVE_FORWARD)
        return pipeline.step(step, history)["routes"][0, :, REPEATS]

    pipeline.step(one_step(patch & False, depth, "bed"), history)
    repeats = [arrive(*pose) for pose in 2 * [(0.25, 0), (0, np.pi)]]
    assert not repeats[0].any()
    assert [each.nonzero()[0].tolist() for each in repeats[1:]] == [[6], [6], [6]]
    assert repeats[3][6] == 2 * repeats[1][6]


def test_only_the_wanted_goal_is_sighted_and_one_that_the_segmenter_lacks_never_is():
    step = one_step(*wall_with_a_patch(2), "bed")
    for goal, is_sighted in (("bed", True), ("sofa", False), ("unicorn", False)):
        assert sighting_in(pipeline_for((goal,)).step(step, {}))[0].any() == is_sighted


def test_other_streams_are_refused_with_the_encoders_that_are_needed():
    with pytest.raises(onav.OnavError, match="needs a Segmenter"):
        pipeline_for(("bed",), STREAMS | {"rgb": onav.Stream("uint8", (24, 32, 3), "color")})
