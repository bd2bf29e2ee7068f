import json
import shutil
from dataclasses import replace

import lmdb
import msgspec
import numpy as np
import pytest
import torch
import yaml

import onav
from onav.data.corpus import Corpus
from onav.data.examples import Examples
from onav.data.loader import Loader
from onav.encoders import DDPPODepth, Timm
from onav.encoders.perception import Perception
from onav.policies.building import learning_pipeline, whole_pipeline
from onav.policies.saved import load_policy
from onav.spec.protocol import load_protocol
from onav.support.settings import merge
from tests.helpers import DATA, FLAT_EPISODES, HERE, SCENES

REFERENCE = DATA / "onav_rim"
ATTENTION = {
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "learnable_step_embedding": False,
}
SHARED = {
    "DATASET": {"inflection_weight": 3.477512060914205, "num_history_fts": 200},
    "MODEL": {
        "hidden_size": 160, "encoder_type": "concat", "action_clf_class": "linear",
        "dropout_rate": 0.1,
        "USE_GPS": True, "USE_COMPASS": True, "SEQ2SEQ": {"use_prev_action": True},
        "DEPTH_ENCODER": {"cnn_type": "VlnResnetDepthEncoder", "output_size": 8},
        "RGB_ENCODER": {"cnn_type": "resnet50_clip", "output_size": 24},
    },
}  # fmt: skip
MODELS = {
    "gru": {
        "model_class": "NavILRecurrentNet",
        "STATE_ENCODER": {"rnn_type": "GRU", "num_recurrent_layers": 2},
    },
    "transformer": {"model_class": "NavILTransformer", "STATE_ENCODER": ATTENTION},
    "rim": {
        "model_class": "NavImapSingleTransformer",
        "STATE_ENCODER": {**ATTENTION, "add_pos_attn": True},
        "MAP_ENCODER": {"imap_size": 3, "token_embed_type": "single", "encode_position": True},
    },
}


def their_run(folder, kind, changes=None, weights=None):
    (folder / "logs").mkdir(parents=True)
    config = merge(merge(SHARED, {"MODEL": MODELS[kind]}), changes or {})
    (folder / "logs" / "training_config.yaml").write_text(yaml.safe_dump(config))
    checkpoint = shutil.copytree(REFERENCE / kind / "ckpts", folder / "ckpts") / "model_step_1.pt"
    if weights:
        torch.save(torch.load(checkpoint) | weights, checkpoint)
    return checkpoint


@pytest.fixture(scope="module")
def imported(once):
    return once("rim_features", lambda out: onav.import_rim_features(REFERENCE / "features", out))


def original_features(kind, scene, episode_id):
    with (
        lmdb.open(str(REFERENCE / "features" / kind / scene), readonly=True, lock=False) as store,
        store.begin() as reader,
    ):
        packed = msgspec.msgpack.decode(reader.get(episode_id.encode()))
    return torch.tensor(
        np.frombuffer(packed[b"data"], packed[b"type"]).reshape(1, *packed[b"shape"])
    )


@pytest.mark.parametrize("kind", MODELS)
def test_imported_policies_give_onav_rims_logits_and_scores(kind, imported, tmp_path, cli):
    assert (
        cli("import-rim", "checkpoint", their_run(tmp_path, kind), "--out", tmp_path / "policy")[0]
        == 0
    )
    saved, corpus = load_policy(tmp_path / "policy"), Corpus([imported])
    policy = saved.build()
    theirs = np.load(REFERENCE / kind / "logits.npz")
    examples = Examples(
        goals=policy.spec.goals,
        pipeline=learning_pipeline(whole_pipeline(saved.card), policy),
        inflection_weight=1,
    )
    options = {
        "batch_size": 1,
        "seed": 0,
        "window": None,
        "max_steps": 500,
        "budget": 500,
        "recurrent": False,
    }
    assert len(corpus.demonstrations) == len(theirs) == 11
    for stored in corpus.demonstrations:
        steps = (
            Loader(demonstrations=[stored], examples=examples, **options)
            .load(0)
            .micro_batches[0]
            .steps
        )
        names = (stored.entry.scene, stored.entry.episode_id)
        exact = {
            "rgb": original_features("rgb_fts/clip", *names),
            "depth": original_features("depth_fts", *names),
        }
        for given, tolerance in ((steps, 2e-4), (replace(steps, streams=exact), 1e-5)):
            np.testing.assert_allclose(
                policy(given).logits[0].detach(), theirs[names[1]], atol=tolerance, rtol=0
            )
    scores = json.loads(
        cli("validate", "--policy", tmp_path / "policy", "--data", imported, "--json")[1]
    )
    expected = json.loads((REFERENCE / "scores.json").read_text())[kind]
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=2e-5)


def test_imported_features_train_and_say_what_is_assumed(imported, tmp_path):
    shown = onav.inspect(imported)
    assert (shown["episodes"], shown["scenes"]) == (11, 2)
    assert shown["encoders_and_protocol_assumed"] and shown["blocked_steps_removed"]
    onav.train(
        "tiny-gru",
        imported,
        tmp_path / "run",
        steps=1,
        overrides={"auxiliary.categories": 1},
        devices=1,
    )
    with pytest.raises(onav.OnavError, match=r"does not hold the encoder.*--like"):
        onav.load_agent(tmp_path / "run")
    with pytest.raises(onav.OnavError, match="lacks its encoders, so --like needs another"):
        onav.import_rim_features(REFERENCE / "features", tmp_path / "wrong", like=tmp_path / "run")
    with pytest.raises(onav.OnavError, match="cannot have made these features"):
        onav.import_rim_features(REFERENCE / "features", tmp_path / "wrong", like="tiny-gru")


def test_a_checkpoint_with_backbones_is_evaluated_with_no_other_file(tmp_path):
    camera = load_protocol("mp3d-2021").camera
    rgb, depth = Timm("rgb", camera, name="resnet18").model, DDPPODepth("depth", camera)
    weights = {f"rgb_encoder.backbone.{k}": v for k, v in rgb.state_dict().items()}
    weights |= {f"depth_encoder.visual_encoder.{k}": v for k, v in depth.state_dict().items()}
    weights |= {
        "rgb_encoder.visual_fc.0.weight": torch.zeros(24, 512),
        "depth_encoder.visual_fc.0.weight": torch.zeros(8, 2048),
    }
    weights |= {
        "action_distribution.1.bias": torch.tensor([9.0, 0, 0, 0, 0, 0]),
        "vis_pred_layer.1.bias": torch.zeros(1),
    }
    changes = {"MODEL.RGB_ENCODER.cnn_type": "resnet18_imagenet"}
    onav.import_rim_checkpoint(
        their_run(tmp_path / "theirs", "gru", changes, weights), tmp_path / "policy"
    )
    shutil.rmtree(tmp_path / "theirs")
    saved = load_policy(tmp_path / "policy")
    encoders = Perception.stored(saved.card.inputs, saved.folder).encoders
    torch.testing.assert_close(encoders["rgb"].model.state_dict(), rgb.state_dict())
    assert saved.card.inputs.encoders["rgb"].options["preprocessing"] == "onav_rim"
    assert (saved.card.goals[6], saved.card.goals[27]) == ("bed", "kitchenware")
    summary = onav.evaluate(
        tmp_path / "policy", FLAT_EPISODES, SCENES, tmp_path / "e", limit=1, lanes=1, runtime=HERE
    )
    assert summary["heuristics"]["mask_blocked"] and summary["all"]["metrics"]["steps"]["mean"] == 1


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("MODEL.USE_SEMANTICS", True),
        ("MODEL.SEM_FT_ENCODER.type", "linear"),
        ("MODEL.num_ft_views", 12),
        ("MODEL.STATE_ENCODER.hidden_act", "relu"),
        ("MODEL.RGB_ENCODER.cnn_type", "ResnetRGBEncoder"),
        ("MODEL.model_class", "Other"),
        ("MODEL.obj_embed_file", "goals.npy"),
    ],
)
def test_an_option_that_cannot_be_represented_is_refused_by_name(option, value, tmp_path):
    with pytest.raises(onav.OnavError, match=option):
        onav.import_rim_checkpoint(their_run(tmp_path, "rim", {option: value}), tmp_path / "policy")


def test_a_damaged_store_is_refused(tmp_path):
    store = shutil.copytree(REFERENCE / "features", tmp_path / "store")
    path = store / "depth_fts" / "sceneB" / "data.mdb"
    with lmdb.open(str(path.parent)) as database, database.begin(write=True) as writer:
        writer.put(
            b"W0X:A0.sceneB",
            msgspec.msgpack.encode({b"nd": True, b"type": "|O", b"kind": b"O", b"data": b"pickle"}),
        )
    with pytest.raises(
        onav.OnavError,
        match=r"episode W0X:A0.sceneB: its depth features are not an array of floating",
    ):
        onav.import_rim_features(store, tmp_path / "out")
    path.write_bytes(path.read_bytes()[:20_000])
    with pytest.raises(onav.OnavError, match="cut short"):
        onav.import_rim_features(store, tmp_path / "out")
    shutil.copy(REFERENCE / "features" / "depth_fts" / "sceneB" / "data.mdb", path)
    onav.import_rim_features(store, tmp_path / "out")
    assert onav.inspect(tmp_path / "out")["episodes"] == 11


def test_a_value_that_is_not_finite_is_named_as_it_comes_in(tmp_path):
    source = shutil.copytree(REFERENCE / "features", tmp_path / "store")
    with lmdb.open(str(source / "meta_infos_lmdb/sceneA")) as store, store.begin(write=True) as it:
        key, packed = next(iter(it.cursor()))
        about = msgspec.msgpack.decode(packed)
        about["gps"][1][0] = float("nan")
        it.put(key, msgspec.msgpack.encode(about))
    with pytest.raises(onav.OnavError, match=f"{key.decode()}.*gps is not finite at step 1"):
        onav.import_rim_features(source, tmp_path / "out")
    weights = torch.load(REFERENCE / "gru" / "ckpts" / "model_step_1.pt")
    name = next(name for name in weights if name.endswith("bias"))
    checkpoint = their_run(tmp_path / "run", "gru", weights={name: weights[name] / 0})
    with pytest.raises(onav.OnavError, match="bias holds values that are not finite"):
        onav.import_rim_checkpoint(checkpoint, tmp_path / "policy")
