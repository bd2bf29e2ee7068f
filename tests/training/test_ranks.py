"""Aligned batches, equal updates and exact resumes, with real processes over gloo."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

import onav
from onav.formats.checkpoint import read_checkpoint
from onav.jobs.children import Child
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.training.launch.placement import Placement
from onav.training.rank import run_rank
from onav.training.request import Request
from tests.forked import ForkedChild, start_children_as
from tests.helpers import ALL_TASKS, GOALS, features, json_lines, losses, same_weights
from tests.policies.variants import VARIANTS
from tests.training.many_runs import run_on_ranks

pytestmark = pytest.mark.xdist_group("ranks")

BASE = {"policy": VARIANTS["transformer"], "optimizer.clip_norm": None, "optimizer.epsilon": 1e-3}
CASES = {
    # name: (lengths, settings)
    "founding bug": (range(3, 35), {"batch_size": 32}),
    "uneven and short last batch": ([3, 30, 7, 12, 1, 19, 5], {"batch_size": 5}),
    "fewer demonstrations than ranks": ([9], {"batch_size": 4}),
    "an idle rank and a frozen first parameter": (
        [9],
        {"policy": VARIANTS["gru"] | {"class_path": "tests.training.policies.FrozenEncoder"}},
    ),
    "windows": ([25, 4, 31], {"window": 6, "policy": VARIANTS["gru"]}),
    "auxiliary": ([3, 14, 7, 12, 1], {"batch_size": 3, "policy": VARIANTS["rim"], **ALL_TASKS}),
    "weighted datasets and a subset": (
        [5, 12, 3, 9, 7, 4, 8],
        {"batch_size": 4, "window": 5, "subset.fraction": 0.8, "dataset_weights": [1, 3]},
    ),
    "validation": (
        [4, 9, 2, 6, 8, 5, 3, 7],
        {"validation.scenes": 1, "augmentation.pose_noise": 0.3},
    ),
}
WITH_DROPOUT = {"batch_size": 3, "policy.dropout": 0.2}


def request(root, data, out, settings, steps=4):
    names = [data, "few"] if "dataset_weights" in settings else [data]
    folders = tuple(root / "data" / name for name in names)
    return Request(load_recipe("tiny-gru", BASE | settings), folders, root / out, steps)


def run_everything(root, packed):
    for name, (lengths, _) in CASES.items():
        features(root / "data" / name, list(lengths))
    features(root / "data" / "few", [6, 11, 2], seed=1)
    np.savez(root / "vectors.npz", **{goal: np.random.rand(5) for goal in GOALS})

    def cases(ranks, **hardware):
        every_step = {"checkpoints": {"every_steps": 1, "keep": 9}, **hardware}
        return [
            request(root, name, f"{ranks}/{name}", settings | every_step)
            for name, (_, settings) in CASES.items()
        ]

    def variant(name):
        settings = {"policy": VARIANTS[name], "batch_size": 3, "window": 4}
        settings |= {"goal_vectors": str(root / "vectors.npz")} if "vectors" in name else {}
        settings |= {"auxiliary.segmentation": 1} if "frames" in name else {}
        made = request(root, "auxiliary", f"variants/{name}", ALL_TASKS | settings, steps=1)
        return replace(made, data=(packed,)) if "frames" in name else made

    mixed = "uneven and short last batch"
    for each in cases(1, loader_workers=0):
        run_rank(each, Placement())
    with_muon = request(root, mixed, "muon on 1", {"optimizer.muon": True})
    run_rank(with_muon, Placement())
    first_half = request(root, mixed, "moved to 3", CASES[mixed][1], steps=2)
    counted = request(
        root, mixed, "counted", {"step_budget": 30, "policy.feedforward": 20_000}, steps=2
    )
    run_on_ranks([*cases(2, step_budget=40), *map(variant, VARIANTS), first_half, counted], 2)
    shutil.copytree(root / "moved to 3", root / "moved to 1")
    run_rank(request(root, mixed, "moved to 1", CASES[mixed][1]), Placement())
    resumes = [
        request(root, mixed, out, WITH_DROPOUT, steps)
        for out, steps in (("straight", 6), ("resumed", 2), ("resumed", 6))
    ]
    # One is a new interpreter, so that its strings have other hashes than its peers'.
    kinds = iter([ForkedChild, Child, ForkedChild])
    start_children_as(lambda *arguments: next(kinds)(*arguments))
    moved = [replace(first_half, steps=4), replace(with_muon, out=root / "muon on 3")]
    run_on_ranks([*cases(3, loader_workers=2), *moved, *resumes], 3)


@pytest.fixture(scope="module")
def runs(once, packed):
    return once("ranks", lambda root: run_everything(root, packed))


def first_gradients(run):
    """After one step, Adam's first moment is a fixed multiple of the gradient."""
    _, content = read_checkpoint(run / "checkpoints" / "step-00000001.ckpt")
    gradients = [state["exp_avg"] / 0.1 for _, state in sorted(content["optimizer"].items())]
    return gradients, content["model"]


def assert_same_training(one, many):
    assert losses(many) == pytest.approx(losses(one), abs=1e-5)
    for name in ("demo_steps", "gradient_norm"):
        first, second = (
            [line[name] for line in json_lines(run / "metrics.jsonl")] for run in (one, many)
        )
        assert second == pytest.approx(first, rel=1e-4)


def test_the_founding_bug_batch_32_on_two_ranks_with_unequal_lengths(runs):
    one, two = runs / "1" / "founding bug", runs / "2" / "founding bug"
    assert [line["demo_steps"] for line in json_lines(two / "metrics.jsonl")] == [
        sum(range(3, 35))
    ] * 4
    assert_same_training(one, two)


@pytest.mark.parametrize("ranks", ["2", "3"])
@pytest.mark.parametrize("case", CASES)
def test_any_ranks_workers_and_micro_batches_give_the_same_losses_and_gradients(runs, case, ranks):
    one, many = runs / "1" / case, runs / ranks / case
    assert_same_training(one, many)
    torch.testing.assert_close(
        first_gradients(many)[0], first_gradients(one)[0], atol=2e-6, rtol=1e-4
    )


def test_validation_counts_each_demonstration_once_on_any_ranks(runs):
    one, *others = (
        json_lines(runs / n / "validation" / "metrics.jsonl")[-1]["validation"] for n in "123"
    )
    assert one["demonstrations"] == 2
    for other in others:
        assert (other["steps"], other["recall"]) == (one["steps"], one["recall"])
        assert other["confusion"] == one["confusion"]
        assert other["loss"] == pytest.approx(one["loss"], abs=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_parameter_gets_a_gradient_under_ddp(runs, variant):
    gradients, model = first_gradients(runs / "variants" / variant)
    assert len(gradients) == sum(not name.endswith(".vectors") for name in model)
    # A weight that only ever multiplies zeros has a gradient of zero, and that is right.
    zero_inputs = {"zero_pose": 2, "one cell": 1}
    allowed = next((n for option, n in zero_inputs.items() if option in variant), 0)
    assert sum(not gradient.any() for gradient in gradients) <= allowed


def test_gradients_are_reduced_once_a_step_however_many_micro_batches(runs):
    parameters = sum(weight.numel() for weight in load_policy(runs / "counted").weights.values())
    reduced = json.loads((runs / "counted" / "reduced.json").read_text())
    assert [shape for shape in reduced if np.prod(shape) > 100] == [[parameters]] * 2


def test_a_resume_on_three_ranks_is_exact_with_dropout(runs):
    assert same_weights(runs / "straight", runs / "resumed")
    assert losses(runs / "straight") == losses(runs / "resumed")


@pytest.mark.parametrize("moved", ["moved to 3", "moved to 1"])
def test_a_run_from_two_ranks_continues_on_another_number(runs, moved):
    assert_same_training(runs / "1" / "uneven and short last batch", runs / moved)


@pytest.mark.parametrize("name", ["dp", "DataParallel", "data_parallel"])
def test_data_parallel_is_refused_with_the_reason(name, tmp_path):
    with pytest.raises(
        onav.OnavError, match="splits a batch's tensors between devices and not its lists"
    ):
        onav.train("tiny-gru", tmp_path, tmp_path, strategy=name)


def test_ranks_that_share_muons_work_make_one_ranks_update(runs):
    alone = load_policy(runs / "muon on 1").weights
    shared = load_policy(runs / "muon on 3").weights
    torch.testing.assert_close(shared, alone, rtol=0, atol=1e-5)
