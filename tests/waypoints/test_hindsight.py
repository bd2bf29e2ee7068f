"""A robot's recordings with neither goals nor actions, and goals in hindsight."""

import json
import math
from pathlib import Path

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from onav.spec.recipe import load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import HERE, losses
from tests.waypoints.test_heads import observations, without_torch

STEPS = 60
POINT = "pointgoal_with_gps_compass"


def drive(seed=0):
    """It drives 0.2 m a step on a winding way. Each frame's brightness is its step."""
    yaw = 1 + np.cumsum(np.random.default_rng(seed).normal(0, 0.15, STEPS))
    x, y = (np.cumsum(0.2 * f(yaw)) for f in (np.cos, np.sin))
    rgb = np.broadcast_to(
        4 * np.arange(STEPS, dtype=np.uint8)[:, None, None, None], (STEPS, 48, 64, 3)
    )
    return {"poses": np.column_stack([x + 5, y - 3, yaw]), "rgb": rgb}


@pytest.fixture(scope="module")
def drives(once):
    def write(out):
        recipe = out.with_suffix(".yaml")
        recipe.write_text("base: tiny-waypoints\nframes: {rgb: {width: 32, height: 24}}")
        with onav.DemonstrationWriter(out, like=recipe) as writer:
            for seed in range(6):
                writer.add(**drive(seed), scene=f"building {seed % 2}")

    return once("drives", write)


def examples_of(data, **hindsight):
    recipe = load_recipe("tiny-waypoints", {"hindsight": hindsight})
    setup = Setup(Request(recipe, (data,), Path("unused")))
    randoms = map(np.random.default_rng, range(40))
    return [setup._examples.make(setup.training[0], random) for random in randoms]


def test_a_recording_without_actions_stores_none_and_can_be_encoded(drives, tmp_path):
    assert onav.inspect(drives)["action_shares"] is None
    encoders = {"encoders.rgb": {"class_path": "onav.encoders.SmallFrames"}, "frames.rgb": None}
    onav.encode(
        drives, tmp_path / "small", config="tiny-waypoints", overrides=encoders, runtime=HERE
    )
    for folder in (drives, tmp_path / "small"):
        assert not any(entry.has_actions for entry in Dataset(folder).entries)
        assert b"labels.npy" not in next((folder / "shards").iterdir()).read_bytes()
        onav.verify(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"policy.action_head": "linear"}, "Train a head of waypoints"),
        ({"policy.inputs": ["rgb", "goal", "previous_action"]}, "Take previous_action and trail"),
        ({"policy.inputs": ["rgb", POINT]}, "must read `goal`"),
    ],
)
def test_a_policy_that_the_recordings_cannot_teach_is_refused(settings, message, drives, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        onav.train("tiny-waypoints", drives, tmp_path, overrides=settings, devices=1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"poses": drive()["poses"] * [1, 1, 180 / math.pi]}, "way that yaw points"),
        ({"poses": drive()["poses"] * [1, -1, 1]}, "way that yaw points"),
        ({"poses": drive()["poses"] * [100, 100, 1]}, "moves 20 between frames"),
        ({"poses": drive()["poses"] * [0.04, -0.04, 1]}, "way that yaw points"),
        ({"poses": drive()["poses"] + np.array([0, 0, math.pi])}, "only ever moves backwards"),
        ({"poses": drive()["poses"] + np.outer(np.arange(STEPS) > 9, [5, 0, 0])}, "after pose 9"),
        ({"poses": None}, "or else its poses or velocities"),
        ({"actions": np.zeros((STEPS, 2))}, "velocities are all 0"),
    ],
)
def test_poses_in_other_units_or_axes_are_refused(changes, message, tmp_path):
    with onav.DemonstrationWriter(tmp_path / "out", like="tiny-waypoints") as writer:
        with pytest.raises(onav.OnavError, match=message):
            writer.add(**drive() | changes)
        writer.add(**drive())


def test_a_goal_frame_is_a_later_one_that_stays_until_its_stop(drives):
    offsets = []
    for example in examples_of(drives, goal="frame", farthest=7, hidden=0):
        shown = np.asarray(example.inputs["imagegoal"])[:, 0, 0, 0]
        goals = np.rint(shown / 4).astype(int)
        stops = np.flatnonzero(example.targets["stops"][:, 0] == 1)
        starts = np.append(0, stops[:-1] + 1)
        assert goals.tolist() == np.repeat(stops, stops - starts + 1).tolist()
        known = example.targets["is_known"].sum(1)
        assert known.tolist() == np.minimum(goals - np.arange(STEPS), 5).tolist()
        offsets += (stops - starts)[:-1].tolist()
    assert set(offsets) == set(range(1, 8))


def test_a_goal_position_is_where_the_waypoints_end_and_is_sometimes_hidden(drives):
    examples = examples_of(drives, farthest=5, hidden=0.5)
    hidden = [each for each in examples if each.inputs["goal"][0] == 1]
    assert 10 < len(hidden) < 30
    for example in hidden:
        assert not example.inputs[POINT].any() and example.targets["stops"].max() == 0
    for example in (each for each in examples if each.inputs["goal"][0] == 0):
        last = example.targets["is_known"].sum(1) - 1
        x, y, _ = example.targets["waypoints"][np.arange(STEPS), last].T
        distance, angle = example.inputs[POINT].T
        np.testing.assert_allclose(distance * np.cos(angle), x, atol=1e-5)
        np.testing.assert_allclose(distance * np.sin(angle), y, atol=1e-5)


@pytest.mark.parametrize(("goal", "name"), [("position", POINT), ("frame", "imagegoal")])
def test_such_a_policy_goes_to_a_goal_or_explores_and_so_does_its_export(
    goal, name, drives, tmp_path
):
    settings = {"hindsight.goal": goal, "validation.scenes": 1, "augmentation.mirror": True}
    run = tmp_path / "run"
    onav.train("tiny-waypoints", drives, run, steps=3, overrides=settings, devices=1)
    assert 0 < onav.validate(run, drives)["waypoint_error"] < 2
    again = tmp_path / "again"
    onav.train(run / "config.yaml", drives, again, steps=3, devices=1)
    assert losses(again) == losses(run)
    with onav.DemonstrationWriter(tmp_path / "more", like=run) as writer:
        writer.add(**drive(9))
    assert onav.validate(run, tmp_path / "more")["demonstrations"] == 1
    onav.export(run, tmp_path / "exported")
    agent = onav.load_agent(run)
    blind = [{"rgb": seen["rgb"]} for seen in observations(3)]
    shown = np.float32([2, 0.5]) if goal == "position" else blind[2]["rgb"]
    paths = []
    for told, episode in (("", [seen | {name: shown} for seen in blind]), ("no goal", blind)):
        agent.reset(told or None)
        paths.append([agent.act(seen).path for seen in episode])
        exported = without_torch(tmp_path / "exported", episode, tmp_path, told)
        np.testing.assert_allclose([path for path, _ in exported], paths[-1], atol=1e-5)
    assert not np.allclose(*paths, atol=1e-4)


def test_goals_in_hindsight_are_the_same_on_two_ranks_and_serve_pointnav(
    drives, houses_for, tmp_path
):
    for ranks in (1, 2):
        onav.train("tiny-waypoints", drives, tmp_path / f"{ranks}", steps=3, devices=ranks)
    assert losses(tmp_path / "2") == pytest.approx(losses(tmp_path / "1"), abs=1e-5)
    houses = houses_for("pointnav")
    (tmp_path / "short.yaml").write_text("base: houses-pointnav\nmax_steps: 5")
    where = (tmp_path / "1", houses / "val", houses / "scenes", tmp_path / "out")
    summary = onav.evaluate(*where, limit=2, protocol=tmp_path / "short.yaml", runtime=HERE)
    assert summary["waypoints_followed_by"] == "actions"


def goals_of(run):
    return json.loads((run / "policy" / "config.json").read_text())["goals"]


def test_tiny_waypoints_keeps_goals_that_it_can_read(frames, houses_for, tmp_path):
    onav.train("tiny-waypoints", frames, tmp_path / "own", steps=1, devices=1)
    assert "point" not in goals_of(tmp_path / "own")
    with pytest.raises(onav.OnavError, match="hindsight.when is always"):
        onav.train("tiny-waypoints", frames, tmp_path / "idle", overrides={"hindsight.hidden": 0.1})
    always = {"hindsight.when": "always"}
    onav.train("tiny-waypoints", frames, tmp_path / "always", steps=1, overrides=always, devices=1)
    assert goals_of(tmp_path / "always") == ["point", "no goal"]

    houses = houses_for("vln")
    options = {"config": "frames", "limit": 2, "runtime": HERE}
    onav.pack(houses / "demos", houses / "scenes", tmp_path / "instructed", **options)
    onav.train("tiny-waypoints", tmp_path / "instructed", tmp_path / "text", steps=1, devices=1)
    assert goals_of(tmp_path / "text") == ["point", "no goal"]


def test_without_hindsight_a_policy_only_explores_and_needs_no_goal(drives, tmp_path):
    onav.train(
        "tiny-waypoints", drives, tmp_path, steps=1, overrides={"hindsight": None}, devices=1
    )
    agent = onav.load_agent(tmp_path)
    agent.reset()
    assert agent.act(next(observations(1))).path.shape == (5, 3)


def test_the_recipe_in_the_shape_of_nomad_trains_and_acts(drives, tmp_path):
    briefly = {"batch_size": 1, "window": 8, "step_budget": 8, "precision": "float32"}
    onav.train("nomad", drives, tmp_path, steps=1, overrides=briefly, devices=1)
    agent = onav.load_agent(tmp_path)
    agent.reset()
    seen = next(observations(1))
    assert agent.act({"rgb": seen["rgb"], "imagegoal": seen["rgb"]}).path.shape == (8, 3)


def test_advice_for_the_old_goal_is_not_taught_for_the_new_one(frames):
    settings = {"hindsight": {"when": "always", "hidden": 0}, "policy.action_head": "linear"}
    setup = Setup(Request(load_recipe("tiny-waypoints", settings), (frames,), Path("unused")))
    overruled = 0
    for stored in setup.training:
        read = stored.dataset.read(stored.entry)
        targets = setup._examples.make(stored, np.random.default_rng(0)).targets
        is_advice = (read["labels"] != read["actions"]) & (targets["labels"] != 0)
        assert not targets["weights"][is_advice].any()
        overruled += is_advice.sum()
    assert overruled > 10


def test_a_drive_to_a_goal_is_not_cut_short_of_its_stop(tmp_path):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 20")
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text("base: tiny-waypoints\nprotocol: short.yaml\npacking: {overlong: cut}")
    with onav.DemonstrationWriter(tmp_path / "out", like=recipe) as writer:
        with pytest.raises(onav.OnavError, match="STOP in the wrong place"):
            writer.add(**drive(), goal="bed")
        writer.add(**drive())
    assert onav.inspect(tmp_path / "out")["steps"] == 20
