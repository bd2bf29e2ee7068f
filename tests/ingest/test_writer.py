import runpy
import subprocess
import sys

import numpy as np
import pytest

import onav
from onav.formats.dataset import Dataset
from tests.helpers import ROOT


@pytest.fixture(scope="module")
def drive(houses, demos, tmp_path_factory):
    """A packed demonstration, and the same as a robot in another frame would have recorded it."""
    out = tmp_path_factory.mktemp("packed")
    onav.pack(
        demos, houses / "scenes", out, limit=1, runtime=onav.Runtime(sim="builtin", workers=0)
    )
    dataset = Dataset(out)
    arrays = dataset.read(dataset.entries[0])
    place = (arrays["gps"][:, 0] - 1j * arrays["gps"][:, 1]) * np.exp(2j) + (30 - 4j)
    recording = {
        "goal": dataset.entries[0].goal,
        "actions": arrays["actions"],
        "poses": np.column_stack([place.real, place.imag, arrays["compass"] + 2]),
        "rgb": arrays["rgb"],
        "depth": arrays["depth"][..., 0] / 255 * 4.5 + 0.5,
    }
    return arrays, recording


def test_a_recipe_that_wants_annotations_gets_a_warning_and_no_targets(drive, tmp_path, caplog):
    with onav.DemonstrationWriter(tmp_path, like="houses-transformer") as writer:
        writer.add(**drive[1])
    assert "--auxiliary.segmentation 0" in caplog.text and not Dataset(tmp_path).manifest.targets


def test_a_recording_is_stored_as_the_simulators_was(drive, tmp_path):
    expected, recording = drive
    with onav.DemonstrationWriter(tmp_path, like="tiny-gru") as writer:
        writer.add(**recording)
    onav.verify(tmp_path)
    dataset = Dataset(tmp_path)
    stored = dataset.read(dataset.entries[0])
    for name in ("rgb", "depth", "actions"):
        np.testing.assert_array_equal(stored[name], expected[name])
    np.testing.assert_allclose(stored["gps"], expected["gps"], atol=1e-4)
    np.testing.assert_allclose(
        np.exp(1j * stored["compass"]), np.exp(1j * expected["compass"]), atol=1e-4
    )
    with (
        pytest.raises(onav.OnavError, match="already holds"),
        onav.DemonstrationWriter(tmp_path, like="tiny-gru"),
    ):
        pass


def test_like_a_policy_it_can_fine_tune_that_policy(drive, run, tmp_path):
    recording = dict(drive[1])
    first = int(np.argmax(recording["actions"] == 1))
    for name in ("actions", "poses", "rgb", "depth"):  # A blocked step, with a little slip.
        recording[name] = np.insert(recording[name], first, recording[name][first], axis=0)
    recording["poses"][first, 0] += 0.002
    with onav.DemonstrationWriter(tmp_path / "data", like=run, odometry_tolerance=0.01) as writer:
        writer.add(**recording)
    assert onav.inspect(tmp_path / "data")["steps"] < len(recording["actions"])
    onav.train(
        "tiny-transformer", tmp_path / "data", tmp_path / "run", init=run, steps=1, devices=1
    )


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("depth", lambda d: (d * 1000).astype(np.uint16), "millimetres"),
        ("depth", lambda d: d * 1000, "millimetres"),
        ("depth", lambda d: (d - 0.5) / 4.5, "normalised"),
        ("depth", lambda d: d.transpose(0, 2, 1), "must have the shape"),
        ("rgb", lambda c: c / 255, "must be uint8"),
        ("rgb", lambda c: c.transpose(0, 3, 1, 2), "must be uint8 of shape"),
        ("poses", lambda p: p * [100, 100, 1], "should move 0.25 m"),
        ("poses", lambda p: p * [1, 1, 180 / np.pi], "yaw in radians"),
        ("poses", lambda p: p * [1, 1, -1], "anticlockwise"),
        ("poses", lambda p: p[:, [1, 0, 2]], "does not go where yaw points"),
        ("poses", lambda p: p[1:], "finite rows"),
        ("actions", lambda a: np.append(0, a[1:]), "only the last action"),
        ("actions", lambda a: a + 9, "not an ObjectNav action"),
    ],
)
def test_wrong_units_and_axes_are_refused_and_lose_nothing(
    name, change, complaint, drive, tmp_path
):
    with onav.DemonstrationWriter(tmp_path, like="tiny-gru") as writer:
        writer.add(**drive[1])
        with pytest.raises(onav.OnavError, match=f"Demonstration 1: .*{complaint}"):
            writer.add(**{**drive[1], name: change(drive[1][name])})
    assert onav.inspect(tmp_path)["episodes"] == 1


def test_a_target_that_is_given_as_none_is_computed(drive, tmp_path):
    recipe = tmp_path / "map.yaml"
    recipe.write_text("base: tiny-gru\nauxiliary: {map: 1}")
    with onav.DemonstrationWriter(tmp_path / "data", like=recipe) as writer:
        writer.add(**drive[1])
        writer.add(**drive[1], streams={"target_map": None})
    dataset = Dataset(tmp_path / "data")
    first, second = (dataset.read(entry)["target_map"] for entry in dataset.entries)
    assert first.any() and np.array_equal(first, second)


def test_the_example_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["robot_recording.py", str(tmp_path)])
    runpy.run_path(ROOT / "data_tools" / "robot_recording.py", run_name="__main__")
    assert onav.inspect(tmp_path)["steps"] == 8


def test_a_robot_without_odometry_records_trains_and_acts(drive, tmp_path, caplog, cli):
    recipe, data, recording = tmp_path / "camera.yaml", tmp_path / "data", drive[1]
    recipe.write_text(
        "base: tiny-gru\npolicy: {inputs: [rgb, depth, goal]}\npacking: {blocked_steps: drop}"
    )
    with onav.DemonstrationWriter(data, like=recipe) as writer:
        writer.add(**recording | {"poses": None})
        writer.add(**recording | {"poses": 0 * recording["poses"]})
    assert "Demonstration 1: its poses never change" in caplog.text
    dataset = Dataset(data)
    assert [entry.steps for entry in dataset.entries] == [len(recording["actions"])] * 2
    assert np.isnan(dataset.read(dataset.entries[1])["gps"]).all()
    assert cli("inspect", data, "--draw", 0, "--out", tmp_path / "0.png")[0] == 0

    policy = onav.train(recipe, data, tmp_path / "run", steps=2, devices=1)
    assert np.isfinite(onav.validate(policy, data)["loss"])
    agent = onav.load_agent(policy)
    agent.reset(goal=recording["goal"])
    assert agent.act({"rgb": recording["rgb"][0], "depth": np.ones((48, 64))}) in range(6)

    with pytest.raises(onav.OnavError, match="2 demonstration.* have no poses.*policy.inputs"):
        onav.train("tiny-gru", data, tmp_path / "other", devices=1)
    with onav.DemonstrationWriter(tmp_path / "posed", like="tiny-gru") as writer:
        with pytest.raises(onav.OnavError, match="no poses, and the policy reads them"):
            writer.add(**recording | {"poses": None})
        writer.add(**recording)
    assert Dataset(tmp_path / "posed").entries[0].has_poses


@pytest.mark.parametrize("count", [3, 40])
def test_an_exception_loses_nothing_and_another_writer_continues(count, drive, tmp_path):
    short = {name: value if name == "goal" else value[:2] for name, value in drive[1].items()}

    def write(out, fails_at=None):
        with onav.DemonstrationWriter(tmp_path / out, like="tiny-gru") as writer:
            while writer.count < count + 2:
                if writer.count == fails_at:
                    raise ConnectionError("The robot's battery is flat.")
                writer.add(**short)

    with pytest.raises(ConnectionError):
        write("cut", fails_at=count)
    onav.verify(tmp_path / "cut")
    assert onav.inspect(tmp_path / "cut")["episodes"] == count
    with pytest.raises(onav.OnavError, match="other settings"):
        onav.DemonstrationWriter(tmp_path / "cut", like="houses-transformer").__enter__()
    write("cut")
    onav.verify(tmp_path / "cut")
    names = [entry.episode_id for entry in Dataset(tmp_path / "cut").entries]
    assert names == [str(number) for number in range(count + 2)]


KILLED_WRITER = """
import os, sys, numpy as np, onav
with onav.DemonstrationWriter(sys.argv[1], like="tiny-gru") as writer:
    for shade in range(35):
        rgb, depth = np.full((1, 48, 64, 3), shade, np.uint8), np.full((1, 48, 64), 2.0)
        writer.add(goal="bed", actions=["STOP"], poses=[[0, 0, 0]], rgb=rgb, depth=depth)
    os.kill(os.getpid(), 9)
"""


def test_a_kill_loses_nothing_either(tmp_path):
    assert subprocess.run([sys.executable, "-c", KILLED_WRITER, tmp_path]).returncode == -9
    with onav.DemonstrationWriter(tmp_path, like="tiny-gru") as writer:
        assert writer.count == 35
    dataset = Dataset(tmp_path)
    assert [dataset.read(entry)["rgb"].max() for entry in dataset.entries] == list(range(35))
