"""Compressed frames, and everything that `onav encode` derives from them."""

import io
import json
import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import webdataset
from PIL import Image

import onav
from onav.formats.dataset import Dataset
from onav.formats.manifest import TABLE
from onav.sim.builtin.simulator import BuiltinSimulator
from onav.sim.environment import Environment
from onav.sim.scene_files import find_scenes
from onav.spec.protocol import load_protocol
from onav.spec.recipe import load_recipe
from onav.support.files import without_credentials
from onav.support.storage import Storage
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.training.request import Request
from onav.training.setup import Setup
from tests.helpers import ALL_TASKS, FLAT_DEMOS, HERE, SCENES, losses, read_gz, write_gz

LOSSLESS = {"frames": {"rgb": {"lossless": True}, "depth": {"lossless": True}}}
RESNET = {"class_path": "onav.encoders.Timm", "name": "timm/resnet18.a1_in1k", "size": 64}
EVERYTHING = {
    "encoders.rgb": RESNET,
    **ALL_TASKS,
    "auxiliary.segmentation": 1,
    "sensors": {
        "mask": {"class_path": "onav.GoalMask"},
        "point": {"class_path": "tests.extending.ideas.Point"},
    },
    "losses.far": {"class_path": "tests.extending.ideas.Far"},
    "packing": {"blocked_steps": "drop", "failed": "leave-out"},
}


def shards_of(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("shards/*")}


def first(folder):
    dataset = Dataset(folder)
    return {name: np.asarray(array) for name, array in dataset.read(dataset.entries[0]).items()}


def observations(demos, scenes):
    """What an agent sees along the first demonstration."""
    split = read_split(demos, 1)
    episode = EpisodeFile(split.episodes[0].file).episode(0, "reference_replay")
    with closing(BuiltinSimulator(load_protocol("hm3d-small"))) as simulator:
        simulator.load(*find_scenes(split.episodes, scenes).values())
        environment, seen = Environment(simulator, episode), []
        for action in episode.demonstration.actions.tolist():
            step = environment.observe(("rgb", "depth", "semantic"))
            seen.append(step.frames | {"gps": np.array(step.gps), "compass": [step.compass]})
            environment.step(action)
    return seen


def streams_in_acting(policy, seen, **options):
    agent, given = onav.load_agent(policy, mask_blocked=False, **options), []
    agent._runner._policy.register_forward_pre_hook(lambda _, steps: given.append(steps[0].streams))
    agent.reset(goal=agent.goals[0])
    for step in seen:
        agent.act(step)
    return {name: np.array([each[name][0, 0].numpy() for each in given]) for name in given[0]}


@pytest.mark.parametrize("lossless", [False, True])
def test_stock_webdataset_decodes_what_the_simulator_rendered(lossless, houses, demos, tmp_path):
    options = {"overrides": LOSSLESS if lossless else {}, "limit": 2, "runtime": HERE}
    onav.pack(demos, houses / "scenes", tmp_path, config="frames", **options)
    shards = [str(path) for path in sorted(tmp_path.glob("shards/*.tar"))]
    sample, _ = webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8")
    seen = observations(demos, houses / "scenes")
    assert len(seen) == len(sample["labels.npy"])
    assert sample["context.00000.json.gz"]["episode"]["goal"]["category"] == sample["json"]["goal"]
    for t, step in enumerate(seen):
        ids = sample[f"semantic.{t:05d}.png"] @ [1, 1 << 8, 1 << 16]
        assert np.array_equal(ids, step["semantic"])
        if lossless:
            assert np.array_equal(sample[f"rgb.{t:05d}.png"], step["rgb"])
            assert np.array_equal(sample[f"depth.{t:05d}.npy.gz"], step["depth"])
        else:
            assert np.abs(sample[f"rgb.{t:05d}.jpg"] - step["rgb"].astype(int)).mean() < 6
            depth = sample[f"depth.{t:05d}.png"] @ [1, 1 / 16, 0] / 255
            assert 4.5 * np.abs(depth - step["depth"]).max() < 0.0006


@pytest.mark.parametrize("sim", ["builtin", pytest.param("habitat", marks=pytest.mark.habitat)])
def test_lossless_frames_encode_to_the_bytes_of_one_step_packing(sim, tmp_path):
    content = read_gz(FLAT_DEMOS)
    content["episodes"] = [e for e in content["episodes"] if len(e["reference_replay"]) < 200]
    demos, runtime = write_gz(tmp_path / "d.json.gz", content), onav.Runtime(sim=sim, workers=0)
    at_once = onav.pack(demos, SCENES, tmp_path / "once", overrides=EVERYTHING, runtime=runtime)
    onav.pack(demos, SCENES, tmp_path / "f", config="frames", overrides=LOSSLESS, runtime=runtime)
    options = {"config": "tiny-gru", "overrides": EVERYTHING, "runtime": HERE}
    encoded = onav.encode(tmp_path / "f", tmp_path / "encoded", **options)
    assert shards_of(tmp_path / "encoded") == shards_of(tmp_path / "once")
    assert encoded["steps_dropped"]["blocked"] == at_once["steps_dropped"]["blocked"] > 0
    assert encoded["left_out"] == at_once["left_out"]
    one, other = (Dataset(tmp_path / name).manifest for name in ("once", "encoded"))
    assert (one.inputs, one.targets, one.categories) == (
        other.inputs,
        other.targets,
        other.categories,
    )


@pytest.mark.parametrize(
    "stored", [LOSSLESS, {"frames.rgb": {"width": 40, "quality": 30}, "frames.depth.width": 32}]
)
def test_acting_computes_the_features_that_were_encoded(stored, houses, demos, tmp_path):
    options = {"config": "frames", "overrides": stored, "limit": 1, "runtime": HERE}
    onav.pack(demos, houses / "scenes", tmp_path / "frames", **options)
    options = {"config": "tiny-gru", "overrides": {"encoders.rgb": RESNET}, "runtime": HERE}
    onav.encode(tmp_path / "frames", tmp_path / "features", **options)
    policy = onav.train("tiny-gru", tmp_path / "features", tmp_path / "run", steps=1, devices=1)
    seen, trained_on = observations(demos, houses / "scenes")[:12], first(tmp_path / "features")
    acting = streams_in_acting(policy, seen)
    assert np.array_equal(acting["depth"], trained_on["depth"][:12])
    # Batches of other sizes round otherwise, which now and then moves a float16 by one place.
    np.testing.assert_allclose(acting["rgb"], trained_on["rgb"][:12], rtol=1e-3, atol=1e-5)
    skipping = streams_in_acting(policy, seen, compress_frames=False)
    assert np.array_equal(skipping["rgb"], acting["rgb"]) == (stored is LOSSLESS)
    manifest = json.loads((tmp_path / "features" / "manifest.json").read_text())
    if stored is LOSSLESS:
        assert "frames" not in manifest["inputs"]
    else:
        recorded = {"width": 40, "height": 30, "lossless": False, "quality": 30}
        assert (manifest["version"], manifest["inputs"]["frames"]["rgb"]) == (3, recorded)


def test_a_policy_on_stored_frames_acts_on_the_same_pixels(frames, houses, demos, tmp_path):
    policy = onav.train("tiny-gru", frames, tmp_path, steps=1, devices=1)
    acting = streams_in_acting(policy, observations(demos, houses / "scenes"))
    assert all(np.array_equal(acting[name], first(frames)[name]) for name in ("rgb", "depth"))


def test_parts_and_workers_give_one_dataset(frames, tmp_path, cli):
    onav.encode(frames, tmp_path / "whole", config="houses-gru", runtime=HERE)
    command = ["encode", "--data", frames, "--config", "houses-gru", "--out", tmp_path / "parts"]
    assert cli(*command, "--part", "1/2", "--workers", 0)[0] == 0
    assert "not completely packed" in cli("inspect", tmp_path / "parts")[2]
    assert cli(*command, "--part", "0/2", "--workers", 2)[0] == 0
    assert onav.inspect(tmp_path / "parts") == onav.inspect(tmp_path / "whole")


def test_recording_writes_the_frames_of_packing_and_renders_each_once(
    houses, tmp_path, monkeypatch
):
    rendered, render = [], BuiltinSimulator._render

    def counting(simulator, pose, sensors):
        rendered.extend(sensors)
        return render(simulator, pose, sensors)

    monkeypatch.setattr(BuiltinSimulator, "_render", counting)
    places = (houses / "train", houses / "scenes")
    settings = {"frames.rgb.width": 32, "packing.blocked_steps": "drop"}
    options = {"config": "frames", "overrides": settings, "runtime": HERE}
    tally = onav.record(*places, tmp_path / "both", limit=8, **options)
    assert rendered.count("rgb") == rendered.count("depth") == tally["steps"]
    assert onav.record(*places, tmp_path / "alone", limit=8, runtime=HERE) == tally
    onav.pack(tmp_path / "alone", places[1], tmp_path / "packed", **options)
    assert shards_of(tmp_path / "both" / "rendered") == shards_of(tmp_path / "packed")
    assert onav.inspect(tmp_path / "both") == onav.inspect(tmp_path / "alone")
    with pytest.raises(onav.OnavError, match="Their dataset is .*rendered"):
        onav.train("tiny-gru", tmp_path / "both", tmp_path / "run")


def loader_of(data, **overrides):
    return Setup(Request(load_recipe("tiny-gru", overrides), (data,), Path("unused"))).loader(0)


def test_only_the_steps_and_streams_of_a_micro_batch_are_read(frames, monkeypatch):
    sizes, read = [], Storage.read
    monkeypatch.setattr(Storage, "read", lambda *given: sizes.append(given[-1]) or read(*given))
    loader = loader_of(
        frames, window=8, step_budget=8, loader_workers=0, policy={"inputs": ["rgb"]}
    )
    sizes.clear()  # Setting up tries one demonstration.
    dataset, own = Dataset(frames), loader.load(0)
    heads = sum(entry.size for entry in dataset.entries)
    after_one = sum(sizes) - heads
    steps = sum(sum(batch.steps.lengths) for batch in own.micro_batches)
    after_all = sum(sizes) - heads
    tables = [dataset.read(entry)["rgb" + TABLE] for entry in dataset.entries]
    spans = sum(table[-1, 0] + table[-1, 1] - table[0, 0] for table in tables)
    assert steps == sum(map(len, tables)) > 300
    assert 0 < after_one < 16 * spans / steps and after_all <= spans


def test_memory_is_reused_only_once_nothing_refers_to_it(frames):
    loader = loader_of(frames, window=8, step_budget=8, loader_workers=2)
    copies = [batch.steps.streams["rgb"].clone() for batch in loader.load(0).micro_batches]
    views = [batch.steps.streams["rgb"][0, :1] for batch in loader.load(0).micro_batches]
    assert all(view.equal(copy[0, :1]) for view, copy in zip(views, copies, strict=True))


def test_a_damaged_frame_is_named_when_it_is_read(frames, tmp_path):
    copy = shutil.copytree(frames, tmp_path / "copy")
    dataset = Dataset(copy)
    entry = dataset.entries[0]
    with (copy / entry.shard).open("r+b") as stream:
        stream.seek(dataset.read(entry)["rgb" + TABLE][5, 0] + 700)
        stream.write(b"damage")
    rgb = dataset.read(entry)["rgb"]
    assert np.array_equal(np.asarray(rgb[6:]), first(frames)["rgb"][6:])
    for attempt in (
        lambda: np.asarray(rgb[:6]),
        lambda: onav.encode(copy, tmp_path / "out", config="tiny-gru", runtime=HERE),
        lambda: onav.train("tiny-gru", copy, tmp_path / "run", devices=1),
    ):
        with pytest.raises(onav.OnavError, match=f"damaged at sample {entry.key} .wrong checksum"):
            attempt()


@pytest.mark.parametrize("transform", ["Negative", "Flicker", "DarkAhead"])
def test_transforms_give_compressed_frames_what_they_give_plain_ones(
    transform, houses, demos, tmp_path
):
    places, view = (demos, houses / "scenes"), {"auxiliary.view": 1}
    options = {"limit": 3, "runtime": HERE}
    onav.pack(*places, tmp_path / "f", config="frames", overrides=LOSSLESS | view, **options)
    onav.pack(*places, tmp_path / "plain", overrides=view, **options)
    settings = view | {
        "transforms": [{"class_path": f"tests.extending.ideas.{transform}"}],
        "augmentation": {"mirror": True, "shift": 0.1, "blur": 1, "draw_per": "step"},
        "window": 40,
        "policy.dropout": 0,
    }
    for name in ("f", "plain"):
        onav.train(
            "tiny-gru",
            tmp_path / name,
            tmp_path / f"{name}-run",
            overrides=settings,
            steps=3,
            devices=1,
        )
    assert losses(tmp_path / "f-run") == pytest.approx(losses(tmp_path / "plain-run"), rel=1e-5)


def test_frames_without_annotations_serve_all_that_needs_none(tmp_path):
    scenes = shutil.copytree(SCENES, tmp_path / "s", ignore=shutil.ignore_patterns("*.semantic.*"))
    onav.pack(FLAT_DEMOS, scenes, tmp_path / "frames", config="frames", limit=1, runtime=HERE)
    assert onav.encode(tmp_path / "frames", tmp_path / "a", config="tiny-gru", runtime=HERE)[
        "packed"
    ]
    with pytest.raises(onav.OnavError, match="flat had no semantic annotations"):
        onav.encode(tmp_path / "frames", tmp_path / "b", config="houses-gru", runtime=HERE)


def test_a_robots_frames_survive_a_crash_and_can_be_encoded(tmp_path):
    rgb = np.broadcast_to(np.arange(64, dtype=np.uint8)[:, None], (2, 48, 64, 3))
    recording = {"actions": [1, 0], "poses": [[0, 0, 0], [0.25, 0, 0]], "rgb": rgb}
    recording |= {"goal": "bed", "depth": np.full((2, 48, 64), 2.75)}
    writer = onav.DemonstrationWriter(tmp_path / "frames", like="frames").__enter__()
    writer.add(**recording)
    writer._held.close()  # As a kill would, with no manifest written.
    with onav.DemonstrationWriter(tmp_path / "frames", like="frames") as writer:
        writer.add(**recording)
    options = {"config": "tiny-gru", "overrides": {"auxiliary.map": 1}, "runtime": HERE}
    assert onav.encode(tmp_path / "frames", tmp_path / "small", **options)["packed"] == 2
    arrays = first(tmp_path / "small")
    assert np.abs(arrays["rgb"].astype(int) - rgb).max() < 3 and (arrays["depth"] == 128).all()
    assert arrays["target_map"].any()


def test_what_frames_cannot_give_is_named(frames, packed, houses, demos, tmp_path, cli):
    def encode(data, *options):
        command = ["encode", "--config", "tiny-gru", "--workers", 0, "--out", tmp_path / "out"]
        return cli(*command, "--data", data, *options)[2]

    assert "holds no frames to encode" in encode(packed)
    assert "protocol.camera.width: 640 as an option, 64 in" in encode(
        frames, "--protocol", "hm3d-2022"
    )
    settings = {"frames.depth": None, "packing.blocked_steps": "drop"}
    options = {"config": "frames", "overrides": settings, "limit": 1, "runtime": HERE}
    onav.pack(demos, houses / "scenes", tmp_path / "colour", **options)
    err = encode(tmp_path / "colour")
    assert "needs depth frames" in err
    err = encode(tmp_path / "colour", "--packing.blocked_steps", "keep")
    assert "packing.blocked_steps: 'keep' as an option, 'drop' in" in err
    train = ["train", "--out", tmp_path / "run", "--config"]
    assert "Timm' in mp3d-rim" in cli(*train, "mp3d-gru", "--data", frames)[2]
    ahead = ["tiny-finetune", "--backbone.mode", "ahead"]
    assert "Run `onav encode` first" in cli(*train, *ahead, "--data", frames)[2]


def test_a_sensor_is_never_computed_from_frames_that_acting_would_not_see(houses, demos, tmp_path):
    mask, small = {"sensors.mask": {"class_path": "onav.GoalMask"}}, {"frames.semantic.width": 24}
    options = {"limit": 1, "runtime": HERE}
    for name, settings in (("without", small), ("with", small | mask)):
        places = (demos, houses / "scenes", tmp_path / name)
        onav.pack(*places, config="frames", overrides=settings, **options)
    onav.pack(demos, houses / "scenes", tmp_path / "direct", overrides=mask, **options)
    options = {"config": "tiny-gru", "overrides": mask, "runtime": HERE}
    with pytest.raises(onav.OnavError, match=r"sensor mask reads semantic.*resized or lossy"):
        onav.encode(tmp_path / "without", tmp_path / "refused", **options)
    onav.encode(tmp_path / "with", tmp_path / "copied", **options)
    assert np.array_equal(first(tmp_path / "copied")["mask"], first(tmp_path / "direct")["mask"])


def test_settings_that_have_no_effect_are_named(frames, houses, demos, tmp_path, cli):
    pack = ["pack", "--demos", demos, "--scenes", houses / "scenes", "--sim=builtin", "--limit=1"]
    err = cli(*pack, "--workers=0", "--frames.rgb.width=32", "--out", tmp_path / "small")[2]
    assert "--frames.rgb.width has no effect since encoders.rgb runs ahead" in err
    (tmp_path / "r.yaml").write_text("base: tiny-gru\nencoders: {rgb: {width: 32, height: 24}}")
    train = ["train", "--data", frames, "--steps=1", "--devices=1", "--out", tmp_path / "run"]
    assert "`onav encode` with this recipe" in cli(*train, "--config", "houses-gru")[2]
    err = cli(*train, "--config", "tiny-gru", "--cache.folder", "s3://me:hush@bucket/c")[2]
    assert "is a URL" in err and "hush" not in err
    assert without_credentials("https://hush@host/frames") == "https://***@host/frames"
    err = cli(*train, "--config", tmp_path / "r.yaml")[2]
    assert "encoders.rgb.width: 32 in" in err and ", 64 in" in err and "encoders.depth" not in err


def test_a_demonstration_of_frames_can_be_drawn(frames, tmp_path, cli):
    assert cli("inspect", frames, "--draw", 0, "--out", tmp_path / "0.png")[0] == 0
    assert Image.open(io.BytesIO((tmp_path / "0.png").read_bytes())).height > 600
