"""Starting on a GPU node, with stand-ins for the driver's answers."""

import ctypes
from unittest import mock

import pytest
import torch

import onav
from onav import doctor
from onav.encoders import devices
from onav.support import hardware
from tests.forked import run_program


@pytest.fixture
def driver(monkeypatch):
    """libcuda, with one GPU."""

    def count_gpus(count):
        count._obj.value = 1
        return 0

    library = mock.Mock(cuDeviceGetCount=count_gpus, **{"cuInit.return_value": 0})
    load = ctypes.CDLL
    monkeypatch.setattr(
        ctypes, "CDLL", lambda name, **how: library if name == "libcuda.so.1" else load(name, **how)
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    hardware.visible_gpus.cache_clear()
    yield library
    hardware.visible_gpus.cache_clear()


@pytest.mark.parametrize(("status", "gpus"), [(0, 1), (100, 0)])
def test_only_no_device_means_no_gpu(status, gpus, driver):
    driver.cuInit.return_value = status
    assert hardware.visible_gpus() == gpus


@pytest.mark.parametrize(
    ("command", "status"), [("pack", 802), ("encode", 803), ("eval", 999), ("train", 3)]
)
def test_a_broken_driver_stops_a_command_until_the_cpu_is_asked_for(
    command, status, driver, houses, demos, frames, run, cli, tmp_path, monkeypatch
):
    driver.cuInit.return_value = status
    in_houses = ["--scenes", houses / "scenes", "--sim=builtin", "--limit=1", "--workers=0"]
    options = {
        "pack": ["--demos", demos, *in_houses],
        "encode": ["--data", frames, "--config=tiny-gru", "--workers=0"],
        "eval": ["--policy", run, "--episodes", houses / "val", *in_houses],
        "train": ["--data", frames, "--config=tiny-gru", "--steps=1"],
    }
    arguments = [command, *options[command], "--out", tmp_path]
    ended, _, said = cli(*arguments)
    assert ended == 1 and f"CUDA error {status}" in said and "CUDA_VISIBLE_DEVICES=" in said
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert cli(*arguments)[0] == 0


@pytest.mark.parametrize("fault", ["CUDA error 803", "driver on your system is too old"])
def test_the_doctor_names_a_bad_driver_and_goes_on(fault, driver, monkeypatch):
    if "803" in fault:
        driver.cuInit.return_value = 803
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)  # As NVML answers.
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError(fault)))
    monkeypatch.setattr(doctor, "_render_in_child", doctor._render)  # The driver is this one's.
    findings = {each.check: each for each in doctor.examine(sim="builtin", gradients=True)}
    assert fault in findings["GPUs"].detail and "CUDA_VISIBLE_DEVICES=" in findings["GPUs"].detail
    assert [name for name in findings if not findings[name].passed] == ["GPUs", "DDP", "gradients"]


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
        devices.working_gpu(1)


@pytest.mark.parametrize("enabled", [True, False])
@pytest.mark.parametrize("choice", ["pass", "torch.backends.cuda.matmul.fp32_precision = 'tf32'"])
@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_lightning_sets_an_h100_up_with_or_without_tf32(enabled, choice):
    """Lightning checks once in a process, so each case has its own."""
    run_program(f"""
from unittest import mock
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from onav.encoders.devices import tf32
{choice}
h100 = dict(
    is_available=lambda: True,
    get_device_capability=lambda _: (9, 0),
    get_device_name=lambda _: "H100",
    set_device=lambda _: None,
)
with mock.patch.multiple(torch.cuda, **h100), tf32({enabled}):
    CUDAAccelerator().setup_device(torch.device("cuda", 0))
    assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == {enabled}
""")
