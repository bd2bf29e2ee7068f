"""Real DINOv2 and SigLIP weights, and the forms of timm's models."""

import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import onav
from onav.encoders import Timm, Transformers
from onav.encoders.weights import weights_to_be_loaded
from onav.formats.dataset import Dataset
from onav.spec.protocol import load_protocol
from tests.forked import run_offline_command, run_program
from tests.helpers import HERE, losses

DINO, SIGLIP = "facebook/dinov2-small", "google/siglip-base-patch16-224"
CAMERA, CPU = load_protocol("hm3d-2022").camera, torch.device("cpu")
NOISE = np.random.default_rng(0).integers(256, size=(12, 16, 3), dtype=np.uint8)
FRAME = np.array(Image.fromarray(NOISE).resize((640, 480), Image.Resampling.BICUBIC))


@pytest.fixture(scope="module")
def few_frames(once, houses, demos):
    def make(folder):
        folder.mkdir()
        (folder / "p.yaml").write_text("base: hm3d-2022\nmax_steps: 3")
        settings = {"packing.overlong": "cut", "frames.rgb.lossless": True}
        options = {
            "protocol": folder / "p.yaml",
            "overrides": settings,
            "limit": 2,
            "runtime": HERE,
        }
        onav.pack(demos, houses / "scenes", folder / "frames", config="frames", **options)

    return once("few frames", make) / "frames"


def their_output(name, frames, **options):
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    model = transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        pixels = processor(list(frames), return_tensors="pt", **options)
        return getattr(model, "vision_model", model)(**pixels)


def first_rgb(folder):
    dataset = Dataset(folder)
    return np.asarray(dataset.read(dataset.entries[0])["rgb"])


@pytest.mark.parametrize(("name", "shape"), [(DINO, (16, 16, 384)), (SIGLIP, (14, 14, 768))])
def test_tokens_are_transformers_own_and_go_through_train_and_eval(
    name, shape, few_frames, houses, tmp_path
):
    encoder = {"class_path": "onav.encoders.Transformers", "name": name, "output": "tokens"}
    settings = {"encoders.rgb": encoder | {"preprocessing": "model"}}
    onav.encode(
        few_frames, tmp_path / "tokens", config="tiny-gru", overrides=settings, runtime=HERE
    )
    tokens, theirs = first_rgb(tmp_path / "tokens"), their_output(name, first_rgb(few_frames))
    assert tokens.shape == (3, *shape)
    patches = theirs.last_hidden_state[:, int(name == DINO) :]  # After DINOv2's class token.
    np.testing.assert_allclose(tokens.reshape(patches.shape), patches, rtol=1e-3, atol=1e-3)

    policy = onav.train("tiny-gru", tmp_path / "tokens", tmp_path / "run", steps=8, devices=1)
    assert losses(tmp_path / "run")[-1] < losses(tmp_path / "run")[0]
    command = ["eval", "--policy", policy, "--episodes", houses / "train", "--limit=1"]
    command += ["--scenes", houses / "scenes", "--sim=builtin", "--workers=0", "--lanes=1"]
    run_offline_command(*command, "--out", tmp_path / "e")


@pytest.mark.parametrize("name", [DINO, SIGLIP])
def test_the_pooled_output_of_the_whole_frame(name):
    encoder = Transformers("rgb", CAMERA, name=name)
    encoder.load_pretrained()
    whole = {"size": {"height": 224, "width": 224}, "do_center_crop": False}
    expected = their_output(name, [FRAME], **whole).pooler_output
    np.testing.assert_allclose(encoder.eval().encode([FRAME], CPU), expected, rtol=1e-3, atol=1e-3)
    assert encoder.crop() == (slice(0, 480), slice(0, 640))
    size = {DINO: (42, 56), SIGLIP: (48, 64)}[name]
    smaller = Transformers("rgb", CAMERA, name=name, size=size, output="tokens")
    assert smaller.encode([FRAME], CPU).shape[:3] == (1, 3, 4)


def test_offline_a_backbone_that_needs_the_hub_is_noticed(few_frames, tmp_path):
    with pytest.raises(AssertionError, match="The hub or its cache was asked"):
        run_offline_command(
            "train", "--config=tiny-finetune", "--data", few_frames, "--out", tmp_path
        )


def test_a_subclass_that_loads_no_weights_starts_from_random_ones():
    class FromScratch(Transformers):
        def load_pretrained(self):
            pass

    encoder = FromScratch("rgb", CAMERA, name=DINO)
    assert encoder.model.embeddings.position_embeddings.std() > 0


def test_a_vit_is_fine_tuned(few_frames, tmp_path):
    encoder = {"class_path": "onav.encoders.Transformers", "name": DINO, "size": [42, 56]}
    settings = {"encoders.rgb": encoder | {"output": "tokens"}, "backbone.frames_at_once": 2}
    policy = onav.train(
        "tiny-finetune", few_frames, tmp_path, overrides=settings, steps=2, devices=1
    )
    tuned = onav.load_agent(policy)._runner._policy.tokens.backbones.encoders["rgb"].model
    before = transformers.AutoModel.from_pretrained(DINO).embeddings.position_embeddings
    assert 0 < (tuned.embeddings.position_embeddings - before).abs().max() < 2e-4

    program = f"""
import onav
given, options = ("tiny-finetune", {str(few_frames)!r}), dict(overrides={settings!r}, devices=1)
policy = onav.train(*given, {str(tmp_path)!r}, steps=3, **options)
onav.train(*given, {str(tmp_path / "next")!r}, steps=1, init=policy, **options)
"""
    run_program(program, offline=True)
    assert len(losses(tmp_path)) == 3 and len(losses(tmp_path / "next")) == 1


def test_a_vit_that_was_saved_as_a_classifier_gives_tokens(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    config = transformers.ViTConfig(**sizes, num_hidden_layers=1)
    classifier = transformers.ViTForImageClassification(config).eval()
    classifier.save_pretrained(tmp_path)
    processor = transformers.AutoImageProcessor.from_pretrained(SIGLIP, backend="pil")
    processor.save_pretrained(tmp_path)
    options = {"name": "mine", "weights": str(tmp_path)}
    encoder = Transformers("rgb", CAMERA, output="tokens", **options)
    encoder.load_pretrained()
    with torch.no_grad():
        expected = classifier.vit(**processor([FRAME], return_tensors="pt")).last_hidden_state
    tokens = encoder.eval().encode([FRAME], CPU).reshape(1, 196, 8)
    np.testing.assert_allclose(tokens, expected[:, 1:], rtol=1e-3, atol=1e-3)
    with pytest.raises(onav.OnavError, match="has no weights for pooler"):
        Transformers("rgb", CAMERA, **options).load_pretrained()


@pytest.mark.parametrize(
    ("name", "options", "shape"),
    [
        ("resnet18", {"size": (96, 128)}, (3, 4, 512)),
        ("resnet18", {"size": (96, 128), "grid": (1, 2)}, (1, 2, 512)),
        ("vit_tiny_patch16_224", {"size": (48, 64)}, (3, 4, 192)),
        ("vit_small_patch14_reg4_dinov2", {"size": 28}, (2, 2, 384)),
        ("swin_tiny_patch4_window7_224", {}, (7, 7, 768)),
    ],
)
def test_timms_tokens_are_rows_by_columns(name, options, shape):
    encoder = Timm("rgb", CAMERA, name=name, preprocessing="whole", output="tokens", **options)
    assert encoder.eval().encode([FRAME], CPU).shape == (1, *shape)


def test_a_crop_says_how_much_of_the_view_it_loses(caplog):
    caplog.set_level("INFO", "onav")
    edge = np.zeros_like(FRAME)
    edge[:, :40] = 255
    for preprocessing in ("whole", "timm"):
        encoder = Timm("rgb", CAMERA, name="timm/resnet18.a1_in1k", preprocessing=preprocessing)
        encoder.load_pretrained()
        assert encoder.preprocess(edge).any() == (preprocessing == "whole")
        assert ("79° of view to 61°" in caplog.text) == (preprocessing == "timm")


def test_mistakes_are_named(tmp_path, monkeypatch):
    for options, message in (
        ({"name": DINO, "size": 100}, "multiple of 14"),
        ({"name": DINO, "grid": 2}, "set `output` to tokens"),
        ({"name": DINO, "size": 0, "grid": -1, "output": "tokens"}, "must be positive"),
        ({"name": DINO, "weights": str(tmp_path / "none")}, "There is no folder"),
        ({"name": DINO, "weights": str(tmp_path)}, "Cannot load"),
    ):
        with pytest.raises(onav.OnavError, match=message):
            Transformers("rgb", CAMERA, **options)
    with pytest.raises(onav.OnavError, match="multiple of 16"):
        Timm("rgb", CAMERA, name="vit_tiny_patch16_224", size=(168, 224))
    with pytest.raises(onav.OnavError, match=r"inception_v3 cannot run with `size` \[48, 64\]"):
        Timm("rgb", CAMERA, name="inception_v3", size=(48, 64)).eval().encode([FRAME], CPU)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(onav.OnavError, match=r"pip install .*\[transformers\]"):
        Transformers("rgb", CAMERA, name=DINO)


def test_a_model_that_exists_is_not_called_misspelt(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "patch_size": 16}')
    (tmp_path / "preprocessor_config.json").write_text("{}")
    for encoder, options, message in (
        (Transformers, {"name": "sentence-transformers/all-MiniLM-L6-v2"}, "does not support"),
        (Transformers, {"name": "timm/resnet18.a1_in1k"}, "does not support"),
        (Transformers, {"name": "own", "weights": str(tmp_path)}, "no model of the type own"),
        (Timm, {"name": DINO}, "use onav.encoders.Transformers"),
    ):
        with pytest.raises(onav.OnavError, match=message) as refusal:
            encoder("rgb", CAMERA, **options)
        assert "Check the name" not in str(refusal.value)
    with pytest.raises(onav.OnavError, match="Did you mean resnet18.a1_in1k"):
        Timm("rgb", CAMERA, name="resnt18.a1_in1k")


@pytest.mark.parametrize("recipe", ["hm3d-pirlnav", "hm3d-spoc"])
def test_the_published_shapes_train_and_act(recipe, few_frames, tmp_path):
    settings = {"validation.scenes": 0, "loader_workers": 1, "precision": "float32"}
    # Both steps see the same frames and no noise, so only learning can lower the loss.
    settings |= {"augmentation": {"jitter": [0, 0, 0, 0], "shift": 0, "crop": 1, "blur": 0}}
    settings |= {"policy.dropout": 0, "optimizer.learning_rate": 1e-5}
    with weights_to_be_loaded():  # An orthogonal start for so wide a GRU takes ten seconds.
        policy = onav.train(recipe, few_frames, tmp_path, overrides=settings, steps=2, devices=1)
    agent = onav.load_agent(policy)
    agent.reset(goal=agent.goals[0])
    assert agent.act({"rgb": FRAME, "gps": np.zeros(2), "compass": np.zeros(1)}) in range(6)
    before, after = losses(tmp_path)
    assert after < 0.99 * before
