"""Where torch computes, and how exactly."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from onav.support.errors import OnavError, reason_of
from onav.support.hardware import visible_gpus

_OLDEST_FOR_CUDA_13 = (7, 5)  # A V100 is 7.0.


def usable_gpus() -> int:
    """Count the GPUs. Refuse any that torch cannot use, since the CPU would take over unnoticed."""
    if visible_gpus() and not torch.cuda.is_available():
        raise OnavError(
            f"The driver shows {visible_gpus()} GPU(s), but torch {torch.__version__} cannot use "
            "them. Install a CUDA build of torch that this driver supports, or set "
            "CUDA_VISIBLE_DEVICES= to work on the CPU."
        )
    if not torch.cuda.is_available():
        return 0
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


@contextmanager
def tf32(enabled: bool) -> Iterator[None]:
    """Allow or forbid TF32 everywhere. torch's defaults allow it in convolutions alone."""
    matmul: Any = torch.backends.cuda.matmul
    cudnn: Any = torch.backends.cudnn
    switches: list[tuple[Any, str, bool | str]] = [(cudnn, "allow_tf32", enabled)]
    if hasattr(torch.backends, "fp32_precision"):  # From torch 2.9.
        precision = "tf32" if enabled else "ieee"
        for backend in (matmul, cudnn.conv, cudnn.rnn):
            switches.append((backend, "fp32_precision", precision))
    else:
        switches.append((matmul, "allow_tf32", enabled))
    before = {}
    for backend, name, _ in switches:
        # allow_tf32 cannot be read once fp32_precision contradicts it.
        with suppress(RuntimeError):
            before[backend, name] = getattr(backend, name)
    for backend, name, value in switches:
        if (backend, name) in before:
            setattr(backend, name, value)
    try:
        yield
    finally:
        for (backend, name), value in before.items():
            setattr(backend, name, value)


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
