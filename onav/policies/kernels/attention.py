"""Multi-head attention, for padded batches and for packed episodes."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from einops import rearrange
from torch import Tensor
from torch.nn import functional as F

from onav.data.batch import Steps
from onav.policies.kernels.dropout import drop, has_fast_dropout
from onav.policies.kernels.switch import use_fast_kernels, use_packed_attention


def split_heads(x: Tensor, heads: int) -> Tensor:
    return rearrange(x, "b t (h d) -> b h t d", h=heads)


def merge_heads(x: Tensor) -> Tensor:
    return rearrange(x, "b h t d -> b t (h d)")


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    dropout: float,
    bias: Tensor | None = None,
    causal: bool = False,
) -> Tensor:
    """Attend over [B, T, D]. `bias` is added to the scores, and is -inf where a key is hidden."""
    query, key, value = (split_heads(x, heads) for x in (query, key, value))
    if dropout and has_fast_dropout(query):
        # With dropout, torch's CPU kernel falls back to this formula too, but with slow masks.
        scores = (query * query.shape[-1] ** -0.5) @ key.transpose(-1, -2)  # [B, heads, T, T]
        if causal:
            bias = scores.new_full(scores.shape[-2:], -math.inf).triu_(1)
        if bias is not None:
            scores.add_(bias)
        return merge_heads(drop(scores.softmax(-1), dropout) @ value)
    if bias is not None:
        bias = bias.to(query.dtype)
    return merge_heads(F.scaled_dot_product_attention(query, key, value, bias, dropout, causal))


def jagged_attention(
    lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor, heads: int, dropout: float
) -> Tensor:
    """Attend causally within each episode of packed [N, D]. Only GPUs have kernels for it."""
    offsets = torch.tensor([0, *accumulate(lengths)]).to(query.device, non_blocking=True)
    # Without these, torch would wait for the GPU to find them.
    bounds: dict[str, Any] = {"min_seqlen": min(lengths), "max_seqlen": max(lengths)}

    def nested(packed: Tensor) -> Tensor:
        by_head = packed.unflatten(1, (heads, -1)).contiguous()
        episodes = torch.nested.nested_tensor_from_jagged(by_head, offsets, **bounds)
        return episodes.transpose(1, 2)  # [B, heads, lengths, D / heads]

    query, key, value = map(nested, (query, key, value))
    read = F.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
    return read.transpose(1, 2).values().flatten(1)


def causal_attention(
    steps: Steps,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    heads: int,
    dropout: float,
    bias: Tensor | None = None,
) -> Tensor:
    """Attend over packed [N, D]. Any `bias` [1, heads, T, T] must hide later steps itself."""

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if bias is None:
            return attention(query, key, value, heads, dropout, causal=True)
        length = query.shape[1]
        return attention(query, key, value, heads, dropout, bias[..., :length, :length])

    if query.is_cuda and bias is None and use_packed_attention():
        return jagged_attention(steps.lengths, query, key, value, heads, dropout)
    if not (query.is_cpu and use_fast_kernels()):
        return steps.pack(attend(*map(steps.unpack, (query, key, value))))
    # On a CPU a call for each episode is cheaper than attending to padding.
    queries, keys, values = (x[None].split(list(steps.lengths), dim=1) for x in (query, key, value))
    return torch.cat(list(map(attend, queries, keys, values)), dim=1)[0]
