from dataclasses import replace

import pytest

import onav
from onav.acting.cuda_graph import ReplayedPolicyStep
from onav.sim.jobs import runtime
from onav.sim.jobs.runtime import devices_of
from tests.helpers import HERE, json_lines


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


def test_cuda_graphs_leave_an_evaluation_as_it_is(run, houses, tmp_path, monkeypatch):
    calls, work = [], ReplayedPolicyStep._work
    monkeypatch.setattr(ReplayedPolicyStep, "_work", lambda self: calls.append(work(self)))
    for name, chosen in (("plain", HERE), ("replayed", replace(HERE, cuda_graphs=True))):
        options = {"limit": 4, "lanes": 2, "sample": True, "runtime": chosen}
        onav.evaluate(run, houses / "val", houses / "scenes", tmp_path / name, **options)
    plain, replayed = (json_lines(tmp_path / n / "episodes.jsonl") for n in ("plain", "replayed"))
    assert plain == replayed and len(calls) > 20
