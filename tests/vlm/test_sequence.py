"""One pass, acting step by step, and transformers itself all read the same sequence."""

import pytest
import torch
import transformers

from onav.policies.vlm import attention
from onav.spec.streams import Stream
from tests.vlm.episodes import (
    COLOUR,
    GOAL_IMAGE,
    by_transformers,
    episode,
    in_one_pass,
    policy_of,
    step_by_step,
)
from tests.vlm.models import FAMILIES, SMOLVLM

GOALS = ("the chair by the door", "bed", "Turn left, pass the sofa, and wait — at the café.")


def tokens_for(family):
    return 12 if family.startswith("qwen") else 4


def assert_same(first, second, tolerance=1e-4):
    torch.testing.assert_close(first, second, atol=tolerance, rtol=0)


def assert_acts_as_it_trains(policy, lengths, tolerance=1e-4):
    episodes = [episode(policy, n, GOALS[seed], seed) for seed, n in enumerate(lengths)]
    trained = in_one_pass(policy, episodes)
    assert_same(step_by_step(policy, episodes), list(trained), tolerance)
    assert trained[0].std(0).min() > 10 * tolerance, "the steps must differ"


@pytest.mark.parametrize("window", [None, 2])
def test_real_smolvlm_acts_as_it_trains(window):
    policy = policy_of(SMOLVLM, frame_tokens=1, window=window, tune="lora")
    assert_acts_as_it_trains(policy, (5, 3), tolerance=1e-3)


def test_real_smolvlm_gives_the_logits_of_transformers():
    policy = policy_of(SMOLVLM, frame_tokens=4, tune="lora")
    shown = episode(policy, 3)
    model = transformers.AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    sizes = {"max_image_size": {"longest_edge": 128}, "image_seq_len": 4}
    processor = transformers.AutoProcessor.from_pretrained(
        SMOLVLM, do_image_splitting=False, do_resize=False, **sizes
    )
    assert_same(in_one_pass(policy, [shown])[0], by_transformers(model, processor, shown), 1e-3)


@pytest.mark.parametrize("streams", [{}, {"imagegoal": GOAL_IMAGE}], ids=["text", "image"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_transformers(models, family, streams):
    policy = policy_of(models / family, streams, frame_tokens=tokens_for(family))
    shown = episode(policy, 4)
    model = transformers.AutoModelForImageTextToText.from_pretrained(models / family)
    expected = by_transformers(model, policy.base.processor, shown)
    assert_same(in_one_pass(policy, [shown])[0], expected)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window": 1},
        {"window": 3, "layout": "compact"},
        {"window": 2, "past_actions": False, "layers": 2, "vision_layers": 2},
        {"layout": "compact", "past_actions": False, "action_head": "mlp"},
        {"window": 4, "inputs": ("rgb", "back_rgb", "gps", "previous_action")},
    ],
    ids=str,
)
def test_acting_step_by_step_gives_the_logits_of_one_pass(models, family, options, monkeypatch):
    monkeypatch.setattr(attention, "_FEWEST_QUERIES", 20)
    streams = {"back_rgb": COLOUR, "imagegoal": GOAL_IMAGE} if "inputs" in options else {}
    policy = policy_of(models / family, streams, frame_tokens=tokens_for(family), **options)
    assert_acts_as_it_trains(policy, (13, 7, 4))


def test_a_window_hides_earlier_steps_and_never_the_prompt(models):
    policy = policy_of(models / "idefics3", frame_tokens=1, layers=1, window=3)
    shown = episode(policy, 8)
    (before,) = in_one_pass(policy, [shown])

    def changed_steps(**changes):
        (after,) = in_one_pass(policy, [shown | changes])
        return ((after - before).abs().amax(1) > 1e-5).nonzero().flatten().tolist()

    frames = shown["rgb"].copy()
    frames[2] = 0
    assert changed_steps(rgb=frames) == [2, 3, 4]
    assert changed_steps(goal_text=episode(policy, 8, "the bed by the door")["goal_text"]) == [
        *range(8)
    ]


@pytest.mark.parametrize("past_actions", [True, False])
def test_past_actions_are_read_only_if_they_are_shown(models, past_actions):
    policy = policy_of(models / "idefics3", frame_tokens=1, past_actions=past_actions)
    shown = episode(policy, 4)
    other = shown | {"previous_action": shown["previous_action"].copy()}
    other["previous_action"][2] = other["previous_action"][2] % 6 + 1
    first, second = in_one_pass(policy, [shown, other])
    assert_same(first[:2], second[:2])
    assert torch.allclose(first[2:], second[2:], atol=1e-4) != past_actions


def test_the_memory_of_acting_is_bounded_by_the_window(models):
    def size(max_steps, window):
        policy = policy_of(models / "idefics3", max_steps=max_steps, window=window)
        return sum(part.numel() for part in policy.initial_memory(1))

    assert size(500, 8) == size(50, 8) < size(50, 16) < size(50, None) < size(500, None)


def test_a_point_as_the_goal_is_read_without_being_named(models):
    point = Stream("float32", (2,), "vector", goal="point")
    policy = policy_of(models / "idefics3", {"beacon": point}, frame_tokens=1)
    shown = episode(policy, 3)
    first, second = in_one_pass(policy, [shown, shown | {"beacon": shown["beacon"] + 1}])
    assert not torch.allclose(first, second, atol=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_in_bf16_acting_stays_near_float32(models, family):
    options = {"frame_tokens": 4, "tune": "lora", "window": 3}
    exact = policy_of(models / family, **options)
    rounded = policy_of(models / family, dtype="bf16", **options)
    shown = [episode(exact, 6)]
    (expected,) = in_one_pass(exact, shown)
    (found,) = step_by_step(rounded, shown, lanes=1)
    assert rounded.initial_memory(1)[0].dtype == torch.bfloat16
    assert 0 < (found - expected).norm() < 0.1 * expected.norm()
