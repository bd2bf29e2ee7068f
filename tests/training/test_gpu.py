"""The CUDA paths against the CPU's."""

import warnings

import pytest
import torch

import onav
from tests.helpers import ALL_TASKS, features, losses, run_command

pytestmark = pytest.mark.gpu
SETTINGS = {"policy.dropout": 0, "step_budget": 40, **ALL_TASKS}


@pytest.fixture
def train(tmp_path):
    data = features(tmp_path / "data", [25, 9, 3, 12, 7, 30])

    def call(recipe, out, devices=1, **settings):
        onav.train(
            recipe, data, tmp_path / out, steps=4, overrides=SETTINGS | settings, devices=devices
        )
        return losses(tmp_path / out)

    return call


@pytest.mark.parametrize("recipe", ["tiny-gru", "tiny-transformer", "tiny-rim"])
def test_each_gpu_path_gives_the_cpus_losses(recipe, train, tmp_path, monkeypatch):
    plain = train(recipe, "plain")
    assert train(recipe, "fused", gpu_fused_adamw=True) == pytest.approx(plain, abs=1e-4)
    assert train(recipe, "tf32", tf32=True) == pytest.approx(plain, abs=0.02)
    assert train(recipe, "auto", precision="auto") == pytest.approx(plain, abs=0.1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    options = [
        "--config", tmp_path / "plain" / "config.yaml", "--data", tmp_path / "data", "--steps", 4,
    ]  # fmt: skip
    run_command("train", *options, "--out", tmp_path / "cpu")
    assert losses(tmp_path / "cpu") == pytest.approx(plain, abs=1e-3)


def test_the_demos_policy_gives_the_cpus_losses(packed, tmp_path, monkeypatch):
    common = ["train", "--config=houses-transformer", "--data", packed, "--steps=3", "--devices=1"]
    common += ["--schedule.steps=50"]
    for precision in ("float32", "auto"):
        run_command(*common, "--precision", precision, "--out", tmp_path / precision)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run_command(*common, "--out", tmp_path / "cpu")
    assert losses(tmp_path / "float32") == pytest.approx(losses(tmp_path / "cpu"), abs=5e-3)
    assert losses(tmp_path / "auto") == pytest.approx(losses(tmp_path / "cpu"), abs=0.1)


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
