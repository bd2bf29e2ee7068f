import argparse
import os
import shutil

import msgspec
import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import transforms

import onav
from onav.encoders import DDPPODepth, SmallFrames, Timm
from onav.encoders.foreign_weights import read_foreign_weights
from onav.encoders.perception import Perception
from onav.formats.dataset import Dataset
from onav.spec.protocol import load_protocol
from onav.support.files import link_file
from tests.helpers import FLAT_DEMOS, HERE, SCENES, read_gz, write_gz

PROTOCOL = load_protocol("mp3d-2021")
CAMERA = PROTOCOL.camera
RESNET = "timm/resnet18.a1_in1k"
FRAME = np.random.default_rng(0).integers(256, size=(480, 640, 3), dtype=np.uint8)


def ddppo_file(path):
    """Laid out like the released ones: the old serialisation, with a pickled config."""
    state = {
        f"actor_critic.net.visual_encoder.{k}": v
        for k, v in DDPPODepth("depth", CAMERA).state_dict().items()
    }
    content = {
        "state_dict": {**state, "actor_critic.critic.fc.bias": torch.zeros(1)},
        "model_args": argparse.Namespace(a=1),
    }
    torch.save(content, path, _use_new_zipfile_serialization=False)
    return str(path)


@pytest.mark.parametrize("size", [(640, 480), (480, 640)])
def test_both_preprocessings_equal_their_originals(size):
    camera = msgspec.structs.replace(CAMERA, width=size[0], height=size[1])
    frame = FRAME.reshape(size[1], size[0], 3)
    config = timm.data.resolve_model_data_config(Timm("rgb", camera, name=RESNET).model)
    originals = {
        "onav_rim": transforms.Compose([transforms.Resize(224), transforms.CenterCrop(224)]),
        "timm": transforms.Compose(timm.data.create_transform(**config).transforms[:2]),
    }
    for name, original in originals.items():
        ours = Timm("rgb", camera, name=RESNET, preprocessing=name).preprocess(frame)
        np.testing.assert_array_equal(ours, original(Image.fromarray(frame)))


def test_the_crop_is_what_the_encoder_sees():
    assert Timm("rgb", CAMERA, name=RESNET, preprocessing="onav_rim").crop() == (
        slice(0, 480),
        slice(79, 561),
    )


def test_small_frames_average_their_pixels():
    small = SmallFrames("rgb", CAMERA).encode([FRAME], torch.device("cpu"))[0]
    np.testing.assert_allclose(small, FRAME.reshape(48, 10, 64, 10, 3).mean((1, 3)), atol=1.01)


def test_timm_weights_from_the_hub_and_from_a_file_agree_with_timm(tmp_path):
    model = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).eval()
    torch.save(model.state_dict(), tmp_path / "local.pth")
    batch = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(
        Image.fromarray(FRAME)
    )[None]
    expected = model.forward_head(model.forward_features(batch), pre_logits=True).detach().numpy()
    options = {"name": RESNET, "preprocessing": "timm"}
    for source in ({}, {"weights": str(tmp_path / "local.pth")}):
        perception = Perception.pretrained(
            {"rgb": {"class_path": "onav.encoders.Timm", **options, **source}}, PROTOCOL
        )
        np.testing.assert_allclose(
            perception.encode([{"rgb": FRAME}])["rgb"], expected, rtol=2e-3, atol=1e-4
        )
    with pytest.raises(onav.OnavError, match="Cannot load the timm model no_such_net"):
        Timm("rgb", CAMERA, name="no_such_net")


@pytest.mark.parametrize("old_format", [False, True])
def test_nothing_in_a_foreign_pickle_is_run(old_format, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    content = {"state_dict": {"w": torch.ones(2)}, "config": Trap()}
    torch.save(content, tmp_path / "w.pth", _use_new_zipfile_serialization=not old_format)
    assert read_foreign_weights(tmp_path / "w.pth")["w"].tolist() == [1, 1]
    assert not (tmp_path / "sprung").exists()


def test_weights_are_copied_where_the_file_system_has_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    (tmp_path / "weights").write_bytes(b"whole")
    link_file(tmp_path / "weights", tmp_path / "policy" / "weights")
    assert (tmp_path / "policy" / "weights").read_bytes() == b"whole"


def test_acting_computes_the_packed_features_with_no_network_or_source_file(tmp_path, monkeypatch):
    content = read_gz(FLAT_DEMOS)
    demos = write_gz(tmp_path / "d.json.gz", {**content, "episodes": content["episodes"][4:]})
    encoders = {
        "rgb": {"class_path": "onav.encoders.Timm", "name": RESNET, "preprocessing": "onav_rim"},
        "depth": {
            "class_path": "onav.encoders.DDPPODepth",
            "weights": ddppo_file(tmp_path / "ddppo.pth"),
        },
    }
    onav.pack(
        demos,
        SCENES,
        tmp_path / "data",
        overrides={"encoders": encoders},
        protocol="mp3d-2021",
        runtime=HERE,
    )
    dataset = Dataset(tmp_path / "data")
    packed = dataset.read(dataset.entries[0])
    assert (packed["rgb"].shape, packed["depth"].shape, packed["rgb"].dtype) == (
        (6, 512),
        (6, 2048),
        np.float16,
    )

    (tmp_path / "ddppo.pth").unlink()
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    onav.train("tiny-gru", tmp_path / "data", tmp_path / "run", steps=1, devices=1)
    shared = list((tmp_path / "run").glob("encoders/*"))
    assert len(shared) == 2
    for file in shared:  # A run's policies take no room for them, and its dataset has its own.
        assert file.samefile(tmp_path / "run" / "policy" / "encoders" / file.name)
        assert not file.samefile(tmp_path / "data" / "encoders" / file.name)
    policy = shutil.move(tmp_path / "run" / "policy", tmp_path / "policy")
    for folder in ("data", "run"):
        shutil.rmtree(tmp_path / folder)

    seen, actions = [], iter(packed["actions"].tolist())
    monkeypatch.setattr(
        "onav.acting.runner.PolicyRunner._choose",
        lambda *_: onav.spec.actions.Decision(next(actions)),
    )
    recall = onav.policies.GRU.recall
    monkeypatch.setattr(
        "onav.policies.GRU.recall",
        lambda self, t, steps, m: seen.append(steps) or recall(self, t, steps, m),
    )
    onav.evaluate(policy, demos, SCENES, tmp_path / "eval", lanes=1, runtime=HERE)
    for name in ("rgb", "depth"):
        acted = np.concatenate([steps.streams[name][0] for steps in seen])
        np.testing.assert_allclose(acted, packed[name], rtol=2e-3, atol=2e-3)
