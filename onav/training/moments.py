"""The optimizer's state in a checkpoint, which any number of ranks can continue from."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from onav.formats.checkpoint_shards import blanks_for, read_shards_into
from onav.training.sharding import sliced_like

State = dict[int, dict[str, Any]]
"""The moments and the step count of each weight, by its place in the optimizer."""

_PREFIX = "optimizer."


def named_moments(state: Mapping[int, Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Return the state's tensors under the names that a distributed checkpoint gives them."""
    return {
        f"{_PREFIX}{place}.{name}": tensor
        for place, moments in state.items()
        for name, tensor in moments.items()
    }


def moments_for(weights: Sequence[Tensor], stored: State | Path) -> State:
    """Return a stored state, of which a rank gets only the slices that it has of `weights`.

    `stored` is a whole state, or the folder of a distributed checkpoint.
    """
    if isinstance(stored, Path):
        return _read_moments(weights, stored)
    return {
        place: {name: _placed_like(weights[place], each) for name, each in moments.items()}
        for place, moments in stored.items()
    }


def _is_moment_of(weight: Tensor, tensor: Tensor) -> bool:
    return tensor.ndim > 0 and tensor.shape == weight.shape


def _placed_like(weight: Tensor, tensor: Tensor) -> Tensor:
    """The result is a copy, since a checkpoint's tensors may be mapped from its file."""
    if _is_moment_of(weight, tensor):
        tensor = sliced_like(weight, tensor)
    return tensor.clone()


def _read_moments(weights: Sequence[Tensor], folder: Path) -> State:
    state: State = {}
    for key, blank in blanks_for(folder, _PREFIX).items():
        _, number, name = key.split(".")
        weight = weights[int(number)]
        if _is_moment_of(weight, blank):
            empty = torch.empty_like(weight, requires_grad=False)
        else:
            empty = torch.empty_like(blank, device="cpu")
        state.setdefault(int(number), {})[name] = empty
    read_shards_into(folder, named_moments(state))
    return state
