"""The options that can be imported, and both encoders, beside onav_rim's code on random weights."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

import onav
from benchmarks import peer
from benchmarks.synthetic import random_samples
from onav.contrib.onav_rim.assumptions import GOALS
from onav.data.batch import Steps
from onav.encoders.perception import Perception
from onav.policies.saved import load_policy

CHECKOUT = Path(os.environ.get("ONAV_RIM_CHECKOUT", "/nonexistent"))
pytestmark = pytest.mark.skipif(
    not CHECKOUT.is_dir(), reason="name an onav_rim checkout in ONAV_RIM_CHECKOUT"
)
SMALL = {"hidden_size": 160, "DEPTH_ENCODER.output_size": 8, "RGB_ENCODER.output_size": 24}


@pytest.fixture(scope="module", autouse=True)
def their_code():
    before = set(sys.modules)
    peer.load(CHECKOUT)
    yield
    for name in set(sys.modules) - before:
        if isinstance(sys.modules[name], peer.MagicMock) or name.startswith(
            ("habitat", "offline_bc")
        ):
            del sys.modules[name]
    sys.path.remove(str(CHECKOUT))


def both(kind, changes, folder, **options):
    torch.manual_seed(0)
    config = peer.released_config(CHECKOUT, kind, SMALL | changes)
    theirs = peer.build_model(config).eval()
    for parameter in theirs.parameters():  # So that norms and biases are not 1 and 0.
        parameter.data += 0.03 * torch.randn_like(parameter)
    torch.save(theirs.state_dict(), folder / "model.pt")
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    onav.import_rim_checkpoint(
        folder / "model.pt", folder / "policy", config=folder / "config.yaml", **options
    )
    return theirs, load_policy(folder / "policy")


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("rim", {"encoder_type": "add", "action_clf_class": "ClsPrediction"}),
        (
            "rim",
            {
                "MAP_ENCODER": {"imap_size": 4, "token_embed_type": "multi"},
                "infer_local_map_loss": 0.0,
            },
        ),
        ("rim", {"MAP_ENCODER.encode_position": False, "STATE_ENCODER.add_pos_attn": False}),
        (
            "transformer",
            {
                "encoder_type": "concat_linear",
                "USE_GPS": False,
                "STATE_ENCODER.learnable_step_embedding": True,
            },
        ),
        (
            "transformer",
            {
                "encoder_type": "add",
                "DEPTH_ENCODER.cnn_type": "None",
                "SEQ2SEQ.use_prev_action": False,
            },
        ),
        ("gru", {"encoder_type": "add"}),
        ("gru", {"obj_embed_file": "goals.npy"}),
    ],
)
def test_an_option_gives_the_same_logits(kind, changes, tmp_path, monkeypatch):
    from offline_bc.data.dataset import collate_fn

    monkeypatch.chdir(tmp_path)
    vectors = {goal: np.random.rand(5) for goal in GOALS}
    np.save("goals.npy", vectors)
    np.savez("goals.npz", **vectors)
    file = "goals.npz" if "obj_embed_file" in changes else None
    theirs, ours = both(kind, changes, tmp_path, goal_vectors=file)
    arrays = next(random_samples([12], 2048)).arrays
    expected = theirs(collate_fn([peer.as_item(arrays, 6, "bed")]))
    given = {name: torch.tensor(array)[None] for name, array in arrays.items()}
    previous = torch.tensor(np.append(0, arrays["actions"][:-1] + 1))[None]
    streams = {name: given[name] for name in ours.card.inputs.streams}
    steps = Steps(
        streams,
        given["gps"],
        given["compass"],
        torch.full((1, 12), 6),
        previous,
        torch.arange(12)[None],
        (12,),
    )
    torch.testing.assert_close(ours.build()(steps).logits, expected, atol=1e-5, rtol=0)


def test_preprocessing_and_both_backbones_on_full_frames(tmp_path, monkeypatch):
    import torchvision

    untrained = torchvision.models.resnet18
    monkeypatch.setattr(torchvision.models, "resnet18", lambda pretrained: untrained())
    theirs, ours = both("gru", {"RGB_ENCODER.cnn_type": "resnet18_imagenet"}, tmp_path)
    random = np.random.default_rng(0)
    rgb, depth = (
        random.integers(256, size=(480, 640, 3), dtype=np.uint8),
        random.random((480, 640), np.float32),
    )
    encoders = Perception.stored(ours.card.inputs, ours.folder).encoders
    # In float32, rounding alone takes the two depth backbones over 1e-4 apart.
    theirs.double()
    expected = {
        "rgb": theirs.rgb_encoder.backbone(
            theirs.rgb_encoder.preprocess(Image.fromarray(rgb))[None].double()
        ),
        "depth": theirs.depth_encoder(
            {"depth": torch.tensor(depth)[None, ..., None].double()}, no_fc_layer=True
        ),
    }
    for name, frame in (("rgb", rgb), ("depth", depth)):
        image = torch.tensor(encoders[name].preprocess(frame))[None].double()
        features = encoders[name].double()(image)
        torch.testing.assert_close(features, expected[name], atol=1e-4, rtol=1e-4)
