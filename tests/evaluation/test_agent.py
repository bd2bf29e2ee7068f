import subprocess
import sys

import numpy as np
import pytest
import torch

import onav
from onav.acting.runner import PolicyRunner
from onav.encoders import SmallFrames
from onav.encoders.perception import Perception
from onav.policies.building import pipeline_of
from onav.policies.saved import load_policy
from onav.spec.acting_options import ActingOptions
from onav.spec.sensors import Observation
from tests.forked import run_program
from tests.helpers import FLAT_EPISODES

HM3D = {"chair": 0, "bed": 1, "plant": 2, "toilet": 3, "tv_monitor": 4, "sofa": 5}
MP3D = {"chair": 0, "table": 1, "sofa": 5, "bed": 6}


def observations(step=0, **changes):
    random = np.random.default_rng(step)
    return {
        "rgb": random.integers(256, size=(48, 64, 3), dtype=np.uint8),
        "depth": random.random((48, 64, 1), np.float32),
        "gps": np.float32([step, 0]),
        "compass": np.float32([0]),
    } | changes


def logits_after(agent, goal, **changes):
    agent.reset(goal=goal)
    assert agent.act(observations(**changes)) in range(6)
    return agent._runner._lanes[0].proposed.tolist()


def test_an_integer_goal_needs_its_datasets_table(run):
    plain = onav.load_agent(run)
    bed = logits_after(plain, "bed")
    assert bed != logits_after(plain, "sofa")
    assert logits_after(onav.load_agent(run, goal_table=HM3D), 1) == bed
    assert logits_after(onav.load_agent(run, goal_table=MP3D), 6) == bed
    assert (
        logits_after(onav.load_agent(run, goal_table=FLAT_EPISODES), None, objectgoal=np.array([1]))
        == bed
    )
    with pytest.raises(onav.OnavError, match="not trained to find table"):
        onav.load_agent(run, goal_table=MP3D).reset(goal=1)
    with pytest.raises(onav.OnavError, match="means different things"):
        plain.reset(goal=1)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"depth": np.full((48, 64, 1), 3.0)}, "scaled to 0 to 1"),
        ({"rgb": np.zeros((480, 640, 3), np.uint8)}, r"trained on rgb of shape \(48, 64, 3\)"),
        ({"rgb": np.zeros((48, 64, 3))}, "must be uint8"),
        ({"gps": [np.nan, 0]}, "not finite"),
    ],
)
def test_observations_are_checked(changes, complaint, run):
    with pytest.raises(onav.OnavError, match=complaint):
        logits_after(onav.load_agent(run), "bed", **changes)


def test_after_a_blocked_step_the_policy_waits_and_the_action_is_masked(run):
    saved = load_policy(run)
    policy = saved.build()
    policy.head[-1].bias.data += policy.head[-1].bias.new_tensor([0, 30, 20, 10, 0, 0])

    def play(odometry, **options):
        runner = PolicyRunner(
            policy,
            Perception.stored(saved.card.inputs, saved.folder),
            pipeline_of(saved.card, policy),
            ActingOptions(**options),
            1,
        )
        runner.reset(0, "bed", 0)
        frames = {"rgb": observations()["rgb"], "depth": observations()["depth"][..., 0]}
        actions = [
            runner.decide({0: Observation(frames, (x, 0), turn)})[0].action for x, turn in odometry
        ]
        return actions, runner._lanes[0]

    slipping = [(0, 0), (0.004, 0), (0.004, 0.004), (0.004, -0.5), (0.25, -0.5)]
    assert play(slipping)[0] == play(slipping, mask_blocked=True)[0] == [1] * 5
    actions, lane = play(slipping, mask_blocked=True, odometry_tolerance=0.01)
    assert (actions, lane.index) == ([1, 2, 3, 1, 1], 3)

    # It remembers what it would if it had turned right at once.
    policy.head[-1].bias.data[3] += 90
    runner = PolicyRunner(
        policy,
        Perception.stored(saved.card.inputs, saved.folder),
        pipeline_of(saved.card, policy),
        ActingOptions(),
        1,
    )
    runner.reset(0, "bed", 0)
    frames = {"rgb": observations()["rgb"], "depth": observations()["depth"][..., 0]}
    for x, turn in (slipping[0], *slipping[3:]):
        runner.decide({0: Observation(frames, (x, 0), turn)})
        policy.head[-1].bias.data[3] -= 90 * (turn == 0)
    np.testing.assert_allclose(runner._lanes[0].proposed, lane.proposed, atol=1e-4)


def test_a_temperature_sharpens_the_probabilities(run):
    saved = load_policy(run)
    frames = {"rgb": observations()["rgb"], "depth": observations()["depth"][..., 0]}

    def probabilities(temperature):
        heuristics = ActingOptions(sample=True, temperature=temperature)
        perception = Perception.stored(saved.card.inputs, saved.folder)
        policy = saved.build()
        runner = PolicyRunner(policy, perception, pipeline_of(saved.card, policy), heuristics, 1)
        runner.reset(0, "bed", 0)
        return runner.decide({0: Observation(frames, (0, 0), 0)})[0].probabilities

    squared = probabilities(1) ** 2
    np.testing.assert_allclose(probabilities(0.5), squared / squared.sum())
    for options in ({"temperature": 0.5}, {"temperature": 0, "sample": True}):
        with pytest.raises(onav.OnavError, match="temperature"):
            onav.load_agent(run, **options)


def test_deployment_loads_no_simulator_and_no_trainer(run):
    program = f"import sys, onav; onav.load_agent({str(run)!r}); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert not loaded & {"habitat_sim", "onav.sim.builtin", "trimesh", "lightning"}


@pytest.fixture(scope="module")
def camera_only(once, packed):
    overrides = {"policy.inputs": ["rgb", "goal", "previous_action"]}
    return once(
        "camera_only",
        lambda out: onav.train("tiny-gru", packed, out, overrides=overrides, steps=1, devices=1),
    )


def preferring(run, biases, **options):
    agent = onav.load_agent(run, **options)
    agent._runner._policy.head[-1].bias.data += torch.tensor(biases)
    agent.reset(goal="bed")
    return agent


def test_an_agent_asks_only_for_what_its_policy_reads(run, camera_only, monkeypatch):
    sensors, encode = [], SmallFrames.encode
    monkeypatch.setattr(
        SmallFrames, "encode", lambda self, *a: sensors.append(self.sensor) or encode(self, *a)
    )
    agents = [onav.load_agent(camera_only, sample=True, mask_blocked=m) for m in (None, False)]
    for agent in agents:
        agent.reset(goal="bed")
    for step in range(8):
        seen = observations(step)
        assert agents[0].act({"rgb": seen["rgb"]}) == agents[1].act(seen)
    assert agents[0].observation_names == ("rgb",) and set(sensors) == {"rgb"}
    with pytest.raises(onav.OnavError, match="reads gps, and the observations have only rgb"):
        logits_after(onav.load_agent(run), "bed", gps=None, compass=None)


def test_constant_poses_never_make_the_mask_stop_the_agent(camera_only, caplog):
    agent = preferring(camera_only, [50, 60, 20, 10, 40, 30])
    assert [agent.act(observations()) for _ in range(8)] == [1, 2, 3, 1, 1, 1, 1, 1]
    assert caplog.text.count("gps and compass stayed the same") == 1
    # Once they change, a blocked move is masked as in evaluation.
    assert [agent.act(observations(1)) for _ in range(2)] == [1, 0]


def test_an_agent_that_starts_at_a_wall_turns_away_from_it(camera_only, caplog):
    agent = preferring(camera_only, [0, 60, 20, 10, 0, 0])
    actions = [agent.act(observations(compass=[turned])) for turned in (0, 0, 0.5)]
    assert actions == [1, 2, 1] and not caplog.text


@pytest.mark.parametrize(
    "choice",
    [
        "pass",
        "backends.fp32_precision = 'tf32'",
        "backends.cuda.matmul.fp32_precision = 'tf32'; backends.cudnn.conv.fp32_precision = 'ieee'",
        "torch.set_float32_matmul_precision('medium')",
    ],
)
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_acting_is_in_float32_and_keeps_the_users_precision(choice, run):
    program = f"""
import torch, onav
from torch import backends
from tests.evaluation.test_agent import observations
{choice}
def precisions():
    operators = (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn)
    return [each.fp32_precision for each in operators]
agent, before, during = onav.load_agent({str(run)!r}), precisions(), []
agent._runner._policy.register_forward_hook(lambda *_: during.extend(precisions()))
agent.reset(goal="bed")
agent.act(observations())
assert (during, precisions()) == (["ieee"] * 3, before)
"""
    run_program(program)
