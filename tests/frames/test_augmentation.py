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


@pytest.mark.parametrize("place", range(4))
def test_jitter_is_torchvisions(place):
    drawn = 0.4 * np.random.default_rng(3).uniform(-1, 1, 10)[place]
    names = ("brightness", "contrast", "saturation", "hue")
    adjust = getattr(reference, f"adjust_{names[place]}")
    expected = adjust(torch.from_numpy(PICTURE).movedim(2, 0), drawn + (place < 3)).movedim(0, 2)
    result = augmented(3, jitter=tuple(0.4 * np.eye(4)[place]))
    errors = np.abs(result["rgb"][0] - expected.numpy().astype(int))
    assert errors.mean() < 2 < np.abs(result["rgb"][0] - PICTURE.astype(int)).mean()
    assert np.array_equal(result["depth"][0], PICTURE[::2, ::2, :1])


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


def test_blur_softens_colour_alone():
    checks = np.dstack([255 * ((ROWS // 2 + COLUMNS // 2) % 2)] * 3).astype(np.uint8)
    result = augmented(picture=checks, blur=3)
    assert result["rgb"].std() < checks.std() / 2
    assert np.array_equal(result["depth"][0], checks[::2, ::2, :1])


@pytest.mark.parametrize("draw_per", ["demonstration", "step"])
def test_draws_follow_from_the_generator(draw_per):
    one, again, other = (
        augmented(seed, 2, shift=0.3, jitter=(0.4, 0, 0, 0), draw_per=draw_per)["rgb"]
        for seed in (1, 1, 2)
    )
    assert np.array_equal(one, again) and not np.array_equal(one, other)
    assert np.array_equal(one[0], one[1]) == (draw_per == "demonstration")
