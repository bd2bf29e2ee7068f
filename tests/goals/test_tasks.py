"""Every task, from its episodes to an agent."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch

import onav
from onav import OnavError
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.environment import Environment
from onav.sim.scene_files import find_scenes
from onav.spec.actions import Action
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import sensors_of, task_of
from tests.forked import run_offline_command
from tests.goals.conftest import SMALL, TASKS, evaluate, pack, train
from tests.helpers import HERE, json_lines, losses, read_gz, write_gz

POINT_GOAL = "pointgoal_with_gps_compass"
GOAL_STREAMS = (POINT_GOAL, "imagegoal", "instance_imagegoal", "goal_text")
STREAMS = dict(zip(TASKS, (*GOAL_STREAMS, "goal_text"), strict=True))
MOST_STEPS = 80


def first_episode(houses):
    split = read_split(houses / "val")
    simulator = BuiltinSimulator(split.protocol)
    simulator.load(*find_scenes(split.episodes[:1], houses / "scenes").values())
    episode = EpisodeFile(split.episodes[0].file, task_of(split.protocol)).episode(0)
    return Environment(simulator, episode)


def as_habitat_lab_gives(played):
    goal, protocol = played.episode.goal, played.simulator.protocol
    seen = played.observe(("rgb", "depth"), sensors_of(protocol, {}))
    given = {name: value for name, value in seen.frames.items() if name != "goal_text"}
    given |= {"gps": np.array(seen.gps), "compass": np.array([seen.compass])}
    return given | ({"instruction": {"text": goal.text, "tokens": [4, 2]}} if goal.text else {})


def play(policy, houses):
    agent, played = onav.load_agent(policy), first_episode(houses)
    agent.reset(None if task_of(played.simulator.protocol).goal_name else played.episode.goal.name)
    while not played.done and len(played.actions) < MOST_STEPS:
        played.step(agent.act(as_habitat_lab_gives(played)))
    return played


def assert_agent_acts_as_in_evaluation(policy, houses, out):
    """Under the protocol that the policy picks, but shorter, since it may never stop."""
    picked = evaluate(policy, houses, out / "sampled", limit=1, lanes=1, sample=True)["protocol"]
    (out / "short.json").write_text(json.dumps(picked | {"max_steps": MOST_STEPS}))
    evaluate(policy, houses, out / "greedy", limit=1, lanes=1, protocol=out / "short.json")
    (result,), played = json_lines(out / "greedy" / "episodes.jsonl"), play(policy, houses)
    assert (result["steps"], result["collisions"]) == (len(played.actions), sum(played.collisions))
    assert result["distance_to_goal"] == pytest.approx(played.distance())


@pytest.mark.parametrize("task", TASKS)
def test_a_task_goes_from_its_episodes_to_an_agent(
    task, houses_for, shards_for, policy_for, tmp_path
):
    houses, named = houses_for(task), "objectnav" if task == "ovon" else task
    succeeded = json.loads((houses / "demos" / "tally.json").read_text())["successes"]
    counts = {houses / "train": 12, houses / "demos": 12, shards_for(task): succeeded}
    for folder, count in counts.items():
        assert [onav.inspect(folder)[key] for key in ("task", "episodes")] == [named, count]
    policy = load_policy(policy_for(task)).build()
    assert STREAMS[task] in policy.reads
    assert_agent_acts_as_in_evaluation(policy_for(task), houses, tmp_path / "policy")
    assert evaluate("frontier", houses, tmp_path / "expert", limit=6, videos=1)["success"] == 1
    onav.report([tmp_path / "policy" / "sampled", tmp_path / "expert"], tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert ("ndtw" in page) == (" and stop " in page) == (task == "vln")


@pytest.mark.parametrize("task", TASKS)
def test_the_policy_depends_on_its_goal(task, houses_for, policy_for):
    def probabilities(played):
        agent = onav.load_agent(policy_for(task))
        agent.reset(played.episode.goal.name if task == "ovon" else None)
        agent.act(as_habitat_lab_gives(played))
        return agent._runner._lanes[0].proposed

    played, listed = first_episode(houses_for(task)), read_split(houses_for(task) / "val").episodes
    other = EpisodeFile(listed[0].file, task_of(played.simulator.protocol)).episode(1).goal
    misled = Environment(played.simulator, dataclasses.replace(played.episode, goal=other))
    assert np.array_equal(probabilities(played), probabilities(played))
    assert not np.allclose(probabilities(played), probabilities(misled))


@pytest.mark.parametrize("task", ["imagenav", "instance-imagenav", "vln", "pointnav"])
def test_encoding_stored_frames_gives_what_packing_does(task, houses_for, shards_for, tmp_path):
    houses, packed = houses_for(task), Dataset(shards_for(task))
    onav.pack(houses / "demos", houses / "scenes", tmp_path / "f", config="frames", runtime=HERE)
    text = packed.manifest.inputs.encoders.get("goal_text")
    overrides = {"encoders": {"rgb": SMALL, "depth": SMALL}, "auxiliary.segmentation": 1}
    overrides["encoders"] |= {"goal_text": text.options} if text else {}
    onav.encode(
        tmp_path / "f", tmp_path / "e", config="tiny-gru", overrides=overrides, runtime=HERE
    )
    encoded = Dataset(tmp_path / "e")
    for ours, theirs in zip(encoded.entries, packed.entries, strict=True):
        for name in (STREAMS[task], "target_segmentation"):
            assert np.array_equal(encoded.read(ours)[name], packed.read(theirs)[name])


@pytest.mark.parametrize(
    ("recipe", "task"),
    list(
        zip(("pointnav", "imagenav", "instance-imagenav", "r2r", "hm3d-ovon"), TASKS, strict=True)
    ),
)
def test_a_benchmarks_recipe_runs_under_its_own_cameras(recipe, task, houses_for, tmp_path):
    houses, protocol = houses_for(task), tmp_path / "short.yaml"
    protocol.write_text(f"base: {load_recipe(recipe).protocol}\nmax_steps: 2\nnavmesh: auto")
    played = {"protocol": protocol, "limit": 2, "runtime": HERE}
    onav.record(houses / "val", houses / "scenes", tmp_path / "demos", **played)
    options = {"config": recipe, "overrides": {"packing.failed": "keep"}, **played}
    onav.pack(tmp_path / "demos", houses / "scenes", tmp_path / "shards", **options)
    as_packed = {"protocol": str(protocol), "packing.failed": "keep"}
    where = (tmp_path / "shards", tmp_path / "run")
    onav.train(recipe, *where, overrides=as_packed, steps=1, devices=1)
    assert evaluate(tmp_path / "run", houses, tmp_path / "out", limit=1, lanes=1)["episodes"] == 1
    assert STREAMS[task] in load_policy(tmp_path / "run").build().reads


def test_one_policy_learns_every_task_at_once(houses_for, shards_for, tmp_path, cli):
    data = [shards_for(task, text=True) for task in TASKS]
    options = {"auxiliary.segmentation": 1, "batch_size": 16, "policy.dropout": 0}
    policy = train(data, tmp_path / "one", **options)
    flags = [f"--{name}={value}" for name, value in options.items()]
    two = ["--out", tmp_path / "two", "--devices=2", "--steps=2", *flags]
    assert cli("train", "--config", "tiny-gru", "--data", *data, *two)[0] == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=1e-4)
    assert set(GOAL_STREAMS) <= set(load_policy(policy).build().reads)
    for task in TASKS:
        assert_agent_acts_as_in_evaluation(policy, houses_for(task), tmp_path / task)
        summary = json.loads((tmp_path / task / "sampled" / "summary.json").read_text())
        reach = read_split(houses_for(task) / "val").protocol.success_distance
        assert summary["protocol"]["success_distance"] == reach
        assert onav.validate(policy, shards_for(task, text=True))["loss"] > 0


@pytest.fixture(scope="module")
def two_tasks(once, shards_for):
    return once("two tasks", lambda out: train([*map(shards_for, TASKS[:2])], out))


def test_an_agent_never_guesses_between_tasks(two_tasks, houses_for):
    def logits(goal, **more):
        agent.reset(goal)
        agent.act(seen | more)
        return agent._runner._lanes[0].proposed.tolist()

    agent = onav.load_agent(two_tasks)
    seen, point = as_habitat_lab_gives(first_episode(houses_for("imagenav"))), {POINT_GOAL: [2, 1]}
    to_image = logits(None)
    assert logits(None, **{POINT_GOAL: [0, 0]}) == logits("image", **point) == to_image
    assert logits("point", **point) == logits(None, **point, imagegoal=None) != to_image
    with pytest.raises(OnavError, match=r"reset\('point'\) or reset\('image'\)"):
        logits(None, **point)


def test_fine_tuning_on_one_task_keeps_the_others(two_tasks, houses_for, shards_for, tmp_path):
    options = {"init": two_tasks, "steps": 1, "devices": 1}
    tuned = onav.train("tiny-gru", shards_for("imagenav"), tmp_path / "run", **options)
    before, after = (load_policy(each).weights for each in (two_tasks, tuned))
    assert max((after[name] - before[name]).abs().max() for name in before) < 0.01
    for task in TASKS[:2]:
        assert_agent_acts_as_in_evaluation(tuned, houses_for(task), tmp_path / task)
    with pytest.raises(OnavError, match="cannot add a kind of goal"):
        onav.train("tiny-gru", shards_for("instance-imagenav"), tmp_path / "new", **options)


def test_insisting_on_another_task_says_what_is_lost(houses_for, policy_for, tmp_path, caplog):
    options = {"protocol": "houses-instance-imagenav", "insist": True, "limit": 1}
    summary = evaluate(policy_for("imagenav"), houses_for("instance-imagenav"), tmp_path, **options)
    assert "no imagegoal, so the policy reads zeros" in caplog.text
    assert [*summary["by_novelty"]] == ["unseen"]


def test_a_refusal_names_the_protocol_that_the_episodes_were_made_for(houses_for, tmp_path):
    houses = houses_for("pointnav")
    with pytest.raises(OnavError, match="Use --protocol houses-pointnav,"):
        onav.pack(houses / "demos", houses / "scenes", tmp_path, config="houses-vln", runtime=HERE)


def test_a_robots_recordings_get_their_tasks_goal_and_actions(tmp_path):
    given = {"depth": np.full((2, 48, 64), 2.0), "poses": [[0, 0, 0], [0.25, 0, 0]]}
    given |= {"goal": "kitchen", "streams": {POINT_GOAL: [[0.3, 0], [0.05, 0]]}}
    with onav.DemonstrationWriter(tmp_path, like="houses-pointnav") as writer:
        writer.add(actions=["MOVE_FORWARD", "STOP"], **given)
        with pytest.raises(OnavError, match="PointNav has no LOOK_UP"):
            writer.add(actions=["MOVE_FORWARD", "LOOK_UP"], **given)
    assert [entry.goal for entry in Dataset(tmp_path).entries] == ["point"]


def test_tasks_without_text_mix_with_categories(packed, houses, houses_for, tmp_path):
    points = pack(houses_for("pointnav"), tmp_path / "points", **{"packing.blocked_steps": "drop"})
    policy = train([packed, points], tmp_path / "run", **{"augmentation.mirror": True})
    assert_agent_acts_as_in_evaluation(policy, houses, tmp_path / "categories")
    assert_agent_acts_as_in_evaluation(policy, houses_for("pointnav"), tmp_path / "to points")


def test_tasks_with_other_bodies_do_not_mix(houses_for, shards_for, tmp_path):
    houses, protocol = houses_for("pointnav"), tmp_path / "tall.yaml"
    protocol.write_text("base: houses-pointnav\nbody: {height: 1.0}")
    options = {"overrides": {"encoders": {"rgb": SMALL, "depth": SMALL}}, "protocol": protocol}
    onav.pack(houses / "demos", houses / "scenes", tmp_path / "tall", **options, runtime=HERE)
    with pytest.raises(OnavError, match=r"cannot be mixed(.|\n)*body"):
        train([shards_for("imagenav"), tmp_path / "tall"], tmp_path / "run")


def test_a_policy_is_refused_for_a_task_that_it_never_learned(
    houses_for, policy_for, tmp_path, caplog
):
    with pytest.raises(OnavError, match=r"is pointnav, and .* holds vln episodes"):
        evaluate(policy_for("pointnav"), houses_for("vln"), tmp_path / "a")
    evaluate(policy_for("pointnav"), houses_for("imagenav"), tmp_path / "b", limit=1)
    assert "made for imagenav, and is played as pointnav" in caplog.text


def test_a_task_with_four_actions_never_looks_up(houses_for, policy_for, tmp_path):
    saved = load_policy(policy_for("pointnav"))
    bias = torch.tensor([5.0, 0, 0, 0, 99, 99])
    dataclasses.replace(saved, weights=saved.weights | {"head.1.bias": bias}).save(tmp_path / "p")
    assert play(tmp_path / "p", houses_for("pointnav")).actions == [Action.STOP]
    assert_agent_acts_as_in_evaluation(tmp_path / "p", houses_for("pointnav"), tmp_path / "out")


def test_a_demonstration_that_looks_up_is_unusable_in_such_a_task(houses_for, tmp_path):
    content = read_gz(min((houses_for("pointnav") / "demos" / "content").iterdir()))
    content["episodes"][0]["reference_replay"][1]["action"] = "LOOK_UP"
    split = read_split(write_gz(tmp_path / "d.json.gz", content), source="reference_replay")
    assert ["LOOK_UP, unlike PointNav" in str(each.error) for each in split.unusable] == [True]


def test_the_point_is_given_as_distance_and_angle_to_the_left(houses_for):
    played = first_episode(houses_for("pointnav"))
    (x, y, z), suite = played.episode.start.position, sensors_of(played.simulator.protocol, {})
    start = played.episode.start.facing(0.0)  # Towards -z, so that -x is on the left.
    goal = dataclasses.replace(played.episode.goal, view_points=np.array([x - 3, y + 1, z - 4]))
    moved = Environment(
        played.simulator, dataclasses.replace(played.episode, start=start, goal=goal)
    )
    reading = moved.observe((), suite).frames[POINT_GOAL]
    assert reading == pytest.approx([5, math.atan2(3, 4)], abs=1e-5)


def test_an_instances_category_is_kept_from_agents(houses_for, shards_for, tmp_path):
    assert {entry.goal for entry in Dataset(shards_for("instance-imagenav")).entries} == {
        "instance image"
    }
    summary = evaluate("random", houses_for("instance-imagenav"), tmp_path, limit=6)
    assert len(summary["by_goal"]) > 1


def test_the_tasks_protocols_are_the_benchmarks():
    def facts(name):
        p = load_protocol(name)
        camera = (p.camera.width, p.camera.height, p.camera.hfov_degrees, p.camera.elevation)
        body = (p.body.height, p.body.radius)
        return p.success_distance, p.turn_degrees, *camera, *body, p.sliding, p.max_steps

    assert facts("pointnav") == (0.2, 10, 256, 256, 90, 1.25, 1.5, 0.1, True, 500)
    assert facts("imagenav") == (0.2, 10, 256, 256, 90, 1.25, 1.5, 0.1, True, 1000)
    assert facts("instance-imagenav") == (0.1, 30, 360, 640, 42, 1.31, 1.41, 0.17, False, 1000)
    assert facts("hm3d-ovon") == (0.25, 30, 360, 640, 42, 1.31, 1.41, 0.17, False, 500)
    assert facts("r2r") == (3, 15, 224, 224, 90, 1.25, 1.5, 0.1, True, 500)


def test_mirroring_an_instruction_is_refused(shards_for, tmp_path):
    with pytest.raises(OnavError, match="may say left or right"):
        train(shards_for("vln"), tmp_path, **{"augmentation.mirror": True})


def test_text_without_an_encoder_is_refused_with_the_cure(shards_for, tmp_path):
    with pytest.raises(OnavError, match=r"encoders\.goal_text"):
        train(shards_for("vln", text=False), tmp_path)


def test_a_policy_that_reads_text_needs_no_hub(houses_for, policy_for, tmp_path):
    policy, houses = (
        shutil.copytree(policy_for("vln") / "policy", tmp_path / "p"),
        houses_for("vln"),
    )
    where = ["--episodes", houses / "val", "--scenes", houses / "scenes", "--out", tmp_path / "out"]
    command = ["eval", "--policy", policy, *where, "--sim=builtin", "--workers=0", "--limit=2"]
    assert "ndtw" in run_offline_command(*command)
