"""`--strategy fsdp` against one rank and DDP, with real processes over gloo."""

import json
import shutil
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import safetensors.torch
import torch

import onav
from benchmarks.synthetic import random_samples, write_dataset
from onav.formats.run import checkpoints_of
from onav.policies.saved import load_policy
from onav.spec.recipe import load_recipe
from onav.support.files import is_locked
from onav.training.launch.placement import Placement
from onav.training.rank import run_rank
from onav.training.request import Request
from tests.forked import fork_command
from tests.helpers import (
    ALL_TASKS,
    HERE,
    features,
    json_lines,
    losses,
    same_weights,
    steps_logged,
    wait_until,
)
from tests.policies.variants import VARIANTS
from tests.training.many_runs import run_on_ranks
from tests.vlm.models import small_vlm

pytestmark = pytest.mark.xdist_group("sharding")

# A large epsilon keeps Adam from magnifying the rounding of gradients that are nearly zero.
BASE = {"optimizer.epsilon": 1e-3, "optimizer.clip_norm": 0.5}
FICKLE = VARIANTS["gru"] | {"class_path": "tests.training.policies.Fickle"}
SMALL = {
    "unequal micro-batches": {"policy": VARIANTS["transformer"], "batch_size": 5},
    "idle ranks": {"policy": VARIANTS["gru"], "batch_size": 1},
    "weights that some ranks leave unused": {"policy": FICKLE, "batch_size": 2},
    "auxiliary losses": {"policy": VARIANTS["rim"], "batch_size": 3, **ALL_TASKS},
    "muon": {"policy": VARIANTS["transformer"], "batch_size": 3, "optimizer.muon": True},
}
VLMS = {
    "lora": ("idefics3", {}),
    "everything tuned": ("qwen3_vl", {"tune": "all", "layout": "turns"}),
}
TUNED_BACKBONE = {
    "encoders.rgb": {"class_path": "tests.training.policies.SmallBackbone"},
    "backbone": {"frozen_steps": 2, "frames_at_once": 16},
    "batch_size": 2,
    "window": 16,
}
CASES = [*SMALL, *VLMS, "tuned backbone"]
MOVING = ("everything tuned", "weights that some ranks leave unused", "muon")
VALIDATED = {"validation": {"demonstrations": 2, "every_steps": 2}}


def requests(root, models, frames):
    data = features(root / "data", [3, 30, 7, 12, 1, 19, 5, 4, 6])
    made = {name: ("tiny-gru", data, settings) for name, settings in SMALL.items()}
    for name, (family, options) in VLMS.items():
        settings = small_vlm(models / family, **options) | {"batch_size": 2}
        made[name] = ("tiny-vlm", frames, settings)
    made["tuned backbone"] = ("tiny-finetune", frames, TUNED_BACKBONE)
    every_step = {"checkpoints": {"every_steps": 1, "snapshot_every_steps": 2}}
    return {
        name: Request(load_recipe(recipe, BASE | VALIDATED | every_step | own), (data,), root, 4)
        for name, (recipe, data, own) in made.items()
    }


def run_everything(root, models, frames):
    cases = requests(root, models, frames)

    def case(name, folder, strategy="fsdp", steps=4):
        request = cases[name]
        budget = 4096 if folder == "1" else 32
        recipe = msgspec.structs.replace(request.recipe, step_budget=budget)
        out = root / folder / name
        return replace(request, recipe=recipe, out=out, steps=steps, strategy=strategy)

    for name in CASES:
        run_rank(case(name, "1"), Placement())
    on_two = [case(name, "fsdp 2") for name in CASES]
    on_two += [case(name, "ddp 2", "ddp") for name in VLMS]
    on_two += [case(name, "from fsdp 2 to fsdp 3", steps=2) for name in MOVING]
    on_two += [case(name, "from ddp 2 to fsdp 3", "ddp", steps=2) for name in MOVING]
    on_two += [case("lora", "resumed", steps=2), case("lora", "resumed")]
    run_on_ranks(on_two, 2)

    for folder in ("from fsdp 2 to 1", "from fsdp 2 to ddp 3"):
        shutil.copytree(root / "from fsdp 2 to fsdp 3", root / folder)
    on_three = [case(name, "fsdp 3") for name in CASES]
    for name in MOVING:
        run_rank(case(name, "from fsdp 2 to 1", "ddp"), Placement())
        on_three += [case(name, "from fsdp 2 to fsdp 3"), case(name, "from ddp 2 to fsdp 3")]
        on_three.append(case(name, "from fsdp 2 to ddp 3", "ddp"))
    run_on_ranks(on_three, 3)


@pytest.fixture(scope="module")
def runs(once, models, frames):
    return once("sharded runs", lambda root: run_everything(root, models, frames))


def assert_same_training(one, other):
    expected, found = (json_lines(run / "metrics.jsonl") for run in (one, other))
    assert len(found) == len(expected) == 4
    for line, wanted in zip(found, expected, strict=True):
        for name in ("loss", "gradient_norm", "accuracy"):
            assert line[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-5), name
    assert found[-1]["validation"]["loss"] == pytest.approx(
        expected[-1]["validation"]["loss"], 1e-4
    )
    for name in ("policy", "best", "snapshots/step-00000002"):
        weights = [load_policy(run / name).weights for run in (one, other)]
        torch.testing.assert_close(*weights, rtol=0, atol=2e-5)


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("case", CASES)
def test_sharded_ranks_train_as_one_rank_does(runs, case, ranks):
    assert_same_training(runs / "1" / case, runs / f"fsdp {ranks}" / case)


@pytest.mark.parametrize("case", VLMS)
def test_ddp_trains_a_vlm_as_one_rank_does(runs, case):
    assert_same_training(runs / "1" / case, runs / "ddp 2" / case)


@pytest.mark.parametrize("case", MOVING)
@pytest.mark.parametrize(
    "move", ["fsdp 2 to fsdp 3", "fsdp 2 to ddp 3", "fsdp 2 to 1", "ddp 2 to fsdp 3"]
)
def test_a_run_continues_on_other_ranks_and_under_the_other_strategy(runs, move, case):
    assert_same_training(runs / "1" / case, runs / f"from {move}" / case)


def test_a_resume_on_as_many_ranks_changes_no_bit(runs):
    assert same_weights(runs / "fsdp 2" / "lora", runs / "resumed" / "lora")
    assert losses(runs / "fsdp 2" / "lora") == losses(runs / "resumed" / "lora")


def test_each_rank_writes_its_slices_alone_and_no_pickle(runs):
    run = runs / "fsdp 3" / "everything tuned"
    names = [f"step-0000000{step}.{kind}" for step in (3, 4) for kind in ("ckpt", "shards")]
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == names
    files = sorted((run / "checkpoints" / names[-1]).iterdir())
    assert [path.suffix for path in files] == [".safetensors"] * 3
    held = [sum(x.numel() for x in safetensors.torch.load_file(path).values()) for path in files]
    weights = sum(weight.numel() for weight in load_policy(run).weights.values())
    assert max(held) < 1.1 * weights <= sum(held) / 2.7  # A weight has two moments.
    assert same_weights(run, run / "checkpoints" / names[-2])


@pytest.mark.parametrize("damage", ["flipped", "missing"])
def test_a_damaged_shard_is_noticed_and_the_checkpoint_before_serves(
    runs, tmp_path, damage, caplog
):
    run = shutil.copytree(runs / "fsdp 2" / "idle ranks", tmp_path / "run")
    _, newest = checkpoints_of(run)[0]
    shard = max(newest.with_suffix(".shards").iterdir())
    data = shard.read_bytes()
    shard.unlink()
    if damage == "flipped":
        shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    with pytest.raises(onav.OnavError, match=f"{shard.name} is missing or is not its own"):
        load_policy(newest)
    onav.train(run / "config.yaml", runs / "data", run, steps=4, devices=1)
    assert "Trying the checkpoint before it" in caplog.text
    assert_same_training(runs / "1" / "idle ranks", run)


def test_a_killed_run_goes_on_with_another_number_of_ranks(models, frames, tmp_path):
    settings = small_vlm(models / "idefics3", tune="all") | BASE | {"batch_size": 2}
    options = [
        part for name, value in settings.items() for part in (f"--{name}", json.dumps(value))
    ]

    def train(steps, devices):
        return fork_command(
            "train", "--config", "tiny-vlm", "--data", frames, "--out", tmp_path / "run", *options,
            "--checkpoints.every_steps", 1, "--strategy", "fsdp", "--steps", steps,
            "--devices", devices,
        )  # fmt: skip

    killed = train(10**6, 2)
    wait_until(lambda: steps_logged(tmp_path / "run") >= 3, killed)
    killed.kill()
    killed.communicate(timeout=60)
    wait_until(lambda: not is_locked(tmp_path / "run" / ".lock"))
    last = steps_logged(tmp_path / "run") + 2
    resumed = train(last, 3)
    _, err = resumed.communicate(timeout=300)
    assert resumed.returncode == 0 and "Resuming VLM" in err and "3 cpu rank(s) with a shard" in err
    assert "Warning" not in err
    onav.train("tiny-vlm", frames, tmp_path / "calm", overrides=settings, steps=last, devices=1)
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "calm"), rel=1e-4)


def test_a_loss_that_is_not_finite_names_its_demonstration(tmp_path):
    samples = list(random_samples([9, 4, 3, 2], 6))
    samples[2].arrays["rgb"][1] = np.nan
    data = write_dataset(tmp_path / "data", iter(samples))
    with pytest.raises(onav.OnavError, match=r"The loss of step 1 .*\n  scene2/2 [^\n]*$"):
        onav.train("tiny-gru", data, tmp_path / "run", devices=2, strategy="fsdp")


def test_a_callback_that_needs_whole_checkpoints_is_refused(tmp_path):
    data = features(tmp_path / "data", [3, 4])
    overrides = {"callbacks": [{"class_path": "lightning.pytorch.callbacks.ModelCheckpoint"}]}
    with pytest.raises(onav.OnavError, match="ModelCheckpoint needs whole checkpoints"):
        onav.train(
            "tiny-gru", data, tmp_path / "run", overrides=overrides, devices=2, strategy="fsdp"
        )


def test_dagger_trains_a_sharded_vlm_on_its_own_episodes(models, frames, houses, tmp_path):
    overrides = small_vlm(models / "qwen2_5_vl") | {"schedule.steps": 2}
    overrides |= {"dagger": {"rounds": 1, "episodes": 2, "lanes": 2, "expert_probability": 0.95}}
    where = (frames, houses / "train", houses / "scenes", tmp_path)
    options = {"overrides": overrides, "devices": 2, "strategy": "fsdp", "runtime": HERE}
    result = onav.run_dagger("tiny-vlm", *where, **options)
    assert result["rounds"][0]["demonstrations"] == 2
    assert load_policy(result["policy"]).card.training.step == 4
    assert (tmp_path / "checkpoints" / "step-00000004.shards").is_dir()
