"""What a run leaves behind, and how it starts and continues."""

import json
import shutil

import numpy as np
import pytest
import torch

import onav
from benchmarks.synthetic import random_samples, write_dataset
from onav.formats.checkpoint import DamagedCheckpoint, read_checkpoint
from onav.policies.family import chosen_settings
from onav.policies.losses.map import MapLoss
from onav.policies.saved import load_policy
from onav.spec.data_spec import DataSpec
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.training import optimizer as optimization
from onav.training.objective import Objective
from tests.helpers import GOALS, features, json_lines, losses, same_weights
from tests.policies.variants import make_policy

LENGTHS = [5, 9, 3, 12, 7, 4, 8, 6]


@pytest.fixture
def data(tmp_path):
    return features(tmp_path / "data", LENGTHS)


@pytest.fixture
def train(data, tmp_path):
    def call(out="run", steps=6, data=data, init=None, resume=None, **overrides):
        settings = {"batch_size": 3, "checkpoints.every_steps": 2, **overrides}
        options = {
            "steps": steps,
            "overrides": settings,
            "init": init,
            "resume": resume,
            "devices": 1,
        }
        return onav.train("tiny-transformer", data, tmp_path / out, **options).parent

    return call


def assert_learns_alike(run, reference, name):
    """Both train on one batch throughout. They may differ by a tenth of what is learned."""
    found, expected = ([x[name] for x in json_lines(r / "metrics.jsonl")] for r in (run, reference))
    learned = expected[0] - expected[-1]
    assert learned > 0.02
    assert found == pytest.approx(expected, abs=0.1 * learned)


def test_the_run_folder(train):
    run = train(
        checkpoints={"snapshot_every_steps": 3}, validation={"demonstrations": 2, "every_steps": 1}
    )
    assert sorted(p.name for p in run.glob("checkpoints/*")) == [
        "step-00000004.ckpt",
        "step-00000006.ckpt",
    ]
    assert sorted(p.name for p in run.glob("policy/*")) == [
        "README.md",
        "config.json",
        "model.safetensors",
    ]
    assert [load_policy(p).card.training.step for p in sorted(run.glob("snapshots/*"))] == [3, 6]
    assert torch.load(run / "checkpoints" / "step-00000006.ckpt", weights_only=True)["step"] == 6
    assert same_weights(run, run / "checkpoints" / "step-00000006.ckpt")
    lines = json_lines(run / "metrics.jsonl")
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6]
    assert min(line["seconds"] for line in lines) > 0
    assert lines[0]["demo_steps"] + lines[1]["demo_steps"] + lines[0]["validation"]["steps"] == sum(
        LENGTHS
    )
    assert (
        load_policy(run / "best").card.training.step
        == min(lines, key=lambda x: x["validation"]["loss"])["step"]
    )
    assert load_recipe(run / "config.yaml").batch_size == 3


def test_held_out_scenes_are_the_same_for_every_seed_and_not_trained_on(train):
    cards = [
        load_policy(train(f"s{seed}", 1, seed=seed, validation={"scenes": 1})).card
        for seed in (0, 1)
    ]
    assert (
        cards[0].training.scenes == cards[1].training.scenes and len(cards[0].training.scenes) == 3
    )


def test_a_resume_continues_the_data_and_accepts_other_hardware_and_logging(train):
    train("resumed", steps=2)
    resumed = train("resumed", loader_workers=0, step_budget=999, checkpoints={"keep": 1})
    straight = train("straight")
    assert same_weights(resumed, straight) and losses(resumed) == losses(straight)
    shutil.rmtree(resumed / "policy")
    assert same_weights(train("resumed"), straight)


def test_muon_resumes_exactly_and_takes_orthogonal_steps(train):
    muon = {"optimizer": {"muon": True, "weight_decay": 0}}
    before = load_policy(train("resumed", steps=1, batch_size=8, **muon)).weights
    after = load_policy(train("resumed", steps=2, batch_size=8, **muon)).weights
    assert same_weights(
        train("resumed", batch_size=8, **muon), train("straight", batch_size=8, **muon)
    )
    sizes = torch.linalg.svdvals(after["blocks.0.expand.weight"] - before["blocks.0.expand.weight"])
    assert sizes[20] > 0.5 * sizes[0]


def test_muon_leaves_the_auxiliary_heads_to_adam():
    policy, recipe = make_policy("rim"), load_recipe("tiny-rim", {"optimizer.muon": True})
    loss = MapLoss(DataSpec(load_protocol("hm3d-small"), {}, ()))
    loss.build(policy)
    objective = Objective(policy, 9, {"map": (loss, 1)})
    *_, group = optimization.make_optimizer(objective, recipe, torch.device("cpu")).param_groups
    assert group["muon"] and group["params"] and set(group["params"]) <= set(policy.parameters())


def test_checkpoints_are_also_written_by_time(train):
    run = train(steps=3, checkpoints={"every_minutes": 1e-9, "every_steps": 99, "keep": 9})
    assert len(list(run.glob("checkpoints/*"))) == 3


@pytest.mark.parametrize("damage", ["cut", "flipped bit"])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, train, caplog):
    newest = train(steps=4) / "checkpoints" / "step-00000004.ckpt"
    content = bytearray(newest.read_bytes())
    start = content.index(load_policy(newest).weights["head.1.weight"].numpy().tobytes())
    content[start] ^= 1
    newest.write_bytes(content[:start] if damage == "cut" else content)
    assert same_weights(train(), train("straight"))
    assert "step-00000004.ckpt is damaged" in caplog.text
    logged = json_lines(newest.parents[1] / "metrics.jsonl")
    assert [line["step"] for line in logged] == [1, 2, 3, 4, 5, 6]


def test_no_flipped_bit_in_a_checkpoints_directory_goes_unseen(train):
    path = train(steps=1) / "checkpoints" / "step-00000001.ckpt"
    sound, expected, refused = path.read_bytes(), read_checkpoint(path)[1], 0
    start = sound.index(b"PK\x01\x02")
    for place in [*range(start + 60, start + 200), *range(len(sound) - 100, len(sound))]:
        content = bytearray(sound)
        content[place] ^= 1 << place % 8
        path.write_bytes(content)
        try:
            found = read_checkpoint(path)[1]
        except DamagedCheckpoint:
            refused += 1
        else:
            torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=0)
    assert refused > 50


def test_a_run_is_never_silently_started_again(train, tmp_path):
    with pytest.raises(onav.OnavError, match="no checkpoint at"):
        train(resume=tmp_path / "nothing.ckpt")
    for path in train().glob("checkpoints/*"):
        path.write_bytes(b"")
    with pytest.raises(onav.OnavError, match="no sound checkpoint"):
        train()


def test_a_named_checkpoint_continues_in_another_folder(train):
    straight = train("straight")
    assert same_weights(
        train("branch", resume=straight / "checkpoints" / "step-00000004.ckpt"), straight
    )


def test_changed_settings_or_data_are_refused_showing_both(train, data, tmp_path):
    train(steps=1)
    with pytest.raises(
        onav.OnavError,
        match=r"dropout: 0.1 in the checkpoint, 0.0 now\n  seed: 0 in the checkpoint, 1 now",
    ):
        train(seed=1, **{"policy.dropout": 0})
    other = features(tmp_path / "other", LENGTHS, seed=1)
    before, now = (onav.inspect(each)["fingerprint"] for each in (data, other))
    with pytest.raises(onav.OnavError, match=f"data: .*{before}.*{now}"):
        train(data=other)
    train(data=shutil.move(data, tmp_path / "moved"))


def test_a_checkpoint_from_before_a_setting_existed_resumes_with_its_default(train, tmp_path):
    train(steps=1)
    (path,) = tmp_path.glob("run/checkpoints/*")
    content = torch.load(path, weights_only=True)
    del content["card"]["training"]["settings"]["optimizer"]["muon"]
    del content["card"]["policy"]["action_head"]
    chosen = chosen_settings(load_policy(path).card)
    torch.save(content, path)
    assert chosen_settings(load_policy(path).card) == chosen and chosen["batch_size"] == 3
    with pytest.raises(onav.OnavError, match="muon: False in the checkpoint, True now"):
        train(steps=2, **{"optimizer.muon": True})
    assert load_policy(train(steps=2)).card.training.step == 2


def test_a_non_finite_loss_names_its_demonstration_and_touches_no_weight(train, tmp_path):
    samples = list(random_samples(LENGTHS, 6))
    samples[6].arrays["rgb"][2, 0] = np.inf
    poisoned = write_dataset(tmp_path / "poisoned", iter(samples))
    with pytest.raises(onav.OnavError, match="weights were not changed") as refusal:
        train(data=poisoned, steps=8, batch_size=2, checkpoints={"every_steps": 1})
    assert [line.split()[0] for line in str(refusal.value).splitlines()[1:]] == ["scene2/6"]
    checkpoints = list(tmp_path.glob("run/checkpoints/*"))
    assert checkpoints
    for path in checkpoints:
        assert all(weight.isfinite().all() for weight in load_policy(path).weights.values())


def test_damage_in_a_shard_stops_training_from_a_loader_thread(train, data):
    shard = data / "shards" / "000000.tar"
    content = bytearray(shard.read_bytes())
    content[3000] ^= 1
    shard.write_bytes(content)
    with pytest.raises(onav.OnavError, match=r"000000.tar is damaged at sample 000000-00000"):
        train(loader_workers=2)


def test_out_of_memory_names_the_setting(train):
    with pytest.raises(onav.OnavError, match="Out of memory. Lower step_budget, which is 4096"):
        train(policy={"class_path": "tests.training.policies.Greedy", "width": 8})


def test_the_schedule(train, caplog):
    run = train(
        schedule={"steps": 6, "warmup_steps": 2, "decay": "linear"},
        optimizer={"learning_rate": 1e-3},
    )
    rates = [line["learning_rate"] for line in json_lines(run / "metrics.jsonl")]
    assert rates == pytest.approx([5e-4, 1e-3, 1e-3, 7.5e-4, 5e-4, 2.5e-4])
    with pytest.raises(onav.OnavError, match="past the schedule's end at step 6"):
        train("long", 7, schedule={"steps": None, "epochs": 2, "decay": "cosine"})
    train("warm", 1, schedule={"warmup_steps": 51})
    assert "warm-up of 51 steps is longer than the schedule of 50" in caplog.text


def test_gradients_are_clipped(train):
    run = train(steps=1, optimizer={"clip_norm": 0.01})
    moments = torch.load(run / "checkpoints" / "step-00000001.ckpt")["optimizer"].values()
    assert float(
        torch.cat([m["exp_avg"].flatten() / 0.1 for m in moments]).norm()
    ) == pytest.approx(0.01, rel=1e-3)


def test_accumulating_micro_batches_still_steps(train):
    assert losses(train("split", step_budget=12, **{"policy.dropout": 0})) == pytest.approx(
        losses(train("whole", **{"policy.dropout": 0})), abs=1e-4
    )
    assert not same_weights(
        train("one", steps=1, step_budget=12), train("two", steps=2, step_budget=12)
    )


def test_norms_and_biases_get_no_weight_decay():
    policy = make_policy("rim")
    groups = optimization.make_optimizer(
        Objective(policy, 9), load_recipe("tiny-rim"), torch.device("cpu")
    ).param_groups
    decay = {id(p): group["weight_decay"] for group in groups for p in group["params"]}
    for module in policy.modules():
        for name, parameter in module.named_parameters(recurse=False):
            exempt = isinstance(module, torch.nn.LayerNorm) or name == "bias"
            assert decay[id(parameter)] == (0 if exempt else 0.01)


def test_validate_gives_the_loss_that_training_saw(train, data, cli):
    settings = {"batch_size": 8, "policy.dropout": 0, "stop_weight": 5}
    before = train("a", 1, **settings)
    scores = json.loads(cli("validate", "--policy", before, "--data", data, "--json")[1])
    line = json_lines(train("b", 2, **settings) / "metrics.jsonl")[1]
    assert (scores["loss"], scores["accuracy"]) == pytest.approx(
        (line["loss"], line["accuracy"]), abs=1e-5
    )
    assert (
        load_policy(before).card.training.inflection_weight
        == onav.inspect(data)["inflection_weight"]
    )


@pytest.mark.parametrize("kind", ["Transformer", "RIM", "GRU", "LSTM"])
def test_bf16_trains_close_to_float32_and_auto_follows_the_hardware(kind, train, monkeypatch):
    policy = {"class_path": f"onav.policies.{kind}", "width": 16, "layers": 1, "dropout": 0}
    settings = {
        "precision": "auto",
        "policy": policy,
        "auxiliary": {"view": 1, "map": 1, "categories": 1},
        "batch_size": len(LENGTHS),  # Every step has the same data, so only learning lowers a loss.
        "optimizer.learning_rate": 0.01,
    }
    runs = []
    for available in (False, True):
        monkeypatch.setattr(optimization, "has_bf16", lambda device, answer=available: answer)
        runs.append(train(str(available), 4, **settings))
    assert [load_policy(run).card.training.precision for run in runs] == ["float32", "bf16"]
    assert_learns_alike(runs[1], runs[0], "loss")
    assert_learns_alike(runs[1], runs[0], "action_loss")
    assert losses(runs[1]) != losses(runs[0])


def test_fine_tuning_matches_goals_by_name_and_adds_new_ones(train, tmp_path):
    first = load_policy(train("first"))
    other = features(tmp_path / "other", LENGTHS, goals=("sofa", "apple"))
    tuned = load_policy(
        train("tuned", 1, other, init=tmp_path / "first", optimizer={"learning_rate": 1e-9})
    )
    assert tuned.card.goals == (*GOALS, "apple")
    for name, weight in first.weights.items():
        torch.testing.assert_close(tuned.weights[name][: len(weight)], weight, atol=1e-6, rtol=0)


def test_fine_tuning_names_the_options_that_differ(train, caplog):
    first = train("first", 1)
    for name, old, new in (("width", 48, 64), ("heads", 2, 4)):
        with pytest.raises(
            onav.OnavError, match=f"there:\n  policy.{name}: {old} there, {new} now$"
        ):
            train(name, 1, init=first, policy={name: new})
    train("blind", 1, init=first, policy={"zero_pose": True, "dropout": 0})
    assert "policy.zero_pose: False there, True now" in caplog.text and "dropout" not in caplog.text


def test_a_run_never_claims_what_its_data_does_not_have(train, packed, tmp_path):
    recipe = load_recipe(train(steps=1, data=packed) / "config.yaml")
    assert (recipe.encoders["rgb"]["width"], recipe.packing.blocked_steps) == (16, "drop")
    on_features = load_recipe(train("features", 1) / "config.yaml")
    assert load_protocol(on_features.protocol) == load_protocol("mp3d-2021")
    with pytest.raises(onav.OnavError, match="encoders.depth is null"):
        train("no depth", **{"encoders.depth": None})
    (tmp_path / "r.yaml").write_text("base: tiny-gru\nencoders: {depth: null}")
    with pytest.raises(onav.OnavError, match="encoders.depth is null"):
        onav.train(tmp_path / "r.yaml", packed, tmp_path / "no depth", devices=1)


def test_goal_vectors_travel_with_the_policy(train, data, tmp_path):
    vectors = {goal: [float(i), 1.0] for i, goal in enumerate(GOALS)}
    (tmp_path / "goals.json").write_text(json.dumps(vectors))
    run = train(goal_vectors=str(tmp_path / "goals.json"))
    assert load_policy(run).build().tokens.parts["goal"].vectors.tolist() == list(vectors.values())
    (tmp_path / "goals.json").write_text(json.dumps({"bed": [1]}))
    with pytest.raises(onav.OnavError, match="no vector for chair, sofa"):
        train("other", goal_vectors=str(tmp_path / "goals.json"))
