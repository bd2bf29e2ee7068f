"""What rollouts teach, with every kind of policy."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import onav
from onav.data.collator import collate
from onav.data.corpus import Stored
from onav.data.credit import StepCredit
from onav.data.pipeline import assemble
from onav.data.rollouts import advantages_in
from onav.formats.dataset import Dataset
from onav.policies import PolicySpec
from onav.policies.saved import load_policy
from onav.spec.episode import Outcome
from onav.spec.rounds import Reinforce
from onav.training.clipped_objective import ClippedObjective
from tests.helpers import HERE, json_lines
from tests.rounds.policies import ZIGZAG, OpenDice
from tests.vlm.models import small_vlm

BRIEFLY = {
    "reinforce": {"episodes": 3, "rollouts": 4, "rounds": 1, "epochs": 1, "lanes": 4},
    "reinforce.reward": "tests.rounds.rewards.Share",
    "batch_size": 6,
}
DICE = {"policy.class_path": "tests.rounds.policies.OpenDice"}


def head(name):
    return {"policy.action_head": {"class_path": f"onav.policies.{name}"}}


@pytest.fixture
def improve(short, houses, tmp_path):
    """Clone for a step with `policy`'s settings, and then reinforce with `settings` too."""

    def call(policy, settings={}, recipe="tiny-gru", data=short, **options):  # noqa: B006
        cloned = onav.train(recipe, data, tmp_path / "cloned", overrides=policy, steps=1, devices=1)
        where = (cloned, houses / "train", houses / "scenes", tmp_path / "run")
        options = {"overrides": policy | BRIEFLY | settings, "devices": 1, **options}
        return onav.reinforce(recipe, *where, runtime=HERE, **options)

    return call


def assert_training_saw_the_probabilities_of_play(run):
    first, second, *_ = json_lines(run / "metrics.jsonl")
    assert first["kl_divergence"] < 1e-9 < second["kl_divergence"]
    assert first["gradient_norm"] > 0


@pytest.mark.parametrize(
    "recipe",
    [
        "base: tiny-gru\npolicy: {dropout: 0.5}\naugmentation: {mirror: true, pose_noise: 1}",
        "base: tiny-transformer\npolicy: {inputs: [rgb, depth, goal, previous_action, trail]}",
        "base: tiny-rim\nwindow: 4",
        "base: tiny-gru\npolicy: {action_head: {class_path: onav.policies.ChunkHead}}",
        "base: tiny-gru\npolicy: {action_head: {class_path: tests.rounds.policies.Dropping}}",
    ],
    ids=["augmented", "transformer", "windows", "chunks", "own dropout"],
)
def test_training_sees_the_probabilities_that_play_had(recipe, improve, tmp_path):
    (tmp_path / "mine.yaml").write_text(recipe)
    settings = {"reinforce.temperature": 0.7, "reinforce.learning_rate": 0.01}
    improve({}, settings, recipe=tmp_path / "mine.yaml")
    assert_training_saw_the_probabilities_of_play(tmp_path / "run")


def test_they_are_the_same_when_blocked_actions_are_masked(improve, short, demos, houses, tmp_path):
    overrides = {"packing": {"blocked_steps": "drop", "overlong": "cut"}}
    options = {"protocol": short.parent / "short.yaml", "overrides": overrides, "runtime": HERE}
    onav.pack(demos, houses / "scenes", tmp_path / "data", limit=6, **options)
    settings = {"reinforce.episodes": 12, "batch_size": 24, "reinforce.learning_rate": 0.01}
    improve({}, settings, data=tmp_path / "data")
    assert_training_saw_the_probabilities_of_play(tmp_path / "run")
    played = Dataset(tmp_path / "run" / "rounds" / "01" / "rendered")
    assert any((played.read(each)["probabilities"][:, 1] == 0).any() for each in played.entries)
    shutil.rmtree(tmp_path / "run")
    with pytest.raises(onav.OnavError, match="cannot learn from a weight for collisions"):
        improve({}, {"reinforce.reward": {"collisions": -1}}, data=tmp_path / "data")


def test_a_recipe_whose_policy_would_act_otherwise_is_refused(improve):
    with pytest.raises(onav.OnavError, match=r"policy\.recency: False there, True now"):
        improve({}, {"policy.recency": True}, recipe="tiny-transformer")


@pytest.fixture
def short_frames(once, short, demos, houses):
    options = {"config": "frames", "protocol": short.parent / "short.yaml", "runtime": HERE}
    options["overrides"] = {"packing.overlong": "cut"}
    return once("brief frames", lambda to: onav.pack(demos, houses / "scenes", to, **options))


@pytest.mark.parametrize("ranks", [1, 2], ids=["whole", "sharded"])
def test_a_vision_language_policy_learns_from_advantages(
    ranks, improve, models, short_frames, tmp_path
):
    vlm = small_vlm(models / "qwen2_5_vl", window=4)
    options = {"recipe": "tiny-vlm", "data": short_frames, "devices": ranks, "strategy": "fsdp"}
    improve(vlm, {"reinforce.learning_rate": 0.01}, **options)
    assert_training_saw_the_probabilities_of_play(tmp_path / "run")


def test_so_does_a_policy_that_tunes_its_backbone(improve, short_frames, tmp_path):
    settings = {"reinforce.learning_rate": 0.01, "reinforce.episodes": 1, "batch_size": 2}
    improve({}, settings, recipe="tiny-finetune", data=short_frames)
    assert_training_saw_the_probabilities_of_play(tmp_path / "run")


@pytest.mark.parametrize("learn_from", ["advantage", "best"])
@pytest.mark.parametrize("action", [2, 3])
@pytest.mark.parametrize("policy", [{}, DICE], ids=["gru", "the user's"])
def test_a_policy_comes_to_do_what_is_rewarded(policy, action, learn_from, improve):
    settings = {
        "reinforce.reward": {"class_path": "tests.rounds.rewards.Share", "action": action},
        "reinforce.learn_from": learn_from,
        "reinforce.learning_rate": 0.2 if policy else 0.005,
        "reinforce.rounds": 5,
        "reinforce.epochs": 3,
    }
    first, *_, last = (tally["mean_reward"] for tally in improve(policy, settings)["rounds"])
    assert last > first + 0.1


def test_a_flow_head_learns_from_its_best_rollouts_and_has_no_advantages(improve, tmp_path):
    with pytest.raises(onav.OnavError, match="gives no probability .* to best"):
        improve(head("FlowHead"))
    assert improve(head("FlowHead"), {"reinforce.learn_from": "best"})["policy"]
    before, after = (load_policy(tmp_path / name).weights for name in ("cloned", "run"))
    assert not torch.equal(before["head.condition.weight"], after["head.condition.weight"])


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (head("WaypointHead"), "always acts alike"),
        (ZIGZAG, "always acts alike"),
        ({"policy.class_path": "tests.rounds.policies.Dice"}, "must define action_logits too"),
    ],
)
def test_a_policy_without_probabilities_is_refused(policy, message, improve, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        improve(policy)
    assert not (tmp_path / "run").exists()


def test_the_best_rollout_alone_is_imitated_and_never_a_stop_that_failed(improve, tmp_path):
    fewest_steps = {"reinforce.reward": {"steps": -1}, "reinforce.learn_from": "best"}
    improve({}, fewest_steps | {"reinforce.rollouts": 2})
    entries = Dataset(tmp_path / "run" / "rounds" / "01" / "rendered").entries
    pairs = zip(entries[::2], entries[1::2], strict=True)
    lengths = [sorted(each.steps for each in pair) for pair in pairs]
    assert not any(each.success for each in entries)
    taught = [max(1, best - 1) if best < other else 1 for best, other in lengths]
    assert [line["demo_steps"] for line in json_lines(tmp_path / "run" / "metrics.jsonl")] == [
        sum(taught)
    ]


def test_advantages_are_taken_within_an_episode_and_share_one_scale():
    def group(name, *rewards):
        entries = [
            SimpleNamespace(key=f"{name}{n}", outcome=Outcome(0, reward))
            for n, reward in enumerate(rewards)
        ]
        return [Stored(None, entry) for entry in entries]

    found = advantages_in([group("a", 0, 4), group("b", 10, 11), group("c", 0.1, 0.1, 0.1)])
    scale = np.sqrt(8.5 / 7)
    expected = {"a0": -2, "a1": 2, "b0": -0.5, "b1": 0.5, "c0": 0, "c1": 0, "c2": 0}
    assert found == pytest.approx({key: value / scale for key, value in expected.items()}, abs=0)


def walks(episodes, random):
    """Rollouts on a line of 40 steps. Each strays by chance, and ends as far off as it strayed."""
    groups = []
    for number in range(episodes):
        groups.append([])
        for attempt in range(4):
            strays = random.random(40) < 0.2
            distances = 1 + 0.25 * np.append(0, strays.cumsum())
            arrays = {"distances": distances[:-1], "gps": np.zeros((40, 2)), "strays": strays}
            outcome = Outcome(number, float(-distances[-1]))
            entry = SimpleNamespace(key=f"{number}-{attempt}", outcome=outcome)
            groups[-1].append(Stored(SimpleNamespace(read=lambda _, own=arrays: own), entry))
    return groups


def test_a_horizon_blames_the_steps_that_lost_ground_and_not_their_whole_rollout():
    groups = walks(60, np.random.default_rng(0))
    rollouts = [stored for group in groups for stored in group]
    arrays = [stored.dataset.read(None) for stored in rollouts]
    strays = np.concatenate([each["strays"] for each in arrays])
    whole = np.repeat(list(advantages_in(groups).values()), 40)
    by_step = np.concatenate(list(map(StepCredit(groups, 2, 40).of, rollouts, arrays)))
    assert np.corrcoef(strays, by_step)[0, 1] < -0.7 < -0.25 < np.corrcoef(strays, whole)[0, 1] < 0
    assert np.mean(by_step**2) == pytest.approx(1)


def test_with_a_single_episode_nothing_is_fitted_and_its_outcome_fades_backward():
    (group,) = walks(1, np.random.default_rng(0))
    credit = StepCredit([group], 10, 40)
    for stored, whole in zip(group, advantages_in([group]).values(), strict=True):
        found = credit.of(stored, stored.dataset.read(None))
        assert np.sign(found[-1]) == np.sign(whole)
        np.testing.assert_allclose(found, found[-1] * 0.9 ** np.arange(39, -1, -1), atol=1e-9)


@pytest.mark.parametrize(
    ("reward", "horizon"),
    [
        ("spl", 15),
        (Reinforce().reward, 15),
        ({"success": 1, "steps": -1}, 15),
        ("ndtw", None),
        ({"class_path": "a.B"}, None),
    ],
)
def test_by_default_only_a_reward_that_progress_foretells_has_a_horizon(reward, horizon):
    assert Reinforce(reward=reward).horizon_in_steps() == horizon


@pytest.mark.parametrize(
    ("then", "advantage", "gain", "has_gradient"),
    [
        (0.25, 2, 2, True),
        (0.1, 2, 2.4, False),
        (0.1, -2, -5, True),
        (0.5, 2, 1, True),
        (0.5, -2, -1.6, False),
    ],
)
def test_the_ratio_is_clipped_only_in_the_direction_of_the_advantage(
    then, advantage, gain, has_gradient
):
    policy = OpenDice(PolicySpec({}, ("bed",), 5))
    policy.logits.data.zero_()
    inputs = assemble({}, [[0, 0]], [0], 0, [-1]) | {"index": np.zeros(1, np.int64)}
    targets = {
        "labels": np.array([1]),
        "probabilities": np.float32([[0.2, then, 0.2, 0.6 - then, 0, 0]]),
        "advantage": np.float32([advantage]),
        "weights": np.float32([1]),
    }
    sums = ClippedObjective(policy, 99, 1.0, 0.2)(collate([inputs], ["one"], [targets]))
    sums.losses.backward()
    assert sums.losses.item() == pytest.approx(-gain)
    assert bool(policy.logits.grad.any()) == has_gradient
