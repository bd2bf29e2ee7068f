"""A VLM from shards to an agent: what is trained, what is stored, and what it is told."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import onav
from onav.acting.proposals import propose
from onav.data.batch import Batch
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.policies.vlm.layout import Layout
from onav.spec.streams import as_text
from onav.training.muon import hidden_matrices
from onav.training.objective import Objective
from tests.forked import run_program
from tests.helpers import HERE, json_lines, losses, same_weights
from tests.vlm.episodes import by_transformers, episode, in_one_pass, policy_of, steps_of
from tests.vlm.models import SMOLVLM, save_model, small_vlm

TOWER = "onav.encoders.VisionTower"


def train(model, data, out, steps=2, settings=None, init=None, **options):
    overrides = small_vlm(model, **options) | {"batch_size": 2} | (settings or {})
    return onav.train("tiny-vlm", data, out, overrides=overrides, steps=steps, init=init, devices=1)


def encode(model, frames, out, **options):
    tower = {"class_path": TOWER, "model": str(model), "frame_tokens": 4} | options
    onav.encode(frames, out, config="tiny-vlm", overrides={"encoders.rgb": tower}, runtime=HERE)
    return out


@pytest.fixture(scope="session")
def frames_for(once, houses_for):
    def pack(task, out):
        houses = houses_for(task)
        onav.pack(
            houses / "demos", houses / "scenes", out, config="tiny-vlm", limit=4, runtime=HERE
        )

    return lambda task: once(f"frames for {task}", lambda out: pack(task, out))


@pytest.fixture(scope="session")
def lora(tmp_path_factory, models, frames):
    """Each worker trains its own, since each has its own cache of where models' folders are."""
    return train(models / "idefics3", frames, tmp_path_factory.mktemp("lora"))


def test_tiny_vlm_stores_its_adapters_alone_and_acts_with_no_network(frames_for, tmp_path):
    run = tmp_path / "run"
    policy = onav.train("tiny-vlm", frames_for("vln"), run, steps=1, overrides={"batch_size": 1})
    options = json.loads((policy / "config.json").read_text())["policy"]
    assert options["model"] == SMOLVLM and len(options["commit"]) == 40
    assert all("lora_" in name for name in load_policy(policy).weights)
    assert sum(path.stat().st_size for path in run.rglob("*") if path.is_file()) < 4 * 2**20
    program = f"""
import sys, numpy, onav
def refuse(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), arguments
sys.addaudithook(refuse)
agent = onav.load_agent({str(policy)!r})
agent.reset("Walk past the sofa.")
print(agent.act({{"rgb": numpy.zeros((48, 64, 3), "uint8")}}))
"""
    assert int(run_program(program)) in range(4)


@pytest.mark.parametrize(
    ("options", "parts"),
    [
        ({"tune": "language"}, {"language_model", "head"}),
        ({"tune": "all"}, {"language_model", "head", "vision"}),
        ({"tune": "language", "keep_frozen": ["head.*"]}, {"language_model"}),
        ({"action_head": "mlp", "inputs": ["rgb", "trail"]}, {"language_model", "head", "state"}),
    ],
    ids=["language", "all", "frozen vocabulary", "lora with a head and a state"],
)
def test_what_is_tuned_changes_and_is_all_that_is_stored(models, frames, tmp_path, options, parts):
    model = models / "idefics3"
    before = load_policy(train(model, frames, tmp_path, 1, **options)).weights
    after = load_policy(train(model, frames, tmp_path, 2, **options)).weights
    assert {name.partition(".")[0] for name in after} == parts
    assert not [name for name in after if torch.equal(before[name], after[name])]


def test_a_resume_changes_no_bit(models, frames, lora, tmp_path):
    for steps in (1, 2):
        train(models / "idefics3", frames, tmp_path, steps)
    assert same_weights(tmp_path, lora) and losses(tmp_path) == losses(lora.parent)


@pytest.mark.parametrize(
    ("family", "tune"),
    [("idefics3", "lora"), ("smolvlm", "all"), ("qwen2_vl", "language"), ("qwen3_vl", "all")],
)
def test_stock_transformers_gives_a_merged_policys_logits(models, frames, tmp_path, family, tune):
    options = {"tune": tune, "layout": "turns", "window": None, "layers": 2, "prompt": "Go {goal}"}
    settings = {"optimizer.learning_rate": 0.02}
    trained = train(models / family, frames, tmp_path / "run", settings=settings, **options)
    merged = onav.merge(trained, tmp_path / "merged")
    policy = load_policy(trained).build()
    shown = episode(policy, 3)

    def logits_of(folder):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        processor = transformers.AutoProcessor.from_pretrained(merged)
        return by_transformers(model, processor, shown, "Go {goal}")

    (expected,) = in_one_pass(policy, [shown])
    torch.testing.assert_close(logits_of(merged), expected, atol=1e-4, rtol=0)
    assert not torch.allclose(logits_of(models / family), expected, atol=1e-2)
    assert str(models) not in "".join(path.read_text() for path in merged.glob("*.json"))
    assert len({path.stat().st_mode for path in merged.glob("[!.]*")}) == 1


@pytest.mark.parametrize(
    ("options", "part"),
    [({"action_head": "mlp"}, "its head"), ({"inputs": ["rgb", "gps"]}, "its input of gps")],
)
def test_a_policy_that_would_lose_a_part_is_not_merged(models, frames, tmp_path, options, part):
    policy = train(models / "idefics3", frames, tmp_path / "run", 1, **options)
    with pytest.raises(onav.OnavError, match=f"no place for {part}"):
        onav.merge(policy, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_only_a_vlm_is_merged_and_only_others_are_exported(run, lora, tmp_path):
    with pytest.raises(onav.OnavError, match="has no base model. Use `onav export`"):
        onav.merge(run, tmp_path / "merged")
    with pytest.raises(onav.OnavError, match="needs a tokenizer"):
        onav.export(lora, tmp_path / "exported")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl"])
def test_tokens_that_are_encoded_once_train_and_act_as_frames_do(
    models, frames_for, houses_for, tmp_path, family
):
    model, frames, houses = models / family, frames_for("imagenav"), houses_for("imagenav")
    tokens = encode(model, frames, tmp_path / "tokens")
    assert not (tokens / "encoders").exists()
    for name, data in {"frames": frames, "tokens": tokens}.items():
        train(model, data, tmp_path / f"on {name}", layout="turns")
    assert losses(tmp_path / "on tokens") == pytest.approx(losses(tmp_path / "on frames"), rel=2e-3)
    assert load_policy(tmp_path / "on tokens").build().vision is None

    seen = {"rgb": np.full((48, 64, 3), 90, np.uint8)}
    seen["imagegoal"] = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
    logits = []
    for name in ("frames", "tokens"):
        agent = onav.load_agent(tmp_path / f"on {name}")
        agent.act(seen)
        logits.append(agent._runner.proposed(0)[:4])
    np.testing.assert_allclose(*logits, atol=0.02)
    where = (houses / "val", houses / "scenes", tmp_path / "scores")
    assert onav.evaluate(tmp_path / "on tokens", *where, limit=2, runtime=HERE)["episodes"] == 2


@pytest.mark.parametrize("task", ["objectnav", "vln"])
def test_the_prompt_holds_the_instruction_or_else_the_goals_name(
    models, frames, frames_for, tmp_path, task, monkeypatch
):
    data = frames if task == "objectnav" else frames_for("vln")
    dataset = Dataset(data)
    if task == "vln":
        expected = {as_text(dataset.read(entry)["goal_text"][0]) for entry in dataset.entries}
    else:
        expected = {entry.goal.replace("_", " ") for entry in dataset.entries}
    told = spy_on_goals(monkeypatch)
    policy = train(models / "idefics3", data, tmp_path, 1, {"batch_size": 8})
    assert set(told) == expected and len(expected) > 1
    told.clear()
    assert onav.validate(policy, data)["demonstrations"] == len(dataset.entries)
    assert set(told) == expected


def spy_on_goals(monkeypatch):
    told, prompt = [], Layout.prompt
    monkeypatch.setattr(
        Layout, "prompt", lambda self, goal: told.append(goal) or prompt(self, goal)
    )
    return told


def test_an_agent_takes_a_goal_that_training_never_named(lora, monkeypatch):
    agent = onav.load_agent(lora)
    told = spy_on_goals(monkeypatch)
    for goal in ("grand_piano", "bed"):
        agent.reset(goal)
        for _ in range(2):
            agent.act({"rgb": np.zeros((48, 64, 3), np.uint8)})
    assert told == ["grand piano", "bed"]


def test_categories_and_instructions_are_trained_together(models, frames_for, tmp_path):
    policy = train(models / "idefics3", [frames_for("objectnav"), frames_for("vln")], tmp_path)
    assert len(load_policy(policy).card.inputs.protocols) == 2


def test_scores_do_not_depend_on_the_lanes(lora, houses, tmp_path):
    (tmp_path / "short.yaml").write_text("base: hm3d-small\nmax_steps: 25\n")
    options = {"limit": 5, "sample": True, "protocol": tmp_path / "short.yaml", "insist": True}
    for lanes in (1, 3):
        out = tmp_path / str(lanes)
        onav.evaluate(
            lora, houses / "val", houses / "scenes", out, lanes=lanes, runtime=HERE, **options
        )
    first, second = (json_lines(tmp_path / name / "episodes.jsonl") for name in "13")
    assert first == second and sum(line["steps"] for line in first) > 3 * len(first)


def test_a_head_of_the_users_decides(models, frames, tmp_path):
    head = {"class_path": "tests.vlm.test_runs.TwoAhead"}
    policy = load_policy(train(models / "qwen2_vl", frames, tmp_path, action_head=head)).build()
    proposal = propose(policy, steps_of([episode(policy, 1)]), policy.initial_memory(1), {})
    assert proposal.logits.shape == (1, 2, 6)


class TwoAhead(onav.policies.Head):
    def __init__(self, spec, width):
        super().__init__(spec, width)
        self.layer = torch.nn.Linear(width, 12)

    def make_targets(self, arrays):
        return {"both": np.stack([arrays["labels"], np.append(arrays["labels"][1:], 0)], 1)}

    def forward(self, features):
        return self.layer(features).unflatten(1, (2, 6))

    def compute_loss(self, predictions, targets):
        errors = torch.nn.functional.cross_entropy(
            predictions.mT, targets["both"], reduction="none"
        )
        return onav.policies.Losses(errors.mean(1))

    def choose_actions(self, predictions):
        return onav.policies.Proposal(logits=predictions)


def test_an_episode_beyond_the_budget_holds_less_and_gives_the_same_gradient(models):
    policy = policy_of(models / "qwen3_vl", frame_tokens=12, window=4, tune="lora", dropout=0.3)
    steps = steps_of([episode(policy, 30)])
    targets = {"labels": torch.ones(1, 30, dtype=torch.long), "weights": torch.ones(1, 30)}
    rows_of_logits = []
    policy.head.register_forward_hook(lambda _, __, x: rows_of_logits.append(len(x)))

    def gradient_and_held(budget):
        held = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: held.append(x) or x, lambda x: x):
            loss = Objective(policy.train(), budget)(Batch(steps, targets, ("",))).losses.sum()
        learning = [weight for weight in policy.parameters() if weight.requires_grad]
        return torch.autograd.grad(loss, learning), sum(x.numel() for x in held)

    (expected, plain), (found, bounded) = map(gradient_and_held, (30, 29))
    torch.testing.assert_close(found, expected)
    assert bounded < plain / 5 and rows_of_logits == [30, 30]


def test_a_base_model_that_has_changed_is_refused(frames, tmp_path):
    model = save_model(tmp_path / "base", "idefics3")
    policy = train(model, frames, tmp_path / "run", 1)
    tokens = encode(model, frames, tmp_path / "tokens")
    save_model(model, "idefics3", seed=1)
    for attempt in (
        lambda: onav.load_agent(policy),
        lambda: train(model, frames, tmp_path / "run"),
    ):
        with pytest.raises(onav.OnavError, match="The base model .*base has changed"):
            attempt()
    with pytest.raises(onav.OnavError, match="made by another vision tower"):
        train(model, tokens, tmp_path / "on tokens")
    other = shutil.copytree(model, tmp_path / "other")
    with pytest.raises(onav.OnavError, match="(?s)not built like.*digest"):
        train(other, frames, tmp_path / "from it", init=policy)
    with pytest.raises(onav.OnavError, match="No part of .* fits"):
        options = {"overrides": small_vlm(other), "init": policy, "init_parts": True}
        onav.train("tiny-vlm", frames, tmp_path / "from its parts", **options)


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_run_keeps_its_commit_when_the_branch_moves(frames, tmp_path, monkeypatch, revision):
    snapshots = [save_model(tmp_path / (name * 40), "idefics3", ord(name)) for name in "ab"]
    commits = {folder.name: folder for folder in snapshots}

    def download(model, revision, allow_patterns):
        return commits.get(revision, snapshots[0])

    def commit_after(out, steps, revision):
        policy = train("someone/model", frames, tmp_path / out, steps, revision=revision)
        return load_policy(policy).card.policy["commit"]

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    assert commit_after("run", 1, revision) == "a" * 40
    snapshots.pop(0)
    assert commit_after("run", 2, revision) == "a" * 40
    assert commit_after("new", 1, revision) == "b" * 40
    with pytest.raises(onav.OnavError, match="policy.commit"):
        commit_after("run", 3, "v2")


def test_muon_leaves_the_embeddings_and_the_vocabulary_to_adam(models):
    policy = policy_of(models / "qwen3_vl")
    matrices = set(hidden_matrices(policy))
    assert policy.language_model.layers[0].mlp.up_proj.weight in matrices
    assert policy.head.vocabulary not in matrices


def test_a_policy_holds_no_path_and_finds_a_folder_that_has_moved(frames, tmp_path, monkeypatch):
    # With the usual seed, another test's copy of that name could be found in its place.
    model = save_model(tmp_path / "private" / "base", "idefics3", seed=7)
    policy = train(model, frames, tmp_path / "run", 1)
    assert (
        "private" not in (policy / "config.json").read_text() + (policy / "README.md").read_text()
    )
    model.rename(tmp_path / "elsewhere")
    with pytest.raises(onav.OnavError, match="ln -s PATH base"):
        onav.load_agent(policy)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").symlink_to("elsewhere")
    assert onav.load_agent(policy).observation_names == ("rgb",)


def test_a_robots_recording_is_written_for_a_vlm(lora, tmp_path):
    frame = np.zeros((48, 64, 3), np.uint8)
    with onav.DemonstrationWriter(tmp_path / "data", like=lora) as writer:
        writer.add(
            scene="lab",
            episode_id="1",
            goal="chair",
            actions=[1, 0],
            rgb=[frame] * 2,
            depth=np.full((2, 48, 64), 2.0),
        )
    assert onav.validate(lora, tmp_path / "data")["steps"] == 2
