"""Frame operations on a batch of tensors, with the very pixels that they give on the host.

Agents, exports and `onav encode` resize with Pillow. torchvision's resizing rounds otherwise, and
otherwise again on a GPU. So here Pillow's own integer weights are applied.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from onav.support.frame_operations import Operation, crop, resize

_WEIGHT_BITS = 22
"""Pillow resizes bytes with weights that have so many bits after the point."""


def can_run_on_device(operations: Sequence[Operation]) -> bool:
    """Return True if all are known here, and only bytes are resized."""
    is_bytes = True
    for operation in operations:
        name = operation["do"]
        if name not in _OPERATIONS or (name == "resize" and not is_bytes):
            return False
        if name in ("from_bytes", "to_bytes"):
            is_bytes = name == "to_bytes"
    return True


def prepare_on_device(frames: Tensor, operations: Sequence[Operation]) -> Tensor:
    """Return frames [N, H, W, C] after each of the operations in turn, as `prepare` does."""
    for operation in operations:
        arguments = dict(operation)
        frames = _OPERATIONS[arguments.pop("do")](frames, **arguments)
    return frames


def _resize(frames: Tensor, width: int, height: int, method: str) -> Tensor:
    narrowed = _resize_axis(frames, 2, width, method)
    return _resize_axis(narrowed, 1, height, method)


def _resize_axis(frames: Tensor, axis: int, size: int, method: str) -> Tensor:
    if frames.shape[axis] == size:
        return frames
    # With that axis first, each source is one block of memory.
    lines = frames.movedim(axis, 0).contiguous()
    half = 1 << (_WEIGHT_BITS - 1)
    total = lines.new_full((size, *lines.shape[1:]), half, dtype=torch.int32)
    for sources, weights in zip(*_taps(len(lines), size, method, frames.device), strict=True):
        total.addcmul_(lines.index_select(0, sources), weights[:, None, None, None])
    total >>= _WEIGHT_BITS
    return total.clamp_(0, 255).to(torch.uint8).movedim(0, axis)


@cache
def _taps(old: int, new: int, method: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Return the K sources of each new pixel in a line, and their weights, as [K, new] each.

    Pillow shows its weights by resizing lines that each have a single pixel set.
    """
    impulses = np.eye(old, dtype=np.int32) << _WEIGHT_BITS
    weights = torch.from_numpy(resize(impulses[None], new, old, method)[0])  # [old, new]
    count = int(weights.count_nonzero(0).max())
    sources = weights.abs().topk(count, dim=0).indices
    return sources.to(device), weights.gather(0, sources).to(device)


def _pad(
    frames: Tensor, top: int, left: int, height: int, width: int, colour: Sequence[int]
) -> Tensor:
    count, old_height, old_width, channels = frames.shape
    padded = frames.new_empty(count, height, width, channels)
    padded.copy_(torch.tensor(colour).to(frames.device, non_blocking=True))
    padded[:, top : top + old_height, left : left + old_width] = frames
    return padded


def _to_bytes(frames: Tensor, channels: int) -> Tensor:
    return (frames * 255 + 0.5).to(torch.uint8)[..., None].expand(-1, -1, -1, channels)


def _from_bytes(frames: Tensor) -> Tensor:
    return frames[..., 0] / 255


_OPERATIONS: dict[str, Callable[..., Tensor]] = {
    "resize": _resize,
    "crop": crop,  # type: ignore[dict-item]
    "pad": _pad,
    "to_bytes": _to_bytes,
    "from_bytes": _from_bytes,
}
