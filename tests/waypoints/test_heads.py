"""The heads in real runs: on ranks, in evaluations, as agents and as exports."""

import json
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import onav
from onav.acting.runner import PolicyRunner
from onav.data.examples import Examples
from onav.formats.dataset import Dataset
from onav.policies import FlowHead, PolicySpec
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import HERE, json_lines, losses, python_for_exports, run_command
from tests.vlm.models import small_vlm

WITH_TRAIL = {"policy.inputs": ["rgb", "depth", "gps", "goal", "previous_action", "trail"]}


def head(name, **options):
    return {"policy.action_head": {"class_path": f"onav.policies.{name}", **options}}


def restless(run):
    """Barely trained, a head might stop at once."""
    saved = load_policy(run)
    if "head.stops.bias" in saved.weights:
        saved.weights["head.stops.bias"] -= 20
    else:
        saved.weights["head.logits.bias"][::6] -= 20
    saved.save(run / "restless")
    return run / "restless"


@pytest.fixture
def trained(once, packed):
    def train(name, recipe="tiny-gru", **options):
        def make(out):
            settings = head(name, **options) | WITH_TRAIL
            onav.train(recipe, packed, out, steps=4, overrides=settings, devices=1)
            restless(out)

        return once(f"{name} on {recipe} {options}", make) / "restless"

    return train


def observations(steps, seed=0):
    """A robot that drives a circle to the left."""
    random = np.random.default_rng(seed)
    for step in range(steps):
        angle = 0.2 * step
        yield {
            "rgb": random.integers(256, size=(48, 64, 3), dtype=np.uint8),
            "depth": random.random((48, 64, 1), np.float32),
            "gps": np.array([math.sin(angle), math.cos(angle) - 1]),
            "compass": np.array([angle]),
        }


def first_example(data, settings, number=0, seed=0):
    setup = Setup(Request(load_recipe("tiny-gru", settings), (data,), Path("unused")))
    examples: Examples = setup._examples
    return examples.make(setup.training[number], np.random.default_rng(seed))


def test_mirroring_flips_waypoints_and_pose_noise_leaves_them_alone(packed):
    settings = head("WaypointHead") | WITH_TRAIL
    plain = first_example(packed, settings)
    noisy = first_example(packed, settings | {"augmentation.pose_noise": 0.5})
    assert not np.allclose(noisy.inputs["gps"], plain.inputs["gps"])
    np.testing.assert_array_equal(noisy.targets["waypoints"], plain.targets["waypoints"])

    mirrored = first_example(packed, settings | {"augmentation.mirror": True}, seed=2)
    np.testing.assert_array_equal(mirrored.inputs["rgb"], plain.inputs["rgb"][:, :, ::-1])
    assert np.abs(plain.targets["waypoints"][..., 1]).max() > 0.2
    expected = plain.targets["waypoints"] * [1, -1, -1]
    np.testing.assert_allclose(mirrored.targets["waypoints"], expected, atol=1e-6)


def test_a_policy_that_skips_is_shown_what_its_agent_would_be(packed):
    settings = head("WaypointHead", spacing=3) | WITH_TRAIL
    example = first_example(packed, settings)
    whole = first_example(packed, head("WaypointHead", horizon=3) | WITH_TRAIL)
    assert np.diff(example.looks).max() == 3 and example.targets["weights"].sum() == pytest.approx(
        1
    )
    for name in ("rgb", "gps", "previous_action"):
        np.testing.assert_array_equal(example.inputs[name], whole.inputs[name][example.looks])
    known = whole.targets["is_known"][example.looks, 2]
    third = whole.targets["waypoints"][example.looks, 2]
    np.testing.assert_allclose(example.targets["waypoints"][known, 0], third[known], atol=1e-6)
    # The trail is made of the steps that were seen, and of no others.
    assert known.any() and (example.inputs["trail"] != whole.inputs["trail"][example.looks]).any()


@pytest.mark.parametrize("name", ["FlowHead", "ChunkHead"])
def test_ranks_and_budgets_give_the_same_losses(name, packed, tmp_path):
    settings = head(name) | {"policy.dropout": 0, "window": 7, "augmentation.mirror": True}
    onav.train("tiny-gru", packed, tmp_path / "one", steps=4, overrides=settings, devices=1)
    settings["step_budget"] = 24
    onav.train("tiny-gru", packed, tmp_path / "two", steps=4, overrides=settings, devices=2)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)


def test_no_move_of_the_flow_depends_on_a_later_one():
    flow = FlowHead(PolicySpec({}, ("bed",), 10), 8, horizon=4)
    torch.nn.init.constant_(flow.stops.bias, -9)
    features, noise = torch.randn(1, 8), torch.randn(1, 5, 3)
    changed = noise.clone()
    changed[:, 3] += 1  # That is the noise of the third waypoint.
    first, second = (flow.choose_actions(features, each).waypoints[0] for each in (noise, changed))
    assert (first != second).any(1).tolist() == [False, False, True, True]


def test_the_scale_is_measured_once_and_kept_in_the_policy(trained, packed, tmp_path):
    weights = load_policy(trained("WaypointHead")).weights
    metres, _, radians = weights["head.scale"].tolist()
    # Each step is either 0.25 m or 30 degrees, but for a few collisions.
    assert (metres / 0.25) ** 2 + (radians / math.radians(30)) ** 2 == pytest.approx(1, abs=0.05)
    settings = head("WaypointHead") | WITH_TRAIL | {"subset.demonstrations": 2}
    onav.train(
        "tiny-gru", packed, tmp_path, steps=1, init=trained("WaypointHead"), overrides=settings
    )
    assert torch.equal(load_policy(tmp_path).weights["head.scale"], weights["head.scale"])


def test_validate_gives_metres_beside_going_straight_on(trained, packed, tmp_path):
    """A head whose every move is the mean one straight ahead must score as that baseline does."""
    saved = load_policy(trained("WaypointHead"))
    mean = saved.weights["head.mean_move"].item()
    saved.weights["head.moves.2.weight"] *= 0
    saved.weights["head.moves.2.bias"] *= 0
    saved.weights["head.moves.2.bias"][::3] = mean / saved.weights["head.scale"][0]
    saved.save(tmp_path / "straight")
    validating = ("validate", "--policy", tmp_path / "straight", "--data", packed, "--json")
    scores = json.loads(run_command(*validating))

    errors = []
    dataset = Dataset(packed)
    for arrays in map(dataset.read, dataset.entries):
        gps, compass = arrays["gps"], arrays["compass"]
        for now in range(len(gps)):
            ahead = np.array([math.cos(compass[now]), -math.sin(compass[now])])
            for later in range(now + 1, min(now + 9, len(gps))):
                if arrays["labels"][later - 1] != arrays["actions"][later - 1]:
                    break
                errors.append(np.linalg.norm(gps[now] + (later - now) * mean * ahead - gps[later]))
    assert scores["waypoint_error"] == pytest.approx(np.mean(errors), rel=1e-4)
    for name in ("waypoint_error", "direction_agreement"):
        assert scores[name] == pytest.approx(scores[f"straight_on_{name}"], rel=1e-4)
    assert 0 < scores["direction_agreement"] < 1


def count_looks(monkeypatch):
    looks = []
    step = PolicyRunner._step
    monkeypatch.setattr(PolicyRunner, "_step", lambda *given: looks.append(1) or step(*given))
    return looks


@pytest.mark.parametrize(
    ("skips", "execute", "expected"), [(True, 1, 12), (True, 4, 3), (False, 4, 12)]
)
def test_a_chunk_spares_the_policy_the_steps_that_it_executes(
    skips, execute, expected, trained, monkeypatch
):
    agent = onav.load_agent(trained("ChunkHead", skips=skips), agent_options={"execute": execute})
    looks = count_looks(monkeypatch)
    agent.reset("bed")
    assert all(agent.act(seen) in range(1, 6) for seen in observations(12))
    assert len(looks) == expected


def test_a_chunk_is_dropped_when_blocked_and_never_stops_unseen(trained, tmp_path, monkeypatch):
    saved = load_policy(trained("ChunkHead", skips=True))
    saved.weights["head.logits.bias"] = 99 * torch.eye(6)[[1, 2, 0, 3]].flatten()
    saved.save(tmp_path / "policy")
    options = {"agent_options": {"execute": 4}, "mask_blocked": False}
    onav.export(tmp_path / "policy", tmp_path / "exported", **options)
    agent = onav.load_agent(tmp_path / "policy", **options)
    moving = list(observations(5))
    for episode, actions in ((moving, [1, 2, 1, 2, 1]), (moving[:1] * 3, [1, 1, 1])):
        agent.reset("bed")
        assert [agent.act(seen) for seen in episode] == actions
        assert without_torch(tmp_path / "exported", episode, tmp_path) == actions


def test_lanes_execute_their_chunks_in_step_and_change_no_result(
    trained, houses, tmp_path, monkeypatch
):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 40")
    where = (trained("ChunkHead", "tiny-transformer"), houses / "val", houses / "scenes")
    options = {"limit": 4, "protocol": tmp_path / "short.yaml", "runtime": HERE, "sample": True}
    options["agent_options"] = {"execute": 4}
    onav.evaluate(*where, tmp_path / "alone", lanes=1, **options)
    looks = count_looks(monkeypatch)
    onav.evaluate(*where, tmp_path / "together", lanes=4, **options)
    assert 10 <= len(looks) <= 25  # Collisions cut some chunks short.
    together, alone = (
        json_lines(tmp_path / name / "episodes.jsonl") for name in ("together", "alone")
    )
    assert together == alone
    with pytest.raises(onav.OnavError, match="a chunk has 4 actions"):
        onav.evaluate(*where, tmp_path / "more", **options | {"agent_options": {"execute": 5}})


def without_torch(exported, episode, folder, goal="bed"):
    streams = {name: [seen[name] for seen in episode] for name in episode[0]}
    np.savez(folder / "episode.npz", goal=goal, **streams)
    script = Path(__file__).parents[1] / "export" / "without_torch.py"
    command = [python_for_exports(), "-I", script, exported, "{}", folder / "episode.npz"]
    return json.loads(subprocess.check_output(command))[0]


@pytest.mark.parametrize("name", ["FlowHead", "WaypointHead", "VelocityHead"])
def test_an_export_gives_the_same_motions_from_the_same_noise(name, trained, tmp_path):
    onav.export(trained(name), tmp_path / "exported")
    episode = list(observations(8))
    found = without_torch(tmp_path / "exported", episode, tmp_path)
    motions = {}
    for seed in (0, 1):
        agent = onav.load_agent(trained(name), seed=seed)
        agent.reset("bed")
        motions[seed] = [agent.act(seen) for seen in episode]
    assert isinstance(motions[0][0], onav.Velocity if name == "VelocityHead" else onav.Waypoints)
    for exported, own in zip(found, motions[0], strict=True):
        for field, expected in zip(exported, own, strict=True):
            np.testing.assert_allclose(field, expected, atol=1e-5)
    is_seeded = not np.allclose(motions[0][0][0], motions[1][0][0], atol=1e-4)
    assert is_seeded == (name == "FlowHead")


def test_the_noise_of_an_episode_does_not_depend_on_its_lane(trained, houses, tmp_path):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 30")
    where = (trained("FlowHead"), houses / "val", houses / "scenes")
    options = {"limit": 3, "protocol": tmp_path / "short.yaml", "runtime": HERE}
    actions = []
    for lanes in (1, 3):
        onav.evaluate(*where, tmp_path / f"{lanes}", lanes=lanes, **options)
        traces = json.loads((tmp_path / f"{lanes}" / "paths.json").read_text())["traces"]
        actions.append([trace["actions"] for trace in traces])
    assert actions[0] == actions[1]


def test_a_policy_of_velocities_needs_velocity_control(trained, houses, tmp_path):
    where = (trained("VelocityHead"), houses / "val", houses / "scenes")
    with pytest.raises(onav.OnavError, match="--protocol hm3d-2023"):
        onav.evaluate(*where, tmp_path / "discrete", runtime=HERE)
    (tmp_path / "short.yaml").write_text("base: hm3d-small-velocity\nmax_steps: 25")
    onav.evaluate(*where, tmp_path / "out", limit=1, protocol=tmp_path / "short.yaml", runtime=HERE)
    (trace,) = json.loads((tmp_path / "out" / "paths.json").read_text())["traces"]
    held = [tuple(each) for each in trace["velocities"]]
    assert len(set(held[:10])) == 1 and len(set(held)) == 3


@pytest.mark.parametrize("name", ["ChunkHead", "FlowHead"])
def test_a_vision_language_policy_takes_these_heads(name, models, frames, tmp_path):
    settings = small_vlm(models / "idefics3", frame_tokens=1) | head(name)
    onav.train("tiny-vlm", frames, tmp_path, steps=1, overrides=settings, devices=1)
    agent = onav.load_agent(restless(tmp_path))
    agent.reset("bed")
    answers = [agent.act(seen) for seen in observations(3)]
    assert all(isinstance(each, int if name == "ChunkHead" else onav.Waypoints) for each in answers)
    assert ("waypoint_error" in onav.validate(tmp_path, frames)) == (name == "FlowHead")


def from_elsewhere(seen):
    """The same pose in an odometry frame that began 30 m away, and turned by 2 radians."""
    forward, right = seen["gps"]
    cos, sin = math.cos(2), math.sin(2)
    gps = [30 + forward * cos + right * sin, -7 - forward * sin + right * cos]
    return seen | {"gps": np.array(gps), "compass": seen["compass"] + 2}


@pytest.fixture
def both_agents(trained, once):
    from onav.acting.export.onav_agent import Agent

    exported = once("exported waypoints", lambda out: onav.export(trained("WaypointHead"), out))
    return onav.load_agent(trained("WaypointHead")), Agent(exported)


def test_odometry_need_not_begin_at_zero(both_agents):
    for agent in both_agents:
        agent.reset("bed")
        expected = [agent.act(seen).path for seen in observations(30)]
        agent.reset("bed")
        found = [agent.act(from_elsewhere(seen)).path for seen in observations(30)]
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "factor", "message"),
    [
        ("compass", 180 / math.pi, "radians"),
        ("gps", 100, "metres"),
        ("gps", [1, -1], "left and right"),
    ],
)
def test_odometry_in_other_units_or_axes_is_refused(name, factor, message, both_agents):
    for agent in both_agents:
        agent.reset("bed")
        with pytest.raises((onav.OnavError, ValueError), match=message):
            for seen in observations(14):
                agent.act(seen | {name: seen[name] * factor})


def test_a_robot_may_back_up_at_any_heading(both_agents):
    seen = next(observations(1))
    for agent in both_agents:
        agent.reset("bed")
        agent.act(seen)
        place = np.zeros(2)
        for heading in np.repeat(np.radians([90, 80, 100, 45, 135]), 6):
            place = place - 0.2 * np.array([math.cos(heading), -math.sin(heading)])
            assert agent.act(seen | {"gps": place, "compass": [heading]}).path.shape == (8, 3)


def test_a_masked_chunk_looks_again_where_it_was_blocked_unseen(trained, tmp_path):
    """Its first place prefers a move and then a right turn, and its second a move and a left."""
    saved = load_policy(trained("ChunkHead", skips=True))
    saved.weights["head.logits.bias"] = 50 * torch.tensor(
        [0, 2, 0, 1, 0, 0] + [0, 2, 1, 0, 0, 0] * 3
    )
    saved.weights["head.logits.bias"] = saved.weights["head.logits.bias"].float()
    saved.save(tmp_path / "policy")
    options = {"agent_options": {"execute": 4}, "mask_blocked": True}
    onav.export(tmp_path / "policy", tmp_path / "exported", **options)
    agent = onav.load_agent(tmp_path / "policy", **options)
    first, second = observations(2)
    agent.reset("bed")
    episode = [first, second, second]
    assert [agent.act(seen) for seen in episode] == [1, 1, 3]
    assert without_torch(tmp_path / "exported", episode, tmp_path) == [1, 1, 3]


def test_short_windows_and_the_view_loss_suit_a_policy_that_skips(packed, tmp_path):
    settings = head("WaypointHead", spacing=4) | {"window": 3, "auxiliary.view": 0.3}
    onav.train("tiny-gru", packed, tmp_path, steps=2, overrides=settings, devices=1)
    assert np.isfinite(losses(tmp_path)).all()


def test_dagger_follows_waypoints_and_refuses_velocities(packed, houses, tmp_path):
    brief = {"schedule.steps": 1, "dagger": {"rounds": 1, "episodes": 1}}
    where = ("tiny-gru", packed, houses / "train", houses / "scenes")
    options = {"devices": 1, "runtime": HERE}
    onav.run_dagger(*where, tmp_path / "run", overrides=brief | head("FlowHead"), **options)
    assert load_policy(tmp_path / "run").card.training.rounds
    with pytest.raises(onav.OnavError, match="this policy gives velocities"):
        onav.run_dagger(*where, tmp_path / "no", overrides=brief | head("VelocityHead"), **options)
