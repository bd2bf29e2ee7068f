"""The switches between onav's kernels and the plain torch operations that they equal."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_is_plain = False
_packs_attention = False


@contextmanager
def plain_kernels(enabled: bool = True) -> Iterator[None]:
    """Make every policy in this process use plain torch operations alone, within the block.

    Results are equal to rounding, and dropout draws other masks.

    Args:
        enabled: If this is false, nothing changes.
    """
    global _is_plain
    before = _is_plain
    _is_plain = before or enabled
    try:
        yield
    finally:
        _is_plain = before


def use_fast_kernels() -> bool:
    """Return False if they are switched off, or under the compiler, which does their work."""
    return not (_is_plain or torch.compiler.is_compiling())


@contextmanager
def packed_attention() -> Iterator[None]:
    """Make causal attention on a GPU take all episodes in one call, with no padding."""
    global _packs_attention
    before = _packs_attention
    _packs_attention = True
    try:
        yield
    finally:
        _packs_attention = before


def use_packed_attention() -> bool:
    return _packs_attention and use_fast_kernels()
