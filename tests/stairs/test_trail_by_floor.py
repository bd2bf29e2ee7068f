"""The trail in a house with stairs: in training, in evaluation and in deployed agents."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pytest

import onav
from onav.acting.observations import with_flat_gps
from onav.acting.runner import PolicyRunner
from onav.data.corpus import Corpus
from onav.data.examples import Examples
from onav.data.pipeline import Pipeline
from onav.data.trail import trail
from onav.formats.dataset import Dataset
from onav.formats.heights import heights_of
from onav.policies.building import learning_pipeline, pipeline_of, whole_pipeline
from onav.policies.losses.view import ViewLoss
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.jobs.runtime import gpu_of
from onav.spec.actions import Decision
from onav.spec.data_spec import DataSpec
from onav.spec.recipe import load_recipe
from onav.spec.streams import FLOOR_GAP, HEIGHT
from onav.training.request import Request, Rounds
from onav.training.setup import Setup
from tests.helpers import DATA, HERE, read_gz, run_with_habitat_lab, write_gz
from tests.releases import uses_1
from tests.stairs.conftest import SMALL
from tests.stairs.house import UP, WALKS
from tests.stairs.test_map_target import EXACT_FRAMES, WITH_MAP

WITH_TRAIL = {
    "policy.inputs": ["depth", "goal", "trail"],
    "augmentation.mirror": True,
    "batch_size": 2,
    "schedule": {"steps": 2, "warmup_steps": 1},
}


@pytest.fixture(scope="module")
def shards(pack_walks):
    return pack_walks("maps in builtin", overrides=WITH_MAP)


@pytest.fixture(scope="module")
def climber(once, shards):
    def train(out):
        onav.train("tiny-gru", shards, out, overrides=WITH_TRAIL, devices=1)

    return once("climber", train)


def example_of(policy, data):
    """The walk up and down, as the loader gives it to a policy."""
    saved = load_policy(policy)
    pipeline = learning_pipeline(whole_pipeline(saved.card), saved.build())
    examples = Examples(goals=saved.card.goals, pipeline=pipeline, inflection_weight=1)
    example = examples.make(Corpus([data]).demonstrations[1], np.random.default_rng(0))
    return example.inputs | example.targets


def with_height(policy, need, out):
    saved = load_policy(policy)
    card = msgspec.structs.replace(saved.card, height=need)
    SavedPolicy(card, saved.weights, saved.folder).save(out)
    return out


def test_a_floors_path_is_hidden_upstairs_and_remembered_downstairs():
    # It walks 3 m, comes back one floor higher, and ends where it began.
    forward = [0, 1, 2, 3, 3, 0, 0]
    gps = np.column_stack([forward, np.zeros(7)])
    path = (gps, np.zeros(7), np.ones(7, bool))
    seen = trail(*path, heights=np.array([0, 0, 0, 0.2, 3, 3, 0]))
    np.testing.assert_array_equal(seen[:4], trail(*path)[:4])
    assert not seen[4].round(6).any() and trail(*path)[4].max() == pytest.approx(1)
    downstairs = [0, 1, 2, 3, 6]
    np.testing.assert_array_equal(seen[6], trail(*(x[downstairs] for x in path))[-1])


def test_only_demonstrations_that_change_floor_store_heights(shards):
    dataset = Dataset(shards)
    assert [entry.changes_floor for entry in dataset.entries] == [True, True, False]
    assert HEIGHT not in dataset.read(dataset.entries[2])
    assert dataset.read(dataset.entries[0])[HEIGHT][[0, -1]] == pytest.approx([0, 3])
    assert onav.inspect(shards)["changing_floor"] == 2


def test_the_frames_of_release_2_give_heights_by_their_poses(pack_walks):
    dataset = Dataset(pack_walks("frames of stairs", config="frames", overrides=EXACT_FRAMES))
    sample = dataset.read(dataset.entries[1])
    stored = sample.pop(HEIGHT)
    np.testing.assert_array_equal(heights_of(sample), stored)


def test_training_and_evaluation_give_the_same_trail(climber, shards, house, tmp_path, monkeypatch):
    example = example_of(climber, shards)
    of_one_floor = example_of(with_height(climber, msgspec.UNSET, tmp_path / "old"), shards)
    above_the_start = WALKS["up and down"].index("TURN_LEFT", 12)
    to_the_right = 9  # A metre from here, the ground floor's path leads to the stairs.
    assert of_one_floor["trail"][above_the_start, to_the_right] > 0.4
    assert example["trail"][above_the_start, to_the_right] < 0.05

    trails = []
    step = Pipeline.step
    actions = iter(example["labels"].tolist())

    def keep_trail(self, arrays, history):
        inputs = step(self, arrays, history)
        trails.append(inputs["trail"][0])
        return inputs

    def follow_the_walk(self, lane):
        lane.last_action = next(actions)
        return Decision(lane.last_action)

    monkeypatch.setattr(Pipeline, "step", keep_trail)
    monkeypatch.setattr(PolicyRunner, "_choose", follow_the_walk)
    inputs = (house / "demos.json.gz", house / "scenes", tmp_path / "scores")
    onav.evaluate(climber, *inputs, limit=1, lanes=1, runtime=HERE)
    np.testing.assert_allclose(trails, example["trail"], atol=1e-5)


def observations(step, height=None, as_habitat_lab=False):
    """Of an agent that walks forward and to its right."""
    forward = 0.25 * step
    right = 0.1 * step
    seen = {"depth": np.ones((48, 64, 1), np.float32), "gps": [forward, right], "compass": [0]}
    if as_habitat_lab:
        return seen | {"gps": np.float32([right, height, -forward])}
    return seen | {HEIGHT: height}


def logits_after(agent, heights, **options):
    agent.reset("bed")
    for step, height in enumerate(heights):
        agent.act(observations(step, height, **options))
    logits = agent.logits if hasattr(agent, "logits") else agent._runner.proposed(0)
    return logits[np.isfinite(logits)]


def test_both_deployed_agents_take_the_height_in_either_form(climber, tmp_path):
    from onav.acting.export.onav_agent import Agent

    onav.export(climber, tmp_path)
    own = onav.load_agent(climber)
    assert own.observation_names == ("depth", "gps", "compass", HEIGHT)
    upstairs = logits_after(own, [0, 0, 3, 3])
    level = logits_after(own, [0, 0, 0, 0])
    assert abs(upstairs - level).max() > 1e-3
    for agent in (own, Agent(tmp_path)):
        for form in (False, True):
            found = logits_after(agent, [0, 0, 3, 3], as_habitat_lab=form)
            assert found == pytest.approx(upstairs, abs=1e-5)
        with pytest.raises((onav.OnavError, ValueError), match="dimensionality to 3"):
            logits_after(agent, [None])


@pytest.fixture(scope="module")
def flat(once, house):
    """The walk that stays downstairs, under a step limit that leaves out the others."""

    def pack(folder):
        folder.mkdir()
        (folder / "short.yaml").write_text("base: hm3d-small\nmax_steps: 20\n")
        overrides = {"encoders": {"rgb": SMALL, "depth": SMALL}, "packing.overlong": "leave-out"}
        options = {"protocol": folder / "short.yaml", "overrides": overrides, "runtime": HERE}
        onav.pack(house / "demos.json.gz", house / "scenes", folder / "shards", **options)

    return once("walk downstairs", pack) / "shards"


def test_a_policy_that_never_saw_stairs_uses_a_height_and_needs_none(flat, tmp_path):
    import onnxruntime

    from onav.acting.export.onav_agent import Agent

    run = onav.train("tiny-gru", flat, tmp_path / "run", overrides=WITH_TRAIL, devices=1)
    onav.export(run, tmp_path / "out")
    for agent in (onav.load_agent(run), Agent(tmp_path / "out")):
        level = logits_after(agent, [0, 0, 0, 0])
        np.testing.assert_array_equal(logits_after(agent, [None] * 4), level)
        assert abs(logits_after(agent, [0, 0, 3, 3]) - level).max() > 1e-3
    needed = onnxruntime.InferenceSession(tmp_path / "out" / "policy.onnx").get_inputs()
    assert HEIGHT not in [each.name for each in needed]


def test_daggers_rounds_on_stairs_make_the_height_required(flat, shards, tmp_path):
    request = Request(load_recipe("tiny-gru", WITH_TRAIL), [flat], tmp_path)
    assert Setup(request).card.height == "optional"
    rounds = Rounds("dagger", 4, ("bed",), {}, datasets=(shards,))
    assert Setup(replace(request, rounds=rounds)).card.height == "required"


@pytest.mark.habitat
def test_habitat_labs_gps_of_three_dimensions_is_the_pose_of_training(house, pack_walks, tmp_path):
    content = read_gz(house / "demos.json.gz")
    episode = content["episodes"][0]
    del episode["reference_replay"]
    content["goals_by_category"] = {"house.glb_bed": [episode.pop("goals")[0] | {"object_id": 1}]}
    content["goals_by_category"]["house.glb_bed"][0]["view_points"][0]["iou"] = 1
    content["episodes"] = [episode | {"goals": []}]
    content["category_to_scene_annotation_category_id"] = {"bed": 0}
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "scene_datasets").symlink_to(house / "scenes")
    arguments = (write_gz(tmp_path / "up.json.gz", content), -1 if gpu_of(0) is None else 0, *UP)
    run_with_habitat_lab("../stairs/habitat_lab_gps.py", *arguments, cwd=tmp_path)
    seen = [with_flat_gps({"gps": x}) for x in json.loads((tmp_path / "gps.json").read_text())]
    runtime = onav.Runtime(workers=0)
    dataset = Dataset(pack_walks("maps in habitat", runtime, overrides=WITH_MAP))
    packed = dataset.read(dataset.entries[0])
    for name in ("gps", HEIGHT):
        np.testing.assert_allclose([each[name] for each in seen], packed[name], atol=1e-3)


def test_a_stored_policy_and_its_resumed_run_keep_their_trail(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "release_1", tmp_path / "release"))
    uses_1.train("gru", steps=3)
    for policy in (DATA / "release_1" / "runs" / "gru", "runs/gru"):
        saved = load_policy(Path(policy))
        assert not pipeline_of(saved.card, saved.build()).reads_height
    assert load_policy(Path("runs/gru")).card.training.step > 2


def test_a_policy_that_needs_the_height_is_of_a_version_that_release_2_refuses(climber):
    card = json.loads((climber / "policy" / "config.json").read_text())
    assert (card["version"], card["height"]) == (3, "required")


def test_the_view_loss_asks_only_for_poses_on_the_agents_floor(climber, shards):
    inputs = Dataset(shards).manifest.inputs
    example = example_of(climber, shards)
    loss = ViewLoss(DataSpec(inputs.protocol, inputs.streams))
    asked = loss.draw_for_window(example, np.random.default_rng(0))["query"]
    heights = example[HEIGHT]
    assert abs(heights[asked] - heights).max() <= FLOOR_GAP
    assert (asked < np.arange(len(asked)) + 20).all() and asked[-10:].min() < 30


def test_a_robots_recording_may_have_heights(shards, tmp_path):
    dataset = Dataset(shards)
    packed = dataset.read(dataset.entries[0])
    steps = len(packed["actions"])
    recording = {
        "goal": "bed",
        "actions": packed["actions"],
        "poses": np.column_stack([packed["gps"] * [1, -1], packed["compass"]]),
        "rgb": np.zeros((steps, 48, 64, 3), np.uint8),
        "depth": np.full((steps, 48, 64), 2.0),
    }
    with onav.DemonstrationWriter(tmp_path, like="tiny-gru") as writer:
        writer.add(**recording, heights=packed[HEIGHT] + 40)
        for heights, complaint in [(100 * packed[HEIGHT], "in metres"), ([0], "finite numbers")]:
            with pytest.raises(onav.OnavError, match=complaint):
                writer.add(**recording, heights=heights)
    written = Dataset(tmp_path)
    assert written.read(written.entries[0])[HEIGHT] == pytest.approx(packed[HEIGHT], abs=1e-5)
