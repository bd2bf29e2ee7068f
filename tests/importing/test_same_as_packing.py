"""One set of demonstrations, written out in each format, imports to what `pack` gives."""

from functools import partial

import numpy as np
import pytest

import onav
from benchmarks.sources.bags import write_bags
from benchmarks.sources.drives import drives_in
from benchmarks.sources.lerobot import write_lerobot
from benchmarks.sources.loose_frames import write_gnm, write_streamvln, write_vln_ce, write_vln_n1
from onav.formats.dataset import Dataset
from tests import helpers
from tests.importing.helpers import files_of, imported
from tests.vlm.models import small_vlm

LEROBOT = {"pose": "observation.state", "action": "action"}
WITH_LABELS = {
    "streamvln": ("streamvln", write_streamvln, {}),
    "vln_ce": ("interndata", write_vln_ce, {}),
    "lerobot 2": ("lerobot", partial(write_lerobot, version="v2.1", frames_as="images"), LEROBOT),
    "lerobot 3": ("lerobot", partial(write_lerobot, version="v3.0", frames_as="lossless"), LEROBOT),
}
WITH_POSES_ALONE = {
    "vln_n1": ("interndata", write_vln_n1),
    "gnm": ("gnm", write_gnm),
    "ros 1": ("rosbag", partial(write_bags, storage="ros1")),
    "sqlite": ("rosbag", partial(write_bags, storage="sqlite3", raw=True)),
    "mcap": ("rosbag", partial(write_bags, storage="mcap")),
}
WAYPOINTS = {"hindsight": {"when": "always", "hidden": 0}}


def losses_on(data, out, recipe, overrides):
    onav.train(recipe, data, out, overrides=overrides, steps=3, devices=1)
    return helpers.losses(out)


@pytest.fixture(scope="module")
def reference(once, models):
    def make(out):
        onav.make_houses(out / "houses", train=2, val=0, episodes_per_house=2, task="vln")
        scenes, simulated = out / "houses/scenes", {"runtime": helpers.HERE}
        script = {"demonstrator": "shortest-path", "noise": 0}
        onav.record(out / "houses/train", scenes, out / "demos", **script, **simulated)
        for name, lossless in (("packed", False), ("lossless", True)):
            frames = {"rgb.lossless": lossless, "depth.lossless": lossless, "semantic": None}
            overrides = {f"frames.{setting}": value for setting, value in frames.items()}
            onav.pack(
                out / "demos", scenes, out / name, config="frames", overrides=overrides, **simulated
            )
        losses_on(out / "packed", out / "vlm", "tiny-vlm", small_vlm(models / "idefics3"))
        losses_on(out / "packed", out / "waypoints", "tiny-waypoints", WAYPOINTS)

    return once("to import", make)


def compare(dataset, packed, has_poses=True):
    assert len(dataset.entries) == len(packed.entries) == 4
    for entry, original in zip(dataset.entries, packed.entries, strict=True):
        ours, theirs = dataset.read(entry), packed.read(original)
        assert files_of(dataset, entry) == files_of(packed, original)
        if "depth" in dataset.codecs:
            for pair in zip(
                *map(files_of, (dataset, packed), (entry, original), ["depth"] * 2), strict=True
            ):
                first, second = map(packed.codecs["depth"].decompress, pair)
                np.testing.assert_allclose(first, second, atol=0.003 / 4.5)
        if entry.has_actions:
            np.testing.assert_array_equal(ours["labels"], theirs["labels"])
        assert entry.has_poses == has_poses
        if has_poses:
            np.testing.assert_allclose(ours["gps"], theirs["gps"], atol=1e-4)
            turns = np.exp(1j * (ours["compass"] - theirs["compass"]))
            np.testing.assert_allclose(turns, 1, atol=1e-5)


@pytest.mark.parametrize("name", WITH_LABELS)
def test_formats_with_labels(name, reference, models, tmp_path):
    kind, write, options = WITH_LABELS[name]
    source = write(tmp_path / "source", drives_in(reference / "lossless"))
    _, dataset = imported(kind, source, tmp_path / "data", protocol="houses-vln", **options)
    packed = Dataset(reference / "packed")
    compare(dataset, packed, has_poses=kind != "streamvln")
    assert all(entry.has_actions for entry in dataset.entries)
    assert ("depth" in dataset.codecs) == (kind != "streamvln")
    assert dataset.manifest.inputs == packed.manifest.inputs.only(dataset.manifest.inputs.streams)
    settings = small_vlm(models / "idefics3")
    losses = losses_on(tmp_path / "data", tmp_path / "run", "tiny-vlm", settings)
    assert losses == helpers.losses(reference / "vlm")


@pytest.mark.parametrize("name", WITH_POSES_ALONE)
def test_formats_with_poses_alone(name, reference, tmp_path):
    kind, write = WITH_POSES_ALONE[name]
    source = write(tmp_path / "source", drives_in(reference / "lossless"))
    _, dataset = imported(kind, source, tmp_path / "data", protocol="hm3d-small")
    packed = Dataset(reference / "packed")
    compare(dataset, packed)
    assert ("depth" in dataset.codecs) == (kind != "gnm")
    losses = losses_on(tmp_path / "data", tmp_path / "run", "tiny-waypoints", WAYPOINTS)
    assert losses == pytest.approx(helpers.losses(reference / "waypoints"), rel=1e-3)

    # The follower finds the demonstrator's own actions. Only a goal tells that the end is a STOP.
    following = {"discrete_actions": True} | ({} if kind == "interndata" else {"goal": "sofa"})
    _, followed = imported(kind, source, tmp_path / "followed", protocol="hm3d-small", **following)
    for entry, original in zip(followed.entries, packed.entries, strict=True):
        labels = packed.read(original)["labels"][: None if "goal" in following else -1]
        np.testing.assert_array_equal(followed.read(entry)["labels"], labels)
