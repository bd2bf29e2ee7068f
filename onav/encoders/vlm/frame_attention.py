"""Attention in Qwen's vision towers, for many frames of one size at once.

Without the flash-attn package, transformers attends in one window of one frame at a time. A GPU
then spends most of the tower's time waiting for the host.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

_IMPLEMENTATION = "onav_frames"


def attend_across_frames(visual: Any) -> None:
    """Make a tower's layers take all frames together. It must then be called with `frames`."""
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attention)
    visual.config._attn_implementation = _IMPLEMENTATION
    for block in visual.blocks:
        block.attn.register_forward_pre_hook(_as_one_sequence, with_kwargs=True)


def _as_one_sequence(layer: Any, arguments: Any, options: dict[str, Any]) -> tuple[Any, Any]:
    """Hide the windows' bounds from a layer, and hand on the sizes of one frame's windows."""
    bounds = options["cu_seqlens"].cpu()
    sizes = bounds.diff().tolist()
    windows = sizes[: len(sizes) // options["frames"]]
    return arguments, options | {"cu_seqlens": bounds[[0, -1]], "windows": windows}


def _attention(
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    scaling: float,
    windows: Sequence[int],
    **_: Any,
) -> tuple[Tensor, None]:
    """Return [frames, patches, heads, D] for inputs [1, heads, frames * patches, D]."""
    by_frame = (x[0].unflatten(1, (-1, sum(windows))).transpose(0, 1) for x in (query, key, value))
    by_window = zip(*(x.split(windows, dim=2) for x in by_frame), strict=True)
    attended = [F.scaled_dot_product_attention(q, k, v, scale=scaling) for q, k, v in by_window]
    return torch.cat(attended, dim=2).transpose(1, 2), None
