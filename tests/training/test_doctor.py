"""The doctor's checks of gradients, and the report."""

from functools import partial

import pytest
import torch

import onav
from benchmarks import gpu
from onav.policies.kernels import gru
from onav.training import gradient_check, objective
from onav.training.gradient_check import gradient_checks, ways_on

CPU = torch.device("cpu")


def test_every_way_gives_the_plain_gradients_in_a_real_run():
    found = {name: check() for name, check in gradient_checks(CPU)}
    assert {"gradients on cpu, float32", "gradients on cpu, chunks"} <= found.keys()
    assert all("gru" in each and "rim" in each for each in found.values())


class FaultyWorker(gradient_check._TrialWorker):
    """In its own process, one way gets a wrong kernel and the other forgets its dropout masks."""

    def run(self, way):
        gradient_check._POLICIES = ("gru",) if way.name == "float32" else ("gru", "rim")
        if way.name == "float32":
            product = gru.repeated_linear
            gru.repeated_linear = lambda weight, *bias: product(0.98 * weight, *bias)
        if way.name == "chunks":
            objective.checkpoint = partial(objective.checkpoint, preserve_rng_state=False)
            way = way._replace(settings={"step_budget": 8})
        return super().run(way)


def test_a_wrong_kernel_and_wrong_masks_are_each_named(monkeypatch):
    monkeypatch.setattr(gradient_check, "_TrialWorker", FaultyWorker)
    (_, kernel), (_, masks) = gradient_checks(CPU, ways_on(CPU)[:2])
    with pytest.raises(onav.OnavError, match="gru's gradients differ from the CPU's plain ones"):
        kernel()
    with pytest.raises(onav.OnavError, match="With dropout, the .* miss the slope of its loss"):
        masks()


def test_the_report_says_how_each_stage_ended(tmp_path, monkeypatch):
    stages = {
        "Good": (300, ["calendar", "2020", "2"]),
        "Bad": (300, ["json.tool", str(tmp_path / "absent")]),
        "Slow": (0, ["timeit", "-n1", "import time; time.sleep(600)"]),
    }
    monkeypatch.setattr(gpu, "_STAGES", stages)
    assert not gpu.write_report(tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text()
    for part in ("Good: passed", "February 2020", "Bad: failed", "absent", "Slow: ran out of time"):
        assert part in text
