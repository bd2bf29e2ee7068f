"""The budget bounds memory and changes no result, and every loss can be learned."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint, get_device_states

import onav
from benchmarks.auxiliary import constant_losses
from benchmarks.synthetic import random_samples, write_dataset
from onav.data.batch import Batch
from onav.policies import plain_kernels
from onav.policies.kernels import dropout
from onav.spec.recipe import load_recipe
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import ALL_TASKS, features, json_lines
from tests.policies.variants import VARIANTS


def set_up(data, variant, **overrides):
    recipe = load_recipe("tiny-gru", {"policy": VARIANTS[variant], **ALL_TASKS, **overrides})
    return Setup(Request(recipe, (data,), data / "unused"))


def gradients(setup):
    total = 0
    for batch in setup.loader(0).load(0).micro_batches:
        losses, _ = setup.objective(batch)
        setup.objective.weighted(losses).backward()
        total += losses.detach()
    return total, {name: p.grad for name, p in setup.objective.named_parameters()}


@pytest.mark.parametrize("variant", ["rim", "rim learned cells", "gru", "lstm", "transformer"])
@pytest.mark.parametrize("window", [None, 7])
def test_the_budget_changes_neither_losses_nor_gradients(variant, window, tmp_path):
    data = features(tmp_path, [20, 17, 9, 9, 2, 1])
    tight = 20 if variant == "transformer" else 5
    whole, cut = (
        gradients(set_up(data, variant, window=window, step_budget=n)) for n in (999, tight)
    )
    torch.testing.assert_close(cut, whole, atol=2e-5, rtol=1e-4)


def checkpoint_as_on_cuda(function, *arguments, **options):
    """Restores the generator only where torch would restore a GPU's, by torch's own search."""

    def on_cuda(leaf):
        return torch.empty(0, device="cuda:0") if torch.is_tensor(leaf) else leaf

    with FakeTensorMode(), mock.patch("torch.cuda.get_rng_state"), mock.patch("torch.cuda.device"):
        gpus, _ = get_device_states(*tree_map(on_cuda, arguments))
    return checkpoint(function, *arguments, preserve_rng_state=bool(gpus), **options)


@pytest.mark.parametrize("variant", ["rim", "gru"])
@pytest.mark.parametrize("dropout_of", ["torch", "onav"])
def test_a_chunk_is_recomputed_with_the_same_dropout(variant, dropout_of, tmp_path, monkeypatch):
    data, results = features(tmp_path, [12, 7]), []
    monkeypatch.setattr(dropout, "_FEWEST_WORTH_IT", 1)
    masks = mock.Mock(side_effect=dropout._masked)
    monkeypatch.setattr(dropout, "_masked", masks)
    for way in (lambda function, *arguments, **_: function(*arguments), checkpoint_as_on_cuda):
        spy = mock.Mock(side_effect=way)
        monkeypatch.setattr("onav.training.objective.checkpoint", spy)
        setup = set_up(data, variant, step_budget=6, **{"policy.dropout": 0.3})
        torch.manual_seed(1)
        masks.reset_mock()
        with plain_kernels(dropout_of == "torch"):
            results.append(gradients(setup))
        assert spy.call_count > 1
    # A mask of onav's is drawn forward, backward, and once more if its chunk is recomputed.
    uses = Counter(call.args[1] for call in masks.call_args_list)
    assert set(uses.values()) == ({2, 3} if dropout_of == "onav" else set())
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-5)


def test_a_5000_step_demonstration_keeps_only_the_budgets_activations(tmp_path):
    data, results, held = features(tmp_path, [5000]), [], []
    for budget in (250, 5000):
        setup = set_up(data, "gru", step_budget=budget, auxiliary={}, **{"policy.layers": 1})
        (batch,) = setup.loader(0).load(0).micro_batches
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t, s=sizes: s.append(t.numel()) or t, lambda t: t
        ):
            losses, _ = setup.objective(batch)
        losses.sum().backward()
        held.append(sum(sizes))
        results.append([p.grad for p in setup.objective.parameters()])
    assert held[0] < 0.06 * held[1]
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-3)


def test_a_transformer_window_over_the_budget_is_refused_naming_both(tmp_path):
    with pytest.raises(onav.OnavError, match=r"window of 40 steps.*step_budget is 30"):
        set_up(features(tmp_path, [50]), "transformer", window=40, step_budget=30)


def test_recurrent_policies_train_on_whole_demonstrations_by_default(tmp_path):
    data = features(tmp_path, [700])
    lengths = {
        v: set_up(data, v).loader(0).load(0).micro_batches[0].steps.lengths
        for v in ("gru", "transformer")
    }
    assert lengths["gru"] == (700,)
    assert sum(lengths["transformer"]) == 700 and max(lengths["transformer"]) <= 500


def test_the_view_asked_for_is_not_also_its_own_negative(tmp_path):
    setup = set_up(features(tmp_path, [4, 2]), "rim")
    (batch,) = setup.loader(0).load(0).micro_batches
    views = torch.eye(4, 6).expand(2, 4, 6)
    batch = Batch(batch.steps, batch.targets | {"target_view": views}, batch.names)
    task = setup.objective.heads[0]
    task.view = torch.nn.Identity()
    output = setup.objective.policy(batch.steps)
    perfect = output._replace(
        recall=output.recall._replace(answers=views[0][batch.targets["query"]])
    )
    # With the positive counted twice, no answer could get below log 2.
    assert task(*task.forward_arguments(perfect, batch, batch)).max() < 1e-3


@pytest.mark.parametrize("recipe", ["tiny-gru", "tiny-transformer", "tiny-rim"])
def test_each_policy_overfits_a_few_demonstrations(recipe, tmp_path):
    data = features(tmp_path / "data", [6, 8, 10], width=16)
    overrides = {"policy.dropout": 0, "optimizer.learning_rate": 5e-3}
    onav.train(recipe, data, tmp_path / "run", steps=60, overrides=overrides, devices=1)
    scores = onav.validate(tmp_path / "run", data)
    assert scores["accuracy"] == 1 and scores["loss"] < 0.05


def learned_and_constant(recipe, data, out, overrides):
    onav.train(recipe, data, out, overrides=overrides, devices=1)
    setup = Setup(Request(load_recipe(recipe, overrides), (data,), out))
    return json_lines(out / "metrics.jsonl")[-1]["validation"], constant_losses(setup)


def test_map_category_and_segmentation_losses_beat_a_constant_on_held_out_houses(packed, tmp_path):
    overrides = {
        "auxiliary": {"map": 4, "categories": 4, "segmentation": 4},
        "validation.scenes": 2,
        "augmentation.mirror": True,
        "policy": {"dropout": 0, "frame_channels": [16, 32]},
        "optimizer.learning_rate": 4e-3,
        "schedule": {"steps": 100, "decay": "linear"},
        "batch_size": 2,
    }
    learned, constant = learned_and_constant("tiny-transformer", packed, tmp_path, overrides)
    for name in ("map_loss", "categories_loss", "segmentation_loss"):
        assert learned[name] < constant[name], name


def test_segmentation_is_refused_without_the_goal(packed):
    with pytest.raises(onav.OnavError, match="needs stored frames and the goal"):
        set_up(packed, "gru few inputs", **{"auxiliary.segmentation": 1})


@pytest.mark.parametrize("recipe", ["tiny-rim", "tiny-gru"])
def test_the_view_loss_beats_chance_where_the_view_follows_from_the_pose(recipe, tmp_path):
    """Real houses need more training than a test has: benchmarks/auxiliary.py measures those."""
    samples = list(random_samples([8] * 40, 2))
    for sample in samples:
        sample.arrays["rgb"] = sample.arrays["gps"].astype("float16")
    data = write_dataset(tmp_path / "data", iter(samples))
    overrides = {"auxiliary.view": 1, "validation.scenes": 1, "schedule.steps": 30}
    learned, constant = learned_and_constant(recipe, data, tmp_path / "run", overrides)
    assert learned["view_loss"] < 0.7 * constant["view_loss"]
