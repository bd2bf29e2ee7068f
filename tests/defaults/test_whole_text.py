"""Text is read whole, or refused before any work is done."""

import shutil

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import onav
from onav.encoders import Text
from onav.encoders.encoder import build_encoder, stored_options
from onav.spec.protocol import load_protocol
from onav.support.limits import TEXT
from tests.helpers import DATA, HERE, read_gz, write_gz

WORDS = ["[UNK]", "[PAD]", "[CLS]", "go", "bed", "sofa"]
CAMERA = load_protocol("r2r").camera
CPU = torch.device("cpu")
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}


def saved_model(folder, kind="Bert", positions=100, words=WORDS):
    config = getattr(transformers, f"{kind}Config")
    sizes = SIZES | {"vocab_size": len(words), "max_position_embeddings": positions}
    if kind == "Siglip":
        transformers.SiglipTextModel(config(text_config=sizes).text_config).save_pretrained(folder)
        config(text_config=sizes).save_pretrained(folder)
    else:
        transformers.AutoModel.from_config(config(**sizes)).save_pretrained(folder)
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    tokenizer.enable_truncation(8)  # MiniLM's file cuts text too.
    tokenizer.save(str(folder / "tokenizer.json"))
    return {"name": "small", "weights": str(folder)}


def loaded(encoder):
    encoder.load_pretrained()
    return encoder.eval()


def reads_the_last_word(encoder, words):
    bed, sofa = (encoder._encode_one("go " * (words - 1) + end, CPU) for end in ("bed", "sofa"))
    return not torch.equal(bed, sofa)


@pytest.mark.parametrize(("kind", "words"), [("Bert", 99), ("Roberta", 97), ("Siglip", 99)])
def test_pooled_text_is_read_as_far_as_the_model_can_and_then_refused(kind, words, tmp_path):
    encoder = loaded(Text("rgb", CAMERA, **saved_model(tmp_path, kind)))
    assert reads_the_last_word(encoder, words)
    with pytest.raises(onav.OnavError, match="`output: tokens` and max_tokens"):
        reads_the_last_word(encoder, words + 1)


@pytest.mark.parametrize("kind", ["Bert", "Siglip"])
def test_tokens_beyond_the_models_context_are_read_in_parts(kind, tmp_path):
    options = saved_model(tmp_path, kind, positions=10)
    encoder = loaded(Text("rgb", CAMERA, output="tokens", **options))
    parts = ["go " * 9, "bed " * 9, "sofa go"]
    whole = encoder._encode_one(" ".join(parts), CPU)
    alone = torch.cat([encoder._encode_one(part, CPU) for part in parts])
    assert torch.equal(whole[:23], alone[alone.any(1)])
    assert not whole[23:].any()


@pytest.mark.parametrize("output", ["pooled", "tokens"])
def test_text_is_cut_only_on_request_or_where_an_earlier_release_did(output, tmp_path):
    written = {"class_path": "onav.encoders.Text", "output": output, "max_tokens": 20}
    written |= saved_model(tmp_path)

    def built(component, earlier=None):
        return loaded(build_encoder(stored_options(component, earlier), "rgb", CAMERA))

    with pytest.raises(onav.OnavError, match="has 21 tokens"):
        reads_the_last_word(built(written), 20)
    earlier = stored_options(written)
    del earlier["cut"]
    for encoder in (built(written | {"cut": True}), built(written, earlier)):
        assert reads_the_last_word(encoder, 19)
        assert not reads_the_last_word(encoder, 20)


def test_a_long_instruction_is_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(DATA / "release_2", tmp_path / "copy"))
    scenes = "houses/scenes"
    recipe = "recipes/instructions.yaml"
    onav.pack("episodes/vln", scenes, "data", config=recipe, runtime=HERE)
    policy = onav.train(recipe, "data", "run", steps=1, devices=1)
    onav.validate("policies/instructions", "data")  # Uncut text is the same in every release.

    episodes = shutil.copytree("episodes/vln", tmp_path / "long")
    file = max(path for path in episodes.glob("content/*") if "_gt" not in path.name)
    content = read_gz(file)
    content["episodes"][-1]["instruction"]["instruction_text"] = "go " * 60
    write_gz(file, content)
    out = tmp_path / "out"
    for work in (
        lambda: onav.pack(episodes, scenes, out, config=recipe, runtime=HERE),
        lambda: onav.evaluate(policy, episodes, scenes, out, runtime=HERE),
        lambda: onav.record(episodes, scenes, out, policy=policy, runtime=HERE),
        lambda: onav.run_dagger(recipe, "data", episodes, scenes, out, runtime=HERE),
    ):
        with pytest.raises(onav.OnavError, match="is set to take 40"):
            work()
        assert not out.exists()


def test_outsize_text_is_refused():
    outsize = "a" * (TEXT.most + 1)
    with pytest.raises(onav.OnavError, match="the limit is"):
        onav.load_agent("furnished").reset(outsize)
    with pytest.raises(onav.OnavError, match="the limit is"):
        onav.Goal("instruction", np.zeros((1, 3)), text=outsize)
