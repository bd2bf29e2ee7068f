import json
from dataclasses import replace
from unittest import mock

import pytest

import onav
from onav.acting import runner
from onav.acting.cuda_graph import ReplayedPolicyStep
from onav.sim.jobs import runtime
from onav.sim.jobs.runtime import devices_of
from onav.sim.simulator import SimulatorCrash
from onav.spec.protocol import load_protocol
from tests import graph_stand_in
from tests.helpers import HERE, json_lines
from tests.policies.test_replayed_acting import capture_with


def test_workers_take_the_devices_for_rendering_and_for_models_in_turn(monkeypatch):
    monkeypatch.setattr(runtime, "visible_gpus", lambda: 3)

    def given(**options):
        return [devices_of(onav.Runtime(**options), worker)[:2] for worker in range(4)]

    assert given() == [(0, 0), (1, 1), (2, 2), (0, 0)]
    assert (
        given(render_devices=["cuda"], model_devices=["cuda:1", "cuda:2"]) == [(0, 1), (0, 2)] * 2
    )
    assert given(render_devices=["cpu"])[1] == (None, 1)
    with pytest.raises(onav.OnavError, match="no cuda:3"):
        given(model_devices=["cuda:0", "cuda:3"])
    with pytest.raises(onav.OnavError, match="cpu or cuda:N"):
        given(render_devices=["0"])


def test_the_command_line_takes_several_devices(run, houses, tmp_path, cli):
    where = ("--episodes", houses / "val", "--scenes", houses / "scenes", "--out", tmp_path)
    command = ("eval", "--policy", run, *where, "--sim=builtin", "--limit=1", "--model_devices")
    assert "There is no cuda:1" in cli(*command, "cpu", "cuda:1")[2]
    assert cli(*command, "cpu", "cpu", "--sample", "--workers=0")[0] == 0


@pytest.mark.parametrize(
    ("gpus", "options", "workers"),
    [
        (0, {"sim": "builtin"}, 8),
        (1, {"sim": "builtin"}, 8),
        (8, {"sim": "builtin"}, 16),
        (1, {"render_devices": ["cpu"]}, 8),
        (4, {"render_devices": ["cuda:1"]}, 2),
        (4, {}, 8),
    ],
)
def test_a_gpu_limits_the_workers_only_if_it_renders(gpus, options, workers, monkeypatch):
    monkeypatch.setattr(runtime, "visible_gpus", lambda: gpus)
    monkeypatch.setattr(runtime, "usable_cores", lambda: 64)
    assert runtime.worker_count(onav.Runtime(**options)) == workers


@pytest.mark.parametrize(("gpu", "library"), [(None, "libEGL_mesa.so.0"), (0, "nvidia")])
def test_rendering_on_the_cpu_shows_egl_mesa_alone(gpu, library, tmp_path, monkeypatch):
    """The interpreter stands in for Habitat's, and says what EGL would load."""
    (tmp_path / "nvidia.json").write_text('{"ICD": {"library_path": "nvidia"}}')
    monkeypatch.setenv("__EGL_VENDOR_LIBRARY_FILENAMES", str(tmp_path / "nvidia.json"))
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncp "$__EGL_VENDOR_LIBRARY_FILENAMES" {tmp_path}/seen.json\n')
    python.chmod(0o755)
    chosen = onav.Runtime(habitat_python=str(python))
    with pytest.raises(SimulatorCrash):
        runtime.open_simulator(chosen, load_protocol("hm3d-small"), ["rgb"], gpu)
    assert json.loads((tmp_path / "seen.json").read_text())["ICD"]["library_path"] == library


def test_cuda_graphs_leave_an_evaluation_as_it_is(run, houses, tmp_path, monkeypatch):
    replay = mock.create_autospec(
        ReplayedPolicyStep._replay, side_effect=ReplayedPolicyStep._replay
    )
    monkeypatch.setattr(ReplayedPolicyStep, "_replay", replay)
    monkeypatch.setattr(runner, "is_gpu", lambda _: True)
    capture_with(graph_stand_in.make_graphed_callables, monkeypatch)
    for name, chosen in (("plain", HERE), ("replayed", replace(HERE, cuda_graphs=True))):
        options = {"limit": 4, "lanes": 2, "sample": True, "runtime": chosen}
        onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / name, **options)
    plain, replayed = (json_lines(tmp_path / n / "episodes.jsonl") for n in ("plain", "replayed"))
    assert plain == replayed and replay.call_count > 20
