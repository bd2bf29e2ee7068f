"""Where torch computes, and how exactly."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from onav.support.errors import OnavError, reason_of
from onav.support.hardware import visible_gpus

_OLDEST_FOR_CUDA_13 = (7, 5)  # A V100 is 7.0.


def usable_gpus() -> int:
    """Count the GPUs. Refuse any that torch cannot use, since the CPU would take over unnoticed."""
    gpus = visible_gpus()
    if not (gpus or torch.cuda.is_available()):
        return 0
    try:
        # Once Lightning is imported, is_available() is true even with a driver that is too old.
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:  # A build without CUDA raises the second.
        raise OnavError(
            f"The driver shows {gpus} GPU(s), but torch {torch.__version__} cannot use them "
            f"({reason_of(error)}). Install a CUDA build of torch that this driver supports, or "
            "set CUDA_VISIBLE_DEVICES= to work on the CPU."
        ) from None
    return torch.cuda.device_count()


def working_gpu(number: int) -> torch.device:
    """Return a GPU after trying it, since torch calls it available even with no kernels for it."""
    device = torch.device("cuda", number)
    try:
        torch.ones(1, device=device).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise OnavError(
                f"GPU {number} does not work: {reason_of(error)}. See nvidia-smi."
            ) from None
        capability = torch.cuda.get_device_capability(device)
        build = "cu126" if capability < _OLDEST_FOR_CUDA_13 else "cu130"
        raise OnavError(
            f"torch {torch.__version__} has no kernels for {torch.cuda.get_device_name(device)}. "
            "Install a build that does: pip install --force-reinstall torch torchvision "
            f"--index-url https://download.pytorch.org/whl/{build}"
        ) from None
    return device


def device_of(gpu: int | None) -> torch.device:
    if gpu is not None and usable_gpus():
        return working_gpu(gpu)
    return torch.device("cpu")


def is_gpu(device: torch.device) -> bool:
    return device.type == "cuda"


def generator_of(device: torch.device) -> torch.Generator:
    if not is_gpu(device):
        return torch.default_generator
    return torch.cuda.default_generators[device.index]


class _Switch(NamedTuple):
    """One of torch's settings of float32's precision, and the value that it is to have."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    value: bool | str


def _attribute(backend: Any, name: str, value: bool | str) -> _Switch:
    return _Switch(partial(getattr, backend, name), partial(setattr, backend, name), value)


def _tf32_switches(enabled: bool) -> list[_Switch]:
    """Return torch's old switches, and then its new ones, which the old ones overwrite.

    Lightning reads an old one, and torch raises if that contradicts the new.
    """
    backends: Any = torch.backends
    products = "high" if enabled else "highest"
    switches = [
        _Switch(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, products),
        _attribute(backends.cudnn, "allow_tf32", enabled),
    ]
    if hasattr(backends, "fp32_precision"):  # From torch 2.9.
        for operators in (backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn):
            switches.append(_attribute(operators, "fp32_precision", "tf32" if enabled else "ieee"))
        switches.append(_attribute(backends.mkldnn.matmul, "fp32_precision", "ieee"))
    return switches


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 on GPUs. torch's defaults allow it in convolutions alone."""
    switches = _tf32_switches(enabled)
    before = []
    for switch in switches:
        with suppress(RuntimeError):  # The user has made an old one contradict the new.
            before.append((switch, switch.read()))
    for switch in switches:
        switch.write(switch.value)
    try:
        yield
    finally:
        for switch, value in before:
            switch.write(value)


@contextmanager
def reproducible_inference() -> Iterator[None]:
    """Compute on one thread and without TF32, so that rounding is the same on every machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.no_grad(), tf32(False):
            yield
    finally:
        torch.set_num_threads(threads)
