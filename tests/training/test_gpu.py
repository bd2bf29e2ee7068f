"""The CUDA paths against the CPU's."""

import os
import warnings

import numpy as np
import pytest
import torch

import onav
from onav.formats.dataset import Dataset
from onav.training.gpu_paths import relative_error
from onav.training.gradient_check import gradient_checks
from tests.helpers import ALL_TASKS, HERE, features, json_lines, losses, run_command
from tests.policies.test_objective import set_up
from tests.training.test_runs import assert_learns_alike

pytestmark = pytest.mark.gpu
DEVICE = torch.device("cuda", 0)
SETTINGS = {"policy.dropout": 0, "step_budget": 40, **ALL_TASKS}


def on_the_cpu(*arguments):
    run_command(*arguments, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})


@pytest.fixture
def train(tmp_path):
    data = features(tmp_path / "data", [25, 9, 3, 12, 7, 30])

    def call(recipe, out, devices=1, steps=4, **settings):
        onav.train(
            recipe,
            data,
            tmp_path / out,
            steps=steps,
            overrides=SETTINGS | settings,
            devices=devices,
        )
        return losses(tmp_path / out)

    return call


@pytest.mark.parametrize("recipe", ["tiny-gru", "tiny-transformer", "tiny-rim"])
def test_each_gpu_path_gives_the_cpus_losses(recipe, train, tmp_path):
    plain = train(recipe, "plain")
    assert train(recipe, "fused", gpu_fused_adamw=True) == pytest.approx(plain, abs=1e-4)
    assert train(recipe, "tf32", tf32=True) == pytest.approx(plain, abs=0.02)
    train(recipe, "auto", precision="auto")
    assert_learns_alike(tmp_path / "auto", tmp_path / "plain", "loss")
    options = [
        "--config", tmp_path / "plain" / "config.yaml", "--data", tmp_path / "data", "--steps", 4,
    ]  # fmt: skip
    on_the_cpu("train", *options, "--out", tmp_path / "cpu")
    assert losses(tmp_path / "cpu") == pytest.approx(plain, abs=1e-3)


def test_the_demos_policy_gives_the_cpus_losses(packed, tmp_path):
    common = ["train", "--config=houses-transformer", "--data", packed, "--steps=3", "--devices=1"]
    common += ["--schedule.steps=50", "--schedule.warmup_steps=0", "--batch_size=36"]  # All of it.
    common += ["--encoders.rgb.width=16", "--encoders.rgb.height=12"]
    common += ["--encoders.depth.width=16", "--encoders.depth.height=12"]
    for precision in ("float32", "auto"):
        run_command(*common, "--precision", precision, "--out", tmp_path / precision)
    on_the_cpu(*common, "--out", tmp_path / "cpu")
    assert losses(tmp_path / "float32") == pytest.approx(losses(tmp_path / "cpu"), abs=5e-3)
    assert_learns_alike(tmp_path / "auto", tmp_path / "cpu", "loss")


def test_the_doctors_checks_of_gradients_pass():
    assert all(check() for _, check in gradient_checks(DEVICE))


@pytest.mark.parametrize("variant", ["rim", "gru"])
def test_a_chunk_is_recomputed_with_the_same_dropout(variant, tmp_path, monkeypatch):
    data, results = features(tmp_path, [12, 7]), []
    for recomputes in (True, False):
        if not recomputes:
            monkeypatch.setattr("onav.training.objective.checkpoint", lambda f, *x, **_: f(*x))
        setup = set_up(data, variant, step_budget=6, **{"policy.dropout": 0.3})
        objective = setup.objective.to(DEVICE)
        torch.manual_seed(1)
        for batch in setup.loader(0).load(0).micro_batches:
            objective(batch.to(DEVICE))[0].sum().backward()
        results.append([p.grad for p in objective.parameters() if p.grad is not None])
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("graphs", [False, True])
def test_a_resumed_run_with_dropout_equals_an_uninterrupted_one(graphs, train):
    settings = {"policy.dropout": 0.2, "cuda_graphs": graphs}
    train("tiny-rim", "resumed", steps=2, **settings)
    resumed = train("tiny-rim", "resumed", **settings)
    assert resumed == pytest.approx(train("tiny-rim", "calm", **settings), abs=1e-4)


@pytest.mark.parametrize(
    ("recipe", "path"), [("tiny-rim", "cuda_graphs"), ("tiny-transformer", "packed_attention")]
)
def test_each_fast_path_is_taken_and_gives_the_plain_losses(recipe, path, train, caplog):
    assert train(recipe, "fast", **{path: True}) == pytest.approx(train(recipe, "plain"), abs=1e-3)
    assert f"without {path}" not in caplog.text


@pytest.fixture
def resnet(tmp_path):
    """Random weights, so that no network is needed."""
    import timm

    torch.manual_seed(0)
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "resnet.pth")
    return f"--encoders.rgb.weights={tmp_path / 'resnet.pth'}"


def test_fine_tuning_gives_the_cpus_losses(frames, resnet, tmp_path, cli):
    common = ["train", "--config=tiny-finetune", resnet, "--data", frames, "--steps=3"]
    assert cli(*common, "--devices=1", "--out", tmp_path / "gpu")[0] == 0
    on_the_cpu(*common, "--out", tmp_path / "cpu")
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=5e-3)


def test_packing_stores_the_cpus_features(houses, demos, resnet, tmp_path, cli):
    common = ["pack", "--config=tiny-finetune", "--backbone.mode=ahead", resnet, "--demos", demos]
    common += ["--scenes", houses / "scenes", "--limit=1", "--sim=builtin", "--workers=0"]
    assert cli(*common, "--out", tmp_path / "gpu")[0] == 0
    on_the_cpu(*common, "--out", tmp_path / "cpu")
    datasets = (Dataset(tmp_path / name) for name in ("gpu", "cpu"))
    found, expected = (each.read(each.entries[0])["rgb"] for each in datasets)
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=1e-3)


def test_evaluation_gives_the_cpus_results(run, houses, tmp_path):
    where = (houses / "val", houses / "scenes")
    onav.evaluate(run, *where, tmp_path / "gpu", limit=4, sample=True, runtime=HERE)
    on_the_cpu(
        *("eval", "--policy", run, "--episodes", where[0], "--scenes", where[1], "--limit=4"),
        *("--sample", "--sim=builtin", "--workers=0", "--out", tmp_path / "cpu"),
    )
    found, expected = (json_lines(tmp_path / name / "episodes.jsonl") for name in ("gpu", "cpu"))
    # Rounding can turn one sampled action into another.
    assert sum(a == b for a, b in zip(found, expected, strict=True)) >= 3


def test_compiled_rim_equals_the_plain_one(train):
    assert train("tiny-rim", "compiled", compile=True) == pytest.approx(
        train("tiny-rim", "plain"), abs=1e-3
    )


def test_the_host_waits_once_in_each_step(train):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            train("tiny-rim", "run", gpu_fused_adamw=True)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    stepping = ("onav/policies/", "onav/data/", "onav/training/module.py")
    waits = [
        w
        for w in caught
        if "synchroniz" in str(w.message) and any(p in w.filename for p in stepping)
    ]
    assert len([w for w in waits if "folder.py" not in w.filename]) == 4


def test_two_gpus_over_nccl_equal_one(train):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    assert train("tiny-rim", "two", devices=2) == pytest.approx(train("tiny-rim", "one"), abs=1e-4)
