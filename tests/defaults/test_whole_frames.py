"""A backbone sees the whole frame, or else exactly what its library would show it."""

import json

import msgspec
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

import onav
from onav.encoders import Timm, Transformers
from onav.encoders.encoder import build_encoder, stored_options
from onav.encoders.perception import Perception
from onav.formats.dataset import Dataset
from onav.formats.inputs import require_same_inputs
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from tests.helpers import FLAT_DEMOS, HERE, SCENES

PROTOCOL = load_protocol("hm3d-small")
TIMM = {"class_path": "onav.encoders.Timm"}
SQUASHING = "convnext_tiny.fb_in22k_ft_in1k_384"


def camera_and_frame(width, height):
    camera = msgspec.structs.replace(PROTOCOL.camera, width=width, height=height)
    return camera, np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


def as_timm_shows(frame, model, **changes):
    config = timm.data.resolve_model_data_config(model) | changes
    shown = timm.data.create_transform(**config, normalize=False)(Image.fromarray(frame))
    return shown.permute(1, 2, 0).numpy()


def test_by_default_the_edges_of_frames_and_of_goal_images_reach_the_model():
    recipe = load_recipe("r2r", {"encoders.rgb.name": "test_resnet"})
    image = onav.Stream("uint8", (480, 640, 3), "color", "episode", goal="image")
    for options in (recipe.encoders["rgb"], recipe.goal_encoders({"photo": image})["photo"]):
        camera, frame = camera_and_frame(64, 48)
        encoder = build_encoder(stored_options(options), "rgb", camera)
        for edge in (np.s_[:, 0], np.s_[:, -1], np.s_[0], np.s_[-1]):
            changed = frame.copy()
            changed[edge] = 0
            assert (encoder.preprocess(changed) != encoder.preprocess(frame)).any()


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(37, 37), (30, 53), (64, 41)])
@pytest.mark.parametrize("frame_size", [(64, 48), (45, 80)])
def test_timms_preprocessing_is_timms_in_every_mode(mode, size, frame_size):
    camera, frame = camera_and_frame(*frame_size)
    options = {"name": "test_resnet", "preprocessing": "timm", "crop_mode": mode, "size": size}
    encoder = Timm("rgb", camera, **options)
    theirs = as_timm_shows(frame, encoder.model, crop_mode=mode, input_size=(3, *size))
    ours = encoder.preprocess(frame)
    rounding = 1 if mode == "squash" else 0  # Pillow may then resize the height first.
    np.testing.assert_allclose(ours.astype(int), theirs, atol=rounding)


@pytest.mark.parametrize("name", [SQUASHING, "volo_d5_512.sail_in1k"])
def test_a_models_own_mode_and_share_are_followed(name):
    """VOLO keeps more than the whole of a side, so timm pads it."""
    camera, frame = camera_and_frame(64, 48)
    with torch.device("meta"):
        options = stored_options(TIMM | {"name": name, "preprocessing": "timm"})
        encoder = build_encoder(options, "rgb", camera)
    np.testing.assert_array_equal(encoder.preprocess(frame), as_timm_shows(frame, encoder.model))


def test_what_earlier_releases_stored_still_crops_the_centre():
    camera, frame = camera_and_frame(64, 48)
    stored = TIMM | {"name": SQUASHING, "preprocessing": "timm"}
    with torch.device("meta"):
        encoder = build_encoder(stored_options(stored, earlier=stored), "rgb", camera)
    then = as_timm_shows(frame, encoder.model, crop_mode="center")
    np.testing.assert_array_equal(encoder.preprocess(frame), then)


def test_earlier_features_mix_only_with_those_of_the_same_pixels():
    def inputs(is_earlier=False, **options):
        torch.manual_seed(0)
        components = {"rgb": TIMM | {"name": "test_resnet", **options}}
        earlier = components if is_earlier else {}
        return Perception(components, PROTOCOL, earlier=earlier).describe(False)

    then = inputs(is_earlier=True, preprocessing="timm")
    assert "crop_mode" not in then.encoders["rgb"].options
    for preprocessing in ("timm", "center"):
        require_same_inputs(then, inputs(preprocessing=preprocessing), ("then", "now"))
    for options in ({}, {"preprocessing": "timm", "crop_mode": "squash"}):
        with pytest.raises(onav.OnavError, match="different encoders"):
            require_same_inputs(then, inputs(**options), ("then", "now"))


def test_a_pack_that_began_with_the_former_default_goes_on_with_it(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    encoder = TIMM | {"name": "test_resnet", "size": 32, "weights": str(tmp_path / "weights.pth")}

    def pack(out, **options):
        overrides = {"encoders.rgb": encoder | options}
        onav.pack(FLAT_DEMOS, SCENES, tmp_path / out, overrides=overrides, limit=1, runtime=HERE)
        dataset = Dataset(tmp_path / out)
        return np.array(dataset.read(dataset.entries[0])["rgb"])

    cropped = pack("new", preprocessing="timm")
    with pytest.raises(onav.OnavError, match="'timm' there, 'whole' now"):
        pack("new")

    job = json.loads((tmp_path / "new" / "job.json").read_text())
    del job["inputs"]["encoders"]["rgb"]["options"]["crop_mode"]
    (tmp_path / "begun").mkdir()
    (tmp_path / "begun" / "job.json").write_text(json.dumps(job))
    np.testing.assert_array_equal(pack("begun"), cropped)
    assert not np.array_equal(pack("fresh"), cropped)


def test_a_processor_that_squashes_before_it_crops_is_followed(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    transformers.DeiTConfig(**sizes, num_hidden_layers=1).save_pretrained(tmp_path)
    processor = transformers.DeiTImageProcessorPil()
    processor.save_pretrained(tmp_path)
    camera, frame = camera_and_frame(64, 48)
    options = {"name": "mine", "weights": str(tmp_path)}
    theirs = processor([frame], do_rescale=False, do_normalize=False)["pixel_values"][0]
    ours = Transformers("rgb", camera, preprocessing="model", **options).preprocess(frame)
    np.testing.assert_array_equal(ours, np.moveaxis(np.asarray(theirs), 0, 2))
    assert Transformers("rgb", camera, **options).crop() == (slice(0, 48), slice(0, 64))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"crop_mode": "squash"}, "applies only with `preprocessing: timm`"),
        ({"size": 0}, "must be positive"),
        ({"grid": 0, "output": "tokens"}, "must be positive"),
        ({"size": 22400}, "the limit is"),
    ],
)
def test_an_option_that_cannot_take_effect_is_refused(options, message):
    with pytest.raises(onav.OnavError, match=message):
        Timm("rgb", PROTOCOL.camera, name="test_resnet", **options)


def test_borders_are_exported(tmp_path):
    torch.save(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.pth")
    encoder = TIMM | {"name": "test_resnet", "size": 32, "weights": str(tmp_path / "weights.pth")}
    overrides = {"encoders.rgb": encoder | {"preprocessing": "timm", "crop_mode": "border"}}
    onav.pack(FLAT_DEMOS, SCENES, tmp_path / "data", overrides=overrides, limit=1, runtime=HERE)
    policy = onav.train("tiny-gru", tmp_path / "data", tmp_path / "run", steps=1, devices=1)
    assert onav.export(policy, tmp_path / "out")["largest_difference_in_logits"] < 1e-3
