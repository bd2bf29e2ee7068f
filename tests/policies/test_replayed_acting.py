from contextlib import nullcontext

import pytest
import torch

from onav.acting.cuda_graph import ReplayedPolicyStep
from onav.acting.proposals import PolicyStep
from tests import graph_stand_in
from tests.policies.test_policies import random_steps
from tests.policies.variants import KINDS, make_policy


def capture_with(function, monkeypatch):
    graph_stand_in.capture_with(function, monkeypatch)
    monkeypatch.setattr(torch.cuda, "device", nullcontext)


@torch.inference_mode()
def play(policy, kind, device="cpu"):
    """Three lanes that pause and begin again. Returns the moving lanes' logits."""
    advance, logits = kind(policy.to(device), 3, {}), []
    steps, counts = random_steps(policy, (30, 30, 30)), torch.zeros(3, 1, dtype=torch.int64)
    for time in range(30):
        if time % 5 == 4:
            advance.clear(time % 3)
            counts[time % 3] = 0
        moving = [lane for lane in range(3) if (time + lane) % 4]
        step = steps.map(lambda x: x[:, time : time + 1].to(device, copy=True), (1, 1, 1))  # noqa: B023
        step.index.copy_(counts)
        logits.append(advance(step, {0, 1, 2} - set(moving))[moving])
        counts[moving] += 1
    return torch.cat(logits), advance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("variant", [f"{kind} {x}" for kind in KINDS for x in ("frames", "trail")])
def test_the_replayed_step_equals_the_plain_one(variant, device, monkeypatch):
    if device == "cpu":
        capture_with(graph_stand_in.make_graphed_callables, monkeypatch)
    policy = make_policy(variant).eval()
    found, advance = play(policy, ReplayedPolicyStep, device)
    assert advance._graph is not None
    torch.testing.assert_close(found, play(policy, PolicyStep, device)[0], atol=1e-4, rtol=0)


def cannot_capture(*_):
    raise RuntimeError("operation not permitted when stream is capturing")


def stale_graph(function, samples):
    first = function(*samples)
    return lambda *_: first


@pytest.mark.parametrize(
    ("captured", "reason"), [(cannot_capture, "not permitted"), (stale_graph, "logits differ")]
)
def test_a_graph_that_fails_or_differs_is_dropped(captured, reason, monkeypatch, caplog):
    capture_with(captured, monkeypatch)
    policy = make_policy("rim").eval()
    assert torch.equal(play(policy, ReplayedPolicyStep)[0], play(policy, PolicyStep)[0])
    assert caplog.text.count("without cuda_graphs") == 1 and reason in caplog.text


@pytest.mark.gpu
def test_a_policy_that_waits_for_the_gpu_acts_plainly_and_leaves_the_gpu_usable(caplog):
    policy = make_policy("rim").eval()
    policy.blocks[0].register_forward_hook(lambda _, __, output: output / output.max().item())
    found, _ = play(policy, ReplayedPolicyStep, "cuda")
    assert torch.equal(found, play(policy, PolicyStep, "cuda")[0])
    assert caplog.text.count("without cuda_graphs") == 1 and "synchronizing" in caplog.text
    assert torch.randn(9, device="cuda").std() > 0
