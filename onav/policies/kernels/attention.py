"""Multi-head attention, for padded batches and for packed episodes."""

import math
from collections.abc import Sequence
from itertools import accumulate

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


def variable_length_attention(
    lengths: Sequence[int], query: Tensor, key: Tensor, value: Tensor, heads: int, dropout: float
) -> Tensor:
    """Attend causally within each episode of packed [N, D], with FlashAttention on a GPU.

    torch's public ways to this kernel do not serve: `varlen_attn` has no dropout, and nested
    tensors take longer on the host than padding does.
    """
    starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
    starts = starts.to(query.device, non_blocking=True)
    longest = max(lengths)
    by_head = (x.unflatten(1, (heads, -1)) for x in (query, key, value))
    read, *_ = torch.ops.aten._flash_attention_forward(
        *by_head, starts, starts, longest, longest, dropout, is_causal=True, return_debug_mask=False
    )
    return read.flatten(1)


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

    if use_packed_attention() and bias is None and query.dtype == torch.bfloat16:
        return variable_length_attention(steps.lengths, query, key, value, heads, dropout)
    if not (query.is_cpu and use_fast_kernels()):
        return steps.pack(attend(*map(steps.unpack, (query, key, value))))
    # On a CPU a call for each episode is cheaper than attending to padding.
    queries, keys, values = (x[None].split(list(steps.lengths), dim=1) for x in (query, key, value))
    return torch.cat(list(map(attend, queries, keys, values)), dim=1)[0]
