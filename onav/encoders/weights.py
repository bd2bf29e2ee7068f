"""Saving a module's weights, and loading them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

import safetensors.torch
from torch import Tensor, nn

from onav.support.errors import OnavError

_will_be_loaded = ContextVar("will_be_loaded", default=False)


def with_prefix(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Return the tensors whose names have a prefix, under their names without it."""
    names = [name for name in tensors if name.startswith(prefix)]
    return {name.removeprefix(prefix): tensors[name] for name in names}


def as_safetensors(tensors: Mapping[str, Tensor]) -> bytes:
    """The format refuses tensors that share memory, as tied weights do, so those are copied."""
    on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in on_cpu.values())
    for name, tensor in on_cpu.items():
        if users[tensor.untyped_storage().data_ptr()] > 1:
            on_cpu[name] = tensor.clone()
    return safetensors.torch.save(on_cpu)


def _is_finite(tensor: Tensor) -> bool:
    """A finite sum settles it, at a fraction of the cost of a mask."""
    return bool(tensor.sum().isfinite() or tensor.isfinite().all())


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor], complaint: str) -> None:
    """Load every weight, or fail with `complaint` and the first few that do not fit."""
    wanted = {name: list(tensor.shape) for name, tensor in module.state_dict().items()}
    given = {name: list(tensor.shape) for name, tensor in tensors.items()}
    misfits = [
        f"\n  {name}: {given.get(name, 'nothing')} given, {wanted.get(name, 'nothing')} needed"
        for name in wanted | given
        if wanted.get(name) != given.get(name)
    ]
    if misfits:
        raise OnavError(f"{complaint}. {len(misfits)} weights do not fit:{''.join(misfits[:5])}")
    for name, _ in module.named_parameters():
        if name in tensors and not _is_finite(tensors[name]):
            raise OnavError(f"{complaint}: {name} holds values that are not finite.")
    module.load_state_dict(tensors)


@contextmanager
def weights_to_be_loaded() -> Iterator[None]:
    """Models built within may skip their random start, which takes seconds for a large one."""
    token = _will_be_loaded.set(True)
    try:
        yield
    finally:
        _will_be_loaded.reset(token)


def weights_will_be_loaded() -> bool:
    return _will_be_loaded.get()
