"""The doctor's checks of GPUs and gradients."""

from unittest import mock

import pytest
import torch

import onav
from benchmarks import gpu
from onav.encoders.devices import working_gpu
from onav.policies.kernels import recurrence
from onav.training.gradient_check import gradient_checks

CPU = torch.device("cpu")


def test_every_way_gives_the_plain_gradients():
    found = [check() for _, check in gradient_checks(CPU)]
    assert len(found) == 3 and all("fast kernels" in each for each in found)


def test_a_wrong_kernel_is_named(monkeypatch):
    cell = recurrence._gru_cell
    monkeypatch.setattr(recurrence, "_gru_cell", lambda *given: 0.98 * cell(*given))
    with pytest.raises(onav.OnavError, match="With fast kernels, the gradients differ"):
        dict(gradient_checks(CPU))["gru gradients on cpu"]()


@pytest.mark.parametrize(
    ("complaint", "capability", "advice"),
    [
        ("no kernel image is available for execution on the device", (7, 0), "old GPU.*/cu126"),
        ("no kernel image is available for execution on the device", (12, 0), "/cu130"),
        ("uncorrectable ECC error encountered", (8, 0), "GPU 1 does not work: .*ECC"),
    ],
)
def test_a_gpu_that_runs_no_kernel_gets_its_cure(complaint, capability, advice, monkeypatch):
    monkeypatch.setattr(
        torch, "ones", mock.Mock(side_effect=RuntimeError(f"CUDA error: {complaint}"))
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "an old GPU")
    with pytest.raises(onav.OnavError, match=advice):
        working_gpu(1)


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
