import numpy as np
import pytest
import torch
from torchvision.transforms.v2 import functional as reference

from onav.data.image_augmentation import ImageAugmentation
from onav.spec.data_spec import DataSpec
from onav.spec.protocol import load_protocol
from onav.spec.recipe import Augmentation
from onav.spec.streams import Stream

STREAMS = {
    "rgb": Stream("uint8", (48, 64, 3), "color"),
    "depth": Stream("uint8", (24, 32, 1), "depth"),
}
ROWS, COLUMNS = np.mgrid[:48, :64]
PICTURE = np.dstack([4 * COLUMNS, 5 * ROWS, 200 - 2 * ROWS - COLUMNS]).astype(np.uint8)


def augmented(seed=0, steps=1, picture=PICTURE, **settings):
    spec = DataSpec(load_protocol("hm3d-small"), STREAMS)
    transform = ImageAugmentation(spec, streams=list(STREAMS), settings=Augmentation(**settings))
    arrays = {"rgb": picture, "depth": picture[::2, ::2, :1]}
    repeated = {name: np.stack([frame] * steps) for name, frame in arrays.items()}
    return transform.apply(repeated, np.random.default_rng(seed))


NOISE = np.random.default_rng(0).integers(256, size=(48, 64, 3), dtype=np.uint8)
DRAWS = np.random.default_rng(3).uniform(-1, 1, (6, 10))


def assert_each_step_is(change, **settings):
    """`change` is given a float picture [3, H, W] and one step's draws."""
    result = augmented(3, len(DRAWS), NOISE, draw_per="step", **settings)
    for frame, draws in zip(result["rgb"], DRAWS, strict=True):
        expected = 255 * change(torch.from_numpy(NOISE).movedim(2, 0) / 255, draws).movedim(0, 2)
        assert np.abs(frame - expected.numpy()).max() < 0.51
    assert (result["depth"] == NOISE[::2, ::2, :1]).all()


@pytest.mark.parametrize("jitter", [*(0.4 * np.eye(4)), (0.4, 0.4, 0.4, 0.5)])
def test_each_steps_jitter_is_torchvisions(jitter):
    def jittered(picture, draws):
        brightness, contrast, saturation, hue = np.multiply(jitter, draws[:4])
        picture = reference.adjust_brightness(picture, 1 + brightness)
        picture = reference.adjust_contrast(picture, 1 + contrast)
        picture = reference.adjust_saturation(picture, 1 + saturation)
        return reference.adjust_hue(picture, hue)

    assert_each_step_is(jittered, jitter=tuple(jitter))


def test_each_steps_blur_is_torchvisions_with_the_edge_repeated():
    def blurred(picture, draws):
        framed = reference.pad(picture, [6], padding_mode="edge")
        return reference.gaussian_blur(framed, 13, float(draws[4] + 1))[:, 6:-6, 6:-6]

    assert_each_step_is(blurred, blur=2)


def test_shifts_reach_their_limit_and_no_further():
    moved = augmented(steps=300, shift=0.125, draw_per="step")["rgb"][:, 24, 32].astype(int)
    assert set(moved[:, 0] // 4 - 32) == set(range(-8, 9))
    assert set(moved[:, 1] // 5 - 24) == set(range(-6, 7))


def test_a_crop_keeps_at_least_its_share_of_the_area():
    frames = augmented(steps=200, crop=0.5, draw_per="step")["rgb"].astype(float)
    areas = np.ptp(frames[..., 0], axis=(1, 2)) / 252 * np.ptp(frames[..., 1], axis=(1, 2)) / 235
    assert 0.49 < areas.min() < 0.53 and 0.97 < areas.max() <= 1


def test_depth_moves_with_colour_and_is_never_blended():
    result = augmented(steps=20, crop=0.5, shift=0.2, draw_per="step")
    assert np.abs(result["rgb"][:, ::2, ::2, :1].astype(int) - result["depth"]).max() <= 12
    assert np.isin(result["depth"], PICTURE[::2, ::2, 0]).all()


@pytest.mark.parametrize("draw_per", ["demonstration", "step"])
def test_draws_follow_from_the_generator(draw_per):
    one, again, other = (
        augmented(seed, 2, shift=0.3, jitter=(0.4, 0, 0, 0), draw_per=draw_per)["rgb"]
        for seed in (1, 1, 2)
    )
    assert np.array_equal(one, again) and not np.array_equal(one, other)
    assert np.array_equal(one[0], one[1]) == (draw_per == "demonstration")
