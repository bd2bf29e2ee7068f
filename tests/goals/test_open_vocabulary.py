"""Goals that are text, goals that training lacked, and many goals."""

import copy
import json

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

import onav
from onav import OnavError
from onav.data.transforms import TextNoise
from onav.encoders import Text
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
from onav.scenes.house_tasks import NAMES, SYNONYMS
from onav.spec.protocol import load_protocol
from onav.spec.streams import as_stream
from onav.tasks.task import GoalText
from tests.goals.conftest import MINILM, evaluate, pack, train
from tests.helpers import HERE, json_lines, losses, read_gz, write_gz

SIGLIP = "google/siglip-base-patch16-224"
TEXTS = ["bed", "Walk past the Café's door, then STOP.", "浴室 🛁"]


def encoded(name, texts=TEXTS, **options):
    encoder = Text("rgb", load_protocol("hm3d-small").camera, name=name, **options).eval()
    encoder.load_pretrained()
    steps = [as_stream(text, GoalText.stream, (), "text") for text in texts]
    return encoder.encode(steps, torch.device("cpu"))


@torch.no_grad()
def test_a_sentence_encoder_gives_what_transformers_does():
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(
        TEXTS, padding="max_length", max_length=20, return_tensors="pt"
    )
    tokens = transformers.AutoModel.from_pretrained(MINILM)(**batch).last_hidden_state
    tokens *= batch["attention_mask"][..., None]
    np.testing.assert_allclose(encoded(MINILM, output="tokens", max_tokens=20), tokens, atol=5e-3)
    pooled = torch.nn.functional.normalize(tokens.sum(1))
    np.testing.assert_allclose(encoded(MINILM), pooled, atol=1e-3)


@torch.no_grad()
def test_siglip_gives_what_transformers_does():
    # SiglipTokenizer needs sentencepiece, so this reads the model's tokenizer.json.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(SIGLIP, pad_token="</s>")
    prompts = [f"a photo of a {text}" for text in TEXTS]
    ids = tokenizer(prompts, padding="max_length", max_length=64, return_tensors="pt")["input_ids"]
    pooled = transformers.SiglipTextModel.from_pretrained(SIGLIP)(ids).pooler_output
    ours = encoded(SIGLIP, prompt="a photo of a {}")
    np.testing.assert_allclose(ours, torch.nn.functional.normalize(pooled), atol=1e-3)


def test_siglip_2_is_padded_as_its_tokenizer_says(tmp_path):
    text = {"vocab_size": 4, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.SiglipConfig(text_config=text | {"num_hidden_layers": 1})
    model = transformers.SiglipTextModel(config.text_config).eval()
    model.save_pretrained(tmp_path)
    config.save_pretrained(tmp_path)
    words = Tokenizer(WordLevel({"<pad>": 0, "</s>": 1, "bed": 2, "?": 3}, "?"))
    words.enable_padding(pad_id=0, pad_token="<pad>", length=64)
    words.save(str(tmp_path / "tokenizer.json"))
    pooled = model(torch.tensor([[2] + [0] * 63])).pooler_output.detach()
    ours = encoded("small", ["Bed"], weights=str(tmp_path))
    np.testing.assert_allclose(ours, torch.nn.functional.normalize(pooled), atol=1e-3)


def test_an_image_model_is_no_text_encoder():
    with pytest.raises(OnavError, match="neither SigLIP nor a sentence encoder"):
        encoded("facebook/dinov2-small")


def test_the_synonyms_are_in_no_training_name():
    words = {word for names in NAMES.values() for name in names for word in name.split()}
    assert not words & set(SYNONYMS.values())


def test_a_synonym_is_read_and_reported_as_unseen(houses_for, policy_for, tmp_path):
    houses, policy = houses_for("ovon"), policy_for("ovon")
    summary = evaluate(policy, houses, tmp_path, "val_synonyms", limit=6)
    assert summary["unseen_goals"] == sorted(SYNONYMS.values())
    assert summary["by_novelty"]["unseen"]["episodes"] == 6
    assert "unseen" in onav.report(tmp_path)


def test_text_noise_is_drawn_once_for_a_demonstration_and_scales_with_the_vector():
    vectors = np.broadcast_to(np.full(400, 0.5, np.float16), (3, 400))  # Of length 10.
    spec = onav.DataSpec(None, {"goal_text": onav.Stream("float16", (400,), "vector", goal="text")})
    noise, random = TextNoise(spec, longest=2), np.random.default_rng(0)
    drawn = np.array([noise.apply({"goal_text": vectors}, random)["goal_text"] for _ in range(200)])
    lengths = np.linalg.norm(drawn[:, 0].astype(float) - vectors[0], axis=1)
    assert (drawn == drawn[:, :1]).all()
    assert np.quantile(lengths, [0, 0.5, 1]) == pytest.approx([0, 10, 20], abs=2)


def test_text_noise_changes_training_and_needs_text(shards_for, packed, tmp_path):
    for noise in (0, 4):
        train(shards_for("ovon"), tmp_path / str(noise), 3, **{"augmentation.text_noise": noise})
    assert losses(tmp_path / "0") != losses(tmp_path / "4")
    with pytest.raises(OnavError, match="needs data with a pooled text encoder"):
        train(packed, tmp_path / "plain", **{"augmentation.text_noise": 1})


def test_a_goal_that_only_validation_had_is_unseen(houses_for, shards_for, tmp_path):
    policy = train(shards_for("ovon"), tmp_path / "run", **{"validation.scenes": 1})
    (scene,), entries = (
        load_policy(policy).card.training.scenes,
        Dataset(shards_for("ovon")).entries,
    )
    unseen = {e.goal for e in entries} - {e.goal for e in entries if e.scene == scene}
    summary = evaluate(policy, houses_for("ovon"), tmp_path / "out", "train", limit=None)
    assert unseen and summary["unseen_goals"] == sorted(unseen)


def test_notes_beside_the_vectors_are_ignored(packed, tmp_path):
    vectors = dict(zip([*NAMES, "couch"], np.eye(7), strict=True))
    np.savez(tmp_path / "v.npz", **vectors, model="clip", notes=np.array({"made": "today"}))
    policy = train(packed, tmp_path / "run", goal_vectors=str(tmp_path / "v.npz"))
    assert [*load_policy(policy).new_vectors(tmp_path / "v.npz")] == ["couch"]


def renamed(houses, out, names):
    """The first house's episodes, with their goals under other names."""
    content = read_gz(min((houses / "val" / "content").iterdir()))
    for episode in content["episodes"]:
        old = episode["object_category"]
        prefix, new = episode["scene_id"].rpartition("/")[2] + "_", names.get(old, old)
        content["goals_by_category"][prefix + new] = content["goals_by_category"][prefix + old]
        episode["object_category"] = new
    return write_gz(out, content)


@pytest.fixture
def with_vectors(packed, tmp_path):
    """A policy whose file of vectors also had `couch`, with the vector of `sofa`."""
    vectors = dict(zip(NAMES, np.eye(6).tolist(), strict=True))
    (tmp_path / "v.json").write_text(json.dumps(vectors | {"couch": vectors["sofa"]}))
    policy = train(packed, tmp_path / "run", goal_vectors=str(tmp_path / "v.json"))
    (tmp_path / "v.json").write_text(json.dumps({"cot": vectors["bed"]}))
    return policy


def test_a_goal_that_training_lacked_gets_its_own_vector(with_vectors, houses, tmp_path):
    saved = load_policy(with_vectors)
    vectors = saved.new_vectors(tmp_path / "v.json")
    policy = saved.build(["couch", "cot"], vectors)
    rows = policy.tokens.inputs["goal"](torch.arange(8))
    embeddings = dict(zip(policy.spec.goals, rows.tolist(), strict=True))
    assert embeddings["couch"] == embeddings["sofa"] != embeddings["cot"] == embeddings["bed"]

    split = renamed(houses, tmp_path / "a.json.gz", {"sofa": "couch", "bed": "cot"})
    where = (with_vectors, split, houses / "scenes", tmp_path / "out")
    with pytest.raises(OnavError, match=r"goal cot was not in training(.|\n)*--goal_vectors"):
        onav.evaluate(*where, runtime=HERE)
    summary = onav.evaluate(*where, goal_vectors=tmp_path / "v.json", runtime=HERE)
    assert [summary["by_novelty"][kind]["episodes"] for kind in ("seen", "unseen")] == [4, 2]
    evaluate(with_vectors, houses, tmp_path / "usual", limit=6)
    ours, usual = (json_lines(tmp_path / name / "episodes.jsonl") for name in ("out", "usual"))
    assert [r["distance_to_goal"] for r in ours] == [r["distance_to_goal"] for r in usual]


def test_an_agent_takes_the_goals_that_it_has_vectors_for(with_vectors, tmp_path):
    onav.load_agent(with_vectors).reset("couch")
    onav.load_agent(with_vectors, goal_vectors=tmp_path / "v.json").reset("cot")
    with pytest.raises(OnavError, match="not trained to find cot"):
        onav.load_agent(with_vectors).reset("cot")


def test_without_vectors_a_new_goal_is_said_to_be_no_zero_shot(run, houses, tmp_path, caplog):
    split = renamed(houses, tmp_path / "a.json.gz", {"sofa": "couch"})
    onav.evaluate(run, split, houses / "scenes", tmp_path / "out", insist=True, runtime=HERE)
    assert "mean of the others, which is not zero-shot" in caplog.text


def test_a_large_vocabulary_costs_nothing_for_each_step(houses, demos, tmp_path):
    content = read_gz(min((demos / "content").iterdir()))

    def with_goals(count):
        changed, folder = copy.deepcopy(content), tmp_path / str(count)
        changed["category_to_task_category_id"] |= {f"thing {n}": n for n in range(6, count)}
        write_gz(folder / "demos" / "demos.json.gz", changed)
        (folder / "scenes").symlink_to(houses / "scenes")
        tasks = {"auxiliary": {"segmentation": 1, "categories": 1}}
        dataset = Dataset(pack(folder, folder / "shards", **tasks))
        train(dataset.folder, folder / "run", **tasks)
        return sum(entry.size for entry in dataset.entries)

    assert with_goals(1000) == with_goals(40) < with_goals(6)
