import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from onav.data import traced_frames
from onav.formats.codecs import FrameCodec
from onav.sim.habitat import without_alpha
from onav.spec.recipe import FrameFormat
from onav.support.resampling import FILTERS, resample

SIDES = st.integers(1, 90)
KINDS = st.sampled_from([("uint8", (3,)), ("uint8", ()), ("float32", ()), ("int32", ())])


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from(Image.Resampling), KINDS)
def test_resampling_gives_pillows_pixels(rows, columns, height, width, method, kind):
    dtype, channels = kind
    random = np.random.default_rng(rows)
    frame = random.choice([0, 3, 100, 254, 255], (rows, columns, *channels)).astype(dtype)
    expected = np.asarray(
        Image.fromarray(frame).resize((width, rows), method).resize((width, height), method)
    )
    np.testing.assert_array_equal(resample(frame, width, height, method), expected, strict=True)


def test_dropping_alpha_keeps_the_colours():
    frame = np.random.default_rng(0).integers(256, size=(5, 7, 4), dtype=np.uint8)
    np.testing.assert_array_equal(without_alpha(frame), frame[..., :3], strict=True)
    assert without_alpha(frame).flags.c_contiguous


@given(SIDES, SIDES, SIDES, SIDES, st.sampled_from([Image.Resampling.NEAREST, *FILTERS]))
def test_traced_resampling_gives_the_same_pixels(rows, columns, height, width, method):
    random = np.random.default_rng(rows)
    colour = random.integers(256, size=(rows, columns, 3), dtype=np.uint8)
    for frame in (colour, random.random((rows, columns), np.float32)):
        traced = traced_frames.resample(torch.from_numpy(frame), width, height, method)
        np.testing.assert_allclose(traced, resample(frame, width, height, method), atol=1e-6)


@given(st.integers(5, 70), st.integers(5, 70), st.integers(30, 100), st.booleans())
def test_traced_codecs_give_the_stored_pixels(height, width, quality, is_smooth):
    random, form = (
        np.random.default_rng(width),
        FrameFormat(width=width, height=height, quality=quality),
    )
    size = (4, 4) if is_smooth else (height, width)
    colour = random.integers(256, size=(*size, 3), dtype=np.uint8)
    for modality, frame in (("rgb", colour), ("depth", random.random(size, np.float32))):
        codec = FrameCodec(modality, form)
        traced = traced_frames.as_if_stored(torch.from_numpy(frame), codec, compress=True)
        np.testing.assert_array_equal(traced, codec.as_if_stored(frame))
