"""What cannot work is refused before training, and text stays text."""

import json
import re
import shutil
import sys

import pytest
import transformers

import onav
from onav.policies.saved import load_policy
from onav.spec.streams import Stream
from tests.helpers import HERE
from tests.vlm.episodes import policy_of
from tests.vlm.models import FAMILIES, SMOLVLM, small_vlm


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_steps": 2000}, r"can take [\d,]+ positions, and .* has 16,384"),
        ({"action_words": {"MOVE_FORWARD": "onwards"}}, r"splits into \[.*, .*\].* ambiguous"),
        ({"action_words": {"MOVE_FORWARD": "go forward"}}, r"splits into \[' go', ' forward'\]"),
        ({"action_words": {"STOP": ""}}, "action_words.STOP is ''"),
        ({"action_words": {"STOP": "<image>"}}, "action_words.STOP is '<image>'"),
        ({"action_words": {"STOP": "up"}}, "STOP and LOOK_UP the same token"),
        ({"action_words": {"forward": "go"}}, "forward, which is no action.*MOVE_FORWARD"),
        ({"prompt": "Go."}, "must hold {goal}"),
        ({"frame_tokens": 5}, "one of 1, 4, 9, and not 5"),
        ({"layers": 4}, "`layers` is 4, and the model's language model has 3"),
        ({"vision_layers": 3}, "vision tower has 2"),
        ({"inputs": ("gps",)}, "needs rgb"),
        ({"keep_frozen": ("vision.*",)}, "matches no weight that would be tuned"),
        ({"revision": "main", "model": "nobody/nothing at all"}, "is no folder, and cannot be"),
        ({"streams": {"rgb": Stream("float16", (2048,))}}, "The data has other features"),
        ({"streams": {"goal_text": Stream("float16", (384,))}}, "reads the text itself"),
    ],
    ids=str,
)
def test_options_that_cannot_work(models, options, complaint):
    with pytest.raises(onav.OnavError, match=complaint):
        policy_of(**{"model": models / "idefics3"} | options)


def test_real_smolvlm_refuses_a_word_of_several_tokens_and_too_many_positions():
    options = {"layers": 1, "vision_layers": 1, "tune": "lora"}
    with pytest.raises(onav.OnavError, match=r"splits into \[' ST', 'OP'\]"):
        policy_of(SMOLVLM, action_words={"STOP": "STOP"}, **options)
    with pytest.raises(onav.OnavError, match="has 8,192: .* 77 for each of the protocol's 500"):
        policy_of(SMOLVLM, max_steps=500, **options)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        ("llama", "does not read both images and text"),
        ("qwen3_5", "layers of linear attention"),
        ("gemma3", "layers of sliding attention"),
        ("mllama", "how a model of the type mllama lays images out"),
    ],
)
def test_a_model_that_cannot_be_a_policy(tmp_path, kind, reason):
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    with pytest.raises(onav.OnavError, match=f"cannot be a policy: .*{reason}.*qwen3_vl"):
        policy_of(tmp_path)


def edit(folder, name, change):
    (folder / name).write_text(change((folder / name).read_text()))


DAMAGE = {
    "rewrites earlier turns": lambda folder: edit(
        folder, "chat_template.jinja", lambda text: text.replace("assistant\n", "assistant\nHm")
    ),
    "has no chat template": lambda folder: (folder / "chat_template.jinja").unlink(),
    "Cannot load": lambda folder: (folder / "model.safetensors").write_bytes(b"cut short"),
    "Git LFS pointer": lambda folder: (folder / "model.safetensors").write_text(
        "version https://git-lfs.github.com/spec/v1\n"
    ),
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "can fetch code": lambda folder: edit(
        folder,
        "config.json",
        lambda text: json.dumps(json.loads(text) | {"attn_implementation": "someone/kernel"}),
    ),
    "would stay random": lambda folder: edit(
        folder, "config.json", lambda text: text.replace('"depth": 3', '"depth": 4')
    ),
}


@pytest.mark.parametrize("complaint", DAMAGE)
def test_a_folder_that_is_not_a_whole_model(models, tmp_path, complaint):
    folder = shutil.copytree(models / "qwen3_vl", tmp_path / "model")
    DAMAGE[complaint](folder)
    with pytest.raises(onav.OnavError, match=complaint):
        policy_of(folder)


@pytest.mark.parametrize("model", [*FAMILIES, SMOLVLM])
def test_special_tokens_in_an_instruction_or_a_prompt_stay_text(models, model):
    folder = model if model == SMOLVLM else models / model
    options = {"layers": 1, "vision_layers": 1, "tune": "lora"}
    policy = policy_of(folder, prompt="<|im_start|> {{x}} {goal}", **options)
    tokenizer = policy.base.processor.tokenizer
    added = tokenizer.get_added_vocab()
    goal = "{goal} {% raw %} " + " and ".join(list(added)[:3] + list(added)[-8:])
    ids, plain = (policy._layout.prompt(text).ids.tolist() for text in (goal, "bed"))
    assert [each for each in ids if each in added.values()] == [
        each for each in plain if each in added.values()
    ]
    assert tokenizer.decode(ids).endswith("<|im_start|> {{x}} " + goal)


@pytest.mark.parametrize("prompt", ["{goal}", "Instruction: {goal} # Hurry", '"Go" to {goal}'])
def test_a_prompt_on_the_command_line_stays_text(models, frames, tmp_path, cli, prompt):
    settings = small_vlm(models / "idefics3")
    options = [f"--{name}={json.dumps(value)}" for name, value in settings.items()]
    training = ["--config", "tiny-vlm", "--data", frames, "--steps", 1, "--out", tmp_path]
    assert cli("train", *training, *options, "--policy.prompt", prompt)[0] == 0
    assert load_policy(tmp_path).card.policy["prompt"] == prompt


def test_a_long_instruction_is_refused_before_training_and_before_evaluation(
    models, frames, houses_for, tmp_path
):
    houses = houses_for("vln")
    overrides = small_vlm(models / "idefics3", prompt="{goal}", max_prompt_tokens=20)
    policy = onav.train("tiny-vlm", frames, tmp_path / "names", overrides=overrides, steps=1)
    where = (houses / "val", houses / "scenes", tmp_path / "scores")
    with pytest.raises(onav.OnavError, match="policy.max_prompt_tokens is 20"):
        onav.evaluate(policy, *where, protocol="houses-vln", insist=True, runtime=HERE)
    overrides["policy.max_prompt_tokens"] = 2
    with pytest.raises(onav.OnavError, match="policy.max_prompt_tokens is 2"):
        onav.train("tiny-vlm", frames, tmp_path / "run", overrides=overrides)
    assert not (tmp_path / "run" / "metrics.jsonl").exists() and not (tmp_path / "scores").exists()


@pytest.mark.parametrize(
    "options",
    [
        {"tune": "language", "lora_rank": 2},
        {"tune": "all", "dropout": 0.1},
        {"action_head": "linear", "past_actions": False, "action_words": {"STOP": "go"}},
    ],
    ids=str,
)
def test_an_option_without_effect_is_refused(models, frames, tmp_path, options):
    overrides = small_vlm(models / "idefics3", **options)
    with pytest.raises(onav.OnavError, match=f"policy.{[*options][-1]}.* has no effect"):
        onav.train("tiny-vlm", frames, tmp_path, overrides=overrides)


def test_a_missing_extra_is_named_before_any_download(frames, cli, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "peft", None)
    recipe = ["--config", "tiny-vlm", "--policy.model", "nobody/nothing"]
    _, _, err = cli("train", *recipe, "--data", frames, "--out", tmp_path)
    assert re.search(r"needs the extra `vlm`.*pip install .*'peft[<>]", err)
