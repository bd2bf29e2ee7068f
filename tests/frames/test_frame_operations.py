import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onav.formats.codecs import FrameCodec
from onav.sim.habitat import without_alpha
from onav.spec.recipe import FrameFormat
from onav.support.frame_operations import prepare, resize

SIDES = st.integers(1, 90)
KINDS = st.sampled_from([("uint8", (3,)), ("uint8", ()), ("float32", ()), ("int32", ())])


def by_pillow(frame, width, height, method):
    narrowed = Image.fromarray(frame).resize((width, len(frame)), method)
    return np.asarray(narrowed.resize((width, height), method))


def noise(shape, dtype):
    return (255.9 * np.random.default_rng(shape).random(shape)).astype(dtype)


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(Image.Resampling), KINDS)
def test_resizing_gives_pillows_pixels(rows, columns, height, width, method, kind):
    dtype, channels = kind
    frame = noise((rows, columns, *channels), dtype)
    (found,) = resize(frame[None], width, height, method.name.lower())
    np.testing.assert_array_equal(found, by_pillow(frame, width, height, method), strict=True)


@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(("dtype", "channels"), [("uint8", (3,)), ("float32", ())])
def test_frames_that_are_averaged_together_are_as_each_alone(factor, dtype, channels):
    frames = noise((5, 7 * factor, 9 * factor, *channels), dtype)
    expected = np.array([by_pillow(frame, 9, 7, Image.Resampling.BOX) for frame in frames])
    np.testing.assert_array_equal(resize(frames, 9, 7, "box"), expected, strict=True)


@given(st.integers(5, 70), st.integers(5, 70), st.integers(30, 100), st.booleans())
def test_a_codecs_operations_give_the_pixels_of_its_files(height, width, quality, lossless):
    settings = FrameFormat(width=width, height=height, quality=quality, lossless=lossless)
    frames = {"rgb": noise((40, 30, 3), "uint8"), "depth": noise((40, 30), "float32") / 256}
    for modality, frame in frames.items():
        codec = FrameCodec(modality, settings)
        (found,) = prepare(frame[None], codec.storing())
        np.testing.assert_array_equal(found, codec.decompress(codec.compress(frame)), strict=True)


def test_a_frames_pixels_do_not_depend_on_its_place_among_frames_of_an_awkward_height():
    frames = noise((8, 120, 16, 3), np.uint8)
    alone = [resize(frame[None], 16, 112, "box")[0] for frame in frames]
    np.testing.assert_array_equal(resize(frames, 16, 112, "box"), alone)


def test_an_unknown_operation_is_named():
    with pytest.raises(ValueError, match="one of resize, sample.* not blur"):
        prepare(np.zeros((1, 2, 2)), [{"do": "blur"}])


def test_dropping_alpha_keeps_the_colours():
    frame = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)
    np.testing.assert_array_equal(without_alpha(frame), frame[..., :3], strict=True)
    assert without_alpha(frame).flags.c_contiguous
