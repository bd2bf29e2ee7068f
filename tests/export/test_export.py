import json
import runpy
import shutil
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np
import pytest
import torch
from PIL import Image

import onav
from onav.acting.export import graph
from onav.encoders import Encoder, SmallFrames
from onav.policies import GRU
from onav.policies.saved import SavedPolicy, load_policy
from onav.sim.environment import Environment
from onav.sim.jobs.runtime import gpu_of, open_simulator
from onav.sim.scene_files import find_scenes
from onav.tasks.episode_file import EpisodeFile
from onav.tasks.split import read_split
from onav.tasks.task import task_of
from tests.helpers import (
    DATA,
    HERE,
    habitat_python,
    python_for_exports,
    run_with_habitat_lab,
    succeeds,
)

BRIEFLY = {"schedule": {"steps": 3, "warmup_steps": 1}, "validation.scenes": 0}
WITH_TRAIL = {"policy.inputs": ["rgb", "depth", "goal", "previous_action", "trail"]}


def restless(run, out):
    """Barely trained, it would soon stop, and hardly heed what it sees."""
    saved = load_policy(run)
    last = max(name for name in saved.weights if name.startswith("head.") and "bias" in name)
    saved.weights[last] = torch.tensor([-50.0, 1, 0, 0, -2, -2])
    saved.weights[last.replace("bias", "weight")] *= 4
    saved.save(out)
    return out


def play(policy, houses, folder, most, **options):
    """`load_agent` in closed loop. Returns its actions, and a file of what it saw, by episode."""
    agent, protocol = onav.load_agent(policy, **options), load_policy(policy).card.inputs.protocol
    suite, taken, files = agent._inputs.sensor_suite(), [], []
    listed = read_split(houses / "val", 2, None, [protocol]).episodes
    with closing(open_simulator(HERE, protocol, (), None)) as simulator:
        simulator.load(*find_scenes(listed, houses / "scenes").values())
        for each in listed:
            episode = EpisodeFile(each.file, task=task_of(protocol)).episode(each.position)
            played, steps = Environment(simulator, episode), []
            agent.reset(goal := None if protocol.task else episode.goal.name)
            while not played.done and len(steps) < (60 if taken else most):
                seen = played.observe(["rgb", "depth"], suite)
                pose = {"gps": np.float32(seen.gps), "compass": np.float32([seen.compass])}
                steps.append(seen.frames | pose)
                played.step(agent.act(steps[-1]))
            files.append(folder / f"{len(files)}.npz")
            np.savez(files[-1], goal=goal or "", **{n: [x[n] for x in steps] for n in steps[0]})
            taken.append(played.actions)
    return taken, files


def assert_same_actions(policy, houses, tmp_path, most=500, **acting):
    measured = onav.export(policy, tmp_path / "out", **acting)
    assert measured["largest_difference_in_logits"] < 1e-3 < measured["milliseconds_per_action"]
    other_way = {"sample": not acting.get("sample")}
    python = python_for_exports()
    for changes in ({}, other_way):
        options = acting | changes
        if not options.get("sample"):
            options.pop("temperature", None)
        taken, files = play(policy, houses, tmp_path, most, **options)
        script = Path(__file__).with_name("without_torch.py")
        command = [python, "-I", script, tmp_path / "out", json.dumps(changes)]
        assert json.loads(subprocess.check_output([*command, *files])) == taken
        assert len(taken[0]) > 50 and len(set(taken[0])) > 1


@pytest.mark.parametrize(
    ("recipe", "overrides"), [("tiny-gru", WITH_TRAIL), ("tiny-transformer", {}), ("tiny-rim", {})]
)
def test_an_exported_agent_takes_load_agents_actions(recipe, overrides, packed, houses, tmp_path):
    run = onav.train(recipe, packed, tmp_path / "run", overrides=BRIEFLY | overrides, devices=1)
    assert_same_actions(restless(run, tmp_path / "p"), houses, tmp_path)


@pytest.mark.parametrize("mode", ["tuned", "ahead"])
def test_so_does_one_with_a_backbone_on_compressed_frames(mode, frames, houses, tmp_path):
    overrides = BRIEFLY | {"backbone": {"mode": mode}, "batch_size": 1}
    if mode == "ahead":
        overrides["augmentation"] = {"jitter": [0] * 4, "shift": 0, "crop": 1, "blur": 0}
        smaller = {"backbone.mode": mode, "encoders.rgb.size": [32, 40]}
        options = {"config": "tiny-finetune", "overrides": smaller, "runtime": HERE}
        onav.encode(frames, frames := tmp_path / "encoded", **options)
    run = onav.train("tiny-finetune", frames, tmp_path / "run", overrides=overrides, devices=1)
    acting = {"sample": True, "temperature": 0.7, "mask_blocked": True}
    assert_same_actions(restless(run, tmp_path / "p"), houses, tmp_path, 60, **acting)


def test_so_does_the_shipped_transformer(tmp_path):
    houses = tmp_path / "houses"
    # The first goal there is 17 m away, so even a good policy plays a long episode.
    onav.make_houses(
        houses, train=0, val=1, episodes_per_house=2, min_rooms=12, max_rooms=12, seed=1
    )
    assert_same_actions("furnished-transformer", houses, tmp_path)


def test_so_does_one_that_goes_to_points(tmp_path):
    houses, options = tmp_path / "h", {"config": "houses-pointnav", "runtime": HERE}
    onav.make_houses(houses, train=1, val=1, episodes_per_house=3, task="pointnav")
    onav.record(houses / "train", houses / "scenes", tmp_path / "d", **options)
    overrides = BRIEFLY | {"batch_size": 2}
    data = tmp_path / "d" / "rendered"
    run = onav.train("houses-pointnav", data, tmp_path / "run", overrides=overrides, devices=1)
    assert_same_actions(restless(run, tmp_path / "p"), houses, tmp_path, mask_blocked=True)


@pytest.fixture(scope="module")
def exported(once, run, houses):
    return once("exported", lambda out: onav.export(run, out, goal_table=houses / "val"))


def test_the_runner_checks_what_it_is_given_and_survives_dead_odometry(exported, run):
    from onav.acting.export.onav_agent import Agent
    from tests.evaluation.test_agent import observations

    agent, own = Agent(exported), onav.load_agent(run)
    for changes, complaint in [
        ({"depth": np.full((48, 64, 1), 3.0)}, "scaled to 0 to 1"),
        ({"rgb": np.zeros((480, 640, 3), np.uint8)}, r"shape \(48, 64, 3\)"),
        ({"rgb": np.zeros((48, 64, 3))}, "must be uint8"),
        ({"gps": [np.nan, 0]}, "not finite"),
        ({"gps": None}, "reads gps"),
        ({"objectgoal": [77]}, "goal 77"),
    ]:
        agent.reset()
        with pytest.raises(ValueError, match=complaint):
            agent.act(observations(objectgoal=[1]) | changes)
    with pytest.raises(ValueError, match="and not piano"):
        agent.reset("piano")
    with pytest.raises(TypeError, match="temprature"):
        Agent(exported, temprature=1)
    with pytest.raises(ValueError, match="above 0"):
        Agent(exported, temperature=0)
    with pytest.raises(ValueError, match="sampled actions only"):
        Agent(exported, temperature=0.5)
    still, agent = [observations(t, gps=[0, 0]) for t in range(12)], Agent(exported)
    agent.reset("bed"), own.reset("bed")
    with pytest.warns(UserWarning, match="do not change"):
        assert list(map(agent.act, still)) == list(map(own.act, still))
    assert str(Path(onav.__file__).parent).encode() not in (exported / "policy.onnx").read_bytes()


def test_the_graph_has_only_the_ir_version_that_its_opset_needs(exported):
    import onnx

    model = onnx.load(exported / "policy.onnx")
    onnx.checker.check_model(model)
    assert model.ir_version == 8


def test_a_damaged_export_is_named_and_an_edited_runner_stays(exported, run, houses, tmp_path, cli):
    out = shutil.copytree(exported, tmp_path / "out")
    command = ("export", "--policy", run, "--goal_table", houses / "val", "--out", out)
    (out / "onav_agent.py").write_text("# Mine")
    assert "stays unchecked" in cli(*command)[2] and (out / "onav_agent.py").read_text() == "# Mine"
    for name in ("agent.json", "policy.onnx"):
        (out / name).write_bytes(b"")
        assert "is damaged" in cli(*command)[2]
        shutil.copy(exported / name, out)


def test_the_runner_warns_of_libraries_that_give_other_pixels(exported, monkeypatch):
    agent_class = runpy.run_path(str(exported / "onav_agent.py"))["Agent"]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert agent_class(exported).card["version"] == 3
    resize = Image.Image.resize
    monkeypatch.setattr(Image.Image, "resize", lambda self, size, _: resize(self, size, 0))
    monkeypatch.setattr(Image.Image, "reduce", lambda self, by: resize(self, shrunk(self, by), 0))
    with pytest.warns(UserWarning, match=f"other pixels.*pillow=={Image.__version__}"):
        agent_class(exported)


def shrunk(picture, factors):
    return picture.width // factors[0], picture.height // factors[1]


def test_an_export_that_release_2_left_unfinished_is_made_anew(exported, run, houses, tmp_path):
    out = shutil.copytree(exported, tmp_path / "out")
    (out / "policy.onnx").unlink()
    for name in ("onav_agent.py", "agent.json"):
        shutil.copy(DATA / "release_2" / "exported" / name, out)
    onav.export(run, out, goal_table=houses / "val")
    for name in ("onav_agent.py", "agent.json"):
        assert (out / name).read_bytes() == (exported / name).read_bytes()


class Inverted(SmallFrames):
    def encode(self, frames, device):
        return 255 - super().encode(frames, device)


class Brighter(Encoder):
    def preprocess(self, frame):
        return frame[::4, ::4] + 1


class Doubled(onav.Transform):
    reads = ("gps",)

    def apply(self, arrays, random):
        return {"gps": 2 * arrays["gps"]}


class Moody(GRU):
    def recall(self, tokens, steps, memory):
        return super().recall(tokens if tokens.sum() > 0 else -tokens, steps, memory)


def altered(run, out, encoder=None, policy=None, transform=None):
    saved, change = load_policy(run), msgspec.structs.replace
    card, inputs = saved.card, saved.card.inputs
    if encoder:
        encoders = inputs.encoders | {"rgb": change(inputs.encoders["rgb"], options=encoder)}
        card = change(card, inputs=change(inputs, encoders=encoders))
    if transform:
        card = change(card, transforms=[transform])
    card = change(card, policy=card.policy | (policy or {}))
    SavedPolicy(card, saved.weights, saved.folder).save(out)
    return out


def test_what_cannot_be_exported_is_refused_by_name(run, packed, tmp_path, cli, monkeypatch):
    inverted = {"class_path": f"{__name__}.Inverted", "width": 16, "height": 12}
    gru = onav.train("tiny-gru", packed, tmp_path / "gru", overrides=BRIEFLY, devices=1)
    in_numpy = altered(run, tmp_path / "d", transform={"class_path": f"{__name__}.Doubled"})
    for policy, named in [
        ("furnished", "Routes works in NumPy"),
        (in_numpy, "Doubled works in NumPy, and a graph holds only those that are written as an"),
        (altered(run, tmp_path / "a", inverted), "Inverted, its encoder of rgb, has a `encode`"),
        (altered(run, tmp_path / "b", {"class_path": f"{__name__}.Brighter"}), "Brighter"),
        (altered(gru, tmp_path / "c", None, {"class_path": f"{__name__}.Moody"}), "trace Moody"),
    ]:
        status, _, error = cli("export", "--policy", policy, "--out", tmp_path / "out")
        assert status == 1 and "cannot be exported" in error and named in error
    assert not (tmp_path / "out").exists()
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert '".[export]"' in cli("export", "--policy", run, "--out", tmp_path / "out")[2]


def test_a_graph_that_differs_from_its_policy_is_not_written(run, tmp_path, monkeypatch):
    forward = graph.ActingStep.forward
    monkeypatch.setattr(
        graph.ActingStep, "forward", lambda self, depth, *rest: forward(self, 1 - depth, *rest)
    )
    with pytest.raises(onav.OnavError, match="logits differ"):
        onav.export(run, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.habitat
def test_habitat_labs_benchmark_gives_it_the_scores_of_onav_eval(exported, run, houses, tmp_path):
    if not succeeds(habitat_python(), "import habitat, onnxruntime"):
        pytest.skip("the Benchmark needs habitat-lab and onnxruntime beside habitat-sim")
    options = {"lanes": 1, "runtime": onav.Runtime(workers=0)}
    ours = onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / "eval", **options)
    if ours["simulator"]["no_sliding_workaround"]:
        pytest.skip("this habitat-sim stops at walls differently from 0.3.3")
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "scene_datasets").symlink_to(houses / "scenes")
    arguments = (exported, houses / "val" / "val.json.gz", -1 if gpu_of(0) is None else 0)
    run_with_habitat_lab("../export/habitat_benchmark.py", *arguments, cwd=tmp_path)
    theirs = json.loads((tmp_path / "metrics.json").read_text())
    for name in ("success", "spl", "soft_spl", "distance_to_goal"):
        assert theirs[name] == pytest.approx(ours["all"]["metrics"][name]["mean"], abs=1e-5)
    assert theirs["soft_spl"] > 0
