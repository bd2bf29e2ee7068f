import ast
import io
import json
import shutil

import numpy as np
import pytest
import webdataset
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import (
    array_shapes,
    arrays,
    floating_dtypes,
    integer_dtypes,
    unsigned_integer_dtypes,
)
from PIL import Image

import onav
from onav.formats.codecs import FrameCodec
from onav.formats.dataset import Dataset, _decode
from onav.formats.manifest import fingerprint_of
from onav.formats.npy import as_npy, view_npy
from onav.spec.recipe import FrameFormat
from onav.support.fingerprints import file_sha256
from tests.helpers import DATA, HERE, features, json_lines
from tests.mutations import mutated

VERSION_1 = DATA / "version_1"
SHAPES = array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=12)


@pytest.fixture
def copy(packed, tmp_path):
    return shutil.copytree(packed, tmp_path / "copy")


def test_plain_webdataset_yields_the_same_arrays(packed):
    dataset = Dataset(packed)
    shards = sorted(map(str, packed.glob("shards/*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=False).decode()
    for entry, sample in zip(dataset.entries, samples, strict=True):
        assert (sample["__key__"], sample["json"]["goal"]) == (entry.key, entry.goal)
        ours = dataset.read(entry)
        assert {f"{name}.npy" for name in ours} == {
            name for name in sample if name.endswith(".npy")
        }
        for name, array in ours.items():
            np.testing.assert_array_equal(sample[f"{name}.npy"], array, strict=True)


def test_verify_names_every_damaged_shard_and_training_stops(copy, cli, tmp_path):
    assert cli("verify", copy)[0] == 0
    missing, cut, altered = sorted(copy.glob("shards/*"))[:3]
    content = bytearray(altered.read_bytes())
    content[-1] ^= 1
    altered.write_bytes(content)
    missing.unlink()
    at_a_boundary = [entry.offset for entry in Dataset(copy).entries if cut.name in entry.shard][-1]
    cut.write_bytes(cut.read_bytes()[:at_a_boundary])
    status, _, err = cli("verify", copy)
    assert status == 1 and len(err.partition("error:")[2].splitlines()) == 4
    assert all(
        text in err
        for text in (f"{missing} is missing", f"{cut} is truncated", f"{altered} is altered")
    )
    status, _, err = cli("train", "--config", "tiny-gru", "--data", copy, "--out", tmp_path / "run")
    assert status == 1 and f"{cut} is truncated" in err


def test_inspect_needs_only_the_index(copy, packed):
    dataset = Dataset(packed)
    labels = np.concatenate([dataset.read(entry)["labels"] for entry in dataset.entries])
    shutil.rmtree(copy / "shards")
    shown = onav.inspect(copy)
    assert (shown["episodes"], shown["scenes"], shown["steps"]) == (36, 6, len(labels))
    assert shown["action_shares"]["MOVE_FORWARD"] == pytest.approx(np.mean(labels == 1), abs=1e-4)
    assert shown["goal_shares"]["bed"] == pytest.approx(1 / 6, abs=1e-4)


def test_a_demonstration_can_be_drawn(packed, tmp_path, cli):
    for data in (packed, features(tmp_path / "features", [1, 4])):
        pictures = []
        for number in (0, 1):
            assert cli("inspect", data, "--draw", number, "--out", tmp_path / "d.png")[0] == 0
            pictures.append(np.asarray(Image.open(tmp_path / "d.png"), int))
        # The axes and the title are grey, so colour comes from the path and the actions.
        coloured = [np.ptp(picture[..., :3], axis=-1) > 50 for picture in pictures]
        assert (coloured[0] != coloured[1]).sum() > 50
    assert "has no demonstration 99" in cli("inspect", packed, "--draw", 99)[2]


def reseal(folder, manifest):
    """As someone would who forges a manifest, checksums and all."""
    if "index_sha256" in manifest:
        manifest["index_sha256"] = file_sha256(folder / "index.jsonl")
    try:
        manifest["fingerprint"] = fingerprint_of(manifest)
    except UnicodeError:
        manifest["fingerprint"] = ""
    (folder / "manifest.json").write_text(json.dumps(manifest))


def test_a_manifest_cannot_reach_outside_or_come_from_the_future(copy):
    manifest = json.loads((copy / "manifest.json").read_text())
    reseal(copy, {**manifest, "shards": {"../secret.tar": {"size": 1, "sha256": ""}}})
    with pytest.raises(onav.OnavError, match="stays inside"):
        Dataset(copy)
    reseal(copy, {**manifest, "version": 99})
    with pytest.raises(onav.OnavError, match=r"version 99.*Upgrade onav"):
        Dataset(copy)


def test_no_array_is_unpickled():
    tar = io.BytesIO()
    pickled = io.BytesIO()
    np.save(pickled, np.array([print], object), allow_pickle=True)
    with webdataset.TarWriter(tar, encoder=False) as writer:
        writer.write({"__key__": "k", "actions.npy": pickled.getvalue()})
    with pytest.raises(ValueError, match="not a plain array"):
        _decode(tar.getvalue())


@settings(max_examples=200)
@given(data=st.data(), in_index=st.booleans(), sealed=st.booleans())
def test_a_damaged_manifest_or_index_gives_the_right_arrays_or_a_clear_error(
    data, in_index, sealed, tmp_path
):
    source = VERSION_1 / "dataset"
    folder = shutil.copytree(source, tmp_path / "dataset", dirs_exist_ok=True)
    manifest, index = (
        json.loads((source / "manifest.json").read_text()),
        json_lines(source / "index.jsonl"),
    )
    if in_index:
        index[0] = data.draw(mutated(index[0]))
    else:
        manifest = data.draw(mutated(manifest))
    (folder / "index.jsonl").write_text(
        "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in index)
    )
    (folder / "manifest.json").write_text(json.dumps(manifest))
    if sealed:
        reseal(folder, manifest)
    try:
        dataset = Dataset(folder)
        arrays = dataset.read(dataset.entries[0])
        onav.inspect(folder)
    except onav.OnavError as error:
        assert str(folder) in str(error)
    else:
        np.testing.assert_equal(arrays, Dataset(source).read(Dataset(source).entries[0]))


def test_what_version_1_stored_still_opens(houses, tmp_path):
    """These files are never written again: later releases must read them as they are."""
    data, run = VERSION_1 / "dataset", VERSION_1 / "run"
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    onav.verify(data)
    for policy in (run / "policy", run / "checkpoints" / "step-00000002.ckpt"):
        assert onav.validate(policy, data)["loss"] == pytest.approx(
            expected["validation_loss"], abs=1e-4
        )
    resumed = shutil.copytree(run, tmp_path / "run")
    onav.train(run / "config.yaml", data, resumed, steps=4, devices=1)
    assert [line["loss"] for line in json_lines(resumed / "metrics.jsonl")] == pytest.approx(
        expected["losses"], abs=1e-4
    )
    options = {"limit": 1, "insist": True, "sample": True, "runtime": HERE}
    assert (
        onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / "eval", **options)[
            "episodes"
        ]
        == 1
    )
    table = onav.report(VERSION_1 / "evaluation", tmp_path / "page.html")
    assert table.splitlines()[-1].split()[2:5] == [
        "5",
        "60.0",
        "40.4",
    ]  # One scene has no interval.


def test_arrays_are_read_without_pythons_parser_which_threads_cannot_share(packed, monkeypatch):
    """In Python 3.11.7, it raises SystemError if a collection lets another thread parse too."""
    dataset = Dataset(packed)
    codec = FrameCodec("depth", FrameFormat(width=4, height=3, lossless=True))
    depth = np.linspace(0, 1, 12, dtype=np.float32).reshape(3, 4)
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        labels = dataset.read(dataset.entries[0])["labels"]
        restored = codec.decompress(codec.compress(depth))
    assert len(labels) == dataset.entries[0].steps
    np.testing.assert_array_equal(restored, depth, strict=True)


@given(arrays(integer_dtypes() | unsigned_integer_dtypes() | floating_dtypes(), SHAPES))
def test_any_array_of_numbers_is_read_as_numpy_saved_it(array):
    saved = io.BytesIO()
    np.save(saved, array)
    np.testing.assert_array_equal(view_npy(b"before" + saved.getvalue(), 6), array, strict=True)


def test_a_header_with_an_unknown_type_is_damage():
    with pytest.raises(ValueError, match="not a plain array"):
        view_npy(as_npy(np.zeros(3, np.float32)).replace(b"<f4", b"<f3"))
