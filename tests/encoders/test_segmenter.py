"""An encoder that reads colour and depth together."""

import numpy as np
import pytest
import safetensors.torch
import torch

import onav
from onav.encoders import Segmenter
from onav.encoders.perception import Perception
from onav.formats.dataset import Dataset
from onav.policies.saved import load_policy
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


def test_the_shipped_one_comes_by_name_and_by_default():
    shipped = load_policy("furnished").card.inputs.encoders["rgb"].weights
    for named in (SEGMENTER, SEGMENTER | {"weights": "furnished"}):
        perception = Perception.pretrained({"rgb": named, "depth": DEPTH}, SMALL)
        assert perception.describe(False).encoders["rgb"].weights == shipped


def test_goal_planes_show_the_goal_and_the_likeliest_other_category():
    streams = {"rgb": onav.Stream("uint8", (24, 32, 4), "mask")}
    encoders = {"rgb": {"categories": ["bed", "sofa", "tv_monitor"]}}
    spec = onav.DataSpec(SMALL, streams, ("TV monitor", "piano", "bed"), None, encoders)
    marks = np.zeros((3, 24, 32, 4), np.uint8)
    marks[:, 5, 7] = (2, 0, 200, 40)
    planes = onav.GoalPlanes(spec).apply({"rgb": marks, "goal": np.arange(3)}, None)["rgb"]
    assert planes[:, 5, 7].tolist() == [[200, 40], [0, 200], [40, 200]]
    assert planes.sum() == planes[:, 5, 7].sum()
    with pytest.raises(onav.OnavError, match="needs a Segmenter"):
        onav.GoalPlanes(onav.DataSpec(SMALL, streams))


def test_a_policy_on_a_larger_camera_is_exported_with_it(houses, demos, tmp_path):
    (tmp_path / "large.yaml").write_text("base: hm3d-small\ncamera: {width: 160, height: 128}")
    overrides = {"protocol": str(tmp_path / "large.yaml")}
    options = {"config": "furnished-transformer", "overrides": overrides}
    onav.pack(demos, houses / "scenes", tmp_path / "data", limit=1, runtime=HERE, **options)
    onav.train(data=tmp_path / "data", out=tmp_path / "run", steps=1, devices=1, **options)
    assert onav.export(tmp_path / "run", tmp_path / "out")["largest_difference_in_logits"] < 1e-3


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
        ({"encoders.rgb.categories": ["bed"]}, "has its own `categories`"),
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
