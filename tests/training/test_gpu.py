"""The CUDA paths against the CPU's. Each run is a command in a new process, as a user's is."""

import gzip
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import onav
from onav.formats.dataset import Dataset
from onav.policies import RIM
from tests.helpers import ALL_TASKS, HERE, ROOT, features, json_lines, losses, run_command, start
from tests.training.test_runs import assert_learns_alike
from tests.vlm.models import small_vlm

pytestmark = pytest.mark.gpu
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
LENGTHS = [45, 9, 3, 12, 37, 30, 1, 18]
SETTINGS = {"policy.dropout": 0, "step_budget": 160, **ALL_TASKS}


def as_options(settings):
    return [f"--{name}={json.dumps(value)}" for name, value in settings.items()]


def run_together(*commands):
    """Each is its arguments and its environment. Returns what each said, which is no warning."""
    processes = [start(*arguments, env=variables) for arguments, variables in commands]
    said = [process.communicate(timeout=900)[1] for process in processes]
    for process, text in zip(processes, said, strict=True):
        assert process.returncode == 0, text
        assert "goes on without" not in text and "Warning" not in text, text
    return said


@pytest.fixture
def training(tmp_path):
    data = features(tmp_path / "data", LENGTHS)

    def command(recipe, out, on_cpu=False, steps=4, devices=1, **settings):
        arguments = ["train", "--config", recipe, "--data", data, "--out", tmp_path / out]
        arguments += ["--steps", steps, "--devices", devices, *as_options(SETTINGS | settings)]
        return arguments, NO_GPU if on_cpu else None

    return command


def traced(run):
    trace = json.loads(gzip.decompress((run / "traces" / "rank-0.json.gz").read_bytes()))
    return [event.get("name") for event in trace["traceEvents"]]


@pytest.mark.parametrize("recipe", ["tiny-gru", "tiny-transformer", "tiny-rim"])
def test_each_precision_gives_the_cpus_losses(recipe, training, tmp_path):
    run_together(
        training(recipe, "cpu", on_cpu=True),
        training(recipe, "float32"),
        training(recipe, "tf32", tf32=True),
        training(recipe, "auto", precision="auto"),
    )
    expected = losses(tmp_path / "cpu")
    assert losses(tmp_path / "float32") == pytest.approx(expected, abs=1e-3)
    assert losses(tmp_path / "tf32") == pytest.approx(expected, abs=0.02)
    assert_learns_alike(tmp_path / "auto", tmp_path / "cpu", "loss")


def test_the_demos_policy_gives_the_cpus_losses(packed, tmp_path):
    common = ["train", "--config=houses-transformer", "--data", packed, "--steps=3", "--devices=1"]
    common += ["--schedule.steps=50", "--schedule.warmup_steps=0", "--batch_size=36"]  # All of it.
    common += ["--encoders.rgb.width=16", "--encoders.rgb.height=12"]
    common += ["--encoders.depth.width=16", "--encoders.depth.height=12"]
    run_together(
        ([*common, "--precision=float32", "--out", tmp_path / "float32"], None),
        ([*common, "--precision=auto", "--out", tmp_path / "auto"], None),
        ([*common, "--precision=float32", "--out", tmp_path / "cpu"], NO_GPU),
    )
    assert losses(tmp_path / "float32") == pytest.approx(losses(tmp_path / "cpu"), abs=5e-3)
    assert_learns_alike(tmp_path / "auto", tmp_path / "cpu", "loss")


def test_rim_is_on_graphs_by_default_and_learns_what_it_does_without(training, tmp_path):
    validating = {"validation": {"demonstrations": 2, "every_steps": 2}, "profile_steps": 1}
    plainly = {"cuda_graphs": False, "gpu_fused_adamw": False}
    run_together(
        training("tiny-rim", "usual", **validating),
        training("tiny-rim", "plain", **validating, **plainly),
    )
    assert losses(tmp_path / "usual") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)
    assert "cudaGraphLaunch" in traced(tmp_path / "usual")
    assert "cudaGraphLaunch" not in traced(tmp_path / "plain")


def test_a_resumed_run_with_dropout_equals_an_uninterrupted_one(training, tmp_path):
    dropping = {"policy.dropout": 0.2}
    run_together(
        training("tiny-rim", "resumed", steps=2, **dropping),
        training("tiny-rim", "calm", **dropping),
    )
    run_together(training("tiny-rim", "resumed", **dropping))
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "calm"), abs=1e-4)


class WaitingRIM(RIM):
    def __init__(self, spec, **options):
        super().__init__(spec, **options)
        self.blocks[0].register_forward_hook(lambda _, __, output: output / output.max().item())


def test_a_rim_that_waits_for_the_gpu_trains_without_graphs(training, tmp_path):
    settings = {"policy.class_path": "tests.training.test_gpu.WaitingRIM", "policy.dropout": 0.2}
    arguments, _ = training("tiny-rim", "asked", cuda_graphs=True, **settings)
    with start(*arguments) as asked:
        run_together(training("tiny-rim", "plain", **settings))
        said = asked.communicate(timeout=900)[1]
    assert asked.returncode == 0 and "goes on without cuda_graphs" in said, said
    assert losses(tmp_path / "asked") == pytest.approx(losses(tmp_path / "plain"), abs=1e-4)


def test_packed_attention_gives_the_plain_losses(training, tmp_path):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("this GPU has no bf16")
    settings = {"precision": "bf16", "profile_steps": 1}
    run_together(
        training("tiny-transformer", "packed", packed_attention=True, **settings),
        training("tiny-transformer", "plain", **settings),
    )
    assert losses(tmp_path / "packed") == pytest.approx(losses(tmp_path / "plain"), abs=0.02)
    padded = "aten::scaled_dot_product_attention"
    assert padded in traced(tmp_path / "plain") and padded not in traced(tmp_path / "packed")


def test_compiled_rim_equals_the_plain_one(training, tmp_path):
    run_together(
        training("tiny-rim", "compiled", compile=True),
        training("tiny-rim", "plain", cuda_graphs=False),
    )
    assert losses(tmp_path / "compiled") == pytest.approx(losses(tmp_path / "plain"), abs=1e-3)


def test_the_host_waits_twice_in_each_step(training, tmp_path):
    run_together(training("tiny-rim", "run", steps=6, profile_steps=2))
    names = traced(tmp_path / "run")
    assert names.count("cudaStreamSynchronize") == names.count("cudaEventSynchronize") == 2
    for line in json_lines(tmp_path / "run" / "metrics.jsonl"):
        assert 0 < line["forward_backward_seconds"] < line["seconds"]
        assert line["peak_gpu_memory_gib"] > 0


@pytest.mark.parametrize("steps", [4, 6])
def test_a_traced_run_ends_cleanly(steps, training):
    """Without CUPTI's teardown, about half of such processes crash as they exit."""
    run_together(*(training("tiny-rim", f"{n}", steps=steps, profile_steps=1) for n in range(4)))


@pytest.fixture
def resnet(tmp_path):
    """Random weights, so that no network is needed."""
    import timm

    torch.manual_seed(0)
    torch.save(timm.create_model("resnet18").state_dict(), tmp_path / "resnet.pth")
    return f"--encoders.rgb.weights={tmp_path / 'resnet.pth'}"


def test_fine_tuning_on_augmented_frames_gives_the_cpus_losses(frames, resnet, tmp_path):
    common = ["train", "--config=tiny-finetune", resnet, "--data", frames, "--steps=3"]
    common += ["--devices=1", "--step_budget=64", "--augmentation.draw_per=step"]
    run_together(
        ([*common, "--loader_workers=4", "--out", tmp_path / "gpu"], None),
        ([*common, "--out", tmp_path / "cpu"], NO_GPU),
    )
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), abs=1e-3)
    validating = ["validate", "--policy", tmp_path / "gpu", "--data", frames, "--json"]
    expected = json.loads(run_command(*validating, env=NO_GPU))["loss"]
    assert onav.validate(tmp_path / "gpu", frames)["loss"] == pytest.approx(expected, abs=1e-4)


def test_packing_stores_the_cpus_features(houses, demos, resnet, tmp_path):
    common = ["pack", "--config=tiny-finetune", "--backbone.mode=ahead", resnet, "--demos", demos]
    common += ["--scenes", houses / "scenes", "--limit=1", "--sim=builtin"]
    run_together(
        ([*common, "--out", tmp_path / "gpu"], None), ([*common, "--out", tmp_path / "cpu"], NO_GPU)
    )
    datasets = (Dataset(tmp_path / name) for name in ("gpu", "cpu"))
    found, expected = (each.read(each.entries[0])["rgb"] for each in datasets)
    np.testing.assert_allclose(found, expected, rtol=1e-2, atol=1e-3)


def test_evaluation_gives_the_cpus_results(run, houses, tmp_path):
    common = ["eval", "--policy", run, "--episodes", houses / "val", "--scenes", houses / "scenes"]
    common += ["--limit=4", "--sample", "--sim=builtin", "--workers=0"]
    run_together(
        ([*common, "--cuda_graphs", "--out", tmp_path / "graphs"], None),
        ([*common, "--out", tmp_path / "cpu"], NO_GPU),
    )
    where = (houses / "val", houses / "scenes")
    onav.evaluate(run, *where, tmp_path / "gpu", limit=4, sample=True, runtime=HERE)
    expected = json_lines(tmp_path / "cpu" / "episodes.jsonl")
    for name in ("gpu", "graphs"):
        found = json_lines(tmp_path / name / "episodes.jsonl")
        # Rounding can turn one sampled action into another.
        assert sum(a == b for a, b in zip(found, expected, strict=True)) >= 3


def two_ranks_on_one_gpu(arguments):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = list(map(str, [*torchrun, "-m", "tests.training.over_gloo", *arguments]))
    first_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": first_gpu}
    return subprocess.Popen(command, cwd=ROOT, env=variables)


def test_two_ranks_that_share_a_gpu_equal_one(training, tmp_path):
    arguments, _ = training("tiny-rim", "two", devices=2, profile_steps=1)
    with two_ranks_on_one_gpu(arguments) as ranks:
        run_together(training("tiny-rim", "one"))
    assert ranks.returncode == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)
    assert "cudaGraphLaunch" in traced(tmp_path / "two")
    assert all(line["exchange_seconds"] for line in json_lines(tmp_path / "two" / "metrics.jsonl"))


def test_two_gpus_over_nccl_equal_one(training, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    run_together(training("tiny-rim", "two", devices=2), training("tiny-rim", "one"))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-4)


@pytest.fixture
def sharding(models, frames, tmp_path):
    def command(out, devices, steps):
        arguments = ["train", "--config", "tiny-vlm", "--data", frames, "--out", tmp_path / out]
        arguments += ["--devices", devices, "--steps", steps, "--strategy", "fsdp"]
        return [*arguments, *as_options(small_vlm(models / "qwen3_vl", tune="all"))], None

    return command


def test_a_vlm_sharded_over_two_gpus_equals_one_and_resumes(sharding, tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    run_together(sharding("one", 1, 4), sharding("two", 2, 2))
    run_together(sharding("two", 2, 4))
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=5e-3)


def test_a_vlm_sharded_on_a_shared_gpu_equals_one_and_resumes(sharding, tmp_path):
    with two_ranks_on_one_gpu(sharding("two", 2, 2)[0]) as first:
        run_together(sharding("one", 1, 4))
    assert first.returncode == 0
    assert two_ranks_on_one_gpu(sharding("two", 2, 4)[0]).wait() == 0
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), rel=5e-3)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "qwen3_vl"])
def test_a_vlm_gives_the_cpus_losses(family, models, frames, tmp_path):
    def command(out, variables, **options):
        settings = small_vlm(models / family, tune="all", window=3, **options) | {"step_budget": 64}
        arguments = ["train", "--config", "tiny-vlm", "--data", frames, "--out", tmp_path / out]
        return [*arguments, "--devices", 1, *as_options(settings)], variables

    run_together(command("cpu", NO_GPU), command("gpu", None), command("bf16", None, dtype="bf16"))
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=5e-3)
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "cpu"), rel=0.05)


@pytest.mark.parametrize("head", ["ChunkHead", "WaypointHead", "FlowHead"])
def test_each_head_gives_the_cpus_losses_and_acts_on_graphs(head, packed, houses, tmp_path):
    common = ["train", "--config=tiny-gru", "--data", packed, "--steps=3", "--devices=1"]
    common += [f"--policy.action_head.class_path=onav.policies.{head}", "--policy.dropout=0"]
    common += ["--validation.scenes=1"]
    run_together(
        ([*common, "--out", tmp_path / "cpu"], NO_GPU),
        ([*common, "--out", tmp_path / "gpu"], None),
        ([*common, "--precision=bf16", "--out", tmp_path / "bf16"], None),
    )
    assert losses(tmp_path / "gpu") == pytest.approx(losses(tmp_path / "cpu"), rel=1e-3)
    assert losses(tmp_path / "bf16") == pytest.approx(losses(tmp_path / "cpu"), rel=0.05)
    playing = ["eval", "--policy", tmp_path / "gpu", "--episodes", houses / "val", "--limit=2"]
    playing += ["--scenes", houses / "scenes", "--sim=builtin", "--workers=0", "--cuda_graphs"]
    run_together(([*playing, "--out", tmp_path / "results"], None))
