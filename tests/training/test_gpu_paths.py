"""The paths that GPUs take, in real runs on a CPU, with stand-ins for what needs a GPU."""

from unittest import mock

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import LambdaCallback
from torch.nn import functional as F

import onav
from onav.policies import plain_kernels
from onav.policies.kernels.capture import graph_of
from onav.training import gpu_paths, graphs
from onav.training.gpu_paths import relative_error, replaying_steps
from tests import graph_stand_in
from tests.helpers import ALL_TASKS, features, losses
from tests.policies.test_objective import gradients, set_up

LENGTHS = [20, 17, 9, 9, 2, 1]
PACKED = {"precision": "bf16", "packed_attention": True}


@pytest.fixture
def replays(monkeypatch):
    """Lets the CPU take the path of graphs, in short spans. Returns a spy on their replays."""
    capture = mock.Mock(side_effect=graph_stand_in.make_graphed_callables)
    graph_stand_in.capture_with(capture, monkeypatch)
    monkeypatch.setattr(gpu_paths, "is_gpu", lambda _: True)
    for module in (graphs, gpu_paths):
        monkeypatch.setattr(module, "SPAN", 4)
    spy = mock.Mock(side_effect=graphs._replay)
    monkeypatch.setattr(graphs, "_replay", spy)
    return spy


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("rim", {}),
        ("rim", {"auxiliary": {}, "step_budget": 14}),  # It has chunks, and rows for no graph.
        ("rim no positions", {"step_budget": 30}),
    ],
)
def test_graphs_give_the_plain_losses_and_gradients(variant, settings, replays, tmp_path):
    data = features(tmp_path, LENGTHS)
    plain, graphed = (set_up(data, variant, **settings) for _ in range(2))
    with replaying_steps(graphed.policy, graphed.recipe, bf16=False):
        replays.reset_mock()
        found = gradients(graphed)
    assert replays.called and "unroll" not in vars(graphed.policy)
    with plain_kernels():
        torch.testing.assert_close(found, gradients(plain), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_span_is_computed_again_with_the_same_dropout(bf16, replays, tmp_path):
    """With as many rows as a graph has, the masks are those of the plain steps too."""
    data = features(tmp_path, [8, 8, 8, 8])
    plain, graphed = (set_up(data, "rim", **{"policy.dropout": 0.3}) for _ in range(2))
    results = []
    with replaying_steps(graphed.policy, graphed.recipe, bf16):
        for setup in (graphed, plain):
            replays.reset_mock()
            torch.manual_seed(1)
            with torch.autocast("cpu", enabled=bf16):
                total, found = gradients(setup)
            assert replays.called == (setup is graphed)
            in_blocks = [gradient for name, gradient in found.items() if ".blocks." in name]
            results.append([[total], in_blocks, list(found.values())])
    for found, expected in zip(*results, strict=True):  # Joined, losses would hide gradients.
        assert relative_error(found, expected) < (0.02 if bf16 else 1e-5)


def train(folder, name, recipe="tiny-rim", callbacks=(), **settings):
    if not (folder / "data").exists():
        features(folder / "data", LENGTHS)
    settings = {"policy.dropout": 0, "step_budget": 30, "batch_size": 3, **ALL_TASKS, **settings}
    where = (folder / "data", folder / name)
    onav.train(recipe, *where, steps=3, overrides=settings, devices=1, callbacks=callbacks)
    return losses(folder / name)


def test_graphs_are_captured_only_after_lightning_has_freed_the_workspaces(replays, tmp_path):
    captures = torch.cuda.make_graphed_callables
    with mock.patch.object(CPUAccelerator, "setup", lambda *_: captures.assert_not_called()):
        graphed = train(tmp_path, "usual")
    assert captures.called and replays.call_count > 4  # The comparison at the start takes 4.
    assert graphed == pytest.approx(train(tmp_path, "plain", cuda_graphs=False), abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "is_graphed"),
    [
        ({"callbacks": [Callback()]}, False),
        ({"kernels": "plain"}, False),
        ({"callbacks": [Callback()], "cuda_graphs": True}, True),
    ],
)
def test_only_onavs_own_code_is_put_in_graphs_unasked(settings, is_graphed, replays, tmp_path):
    train(tmp_path, "run", **settings)
    assert replays.called == is_graphed


def test_a_path_that_differs_is_left_out_and_one_that_cannot_apply_is_refused(
    replays, tmp_path, caplog
):
    dropping = {"policy.dropout": 0.2}
    replays.side_effect = lambda graph, places, *given: graph(*given).index_select(0, places)
    found = train(tmp_path, "overwritten", **dropping)
    assert "without cuda_graphs: its results differ from the plain ones" in caplog.text
    assert found == train(tmp_path, "plain", cuda_graphs=False, **dropping)
    with pytest.raises(
        onav.OnavError, match="--packed_attention has no effect but on a Transformer"
    ):
        train(tmp_path, "refused", packed_attention=True)


def test_a_function_that_waits_for_the_gpu_is_refused_before_its_capture(replays, monkeypatch):
    modes = ["default"]
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: modes[-1])
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", modes.append)

    def waiting(_):
        if modes[-1] == "error":
            raise RuntimeError("called a synchronizing CUDA operation")

    with pytest.raises(RuntimeError, match="synchronizing"):
        graph_of(waiting, (torch.ones(1),))
    assert modes[-1] == "default"
    torch.cuda.make_graphed_callables.assert_not_called()


@pytest.fixture
def flash_attention(monkeypatch):
    """Stands in for torch's kernel, which needs a GPU. With `redraws`, its masks go wrong."""

    def kernel(query, key, value, starts, _, *sizes_and_dropout, is_causal, **__):
        def attend():
            lengths = starts.diff().tolist()
            episodes = zip(*(x.transpose(0, 1).split(lengths, 1) for x in (query, key, value)))  # noqa: B905
            options = (None, sizes_and_dropout[-1], is_causal)
            reads = [F.scaled_dot_product_attention(*each, *options) for each in episodes]
            return torch.cat(reads, 1).transpose(0, 1)

        read = attend()
        if spy.redraws:
            again = attend()
            read = read.detach() + (again - again.detach())
        return (read,)

    spy = mock.Mock(side_effect=kernel, redraws=False)
    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", spy)
    monkeypatch.setattr(gpu_paths, "is_gpu", lambda _: True)
    return spy


def test_packed_attention_gives_the_plain_losses(flash_attention, tmp_path):
    packed = train(tmp_path, "packed", "tiny-transformer", **PACKED)
    assert flash_attention.call_count > 1  # The comparison at the start takes one.
    flash_attention.reset_mock()
    plain = train(tmp_path, "plain", "tiny-transformer", precision="bf16")
    assert packed == pytest.approx(plain, abs=0.01) and not flash_attention.called


def test_the_comparison_at_the_start_leaves_the_runs_seed_to_callbacks(flash_attention, tmp_path):
    drawn = []
    drawing = [LambdaCallback(on_train_start=lambda *_: drawn.append(torch.rand(())))]
    for name, packs in (("packed", True), ("plain", False)):
        train(tmp_path, name, "tiny-transformer", drawing, precision="bf16", packed_attention=packs)
    assert flash_attention.called and drawn[0] == drawn[1]


def test_attention_is_never_packed_in_float32(flash_attention, tmp_path, caplog):
    train(tmp_path, "asked", "tiny-transformer", packed_attention=True)
    assert "without packed_attention: it needs bf16" in caplog.text and not flash_attention.called


@pytest.mark.parametrize("redraws", [False, True])
def test_a_kernel_that_draws_other_masks_backwards_is_left_out(
    redraws, flash_attention, tmp_path, caplog
):
    flash_attention.redraws = redraws
    train(tmp_path, "run", "tiny-transformer", **PACKED, **{"policy.dropout": 0.1})
    assert ("other dropout masks" in caplog.text) == redraws
    assert (flash_attention.call_count == 2) == redraws  # Those are the comparisons at the start.


def test_training_never_uses_the_attention_that_plans_for_each_length(tmp_path):
    whole, allowed = F.scaled_dot_product_attention, set()

    def spy(*arguments):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return whole(*arguments)

    with mock.patch.object(F, "scaled_dot_product_attention", spy):
        train(tmp_path, "run", "tiny-transformer")
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()
