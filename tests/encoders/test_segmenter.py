"""An encoder that reads colour and depth together."""

import numpy as np
import pytest
import safetensors.torch
import torch

import onav
from onav.encoders import Segmenter
from onav.encoders.perception import Perception
from onav.formats.dataset import Dataset
from onav.spec.protocol import load_protocol
from tests.helpers import HERE

SMALL, LARGE = load_protocol("hm3d-small"), load_protocol("hm3d-2022")
SEGMENTER = {"class_path": "onav.encoders.Segmenter"}
DEPTH = {"class_path": "onav.encoders.SmallFrames"}


@pytest.fixture
def weights(tmp_path):
    torch.manual_seed(0)
    state = Segmenter("rgb", SMALL.camera).state_dict()
    safetensors.torch.save_file({n: x.contiguous() for n, x in state.items()}, tmp_path / "w")
    return str(tmp_path / "w")


def noise(seed):
    random = np.random.default_rng(seed)
    return {
        "rgb": random.integers(256, size=(48, 64, 3), dtype=np.uint8),
        "depth": random.random((48, 64), np.float32),
    }


def test_it_stores_the_two_likeliest_categories_and_reads_depth(weights):
    perception = Perception.pretrained(
        {"rgb": SEGMENTER | {"weights": weights}, "depth": DEPTH}, SMALL
    )
    frames = noise(0)
    marks, other = perception.encode([frames, frames | {"depth": noise(1)["depth"]}])["rgb"]
    with torch.no_grad():
        logits = perception.encoders["rgb"].logits(
            torch.tensor(np.dstack([*frames.values()]))[None]
        )
    odds, names = logits[0].softmax(-1)[..., 1:].topk(2)
    assert (marks[..., :2] == names.numpy()).mean() > 0.999 and (marks != other).any()
    np.testing.assert_allclose(marks[..., 2:], 255 * odds, atol=0.51)


def test_a_larger_camera_is_sampled_and_not_averaged():
    frame = np.dstack([*noise(0).values()])
    enlarged = np.zeros((480, 640, 4), np.float32)
    enlarged[5::10, 5::10] = frame
    np.testing.assert_array_equal(Segmenter("rgb", LARGE.camera).preprocess(enlarged), frame)


def test_packing_and_encoding_lossless_frames_agree_and_the_policy_acts(
    weights, houses, demos, tmp_path
):
    where, mine = (demos, houses / "scenes"), {"encoders.rgb.weights": weights}
    exact = {f"frames.{name}.lossless": True for name in ("rgb", "depth")}
    onav.pack(*where, tmp_path / "frames", config="frames", overrides=exact, limit=2, runtime=HERE)
    onav.encode(
        tmp_path / "frames", tmp_path / "encoded", config="furnished", overrides=mine, runtime=HERE
    )
    onav.pack(
        *where, tmp_path / "packed", config="furnished", overrides=mine, limit=2, runtime=HERE
    )
    packed, encoded = Dataset(tmp_path / "packed"), Dataset(tmp_path / "encoded")
    np.testing.assert_array_equal(*(d.read(d.entries[0])["rgb"] for d in (packed, encoded)))
    briefly = {"batch_size": 2}
    agent = onav.load_agent(
        onav.train("furnished", tmp_path / "packed", tmp_path / "run", overrides=briefly, steps=1)
    )
    assert agent.observation_names == ("depth", "rgb", "gps", "compass")
    agent.reset(agent.goals[0])
    assert agent.act(noise(0) | {"gps": (0, 0), "compass": 0}) in range(4)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"encoders.depth": None}, "reads depth too, which needs an encoder"),
        ({"encoders.rgb.weights": "absent"}, "must name a file"),
    ],
)
def test_what_it_lacks_is_named(overrides, message, houses, demos, tmp_path):
    with pytest.raises(onav.OnavError, match=message):
        onav.pack(
            demos,
            houses / "scenes",
            tmp_path,
            config="furnished",
            overrides=overrides,
            runtime=HERE,
        )


def test_it_cannot_run_inside_the_policy(weights, frames, tmp_path):
    inside = {"backbone.mode": "frozen", "transforms": []}
    inside["policy"] = {"class_path": "onav.policies.GRU", "inputs": ["rgb"]}
    with pytest.raises(onav.OnavError, match=r"Set backbone\.mode to ahead"):
        onav.train("furnished", frames, tmp_path, overrides=inside)
