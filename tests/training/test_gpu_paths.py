"""The forms that GPUs run, as far as a CPU can run them."""

from unittest import mock

import pytest
import torch
from torch.nn import functional as F

import onav
from onav.policies import plain_kernels
from onav.policies.kernels import replay
from onav.policies.kernels.attention import attention, jagged_attention
from onav.training.gpu_paths import relative_error, replaying_steps
from tests.helpers import ALL_TASKS, features, losses
from tests.policies.test_objective import gradients, set_up

LENGTHS = [20, 17, 9, 9, 2, 1]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("rim", {}),
        ("rim", {"auxiliary": {}, "step_budget": 7}),
        ("rim", {"window": 3, "batch_size": 6}),  # It has more rows than the largest shape.
        ("rim no positions", {"step_budget": 30}),
    ],
)
def test_static_shapes_give_the_plain_losses_and_gradients(variant, settings, tmp_path):
    data = features(tmp_path, LENGTHS)
    plain, static = (set_up(data, variant, **settings) for _ in range(2))
    with replaying_steps(static.objective.policy, static.recipe, bf16=False):
        with mock.patch.object(replay._Replay, "apply", wraps=replay._Replay.apply) as replayed:
            found = gradients(static)
        assert replayed.called == ("window" not in settings)
    with plain_kernels():
        torch.testing.assert_close(found, gradients(plain), atol=2e-5, rtol=1e-4)
    assert "read" not in vars(static.objective.policy)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_step_is_computed_again_with_the_same_dropout(bf16, tmp_path):
    """With as many rows as a shape has, the masks are those of the plain steps too."""
    data, results = features(tmp_path, [6, 6, 6, 6]), []
    for is_static in (False, True):
        setup = set_up(data, "rim", **{"policy.dropout": 0.3})
        static = replaying_steps(setup.objective.policy, setup.recipe, bf16)
        with static if is_static else plain_kernels():
            torch.manual_seed(1)
            watching = mock.patch.object(replay._Replay, "apply", wraps=replay._Replay.apply)
            with torch.autocast("cpu", enabled=bf16), watching as spy:
                total, found = gradients(setup)
        assert spy.called == is_static
        in_blocks = [gradient for name, gradient in found.items() if ".blocks." in name]
        results.append([[total], in_blocks, list(found.values())])
    for plain, static in zip(*results, strict=True):  # Joined, the losses would hide the gradients.
        assert relative_error(static, plain) < (0.02 if bf16 else 1e-5)


def train(folder, name, recipe="tiny-rim", devices=1, **settings):
    settings = {"policy.dropout": 0, "step_budget": 30, "batch_size": 3, **ALL_TASKS, **settings}
    onav.train(recipe, folder / "data", folder / name, steps=3, overrides=settings, devices=devices)
    return losses(folder / name)


def test_two_ranks_on_static_shapes_learn_what_one_plain_rank_does(tmp_path, capfd):
    features(tmp_path / "data", LENGTHS)
    static = train(tmp_path, "static", devices=2, cuda_graphs=True)
    # A path that differs is left out, and the losses are then equal for that reason.
    assert "without cuda_graphs" not in capfd.readouterr().err
    assert static == pytest.approx(train(tmp_path, "plain"), abs=1e-4)


def test_a_path_that_differs_is_left_out_and_one_that_cannot_apply_is_refused(tmp_path, caplog):
    features(tmp_path / "data", LENGTHS)
    dropping = {"policy.dropout": 0.2}
    forgetful = mock.Mock(get_state=torch.get_rng_state)  # It never restores a state.
    with mock.patch.object(replay, "generator_of", lambda _: forgetful):
        found = train(tmp_path, "asked", cuda_graphs=True, **dropping)
    assert "without cuda_graphs: its results differ from the plain ones" in caplog.text
    assert found == train(tmp_path, "plain", **dropping)
    with pytest.raises(
        onav.OnavError, match="--packed_attention has no effect but on a Transformer"
    ):
        train(tmp_path, "refused", packed_attention=True)


def test_jagged_attention_keeps_episodes_and_heads_apart():
    """On a CPU, torch's jagged attention cannot be causal, so both sides are run without that."""
    whole = F.scaled_dot_product_attention
    packed = [torch.randn(sum(LENGTHS), 8) for _ in range(3)]
    episodes = zip(*(x[None].split(LENGTHS, dim=1) for x in packed), strict=True)
    expected = torch.cat([attention(*episode, heads=2, dropout=0)[0] for episode in episodes])
    spy = mock.Mock(side_effect=lambda *jagged, **_: whole(*jagged))
    with mock.patch("onav.policies.kernels.attention.F", scaled_dot_product_attention=spy):
        torch.testing.assert_close(jagged_attention(LENGTHS, *packed, 2, 0.25), expected)
    assert spy.call_args.kwargs == {"dropout_p": 0.25, "is_causal": True}


def test_training_never_uses_the_attention_that_plans_for_each_length(tmp_path):
    features(tmp_path / "data", LENGTHS)
    whole, allowed = F.scaled_dot_product_attention, set()

    def spy(*arguments):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return whole(*arguments)

    with mock.patch.object(F, "scaled_dot_product_attention", spy):
        train(tmp_path, "run", "tiny-transformer")
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()
